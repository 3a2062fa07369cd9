// Each paragraph defines one name, and a kernel gets those that it uses. One may use those above it.

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)

#define FOR_PAIRS(i, n) _Pragma("unroll") for (int i = 0; i < n; i += 2)

#define IN_TURN(i, n) _Pragma("unroll 1") for (int i = 0; i < n; ++i)

// The kernel may start before the one ahead of it has ended, so it touches no memory until then.
__device__ __forceinline__ void await_turn() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets the next kernel start, once every block has come this far.
__device__ __forceinline__ void release_next() {
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

template <int N, int ALIGN> struct __align__(ALIGN) Words { unsigned word[N]; };

template <class T, int N> struct List { T at[N]; };

// Loads what won't be read again, which the caches then drop first.
template <int N, int ALIGN> __device__ __forceinline__ Words<N, ALIGN> load_once(const Words<N, ALIGN>* from) {
    Words<N, ALIGN> run;
    FOR(n, N * 4 / ALIGN) {
        unsigned* w = run.word + n * ALIGN / 4;
        const unsigned* at = from->word + n * ALIGN / 4;
        if constexpr (ALIGN == 4) asm volatile("ld.global.cs.u32 %0, [%1];" : "=r"(w[0]) : "l"(at));
        if constexpr (ALIGN == 8) asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(at));
        if constexpr (ALIGN == 16) asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(at));
    }
    return run;
}

// The key of each of Philox's rounds.
__device__ __forceinline__ Words<20, 4> round_keys(unsigned long long key) {
    Words<20, 4> keys;
    FOR(n, 20) keys.word[n] = (unsigned)(key >> n % 2 * 32) + n / 2 * (n % 2 ? 0xBB67AE85u : 0x9E3779B9u);
    return keys;
}

// Philox 4x32-10. The compiler computes a block once for all the words that are taken from it.
__device__ __forceinline__ Words<4, 4> philox(const Words<20, 4>& keys, unsigned long long counter, unsigned long long stream) {
    unsigned a = counter, b = counter >> 32, c = stream, d = stream >> 32;
    FOR(round, 10) {
        const unsigned long long p = a * 0xD2511F53ull, q = c * 0xCD9E8D57ull;
        a = (unsigned)(q >> 32) ^ b ^ keys.word[2 * round];
        c = (unsigned)(p >> 32) ^ d ^ keys.word[2 * round + 1];
        b = q, d = p;
    }
    return {a, b, c, d};
}

template <int BIT> __device__ __forceinline__ int swizzled(int offset) { return offset ^ (offset >> BIT & 7) << 4; }

template <int BYTES> __device__ __forceinline__ void copy(char* to, const char* from) {
    if constexpr (BYTES == 1) *to = *from;
    if constexpr (BYTES == 2) *(short*)to = *(const short*)from;
    if constexpr (BYTES >= 4) *(Words<BYTES / 4, BYTES>*)to = *(const Words<BYTES / 4, BYTES>*)from;
}

// Stores the first BYTES of a run in pieces of ALIGN. In a stage, it starts at an offset that is swizzled.
template <int BYTES, int ALIGN, int BIT = 28>
__device__ __forceinline__ void store_run(char* to, int at, const Words<(BYTES + 3) / 4, 4>& run) {
    FOR(n, BYTES / ALIGN) {
        char* place = to + swizzled<BIT>(at + n * ALIGN);
        const unsigned* words = run.word + n * ALIGN / 4;
        if constexpr (ALIGN == 1) *place = *words >> n % 4 * 8;
        if constexpr (ALIGN == 2) *(short*)place = *words >> n % 2 * 16;
        if constexpr (ALIGN >= 4) {
            Words<ALIGN / 4, ALIGN> piece;
            FOR(w, ALIGN / 4) piece.word[w] = words[w];
            *(Words<ALIGN / 4, ALIGN>*)place = piece;
        }
    }
}

// Its reverse.
template <int BYTES, int ALIGN, int BIT = 28>
__device__ __forceinline__ auto load_run(const char* from, int at) {
    Words<(BYTES + 3) / 4, 4> run = {};
    FOR(n, BYTES / ALIGN) {
        const char* place = from + swizzled<BIT>(at + n * ALIGN);
        unsigned* words = run.word + n * ALIGN / 4;
        if constexpr (ALIGN == 2) *words |= (unsigned)*(const unsigned short*)place << n % 2 * 16;
        if constexpr (ALIGN >= 4) {
            const auto piece = *(const Words<ALIGN / 4, ALIGN>*)place;
            FOR(w, ALIGN / 4) words[w] = piece.word[w];
        }
    }
    return run;
}

__device__ __forceinline__ unsigned word_from(unsigned low, unsigned high, int byte) {
    return __byte_perm(low, high, 0x3210 + 0x1111 * (byte & 3));
}

// Loads a run that starts at a multiple of ALIGN, and SKEW bytes into a chunk unless that is negative.
// It reads only the aligned chunks that have some of its first `inside` bytes.
template <int BYTES, int CHUNK, int ALIGN, int SKEW>
__device__ __forceinline__ auto load_skewed(const char* from, int inside) {
    constexpr int EACH = CHUNK / 4, COUNT = ((SKEW < 0 ? CHUNK - ALIGN : SKEW) + BYTES - 1) / CHUNK + 1;
    const int skew = SKEW < 0 ? (int)((unsigned long long)from & (CHUNK - ALIGN)) : SKEW;
    unsigned words[COUNT * EACH + 4] = {};
    FOR(n, COUNT) if (n * CHUNK < inside || n * CHUNK < skew + inside) {
        const auto chunk = *(const Words<EACH, CHUNK>*)(from - skew + n * CHUNK);
        FOR(w, EACH) words[n * EACH + w] = chunk.word[w];
    }
    FOR(w, COUNT * EACH) words[w] = skew & 8 ? words[w + 2] : words[w];
    FOR(w, COUNT * EACH) words[w] = skew & 4 ? words[w + 1] : words[w];
    Words<(BYTES + 3) / 4, 4> run;
    FOR(w, (BYTES + 3) / 4) run.word[w] = word_from(words[w], words[w + 1], skew);
    return run;
}

// Writes one aligned piece of a staged row that starts anywhere. Only its ends go byte by byte.
template <int BIT> __device__ __forceinline__ void copy_skewed(char* to, const char* stage, int row, int along, int length) {
    along -= (int)((unsigned long long)to & 15);
    if (along >= 0 && along + 16 <= length) {
        unsigned words[5];
        FOR(w, 5) words[w] = *(const unsigned*)(stage + swizzled<BIT>(row + (along & ~3) + 4 * w));
        Words<4, 16> piece;
        FOR(w, 4) piece.word[w] = word_from(words[w], words[w + 1], along);
        *(Words<4, 16>*)(to + along) = piece;
    } else {
        #pragma unroll 1
        for (int at = max(along, 0); at < min(along + 16, length); ++at) to[at] = stage[swizzled<BIT>(row + at)];
    }
}

__device__ __forceinline__ unsigned word_of(int x) { return x; }
__device__ __forceinline__ unsigned word_of(long long x) { return x; }
__device__ __forceinline__ unsigned word_of(float x) { return __float_as_uint(x); }
__device__ __forceinline__ unsigned word_of(double x) { return __double2loint(x); }

__device__ __forceinline__ unsigned top_word_of(long long x) { return x >> 32; }
__device__ __forceinline__ unsigned top_word_of(double x) { return __double2hiint(x); }

__device__ __forceinline__ int byte_of(const unsigned* words, int n) { return words[n / 4] >> n % 4 * 8 & 0xff; }

__device__ __forceinline__ int half_of(const unsigned* words, int n) { return words[n / 2] >> n % 2 * 16 & 0xffff; }

__device__ __forceinline__ long long long_of(const unsigned* words, int n) {
    return words[2 * n] | (unsigned long long)words[2 * n + 1] << 32;
}

__device__ __forceinline__ unsigned pack_halves(int a, int b) { return __byte_perm(a, b, 0x5410); }

// The compiler sees through this, where they are the halves of one word.
__device__ __forceinline__ unsigned join_halves(int a, int b) { return a & 0xffff | (unsigned)b << 16; }

__device__ __forceinline__ unsigned add_bytes(unsigned a, unsigned b) {
    return (a & 0x7f7f7f7f) + (b & 0x7f7f7f7f) ^ (a ^ b) & 0x80808080;
}

__device__ __forceinline__ unsigned saturate_u8(int a, int b, int c, int d) {
    unsigned word;
    asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, 0;" : "=r"(word) : "r"(c), "r"(d));
    asm("cvt.pack.sat.u8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
    return word;
}

// The nearest whole number to a small float, or 0 for a negative one or NaN.
__device__ __forceinline__ unsigned natural_of(float x) { return __float_as_uint(fmaxf(x, 0.0f) + 8388608.0f) - 0x4b000000u; }

__device__ __forceinline__ unsigned saturate_i8(int a, int b, int c, int d) {
    unsigned word;
    asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, 0;" : "=r"(word) : "r"(c), "r"(d));
    asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
    return word;
}

__device__ __forceinline__ int nearest_int(float x) { return __float2int_rn(x); }
__device__ __forceinline__ int nearest_int(double x) { return __double2int_rn(x); }

// The product is infinite or NaN, and is clamped to 1 or 0. That spares a comparison.
__device__ __forceinline__ int is_negative(float x) {
    asm("mul.rn.sat.f32 %0, %0, 0fFF800000;" : "+f"(x));
    return __float2int_rz(x);
}

// The sum of each byte of `bytes` times that of `weights`.
__device__ __forceinline__ unsigned weigh_bytes(unsigned bytes, unsigned weights) {
    unsigned total;
    asm("dp4a.u32.u32 %0, %1, %2, 0;" : "=r"(total) : "r"(bytes), "r"(weights));
    return total;
}

template <int BYTE = 0> __device__ __forceinline__ unsigned pack_bytes(int a, int b, int c, int d) {
    return pack_halves(__byte_perm(a, b, 0x40 + 0x11 * BYTE), __byte_perm(c, d, 0x40 + 0x11 * BYTE));
}

__device__ __forceinline__ unsigned pack_bf16(float a, float b) {
    unsigned both;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(a), "f"(b));
    return both;
}

__device__ __forceinline__ float round_bf16(float x) { return __int_as_float(pack_bf16(0.0f, x)); }

__device__ __forceinline__ int to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

__device__ __forceinline__ unsigned pack_f16(float a, float b) {
#if __CUDA_ARCH__ < 800
    return pack_halves(to_f16(a), to_f16(b));
#else
    unsigned both;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(a), "f"(b));
    return both;
#endif
}

__device__ __forceinline__ float from_f16(int bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
    return x;
}

__device__ __forceinline__ int pack_e4m3(float a, float b) {
    unsigned short both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(both) : "f"(a), "f"(b));
    return both;
}

__device__ __forceinline__ int pack_e5m2(float a, float b) {
    unsigned short both;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(both) : "f"(a), "f"(b));
    return both;
}

__device__ __forceinline__ float from_e4m3(int bits) {
    int halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)bits));
    return from_f16(halves);
}

__device__ __forceinline__ void widen_e4m3(float& a, float& b, int low, int high) {
    int halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)(low & 0xff | high << 8)));
    a = from_f16(halves), b = from_f16((unsigned)halves >> 16);
}

// Hides a comparison from NVRTC's optimizer, which makes `x < 0 ? x : 0` a minimum. That gives -0 for -0.
#define COMPARE(how, kind) \
    int holds; \
    asm("{ .reg .pred p; setp." how " p, %1, %2; selp.s32 %0, 1, 0, p; }" : "=r"(holds) : kind(a), kind(b)); \
    return holds;

__device__ __forceinline__ bool is_lt(float a, float b) { COMPARE("lt.f32", "f") }
__device__ __forceinline__ bool is_lt(double a, double b) { COMPARE("lt.f64", "d") }

__device__ __forceinline__ bool is_le(float a, float b) { COMPARE("le.f32", "f") }
__device__ __forceinline__ bool is_le(double a, double b) { COMPARE("le.f64", "d") }

__device__ __forceinline__ bool is_eq(float a, float b) { COMPARE("eq.f32", "f") }
__device__ __forceinline__ bool is_eq(double a, double b) { COMPARE("eq.f64", "d") }

__device__ __forceinline__ bool is_ne(float a, float b) { COMPARE("neu.f32", "f") }
__device__ __forceinline__ bool is_ne(double a, double b) { COMPARE("neu.f64", "d") }

__device__ __forceinline__ float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
__device__ __forceinline__ double minimum(double a, double b) { return a != a ? a : b != b ? b : fmin(a, b); }

__device__ __forceinline__ float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
__device__ __forceinline__ double maximum(double a, double b) { return a != a ? a : b != b ? b : fmax(a, b); }

__device__ __forceinline__ unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ __forceinline__ unsigned minimum_bf16x2(unsigned a, unsigned b) {
    asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ __forceinline__ unsigned maximum_bf16x2(unsigned a, unsigned b) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ __forceinline__ unsigned abs_bf16x2(unsigned a) {
    asm("abs.bf16x2 %0, %0;" : "+r"(a));
    return a;
}

__device__ __forceinline__ unsigned add_bf16x2(unsigned a, unsigned b) { return fma_bf16x2(a, 0x3f803f80, b); }

__device__ __forceinline__ unsigned sub_bf16x2(unsigned a, unsigned b) { return fma_bf16x2(b, 0xbf80bf80, a); }

__device__ __forceinline__ unsigned mul_bf16x2(unsigned a, unsigned b) { return fma_bf16x2(a, b, 0x80008000); }

__device__ __forceinline__ unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ __forceinline__ unsigned minimum_f16x2(unsigned a, unsigned b) {
    asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ __forceinline__ unsigned maximum_f16x2(unsigned a, unsigned b) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ __forceinline__ unsigned abs_f16x2(unsigned a) {
    asm("abs.f16x2 %0, %0;" : "+r"(a));
    return a;
}

__device__ __forceinline__ unsigned add_f16x2(unsigned a, unsigned b) { return fma_f16x2(a, 0x3c003c00, b); }

__device__ __forceinline__ unsigned sub_f16x2(unsigned a, unsigned b) { return fma_f16x2(b, 0xbc00bc00, a); }

__device__ __forceinline__ unsigned mul_f16x2(unsigned a, unsigned b) { return fma_f16x2(a, b, 0x80008000); }

// For a number far from the ends of the range, this is what `1 / x` compiles to.
__device__ __forceinline__ float reciprocal_of(float x) {
    float rough;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
    return fma(rough, -fma(x, rough, -1.0f), rough);
}
__device__ __forceinline__ double reciprocal_of(double x) { return 1 / x; }

// Away from the ends of the range, two FMAs make the product with the reciprocal exact.
template <class T> __device__ __forceinline__ T exact_quotient(T x, T by, T reciprocal) {
    const T rough = x * reciprocal;
    return fma(-fma(by, rough, -x), reciprocal, rough);
}

// For what runs only for extreme operands.
template <class Step> __device__ __noinline__ void out_of_line(int count, Step step) {
    #pragma unroll 1
    for (int n = 0; n < count; ++n) step(n);
}

// Loads from local memory unless `keeps` holds. An `if` would become a branch.
template <int N> __device__ __forceinline__ void load_unless(int keeps, float (&to)[N], const float* from) {
    FOR(n, N / 4) asm volatile("{ .reg .pred p; setp.eq.s32 p, %4, 0; @p ld.local.v4.f32 {%0, %1, %2, %3}, [%5]; }" : "+f"(to[4 * n]), "+f"(to[4 * n + 1]), "+f"(to[4 * n + 2]), "+f"(to[4 * n + 3]) : "r"(keeps), "l"(__cvta_generic_to_local(from + 4 * n)) : "memory");
}

// For a finite number from 2^-101 on, this is what `sqrtf` compiles to.
__device__ __forceinline__ float ordinary_root(float x) {
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    const float rough = x * inverse;
    return fma(fma(-rough, rough, x), inverse * 0.5f, rough);
}

// Leaves in each thread the combination of those of its warp whose indices differ from its own only
// in the bits of AMONG.
template <int THREADS, int AMONG, class T, int N, class Op>
__device__ __forceinline__ void combine_lanes(T (&values)[N], Op op) {
    constexpr unsigned ACTIVE = THREADS < 32 ? (1u << THREADS % 32) - 1 : ~0u;
    FOR(n, N) FOR(bit, 5) {
        if (AMONG >> bit & 1) values[n] = op(values[n], __shfl_xor_sync(ACTIVE, values[n], 1 << bit));
    }
}

// Puts N such results in shared memory: one for each warp if its lanes all have the same.
template <int THREADS, int AMONG, int N, class T> __device__ __forceinline__ void offer(const T* values, long long* shared) {
    constexpr int LANES = (AMONG & 31) == 31 ? 1 : 32;
    FOR(n, N) if ((threadIdx.x & 31) < LANES) ((T*)shared)[(n * THREADS / 32 + threadIdx.x / 32) * LANES + threadIdx.x % LANES] = values[n];
}

// After a barrier, combines what the warps have offered.
template <int THREADS, int AMONG, int N, class T, class Op>
__device__ __forceinline__ void combine_warps(T* values, const long long* shared, Op op) {
    constexpr int LANES = (AMONG & 31) == 31 ? 1 : 32;
    const T* slots = (const T*)shared + threadIdx.x % LANES;
    const int first = threadIdx.x / 32 & ~(AMONG / 32);
    // SHARE lanes divide the other warps' results among them, if both are runs of bits.
    constexpr int LANE = AMONG & -AMONG, WARP = AMONG / 32 & -(AMONG / 32);
    constexpr int PEERS = AMONG % 32 / LANE + 1, OTHERS = AMONG / 32 / WARP + 1;
    constexpr bool RUNS = (PEERS & PEERS - 1) == 0 && (OTHERS & OTHERS - 1) == 0;
    constexpr int SHARE = !RUNS || (LANES == 1 && OTHERS <= 8) ? 1 : PEERS < OTHERS ? PEERS : OTHERS;
    FOR(n, N) {
        FOR(other, OTHERS) {
            if (other % SHARE != 0 || other * WARP & ~(AMONG / 32)) continue;
            const T theirs = slots[(n * THREADS / 32 + first + (other + (int)threadIdx.x / LANE % SHARE) * WARP) * LANES];
            values[n] = other == 0 ? theirs : op(values[n], theirs);
        }
        FOR(bit, 5) if (1 << bit < SHARE) values[n] = op(values[n], __shfl_xor_sync(~0u, values[n], LANE << bit));
    }
}

// Says that this thread has no more to read from the other blocks of its cluster.
__device__ __forceinline__ void release_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Waits until every thread of the cluster has arrived.
__device__ __forceinline__ void await_cluster() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

// After this, each block of a cluster sees what the others have written.
__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    await_cluster();
}

// Sets `results[1]` to the combination of every block's `results[0]`.
template <int THREADS, class T, int N, class Op>
__device__ __forceinline__ void combine_blocks(T (&results)[2][N], unsigned blocks, Op op) {
    FOR(turn, (N - 1) / THREADS + 1) if (const int n = turn * THREADS + threadIdx.x; n < N) {
        T theirs[8];
        FOR(block, 8) {
            const T* place;
            asm volatile("mapa.u64 %0, %1, %2;" : "=l"(place) : "l"(results[0] + n), "r"(min(block + 0u, blocks - 1)));
            theirs[block] = *place;
        }
        FOR(block, 7) if (block + 1 < blocks) theirs[0] = op(theirs[0], theirs[block + 1]);
        results[1][n] = theirs[0];
    }
}

// An element of each of two threads whose indices differ in the bit MASK. If IN_ORDER, that of
// the lower thread is first.
template <int THREADS, int MASK, bool IN_ORDER, class T, int N>
__device__ __forceinline__ void pair_up(T (&pair)[2][N], const T* own) {
    constexpr unsigned ACTIVE = THREADS < 32 ? (1u << THREADS % 32) - 1 : ~0u;
    const bool swaps = IN_ORDER && threadIdx.x & MASK;
    FOR(n, N) {
        const T theirs = __shfl_xor_sync(ACTIVE, own[n], MASK);
        pair[0][n] = swaps ? theirs : own[n];
        pair[1][n] = swaps ? own[n] : theirs;
    }
}

// Rows of a product: each one's row of the left factor, the row of a stage that it goes to, where
// in that it starts, and the length of that.
template <int N> struct Slots { const char* factor[N]; int row[N], along[N], length[N]; };

// Adds 16 terms to each of 16 by 8 sums, which the threads of a warp hold between them.
template <bool BF16> __device__ __forceinline__ void add_terms(float* d, const unsigned* a, unsigned b0, unsigned b1) {
    if constexpr (BF16) asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Column `c` of instruction `j` stands for column `c * EACH + j` of the product, so that a thread
// loads and stores neighbours. LEFT and RIGHT are the factors' alignments, and PIECE that of the stage's rows.
// Unless those hold WHOLE rows of the product, some pieces lie outside them.
template <bool BF16, int DEPTH, int COLUMNS, int LEFT, int RIGHT, int PIECE, bool WHOLE, int BIT, int N>
__device__ __forceinline__ void multiply(char* stage, const Slots<N>& slots, const char* right, long long step) {
    constexpr int EACH = COLUMNS / 8, WIDE = (2 * EACH | RIGHT) & -(2 * EACH | RIGHT);
    const int quarter = threadIdx.x % 4, column = threadIdx.x % 32 / 4;
    float sums[N / 2][EACH][4] = {};
    FOR(k, DEPTH / 16) {
        unsigned a[N / 2][4];
        FOR(n, N) FOR(half, 2) a[n / 2][n % 2 + 2 * half] = load_run<4, (LEFT < 4 ? LEFT : 4)>(slots.factor[n], 32 * k + 16 * half + 4 * quarter).word[0];
        Words<EACH / 2, 4> b[4];
        FOR(n, 4) b[n] = load_run<2 * EACH, WIDE>(right + (16 * k + n / 2 * 8 + n % 2 + 2 * quarter) * step + 2 * EACH * column, 0);
        FOR(j, EACH) {
            const unsigned picks = j % 2 ? 0x7632 : 0x5410;
            const unsigned low = __byte_perm(b[0].word[j / 2], b[1].word[j / 2], picks), high = __byte_perm(b[2].word[j / 2], b[3].word[j / 2], picks);
            FOR(tile, N / 2) add_terms<BF16>(sums[tile][j], a[tile], low, high);
        }
    }
    FOR(n, N) {
        unsigned words[EACH];
        FOR(w, EACH) {
            const int sum = n % 2 * 2 + 2 * w / EACH;
            const float low = sums[n / 2][2 * w % EACH][sum], high = sums[n / 2][2 * w % EACH + 1][sum];
            if constexpr (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[w]) : "f"(high), "f"(low));
            else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[w]) : "f"(high), "f"(low));
        }
        FOR(p, 4 * EACH / PIECE) {
            const int along = slots.along[n] + 4 * EACH * quarter + p * PIECE;
            Words<(PIECE + 3) / 4, 4> piece;
            FOR(w, (PIECE + 3) / 4) piece.word[w] = words[p * PIECE / 4 + w] >> p * PIECE % 4 * 8;
            if (WHOLE ? slots.length[n] > 0 : (unsigned)along < (unsigned)slots.length[n]) store_run<PIECE, PIECE, BIT>(stage, slots.row[n] + along, piece);
        }
    }
}
