// CUDA's built-in functions, and the PTX instructions that kernels name, as NVIDIA documents them.
#include "threads.hpp"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static __attribute__((section("shared")))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
#define __cvta_generic_to_local

// The linker defines these, if there is such a section.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared[], __stop_shared[];

template <class... T> void call(void (*kernel)(T...), void** parameters) {
    shared_start = __start_shared, shared_end = __stop_shared;
    struct InOrder { InOrder(void (*kernel)(T...), T... values) { kernel(values...); } };
    InOrder{kernel, *(T*)*parameters++...};
}

template <class T> T __shfl_xor_sync(unsigned active, T value, int lanes) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = exchange(active, bits, threadIdx.x ^ lanes);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> T __shfl_sync(unsigned active, T value, int lane) {
    return __shfl_xor_sync(active, value, (threadIdx.x ^ lane) % 32);
}

inline void __assertfail(const char* message, ...) { failed_check = message; }

#define LIBRARY(name) extern "C" double name(double); extern "C" float name##f(float);
LIBRARY(fabs) LIBRARY(rint) LIBRARY(floor) LIBRARY(ceil) LIBRARY(trunc) LIBRARY(sqrt)
LIBRARY(exp) LIBRARY(exp2) LIBRARY(log) LIBRARY(log2) LIBRARY(tanh) LIBRARY(erf) LIBRARY(sin) LIBRARY(cos)
LIBRARY(log1p) LIBRARY(expm1)
extern "C" double pow(double, double);
extern "C" float powf(float, float);
#define __sinf sinf
#define __cosf cosf
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
extern "C" double fmod(double, double);
extern "C" float fmodf(float, float);
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

// These pass over NaN, and put +0 above -0.
template <class T> T greater(T a, T b) { return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b; }
template <class T> T lesser(T a, T b) { return -greater(-a, -b); }
#define fmax greater<double>
#define fmin lesser<double>
#define fmaxf greater<float>
#define fminf lesser<float>

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __float_as_int(x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }

inline long long __double2ll_rz(double x) { return x >= 0x1p63 ? ~0ull >> 1 : x > -0x1p63 ? (long long)x : 1ull << 63; }
inline long long __float2ll_rz(float x) { return __double2ll_rz(x); }
inline int __double2int_rz(double x) { return min(max(__double2ll_rz(x), -0x80000000LL), 0x7fffffffLL); }
inline int __double2int_rn(double x) { return __double2int_rz(rint(x)); }
inline int __float2int_rz(float x) { return x == x ? __double2int_rz(x) : 0; }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned word = 0;
    for (int n = 0; n < 4; ++n) word |= (((unsigned long long)high << 32 | low) >> (picks >> 4 * n & 7) * 8 & 0xff) << 8 * n;
    return word;
}

// A float with E exponent bits and M mantissa bits, whose largest finite code is LARGEST.
template <int E, int M, unsigned LARGEST> struct Format {
    static constexpr unsigned SIGN = 1 << (E + M), NOT_A_NUMBER = SIGN - 1;
    static constexpr int LEAST_EXPONENT = 2 - (1 << (E - 1));

    static double decode(unsigned bits) {
        const unsigned size = bits % SIGN, field = max(size >> M, 1u) - 1;
        double x = __builtin_ldexp(size - (field << M), field + LEAST_EXPONENT - M);
        if (size > LARGEST) x = size % (1 << M) ? __builtin_nan("") : __builtin_inf();
        return bits & SIGN ? -x : x;
    }

    static unsigned encode(double x, bool saturates = false) {
        if (x != x) return NOT_A_NUMBER;
        const double size = min(fabs(x), 0x1p200);
        const int exponent = max(__builtin_ilogb(size), LEAST_EXPONENT);
        const unsigned code = ((exponent - LEAST_EXPONENT) << M) + rint(__builtin_ldexp(size, M - exponent));
        return min(code, LARGEST + !saturates) | (__builtin_signbit(x) ? SIGN : 0);
    }

    static unsigned pack(double high, double low, bool saturates = false) {
        return encode(high, saturates) << (E + M + 1) | encode(low, saturates);
    }

    template <class... W> static unsigned in_pairs(auto op, W... words) {
        return pack(op(decode(words >> 16)...), op(decode(words & 0xffff)...));
    }
};

// Each is named as its instruction, with `_` for `.`, and takes its operands in the same order.
namespace ptx {

using BF16 = Format<8, 7, 0x7f7f>;
using F16 = Format<5, 10, 0x7bff>;
using E4M3 = Format<4, 3, 0x7e>;
using E5M2 = Format<5, 2, 0x7b>;

inline double highest(double a, double b) { return a != a || b != b ? a + b : greater(a, b); }
inline double lowest(double a, double b) { return -highest(-a, -b); }

// A wait is taken to last until the others wait too, which is longer than until they arrive.
inline void barrier_cluster_arrive() { arrive_at_cluster(); }
inline void barrier_cluster_arrive_relaxed() { arrive_at_cluster(); }
inline void barrier_cluster_wait() { wait_for_cluster(); }
template <class T> void mapa_u64(const T*& d, const T* place, unsigned rank) { d = (const T*)in_block(place, rank); }

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

template <class... W> void load(const unsigned* from, W&... words) {
    struct __align__(4 * sizeof...(W)) Run { unsigned word[sizeof...(W)]; };
    const Run run = *(const Run*)from;
    int n = 0;
    ((words = run.word[n++]), ...);
}
inline void ld_global_cs_u32(unsigned& a, const unsigned* from) { load(from, a); }
inline void ld_global_cs_v2_u32(unsigned& a, unsigned& b, const unsigned* from) { load(from, a, b); }
inline void ld_global_cs_v4_u32(unsigned& a, unsigned& b, unsigned& c, unsigned& d, const unsigned* from) { load(from, a, b, c, d); }

inline void ld_local_v4_f32(float& a, float& b, float& c, float& d, const float* from) { a = from[0], b = from[1], c = from[2], d = from[3]; }

inline void dp4a_u32_u32(unsigned& d, unsigned a, unsigned b, unsigned c) {
    for (int n = 0; n < 32; n += 8) c += (a >> n & 0xff) * (b >> n & 0xff);
    d = c;
}

inline unsigned byte_within(int x, int lo, int hi) { return min(max(x, lo), hi) & 0xff; }
inline void cvt_pack_sat_u8_s32_b32(unsigned& d, int a, int b, unsigned c) { d = c << 16 | byte_within(a, 0, 255) << 8 | byte_within(b, 0, 255); }
inline void cvt_pack_sat_s8_s32_b32(unsigned& d, int a, int b, unsigned c) { d = c << 16 | byte_within(a, -128, 127) << 8 | byte_within(b, -128, 127); }

inline void cvt_rn_f16_f32(unsigned short& d, float a) { d = F16::encode(a); }
inline void cvt_f32_f16(float& d, unsigned short a) { d = F16::decode(a); }
inline void cvt_rn_satfinite_e4m3x2_f32(unsigned short& d, float a, float b) { d = E4M3::pack(a, b, true); }
inline void cvt_rn_satfinite_e5m2x2_f32(unsigned short& d, float a, float b) { d = E5M2::pack(a, b, true); }
inline void cvt_rn_f16x2_e4m3x2(int& d, unsigned short a) { d = F16::pack(E4M3::decode(a >> 8), E4M3::decode(a & 0xff)); }

inline void mul_rn_sat_f32(float& d, float a, float b) { d = a * b > 0 ? min(a * b, 1.0f) : 0; }
inline void min_NaN_f32(float& d, float a, float b) { d = lowest(a, b); }
inline void max_NaN_f32(float& d, float a, float b) { d = highest(a, b); }
// The hardware's is within a unit in the last place.
inline void rsqrt_approx_ftz_f32(float& d, float a) { d = 1 / sqrt(a); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = 1 / a; }

// The hardware keeps fewer bits of a sum, so only tests whose sums are exact may use this.
template <class F> void mma(float* const (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    double sums[4] = {*d[0], *d[1], *d[2], *d[3]};
    const auto both = [](unsigned low, unsigned high, int lane) { return __shfl_sync(~0u, (unsigned long long)high << 32 | low, lane); };
    for (int quarter = 0, row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2; quarter < 4; ++quarter) {
        const unsigned long long rows[2] = {both(a[0], a[2], 4 * row + quarter), both(a[1], a[3], 4 * row + quarter)};
        const unsigned long long columns[2] = {both(b[0], b[1], 4 * column + quarter), both(b[0], b[1], 4 * column + 4 + quarter)};
        for (int n = 0; n < 4; ++n)
            for (int k = 0; k < 64; k += 16) sums[n] += F::decode(rows[n / 2] >> k & 0xffff) * F::decode(columns[n % 2] >> k & 0xffff);
    }
    for (int n = 0; n < 4; ++n) *d[n] = sums[n];
}

#define PAIRS(name, F) \
    template <class... C> void mma_sync_aligned_m16n8k16_row_col_f32_##name##_##name##_f32(float& d0, float& d1, float& d2, float& d3, \
        unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1, C...) { mma<F>({&d0, &d1, &d2, &d3}, {a0, a1, a2, a3}, {b0, b1}); } \
    inline void cvt_rn_##name##x2_f32(unsigned& d, float a, float b) { d = F::pack(a, b); } \
    inline void fma_rn_##name##x2(unsigned& d, unsigned a, unsigned b, unsigned c) { d = F::in_pairs(__builtin_fma, a, b, c); } \
    inline void min_NaN_##name##x2(unsigned& d, unsigned a, unsigned b) { d = F::in_pairs(lowest, a, b); } \
    inline void max_NaN_##name##x2(unsigned& d, unsigned a, unsigned b) { d = F::in_pairs(highest, a, b); } \
    inline void abs_##name##x2(unsigned& d, unsigned a) { d = a & 0x7fff7fff; }
PAIRS(bf16, BF16)
PAIRS(f16, F16)

inline bool setp(const char* how, double a, double b) {
    return how[0] == 'n' ? a != b : how[0] == 'e' ? a == b : how[1] == 'e' ? a <= b : a < b;
}

}  // namespace ptx
