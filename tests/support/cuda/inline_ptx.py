"""Inline PTX as calls into the simulator, with the operands in the order that the instruction's text gives them.

asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory");   ->   sim_await_copies((N));

Only the forms below are known, and every line keeps its number.
"""

import re

_ASM = re.compile(r'\basm(?P<volatile> volatile)?\("(?P<text>[^"]*)"(?P<operands>[^;]*)\);')
_OPERAND = re.compile(r'"[=+]?[rlfn]"(\(.*?\))\s*(?=,\s*"|:\s*"|:?\s*$)', re.S)
_FORMS = {
    r"cp\.async\.ca\.shared\.global \[(\S+)\], \[(\S+)\], (4|8|16), (\S+);": r"sim_start_copy(\1, \2, \3, \4);",
    r"cp\.async\.cg\.shared\.global \[(\S+)\], \[(\S+)\], 16, (\S+);": r"sim_start_copy(\1, \2, 16, \3);",
    r"cp\.async\.commit_group;": "sim_commit_copies();",
    r"cp\.async\.wait_group (\S+);": r"sim_await_copies(\1);",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16 \{(\S+), (\S+), (\S+), (\S+)\}, \[(\S+)\];": (
        r'sim_load_matrices(&\2, &\3, &\4, &\5, \6, sizeof "\1" > 1);'
    ),
    r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16|tf32)\.\2\.f32 "
    r"\{((\S+), (\S+), (\S+), (\S+))\}, \{(.*?)\}, \{(.*?)\}, \{\3\};": (
        r"sim_multiply(sim::\2, \1, &\4, &\5, &\6, &\7, \8, \9);"
    ),
    r"cvt\.rn\.f16x2\.f32 (\S+), (\S+), (\S+);": r"\1 = unsigned(sim_narrow(\2, 10)) << 16 | sim_narrow(\3, 10);",
    r"cvt\.rn\.bf16x2\.f32 (\S+), (\S+), (\S+);": r"\1 = unsigned(sim_narrow(\2, 7)) << 16 | sim_narrow(\3, 7);",
    r"ex2\.approx\.ftz\.f32 (\S+), (\S+);": r"\1 = \2 < -126 ? 0 : exp2f(\2);",
    r"max\.NaN\.f32 (\S+), (\S+), (\S+);": r"\1 = \2 > \3 || \2 != \2 ? \2 : \3;",
    r"cvt\.rn\.tf32\.f32 (\S+), (\S+);": r"\1 = sim_round_tf32(\2);",
}
_FIRST_ARCH = {"cp.async": 80, "m16n8k16": 80, "bf16": 80, "f16x2": 80, "max.NaN": 80, "tf32": 80, "cvt.rn.tf32": 90}


def with_calls(source):
    return _ASM.sub(_call, source)


def _call(statement):
    text, operands = statement["text"], _OPERAND.findall(statement["operands"])
    call = next((found.expand(call) for form, call in _FORMS.items() if (found := re.fullmatch(form, text))), None)
    if call is None:
        raise NotImplementedError(f"the simulator does not know {text}")
    if text.startswith(("cp.", "ldmatrix")) and not (statement["volatile"] and '"memory"' in statement["operands"]):
        raise AssertionError(f"a compiler may move {text} across a barrier")
    arch = max((arch for part, arch in _FIRST_ARCH.items() if part in text), default=75)
    call = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], call)
    return f'static_assert(__CUDA_ARCH__ >= {arch}0, "needs sm_{arch}"); {call}' + "\n" * statement[0].count("\n")
