"""The C functions that a module may need, for what tcdsl defines and C leaves undefined or to the compiler.

definitions("mul(x, y)")   ->   the text of `mul`, after that of any helper that it calls
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from tcdsl.codegen.cuda.ptx import INLINE, PTX_HELPERS
from tcdsl.ir.threefry import KEY_PARITY, ROTATIONS, ROUNDS

_F = INLINE
_T = f"template <typename T> {_F}"


def _arithmetic(name: str, op: str) -> str:
    wide = "(unsigned long long)"
    return f"""// Integers wrap, and floats round: no compiler may fuse this with another operation.
{_F} float {name}(float a, float b) {{ return __f{name}_rn(a, b); }}
{_F} double {name}(double a, double b) {{ return __d{name}_rn(a, b); }}
{_T} T {name}(T a, T b) {{ return (T)({wide}a {op} {wide}b); }}"""


def _both_floats(text: str) -> str:
    """`text` for float and for double. In it, `real` is the type and `$` the suffix of its math functions."""
    return "\n".join(text.replace("real", type).replace("$", end) for type, end in (("float", "f"), ("double", "")))


HELPERS: Mapping[str, str] = {
    "Pack": """template <typename T, int N, int = sizeof(T)> struct alignas(sizeof(T) * N) Pack { T at[N]; };
// Without the words, the compiler takes 16-bit lanes apart and together again whenever they move.
template <typename T, int N> struct alignas(2 * N) Pack<T, N, 2> { union { T at[N]; unsigned words[N / 2]; }; };""",
    "add": _arithmetic("add", "+"),
    "sub": _arithmetic("sub", "-"),
    "mul": _arithmetic("mul", "*"),
    "floor_div": f"""{_T} T floor_div(T a, T b) {{
  if (b == 0 || (b < 0 && b == (T)-1)) return mul(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}}""",
    "floor_mod": f"{_T} T floor_mod(T a, T b) {{ return b == 0 ? b : sub(a, mul(floor_div(a, b), b)); }}",
    "float_mod": _both_floats(f"""{_F} real float_mod(real a, real b) {{
  const real rest = fmod$(a, b);
  return rest == 0 ? copysign$((real)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}}"""),
    "shift_left": f"""{_T} T shift_left(T x, T count) {{
  return (unsigned long long)count < 8 * sizeof(T) ? (T)((unsigned long long)x << count) : (T)0;
}}""",
    "shift_right": f"""{_T} T shift_right(T x, T count) {{
  return (unsigned long long)count < 8 * sizeof(T) ? x >> count : x >> (8 * sizeof(T) - 1) >> 1;
}}""",
    "minimum": f"{_T} T minimum(T a, T b) {{ return a < b || a != a ? a : b; }}",
    "maximum": f"{_T} T maximum(T a, T b) {{ return a > b || a != a ? a : b; }}",
    "magnitude": f"{_T} T magnitude(T x) {{ return x < 0 ? sub((T)0, x) : x; }}",
    "sign": f"{_T} T sign(T x) {{ return x > 0 ? (T)1 : x < 0 ? (T)-1 : x == 0 ? (T)0 : x; }}",
    "is_nan": f"{_T} bool is_nan(T x) {{ return x != x; }}",
    "is_inf": f"{_T} bool is_inf(T x) {{ return x == x && sub(x, x) != 0; }}",
    "sigmoid": _both_floats(f"""{_F} real sigmoid(real x) {{
  const real e = exp$(-fabs$(x));
  return (x < 0 ? e : 1) / add(e, (real)1);
}}"""),
    "logaddexp": _both_floats(f"""{_F} real logaddexp(real a, real b) {{
  return add(maximum(a, b), log1p$(exp$(a == b ? (real)0 : -fabs$(sub(a, b)))));
}}"""),
    "threefry": f"""// The first word of Threefry-2x32 with {ROUNDS} rounds.
{_F} unsigned threefry(unsigned key0, unsigned key1, unsigned x, unsigned y) {{
  const unsigned keys[3] = {{key0, key1, key0 ^ key1 ^ {KEY_PARITY:#x}u}};
  const int rotations[8] = {{{", ".join(map(str, ROTATIONS))}}};
  x += key0, y += key1;
#pragma unroll
  for (int done = 1; done < {ROUNDS}; done++) {{
    const int by = rotations[(done - 1) % 8], step = done / 4;
    x += y, y = (y << by | y >> (32 - by)) ^ x;
    if (done % 4 == 0) x += keys[step % 3], y += keys[(step + 1) % 3] + step;
  }}
  return x + y;
}}""",
    "saturate": f"""template <typename T, typename F> {_F} T saturate(F x, T least, T greatest) {{
  return x != x ? (T)0 : x <= (F)least ? least : x >= (F)greatest ? greatest : (T)x;
}}""",
    "odd_double": f"""// What is inexact gets an odd last bit, so that rounding it again is like rounding once.
{_T} double odd_double(T x) {{
  const bool fits = (double)x > -0x1p52 && (double)x < 0x1p52;
  return (double)(fits || (x & 2047) == 0 ? x : (x & ~(T)2047) | 2048);
}}""",
    "odd_float": f"""// What is inexact gets an odd last bit, so that rounding it again is like rounding once.
{_F} float odd_float(double x) {{
  const float nearest = (float)x;
  if (x != x || nearest == x) return nearest;
  return __int_as_float((__float_as_int(nearest) - (fabs((double)nearest) > fabs(x))) | 1);
}}""",
    "Word": f"""template <typename T> struct Word {{
  static {_F} T of(T x) {{ return x; }}
  static {_F} T value(T word) {{ return word; }}
}};
template <> struct Word<float> {{
  static {_F} int of(float x) {{ return __float_as_int(x); }}
  static {_F} float value(int word) {{ return __int_as_float(word); }}
}};
template <> struct Word<double> {{
  static {_F} long long of(double x) {{ return __double_as_longlong(x); }}
  static {_F} double value(long long word) {{ return __longlong_as_double(word); }}
}};""",
    "atomic_update": f"""// U is the unsigned type of T's size.
template <typename U, typename T, typename F> {_F} void atomic_update(T *cell, T x, F combine) {{
  U expected, seen = 0;
  do {{
    expected = seen;
    const U wanted = (U)Word<T>::of(combine(Word<T>::value(expected), x));
    seen = atomicCAS((U *)cell, expected, wanted);
  }} while (seen != expected);
}}""",
    **PTX_HELPERS,
}


def definitions(code: str) -> list[str]:
    """A helper calls only earlier ones, and no variable has the name of one."""
    needed: list[str] = []
    words = set(re.findall(r"\w+", code))
    for name, text in reversed(list(HELPERS.items())):
        if name in words:
            needed.insert(0, text)
            words.update(re.findall(r"\w+", text))
    return needed
