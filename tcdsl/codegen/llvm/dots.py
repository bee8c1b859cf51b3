"""Dot instructions, on any number of lanes.

DOTS["sdot"](builder, a, b, total)      # a call of llvm.aarch64.neon.sdot.v4i32.v16i8
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tcdsl.codegen.llvm.builder import LlvmBuilder, Term, spell
from tcdsl.codegen.llvm.operators import Lowering
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS, WORD, DotInstruction

_MIN_LANES = 4

_INTRINSICS = {
    "pmaddwd": {4: "x86.sse2.pmadd.wd"},
    "vpmaddwd": {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"},
    **{name: {n: f"x86.avx512.{name}.{32 * n}" for n in (4, 8, 16)} for name in ("vpdpwssd", "vpdpbusd")},
    **{name: {n: f"x86.avx2.{name}.{32 * n}" for n in (4, 8)} for name in ("vpdpbssd", "vpdpbuud")},
    "vdpbf16ps": {n: f"x86.avx512bf16.dpbf16ps.{32 * n}" for n in (4, 8, 16)},
    **{name: {4: f"aarch64.neon.{name}.v4i32.v16i8"} for name in ("sdot", "udot", "usdot")},
    "bfdot": {4: "aarch64.neon.bfdot.v4f32.v8bf16"},
}


def _dot(instruction: DotInstruction, b: LlvmBuilder, *operands: Term) -> Term:
    """Few lanes go into the shortest vector, and more than the longest has go in halves."""
    lanes = operands[0].lanes
    if lanes < _MIN_LANES:
        wide = _dot(instruction, b, *(_widened(b, x) for x in operands))
        return b.extract(wide, 0) if lanes == 1 else _picked(b, wide, wide, range(lanes))
    if lanes not in _INTRINSICS[instruction.name] or lanes * WORD.bytes > b.module.cpu.vector_bytes:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        low, high = (_dot(instruction, b, *(_picked(b, x, x, half) for x in operands)) for half in halves)
        return _picked(b, low, high, range(lanes))
    *words, total = operands
    parts = f"<{lanes * instruction.parts} x {'bfloat' if instruction.left.is_float else spell(instruction.left)}>"
    arguments = [(parts, b.register(f"bitcast {x.typed} to {parts}")) for x in words]
    symbol, spelled = f"llvm.{_INTRINSICS[instruction.name][lanes]}", spell(total.type, lanes)
    if instruction.operations == 1:
        return b.emit(b.external(symbol, spelled, [(spelled, total.text), *arguments]), total.type, lanes)
    return b.binary("add", total, b.emit(b.external(symbol, spelled, arguments), WORD, lanes))


def _widened(b: LlvmBuilder, x: Term) -> Term:
    if x.lanes == 1:
        return b.broadcast(x, _MIN_LANES)
    return _picked(b, x, x, range(_MIN_LANES))


def _picked(b: LlvmBuilder, first: Term, second: Term, picks: range) -> Term:
    order = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    return b.emit(f"shufflevector {first.typed}, {second.typed}, {order}", first.type, len(picks))


def _words(b: LlvmBuilder, parts: Term) -> Term:
    lanes = parts.lanes * parts.type.bits // WORD.bits
    return b.emit(f"bitcast {parts.typed} to {spell(WORD, lanes)}", WORD, lanes)


DOTS: Mapping[str, Lowering] = {
    "words": _words,
    **{name: functools.partial(_dot, instruction) for name, instruction in DOT_INSTRUCTIONS.items()},
}
