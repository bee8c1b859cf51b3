"""Which products of a block of pairs go to the tensor cores, and in what type.

    half Q * half K                            as they are
    exp(S - max S) * float16 V, if fast        in float16
    any other two, if fast                     in TF32, or in bfloat16 where a table is a product of those
    P * V after half Q * half K, if strict     high(P) * V + low(P) * V in TF32: the parts hold 22 of P's 24 bits

A factor that is split turns an infinity into a NaN, so such a total has to be summed again unless it is finite.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tcdsl.ir.nests.values import half_factors, widened_half
from tcdsl.ir.tensor.nodes import Binary, Const, Expr
from tcdsl.ir.types import Type
from tcdsl.schedule.gpu.pairs.forms import COLUMN, TF32, Product
from tcdsl.schedule.machines import Gpu
from tcdsl.support.precision import Precision

_SPLITTER = Const(2.0**13 + 1, Type.FLOAT32)  # Veltkamp's, which leaves the 11 bits of TF32


def on_tensor_cores(product: Product, gpu: Gpu, precision: Precision, is_rerun: bool) -> Product:
    """A table's type follows from what all sweeps and reruns share, so that they all get the same bits."""
    if not product.factors or product.nest.value.type is not Type.FLOAT32:
        return product
    if type := half_factors(product.nest.value):
        return _in_type(product, type, [product.factors]) if gpu.arch >= 80 or type is Type.FLOAT16 else product
    block = product.nest.block
    assert block is not None
    is_fast, half = precision is Precision.FAST, block.half_type
    if is_rerun and product.depth == COLUMN:
        return product
    if is_fast and block.has_unit_weights and widened_half(product.factors[1]) is Type.FLOAT16:
        return _in_type(product, Type.FLOAT16, [product.factors])  # whose range other weights could leave
    if gpu.arch < 80 or not (is_fast or half):
        return product
    if is_fast:
        return _in_type(product, Type.BFLOAT16 if half is Type.BFLOAT16 else Type.FLOAT32, [product.factors])
    if product.depth != COLUMN and not any(map(widened_half, product.factors)):
        return product  # a sweep with its sides swapped would add the three products of parts in another order
    parts = itertools.product(*(enumerate(_parts(factor)) for factor in product.factors))
    return _in_type(product, Type.FLOAT32, [(a, b) for (m, a), (n, b) in parts if m + n < 2][::-1])


def _parts(factor: Expr) -> list[Expr]:
    if widened_half(factor):
        return [factor]
    scaled = Binary("*", factor, _SPLITTER, factor.type)
    high = Binary("-", scaled, Binary("-", scaled, factor, factor.type), factor.type)
    return [high, Binary("-", factor, high, factor.type)]


def _in_type(product: Product, type: Type, terms: list[tuple[Expr, Expr]]) -> Product:
    """A table goes from its registers straight to the tensor cores, so it is no source."""
    assert product.factors is not None
    sources = {}
    for term in terms:
        for part, factor in zip(term, product.factors, strict=True):
            if not (source := product.sources[factor]).is_a_table:
                staged = part.operands[0] if widened_half(part) is type else part
                sources[part] = replace(source, expr=staged, type=TF32 if type is Type.FLOAT32 else type)
    return replace(product, sources=sources, tensor_type=type, terms=tuple(terms))
