"""The listing of loop IR, and the folding of Lets behind it."""

import numpy as np
import pytest

from tcdsl.ir.loops.inline_lets import fold_lets
from tcdsl.ir.loops.nodes import (
    Address,
    Assign,
    Buffer,
    Declare,
    Fail,
    For,
    If,
    Let,
    Literal,
    Load,
    Name,
    Parallel,
    Section,
    Shuffle,
    Space,
    Store,
)
from tcdsl.ir.loops.printer import print_loops
from tcdsl.ir.types import Type
from tests.support.loop_kernels import buffers, index, kernel_of, op, run


def test_listing():
    X, Y = buffers(np.zeros(64, np.float32), np.zeros(4, np.float32))
    T = Buffer("my tile", Type.FLOAT32, Space.PRIVATE, 64, 4)
    c, k, at = index("c"), index("k"), index("at")
    total, x = Name("total", Type.FLOAT32, 4), Name("x", Type.FLOAT32, 4)
    step = (
        Let(at, op("*", op("+", c, k), 4)),
        Let(x, Load(Address(X, at, -1), 4, Literal((False, True, True, True), Type.BOOL, 4))),
        Assign(total, op("-", total, op("-", op("*", x, x), 1.0))),
    )
    chunk = (
        Declare(total, Load(Address(T, index(0)), 4)),
        For(k, index(0), index(8), 2, step),
        Store(Address(Y, c), Shuffle(total, total, (2,))),
    )
    setup = (Store(Address(T, index(0)), op("broadcast", Load(Address(X, index(1), 2)), lanes=4)),)
    check = If(op("isnan", Load(Address(X, index(0)))), (Fail(1, (index(7),)),))
    assert print_loops(kernel_of([X, Y], [check, Section("Y", (Parallel(c, 4, setup, chunk),))])) == (
        "kernel test(float32[64] A0, float32[4] A1):\n"
        '  private float32[4] "my tile" at byte 64\n'
        "  if isnan(A0[0]):\n"
        "    fail 1 (7)\n"
        '  section "Y":\n'
        "    parallel c in 0:4:\n"
        "      once per worker:\n"
        '        "my tile"[0 : 4] = x4(A0[3])\n'
        '      float32x4 total = "my tile"[0 : 4]\n'
        "      for k in 0:8 step 2:\n"
        "        let x = A0[(c + k) * 4 - 1 : 4 if <0 1 1 1>]\n"
        "        total = total - (x * x - 1.0)\n"
        "      A1[c] = shuffle(total, <2>)\n"
    )


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("write", ["none", "plain", "in a loop", "in a branch", "after the use, in a loop"])
def test_a_read_does_not_move_past_a_write(in_memory, write):
    data = np.array([5, 0])
    (X,) = buffers(data)
    cell, result = Address(X, index(0)), Address(X, index(1))
    variable, old, twice, k = map(index, ("v", "old", "twice", "k"))
    change = Store(cell, index(9)) if in_memory else Assign(variable, index(9))
    use = Store(result, twice)
    rest = {
        "none": (use,),
        "plain": (change, use),
        "in a loop": (For(k, index(0), index(2), 1, (change,)), use),
        "in a branch": (If(op(">", variable, 0), (change,)), use),
        "after the use, in a loop": (For(k, index(0), index(2), 1, (use, change)),),
    }[write]
    read = Let(old, Load(cell) if in_memory else variable)
    folded = fold_lets((Declare(variable, index(5)), read, Let(twice, op("*", old, 2)), *rest))
    run(folded, data)
    assert data[1] == 10
    assert sum(isinstance(instruction, Let) for instruction in folded) == (write != "none")


def test_a_long_chain_folds_into_short_lines():
    (X,) = buffers(np.zeros(1, np.int64))
    names = [index(f"t{k}") for k in range(3000)]
    body = [Let(name, op("+", before, 1)) for before, name in zip([index(0), *names], names, strict=False)]
    lines = print_loops(kernel_of([X], [*body, Store(Address(X, index(0)), names[-1])])).splitlines()
    assert len(lines) < 500
    assert max(map(len, lines)) < 110
