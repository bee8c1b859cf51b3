"""The machine code that launches a module's kernels for XLA, against the Python that does so through pycuda."""

import ctypes
import itertools

import pytest

from tcdsl.arith.extents import maximum, minimum, new_turn, size_of, symbol
from tcdsl.codegen.cuda import CudaModule, Entry, EntryLoop, Pointer
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.launch import launch_order

launches = pytest.importorskip("tcdsl.interop.jax.launches")
handler = pytest.importorskip("tcdsl.interop.jax.handler")

WORD = ctypes.c_int64
Launch = ctypes.CFUNCTYPE(ctypes.c_int, WORD, WORD, WORD, *[ctypes.c_int] * 6, ctypes.POINTER(WORD), WORD)
ARRAYS, SCRATCH = (1 << 40, 1 << 41), 1 << 42


def nested_loops():
    n, shift = symbol("N", 0, 8), symbol("s", 1, 1, least=-100, most=100)
    outer = new_turn("i", shift, n)
    inner = new_turn("j", size_of(outer) // 2, minimum(n, 4))
    i, j = size_of(outer), size_of(inner)

    def entry(blocks, can_fail, *sizes):
        pointers = Pointer(Space.ARGUMENT, 1), Pointer(Space.WORKSPACE, 256 * n), Pointer(Space.ARGUMENT, 0)
        return Entry("e", (blocks, 2, 3), (4, 5, 6), 7, pointers, can_fail, symbols=tuple(x.symbols[0] for x in sizes))

    innermost = EntryLoop(inner, False, (entry(maximum((i - 2 * j) // 3 + 2, 0), True, shift, i, j),))
    loop = EntryLoop(outer, True, (entry(i % 5, False, i), innermost))
    return CudaModule("", (entry(n, False, n), loop, entry(1, False)), 512 * n + 4)


def sent(module, symbols, stop_at=None):
    found = []

    def launch(call, number, *rest):
        *shape, values, size = rest
        found.append((number, *shape, *values[: size // 8]))
        return 9 if len(found) == stop_at else 0

    code = handler.linked(launches.launches_llvm(module, symbols), [launches.ENTRY])
    function = ctypes.CFUNCTYPE(ctypes.c_int, Launch, WORD, ctypes.c_void_p, WORD)(code.addresses[launches.ENTRY])
    return function(Launch(launch), 0, (WORD * 2)(*ARRAYS), SCRATCH), found


@pytest.mark.parametrize("symbols", list(itertools.product((0, 1, 7), (-9, 0, 3))))
def test_the_same_launches_in_the_same_order(symbols):
    module, bases = nested_loops(), (*ARRAYS, SCRATCH, 0)
    expected = [
        (number, *grid, 4, 5, 6, 7, *[bases[base] + offset for base, offset in parameters])
        for number, grid, parameters in launch_order(module, 2)(*symbols)
    ]
    assert sent(module, symbols) == (0, expected)


def test_it_stops_at_a_launch_that_fails():
    status, found = sent(nested_loops(), (2**39, 0), stop_at=3)
    assert (status, len(found)) == (9, 3)
