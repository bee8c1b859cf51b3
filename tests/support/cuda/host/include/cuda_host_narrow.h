// What cuda_fp16.h and cuda_bf16.h have in common.
#pragma once

#define SIM_NARROW_OPERATOR(T, op, name)                                                            \
    SIM_INLINE T operator op(T x, T y) { return double(float(x)) op double(float(y)); }             \
    SIM_INLINE T& operator op##=(T& x, T y) { return x = x op y; }                                  \
    SIM_INLINE T name(T x, T y) { return x op y; }

#define SIM_NARROW(T, name, digits)                                                                 \
    struct T {                                                                                      \
        static constexpr int fraction = digits;                                                     \
        unsigned short bits;                                                                        \
        T() = default;                                                                              \
        template <class From, class = decltype(sim_narrow(+From(), 0))>                             \
        SIM_INLINE T(From x) : bits(sim_narrow(x, fraction)) {}                                     \
        SIM_INLINE operator float() const { return sim_widen(bits, fraction); }                     \
    };                                                                                              \
    struct alignas(4) T##2 { T x, y; };                                                             \
    SIM_INLINE float __##name##2float(T x) { return x; }                                            \
    SIM_INLINE T __float2##name(float x) { return x; }                                              \
    SIM_INLINE T __float2##name##_rn(float x) { return x; }                                         \
    SIM_INLINE T __double2##name(double x) { return x; }                                            \
    SIM_INLINE T __int2##name##_rn(int x) { return x; }                                             \
    SIM_INLINE T __ll2##name##_rn(long long x) { return x; }                                        \
    SIM_INLINE unsigned short __##name##_as_ushort(T x) { return x.bits; }                          \
    SIM_INLINE short __##name##_as_short(T x) { return x.bits; }                                    \
    SIM_INLINE T __ushort_as_##name(unsigned short bits) { T x; x.bits = bits; return x; }          \
    SIM_INLINE T __short_as_##name(short bits) { return __ushort_as_##name(bits); }                 \
    SIM_INLINE T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                      \
    SIM_INLINE T##2 __halves2##name##2(T x, T y) { return {x, y}; }                                 \
    SIM_INLINE float2 __##name##22float2(T##2 pair) { return {pair.x, pair.y}; }                    \
    SIM_INLINE float __low2float(T##2 pair) { return pair.x; }                                      \
    SIM_INLINE float __high2float(T##2 pair) { return pair.y; }                                     \
    SIM_NARROW_OPERATOR(T, +, __hadd) SIM_NARROW_OPERATOR(T, -, __hsub)                             \
    SIM_NARROW_OPERATOR(T, *, __hmul) SIM_NARROW_OPERATOR(T, /, __hdiv)                             \
    SIM_INLINE T operator-(T x) { return -float(x); }                                               \
    SIM_INLINE T __hneg(T x) { return -x; }                                                         \
    SIM_INLINE T __habs(T x) { return fabsf(x); }                                                   \
    SIM_INLINE bool __hisnan(T x) { return isnan(float(x)); }                                       \
    SIM_SHUFFLES(T) SIM_ATOMIC(atomicAdd, T, old + value)
