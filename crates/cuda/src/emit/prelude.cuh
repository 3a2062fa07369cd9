// Each paragraph defines one name, and a kernel gets those that it uses. One may use those above it.

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)

template <int N, int ALIGN> struct __align__(ALIGN) Words { unsigned word[N]; };

__device__ __forceinline__ int byte_of(const unsigned* words, int n) { return words[n / 4] >> n % 4 * 8 & 0xff; }

__device__ __forceinline__ int half_of(const unsigned* words, int n) { return words[n / 2] >> n % 2 * 16 & 0xffff; }

__device__ __forceinline__ long long long_of(const unsigned* words, int n) {
    return words[2 * n] | (unsigned long long)words[2 * n + 1] << 32;
}

__device__ __forceinline__ unsigned pack_halves(int a, int b) { return __byte_perm(a, b, 0x5410); }

__device__ __forceinline__ unsigned pack_bytes(int a, int b, int c, int d) {
    return pack_halves(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40));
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

// Out of line, since it runs only for extreme operands.
template <class T> __device__ __noinline__ void divide_all(T* values, int count, T by) {
    #pragma unroll 1
    for (int n = 0; n < count; ++n) values[n] /= by;
}

// Leaves in each thread the combination of those whose indices differ from its own only in the
// bits of AMONG: by shuffles within a warp, and through shared memory between warps.
template <int THREADS, int AMONG, class T, int N, class Op>
__device__ __forceinline__ void combine_threads(T (&values)[N], long long* shared, Op op) {
    constexpr unsigned ACTIVE = THREADS < 32 ? (1u << THREADS % 32) - 1 : ~0u;
    FOR(n, N) FOR(bit, 5) {
        if (AMONG >> bit & 1) values[n] = op(values[n], __shfl_xor_sync(ACTIVE, values[n], 1 << bit));
    }
    if constexpr (AMONG >= 32) {
        constexpr int LANES = (AMONG & 31) == 31 ? 1 : 32, WARPS = THREADS / 32;
        constexpr int ROOM = 16384 / (WARPS * LANES * sizeof(T)), BATCH = N < ROOM ? N : ROOM;
        T* slots = (T*)shared + threadIdx.x % LANES;
        const int warp = threadIdx.x / 32, first = warp & ~(AMONG / 32);
        // SHARE lanes divide the other warps' results among them, if both are runs of bits.
        constexpr int LANE = AMONG & -AMONG, WARP = AMONG / 32 & -(AMONG / 32);
        constexpr int PEERS = AMONG % 32 / LANE + 1, OTHERS = AMONG / 32 / WARP + 1;
        constexpr bool RUNS = (PEERS & PEERS - 1) == 0 && (OTHERS & OTHERS - 1) == 0;
        constexpr int SHARE = !RUNS || (LANES == 1 && OTHERS <= 8) ? 1 : PEERS < OTHERS ? PEERS : OTHERS;
        FOR(batch, (N + BATCH - 1) / BATCH) {
            __syncthreads();
            FOR(n, BATCH) {
                if (batch * BATCH + n < N && (threadIdx.x & 31) < LANES) slots[(n * WARPS + warp) * LANES] = values[batch * BATCH + n];
            }
            __syncthreads();
            FOR(n, BATCH) if (batch * BATCH + n < N) {
                T& total = values[batch * BATCH + n];
                FOR(other, OTHERS) {
                    if (other % SHARE != 0 || other * WARP & ~(AMONG / 32)) continue;
                    const T theirs = slots[(n * WARPS + first + (other + threadIdx.x / LANE % SHARE) * WARP) * LANES];
                    total = other == 0 ? theirs : op(total, theirs);
                }
                FOR(bit, 5) if (1 << bit < SHARE) total = op(total, __shfl_xor_sync(ACTIVE, total, LANE << bit));
            }
        }
    }
}
