"""The helpers that are inline PTX: asynchronous copies and the tensor cores' instructions.

PTX_HELPERS["commit_copies"]   ->   `void commit_copies() { asm volatile("cp.async.commit_group;" ...); }`

CUDA's WMMA interface hides which lane holds what, and so allows neither swizzled tiles nor wide loads for TF32.
"""

from __future__ import annotations

from collections.abc import Mapping

INLINE = "__device__ __forceinline__"
_WORDS = "Pack<unsigned, 4>"


def _from_arch(arch: int, signature: str, lines: str, otherwise: str = "") -> str:
    rest = f"\n#else\n  {otherwise}" if otherwise else ""
    return f"{signature} {{\n#if __CUDA_ARCH__ >= {arch}0\n  {lines}{rest}\n#endif\n}}"


def _start_copy(name: str, size: int, cache: str) -> str:
    """A copy that is not wanted reads 0 bytes, and fills its target with zeros."""
    return _from_arch(
        80,
        f"{INLINE} void {name}(void *to, const void *from, bool is_wanted)",
        f"""asm volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;"
      :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(is_wanted ? {size} : 0) : "memory");""",
        f"for (int n = 0; n < {size}; n++) ((char *)to)[n] = is_wanted ? ((const char *)from)[n] : 0;",
    )


def _load(name: str, variant: str) -> str:
    return f"""{INLINE} {_WORDS} {name}(const void *row) {{
  {_WORDS} x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{variant}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
      : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3]) : "r"(shared_address(row)) : "memory");
  return x;
}}"""


def _mma(depth: int, type: str, half: int, a: range, b: range) -> str:
    """One instruction, for one half of the total's columns, with these words of the factors."""
    numbers = iter(range(4 + len(a) + len(b)))
    total, left, right = ("{" + ", ".join(f"%{next(numbers)}" for _ in words) + "}" for words in (range(4), a, b))
    outputs = ", ".join(f'"+f"(total.at[{4 * half + n}])' for n in range(4))
    inputs = ", ".join(f'"r"({name}.at[{n}])' for name, words in (("a", a), ("b", b)) for n in words)
    instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{type}.{type}.f32 {total}, {left}, {right}, {total};"
    return f'asm volatile("{instruction}"\n      : {outputs}\n      : {inputs});'


def _multiply(type: str, depth: int) -> str:
    signature = f"{INLINE} void multiply_{type}(Pack<float, 8> &total, const {_WORDS} &a, const {_WORDS} &b)"
    whole = "\n  ".join(_mma(depth, type, half, range(4), range(2 * half, 2 * half + 2)) for half in (0, 1))
    if type != "f16":
        return f"{signature} {{\n  {whole}\n}}"
    words = [(half, range(2 * k, 2 * k + 2), range(2 * half + k, 2 * half + k + 1)) for k in (0, 1) for half in (0, 1)]
    return _from_arch(80, signature, whole, "\n  ".join(_mma(8, type, *each) for each in words))


def _two(name: str, type: str) -> str:
    """The instruction takes the high half first."""
    return _from_arch(
        80,
        f"{INLINE} unsigned {name}(float low, float high)",
        f'unsigned word;\n  asm("cvt.rn.{type}x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));\n  return word;',
        "return __half_as_ushort(__float2half(low)) | (unsigned)__half_as_ushort(__float2half(high)) << 16;"
        * (type == "f16"),
    )


_ROUND = _from_arch(
    90,
    f"{INLINE} unsigned round_tf32(float x)",
    'unsigned word;\n  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));\n  return word;',
    """// Tensor cores drop the last 13 bits, so add half of the last one that stays. An infinity or a NaN stays one.
  return __float_as_uint(fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000u), 0x1p-11f, x));""",
)

PTX_HELPERS: Mapping[str, str] = {
    "shared_address": f"{INLINE} unsigned shared_address(const void *p) {{ return __cvta_generic_to_shared(p); }}",
    **{f"start_copy_{size}": _start_copy(f"start_copy_{size}", size, "ca") for size in (4, 8, 16)},
    "start_copy_16_once": _start_copy("start_copy_16_once", 16, "cg"),  # past the first-level cache
    "commit_copies": _from_arch(
        80, f"{INLINE} void commit_copies()", 'asm volatile("cp.async.commit_group;" ::: "memory");'
    ),
    "await_copies": _from_arch(
        80,
        f"template <int Pending> {INLINE} void await_copies()",
        'asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");',
    ),
    "load_matrices": _load("load_matrices", ""),
    "load_transposed": _load("load_transposed", ".trans"),
    "round_tf32": f"{_ROUND}\n{INLINE} unsigned round_tf32(unsigned x) {{ return round_tf32(__uint_as_float(x)); }}",
    "low_exp": f"""{INLINE} float low_exp(float x) {{
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}}""",
    "quick_max": _from_arch(
        80,
        f"{INLINE} float quick_max(float a, float b)",
        'float most;\n  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));\n  return most;',
        "return a > b || a != a ? a : b;",
    ),
    "two_float16": _two("two_float16", "f16"),
    "two_bfloat16": _two("two_bfloat16", "bf16"),
    "multiply_f16": _multiply("f16", 16),
    "multiply_bf16": _multiply("bf16", 16),
    "multiply_tf32": _multiply("tf32", 8),
}
