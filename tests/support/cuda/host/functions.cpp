// The functions of CUDA's library that C's lacks, in long double, and the 16-bit float conversions.
#include <math.h>
#include <string.h>

#include "hooks.h"

namespace {

typedef long double Real;
constexpr Real PI = M_PIl, ROOT_TWO = M_SQRT2l;

Real sine_pi(Real x) {
    Real r = remainderl(x, 2);
    if (fabsl(r) > 0.5) r = copysignl(1, r) - r;
    return r == 0 ? copysignl(0, x) : sinl(PI * r);
}

Real bessel_i(int order, Real x) {
    if (fabsl(x) > 800) return order ? x * INFINITY : INFINITY;
    Real term = order ? x / 2 : 1, sum = term;
    for (int k = 1; fabsl(term) > 1e-21L * fabsl(sum); k++) sum += term *= x * x / (4 * k * (k + order));
    return sum;
}

Real scaled_erfc(Real x) {
    if (x < 50) return expl(x * x) * erfcl(x);
    Real term = 1, sum = 1;
    for (int k = 1; k < 10; k++) sum += term *= -(2 * k - 1) / (2 * x * x);
    return sum / (x * sqrtl(PI));
}

Real inverse_erfc(Real y);

Real inverse_erf(Real y) {
    if (!(fabsl(y) <= 0.5)) return copysignl(inverse_erfc(1 - fabsl(y)), y);
    Real x = y;
    for (int i = 0; i < 8 && y != 0; i++) x -= (erfl(x) - y) * expl(x * x) * sqrtl(PI) / 2;
    return x;
}

Real inverse_erfc(Real y) {
    if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
    if (y >= 0.5) return y <= 1.5 ? inverse_erf(1 - y) : -inverse_erfc(2 - y);
    Real x = sqrtl(-logl(y));
    for (int i = 0; i < 10; i++) x += logl(erfcl(x) / y) * scaled_erfc(x) * sqrtl(PI) / 2;  // Newton, on the logarithm
    return x;
}

Real norm(Real x, Real y, Real z = 0, Real w = 0) { return hypotl(hypotl(x, y), hypotl(z, w)); }

}  // namespace

#define ONE(T) T x
#define TWO(T) T x, T y
#define THREE(T) T x, T y, T z
#define FOUR(T) T x, T y, T z, T w
// Under asm names, as a newer C library declares some of these itself.
#define VARIANT(T, name, parameters, value) \
    T cuda_##name(parameters(T)) asm(#name); \
    T cuda_##name(parameters(T)) { return value; }
#define DEFINE(name, ...) VARIANT(double, name, __VA_ARGS__) VARIANT(float, name##f, __VA_ARGS__)

DEFINE(sinpi, ONE, sine_pi(x))
DEFINE(cospi, ONE, sine_pi(0.5L - fabsl(remainderl(x, 2))))
DEFINE(cyl_bessel_i0, ONE, x != x ? x : bessel_i(0, x))
DEFINE(cyl_bessel_i1, ONE, bessel_i(1, x))
DEFINE(erfcx, ONE, scaled_erfc(x))
DEFINE(erfinv, ONE, inverse_erf(x))
DEFINE(erfcinv, ONE, inverse_erfc(x))
DEFINE(normcdf, ONE, erfcl(-x / ROOT_TWO) / 2)
DEFINE(normcdfinv, ONE, 0 - ROOT_TWO * inverse_erfc(2.0L * x))
DEFINE(rsqrt, ONE, 1 / sqrtl(x))
DEFINE(rcbrt, ONE, 1 / cbrtl(x))
DEFINE(rhypot, TWO, 1 / norm(x, y))
DEFINE(norm3d, THREE, norm(x, y, z))
DEFINE(rnorm3d, THREE, 1 / norm(x, y, z))
DEFINE(norm4d, FOUR, norm(x, y, z, w))
DEFINE(rnorm4d, FOUR, 1 / norm(x, y, z, w))

unsigned short sim_narrow(long double x, int fraction) {
    if (x != x) return 0x7fff;
    int sign = signbit(x) ? 0x8000 : 0, bias = (1 << (14 - fraction)) - 1, infinity = (2 * bias + 1) << fraction;
    if (x == 0) return sign;
    int exponent = ilogbl(x);
    if (exponent > bias) return sign | infinity;
    if (exponent < 1 - bias) exponent = 1 - bias;
    // The leading one, and a carry out of the rounding, add themselves to the exponent.
    return sign | (((exponent + bias - 1) << fraction) + lrintl(scalbnl(fabsl(x), fraction - exponent)));
}

float sim_widen(unsigned short bits, int fraction) {
    if (fraction == 7) return __builtin_bit_cast(float, unsigned(bits) << 16);
    unsigned exponent = bits >> 10 & 31, rest = bits & 1023;
    unsigned wide = (exponent == 31 ? 255 : exponent + 112) << 23 | rest << 13;
    float size = exponent ? __builtin_bit_cast(float, wide) : rest * 0x1p-24f;
    return bits >> 15 ? -size : size;
}
