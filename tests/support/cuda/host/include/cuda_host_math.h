// CUDA's mathematical functions and intrinsics. Those that the C library lacks are in functions.cpp.
#pragma once

#define SIM_MATH(name, parameters, arguments)                                    \
    extern "C" double name parameters(double); extern "C" float name##f parameters(float); \
    SIM_INLINE float name parameters(float) { return name##f arguments; }
#define SIM_ONE(T) (T x)
#define SIM_TWO(T) (T x, T y)
#define SIM_THREE(T) (T x, T y, T z)
#define SIM_FOUR(T) (T x, T y, T z, T w)
#define F(name) SIM_MATH(name, SIM_ONE, (x))
F(acos) F(acosh) F(asin) F(asinh) F(atan) F(atanh) F(cbrt) F(ceil) F(cos) F(cosh) F(cospi) F(cyl_bessel_i0)
F(cyl_bessel_i1) F(erf) F(erfc) F(erfcinv) F(erfcx) F(erfinv) F(exp) F(exp10) F(exp2) F(expm1) F(fabs) F(floor) F(j0)
F(j1) F(lgamma) F(log) F(log10) F(log1p) F(log2) F(logb) F(nearbyint) F(normcdf) F(normcdfinv) F(rcbrt) F(rint)
F(round) F(rsqrt) F(sin) F(sinh) F(sinpi) F(sqrt) F(tan) F(tanh) F(tgamma) F(trunc) F(y0) F(y1)
#undef F
#define F(name) SIM_MATH(name, SIM_TWO, (x, y))
F(atan2) F(copysign) F(fdim) F(fmax) F(fmin) F(fmod) F(hypot) F(nextafter) F(pow) F(remainder) F(rhypot)
#undef F
SIM_MATH(fma, SIM_THREE, (x, y, z)) SIM_MATH(norm3d, SIM_THREE, (x, y, z)) SIM_MATH(rnorm3d, SIM_THREE, (x, y, z))
SIM_MATH(norm4d, SIM_FOUR, (x, y, z, w)) SIM_MATH(rnorm4d, SIM_FOUR, (x, y, z, w))

#define SIM_FLOAT(T, letter, f)                                                                       \
    SIM_INLINE bool isnan(T x) { return x != x; }                                                     \
    SIM_INLINE bool isinf(T x) { return __builtin_isinf(x); }                                         \
    SIM_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }                                   \
    SIM_INLINE bool signbit(T x) { return __builtin_signbit(x); }                                     \
    SIM_INLINE T abs(T x) { return fabs##f(x); }                                                      \
    SIM_INLINE T min(T x, T y) { return fmin##f(x, y); }                                              \
    SIM_INLINE T max(T x, T y) { return fmax##f(x, y); }                                              \
    SIM_INLINE T fdivide##f(T x, T y) { return x / y; }                                               \
    SIM_INLINE T __##letter##add_rn(T x, T y) { return x + y; }                                       \
    SIM_INLINE T __##letter##sub_rn(T x, T y) { return x - y; }                                       \
    SIM_INLINE T __##letter##mul_rn(T x, T y) { return x * y; }                                       \
    SIM_INLINE T __##letter##div_rn(T x, T y) { return x / y; }                                       \
    SIM_INLINE T __##letter##rcp_rn(T x) { return 1 / x; }                                            \
    SIM_INLINE T __##letter##sqrt_rn(T x) { return sqrt##f(x); }                                      \
    SIM_INLINE T __fma##f##_rn(T x, T y, T z) { return fma##f(x, y, z); }
SIM_FLOAT(float, f, f) SIM_FLOAT(double, d, )
SIM_INLINE float __expf(float x) { return expf(x); }
SIM_INLINE float __logf(float x) { return logf(x); }
SIM_INLINE float __fdividef(float x, float y) { return x / y; }

#define SIM_INTEGER(T)                                        \
    SIM_INLINE T min(T x, T y) { return x < y ? x : y; }      \
    SIM_INLINE T max(T x, T y) { return x > y ? x : y; }
SIM_INTEGER(int) SIM_INTEGER(unsigned) SIM_INTEGER(long long) SIM_INTEGER(unsigned long long)
SIM_INLINE int abs(int x) { return x < 0 ? -x : x; }
SIM_INLINE long long abs(long long x) { return x < 0 ? -x : x; }
SIM_INLINE long long llabs(long long x) { return abs(x); }
SIM_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
SIM_INLINE int __ffs(int x) { return __builtin_ffs(x); }
SIM_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
SIM_INLINE unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }

#define SIM_BITS(name, To, From) SIM_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
SIM_BITS(__int_as_float, float, int) SIM_BITS(__float_as_int, int, float)
SIM_BITS(__uint_as_float, float, unsigned) SIM_BITS(__float_as_uint, unsigned, float)
SIM_BITS(__longlong_as_double, double, long long) SIM_BITS(__double_as_longlong, long long, double)

// These saturate. NaN gives 0 from float to 32 bits, and otherwise only the top bit.
#define SIM_TO_INTEGER(name, To, From, low, high, rounded)                                             \
    SIM_INLINE To name(From x) {                                                                       \
        if (x != x) return sizeof(To) + sizeof(From) == 8 ? 0 : (To)(1ull << (8 * sizeof(To) - 1));    \
        x = rounded(x);                                                                                \
        return x <= From(low) ? low : x >= From(high) ? high : (To)x;                                  \
    }
#define SIM_ROUNDINGS(name, ...)                                                                 \
    SIM_TO_INTEGER(name##_rz, __VA_ARGS__, trunc) SIM_TO_INTEGER(name##_rn, __VA_ARGS__, rint)   \
    SIM_TO_INTEGER(name##_rd, __VA_ARGS__, floor) SIM_TO_INTEGER(name##_ru, __VA_ARGS__, ceil)
#define SIM_CONVERSIONS(T)                                                                \
    SIM_ROUNDINGS(__##T##2int, int, T, -__INT_MAX__ - 1, __INT_MAX__)                     \
    SIM_ROUNDINGS(__##T##2uint, unsigned, T, 0, ~0u)                                      \
    SIM_ROUNDINGS(__##T##2ll, long long, T, -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__)    \
    SIM_INLINE T __int2##T##_rn(int x) { return x; }                                      \
    SIM_INLINE T __ll2##T##_rn(long long x) { return x; }
SIM_CONVERSIONS(float) SIM_CONVERSIONS(double)
SIM_INLINE float __double2float_rn(double x) { return x; }
SIM_INLINE float __double2float_rz(double x) { return fabs(double(float(x))) > fabs(x) ? nextafterf(x, 0) : float(x); }
SIM_INLINE float __ll2float_rz(long long x) {
    return __builtin_fabsl(float(x)) > __builtin_fabsl(x) ? nextafterf(x, 0) : float(x);
}
