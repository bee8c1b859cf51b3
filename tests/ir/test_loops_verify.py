"""The loop IR's verifier: it passes sound kernels, and names one planted fault for each of its rules."""

from dataclasses import replace

import pytest

from tcdsl.ir.loops.nodes import (
    Address,
    Assign,
    Atomic,
    Barrier,
    Buffer,
    Declare,
    Exchange,
    Fail,
    For,
    If,
    Launch,
    Let,
    Literal,
    Load,
    LoadMatrices,
    MultiplyMatrices,
    Name,
    Operation,
    Parallel,
    Poll,
    Prefetch,
    Section,
    Shuffle,
    Space,
    StartCopy,
    Store,
)
from tcdsl.ir.loops.verify import verify_loops
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug
from tests.support.loop_kernels import index, kernel_of, op

F32, F16, BOOL = Type.FLOAT32, Type.FLOAT16, Type.BOOL
X, H = Buffer("X", F32, Space.ARGUMENT, 0, 512), Buffer("H", F16, Space.ARGUMENT, 1, 256)
T = Buffer("T", F32, Space.WORKSPACE, 64, 16)
ZERO, ONE, HALF, YES = index(0), Literal(1.0, F32), Literal(1.0, F16), Literal(True, BOOL)
ONES, MASK, OFFSETS = Literal(1.0, F32, 4), Literal((True, False) * 2, BOOL, 4), Literal((3, 2, 1, 0), Type.INT32, 4)
AT = Address(X, ZERO)
x, y, v, i, j = Name("x", F32), Name("y", F32), Name("v", F32, 4), index("i"), index("j")
A, C = Name("A", Type.UINT32, 4), Name("C", F32, 8)
TILE = Address(Buffer("T", F32, Space.SHARED, 0, 64), ZERO)
FRAGMENTS = LoadMatrices(A, TILE, False), Declare(C, Literal(0.0, F32, 8))


def verify(*body):
    verify_loops(kernel_of((X, H), body, workspace=128, private=64, name="f"))


def let(value):
    return Let(Name("t", value.type, value.lanes), value)


def store_in(**changes):
    return Store(Address(replace(T, **changes), ZERO), ONE)


def loop(*body):
    return For(i, ZERO, index(4), 1, body)


def parallel(*body, setup=()):
    return Parallel(j, 2, setup, body)


def launch(*body):
    return Launch(i, 1, j, 32, body)


def test_a_sound_cpu_kernel():
    gathered = op("select", YES, Load(Address(X, OFFSETS), 4, MASK), Operation("broadcast", (x,), F32, 4))
    chunk = Let(v, gathered), loop(Assign(x, Shuffle(v, v, (7,))), Poll()), Store(Address(T, j), v, MASK)
    verify(
        Let(y, op("cast", Load(Address(H, ZERO)), type=F32)),
        Section("Y", (parallel(*chunk, store_in(space=Space.PRIVATE, position=0), setup=(Declare(x, ONE),)),)),
        If(Operation("any", (op("<", ONES, ONES),), BOOL), (Fail(0, (ZERO,)),), (Prefetch(AT), Store(AT, y))),
    )


def test_a_sound_gpu_kernel():
    sums = Exchange(x, Load(AT, 1, YES), 16), Atomic(Address(X, j), "+", x), Barrier(), Fail(0, (i,))
    vectors = Let(v, Operation("pack", (x,) * 4, F32, 4)), Store(AT, Shuffle(v, v, (3,))), store_in(space=Space.SHARED)
    matrices = *FRAGMENTS, StartCopy(TILE, AT, 4, YES), MultiplyMatrices(C, A, A, F16)
    verify(Section("Y", (launch(*sums, *vectors, *matrices),)))


def test_a_shared_operand_is_checked_once():
    value = ONE
    for _ in range(100):
        value = op("+", value, value)
    with pytest.raises(CompilerBug, match="x is not in scope"):
        verify(Store(AT, op("+", value, x)))


FAULTS = [
    # Names
    ([Store(AT, x), Let(x, ONE)], "Store X: x is not in scope"),
    ([Let(x, x)], "Let x: x is not in scope"),
    ([loop(Let(x, ONE)), Store(AT, x)], "Store X: x is not in scope"),
    ([loop(), let(i)], "Let t: i is not in scope"),
    ([If(YES, (Let(x, ONE),), (Store(AT, x),))], "If: Store X: x is not in scope"),
    ([Let(x, ONE), Section("Y", (Store(AT, x),))], "Section Y: Store X: x is not in scope"),
    ([Let(x, ONE), parallel(Store(AT, x))], "Parallel j: Store X: x is not in scope"),
    ([Let(x, ONE), parallel(setup=(Let(y, x),))], "Parallel j: Let y: x is not in scope"),
    ([parallel(setup=(let(j),))], "Parallel j: Let t: j is not in scope"),
    ([parallel(setup=(Let(x, ONE),)), Store(AT, x)], "Store X: x is not in scope"),
    ([launch(Let(x, ONE)), Launch(index("b"), 1, index("k"), 1, (let(x),))], "Launch b: Let t: x is not in scope"),
    ([loop(), loop()], "For i: i is bound twice"),
    ([Let(x, ONE), let(Name("x", F32, 4))], "Let t: x was bound with another type or shape"),
    ([Let(x, ONE), Assign(x, ONE)], "Assign x: only what Declare binds may change"),
    # Instructions' types and lanes
    ([Let(x, ZERO)], "Let x: the value is 1 x int64, not 1 x float32"),
    ([Declare(v, ONE)], "Declare v: the value is 1 x float32, not 4 x float32"),
    ([Declare(x, ONE), Assign(x, ONES)], "Assign x: the value is 4 x float32, not 1 x float32"),
    ([Store(AT, HALF)], "Store X: the value is 1 x float16, not 1 x float32"),
    ([For(x, ZERO, ZERO, 1, ())], "For x: the index is 1 x float32, not 1 x int64"),
    ([For(i, ONE, ZERO, 1, ())], "For i: the start is 1 x float32, not 1 x int64"),
    ([For(i, ZERO, OFFSETS, 1, ())], "For i: the stop is 4 x int32, not 1 x int64"),
    ([For(i, ZERO, ZERO, 0, ())], "For i: the step is 0"),
    ([If(MASK, ())], "If: the condition is 4 x bool, not 1 x bool"),
    ([Fail(0, (ONE,))], "Fail: a detail is 1 x float32, not 1 x int64"),
    # Values
    ([let(Literal(1, Type.INDEX))], "Let t: no machine has the type index"),
    ([let(Literal((1.0, 2.0), F32, 4))], "Let t: (1.0, 2.0) does not fill 4 lanes"),
    ([let(op("bessel", ONE))], "Let t: there is no operation bessel with 1 operands"),
    ([let(op("exp", ONE, ONE))], "Let t: there is no operation exp with 2 operands"),
    ([let(Operation("pack", (ONE, ONE), F32, 4))], "Let t: there is no operation pack with 2 operands"),
    ([let(op("neg", Literal(1.0, F32, 3)))], "Let t: neg has 3 lanes"),
    ([let(op("+", ZERO, ONE))], "Let t: an operand of + is 1 x int64, not 1 x float32"),
    ([let(op("+", ONE, ONES))], "Let t: an operand of + is 1 x float32, not 4 x float32"),
    ([let(op("<", ONE, ZERO))], "Let t: an operand of < is 1 x int64, not 1 x float32"),
    ([let(op("broadcast", ONES))], "Let t: an operand of broadcast is 4 x float32, not 1 x float32"),
    ([let(Operation("<", (ONE, ONE), F32))], "Let t: the result of < is 1 x float32, not 1 x bool"),
    ([let(op("not", ZERO))], "Let t: the result of not is 1 x int64, not 1 x bool"),
    ([let(op("any", MASK))], "Let t: the result of any is 4 x bool, not 1 x bool"),
    ([let(op("+", HALF, HALF))], "Let t: + computes in float16, which is only for storage"),
    ([let(op("exp", ZERO))], "Let t: exp takes floats"),
    ([let(op("select", ZERO, ONE, ONE))], "Let t: the mask is 1 x int64, not 1 x bool"),
    ([let(Shuffle(ONES, OFFSETS, (0, 1)))], "Let t: a shuffle's second operand is 4 x int32, not 4 x float32"),
    ([let(Shuffle(ONES, ONE, (0, 5)))], "Let t: a shuffle of 5 lanes picks (0, 5)"),
    # Memory
    ([let(Load(AT, 4, OFFSETS))], "Let t: the mask is 4 x int32, not 4 x bool"),
    ([let(Load(AT, 8, MASK))], "Let t: the mask is 4 x bool, not 8 x bool"),
    ([Store(AT, ONE, YES)], "Store X: a scalar access to X has a mask"),
    ([Prefetch(Address(X, ONE))], "Prefetch X: the offset in X is float32"),
    ([Store(Address(X, OFFSETS), ONE)], "Store X: the offset is 4 x int32, not 1 x int32"),
    ([Store(Address(X, ONES), ONES)], "Store X: the offset is 4 x float32, not 4 x int64"),
    ([store_in(space=Space.ARGUMENT, position=1)], "Store T: T is not argument 1"),
    ([store_in(position=32)], "Store T: T is not aligned"),
    ([store_in(size=17)], "Store T: T ends at byte 132 of 128 in workspace memory"),
    ([store_in(space=Space.PRIVATE)], "Store T: T ends at byte 128 of 64 in private memory"),
    ([store_in(space=Space.SHARED)], "Store T: this target has no shared memory"),
    ([launch(store_in(space=Space.PRIVATE))], "Launch i: Store T: this target has no private memory"),
    # What may stand where
    ([parallel(Parallel(i, 2, (), ()))], "Parallel j: Parallel i: it is in a parallel loop"),
    ([parallel(loop(Fail(0, ())))], "Parallel j: For i: Fail: it is in a parallel loop"),
    ([Barrier()], "Barrier: a CPU cannot run it"),
    ([launch(), Store(AT, ONE)], "Store X: it is outside any launch"),
    ([launch(launch())], "Launch i: Launch i: it is in a launch"),
    ([launch(Poll())], "Launch i: Poll: it is in a launch"),
    # A GPU's own
    ([launch(let(op("neg", ONES)))], "Launch i: Let t: a GPU has no neg of vectors"),
    ([launch(let(Shuffle(ONES, ONES, (1, 0))))], "Launch i: Let t: a GPU picks one lane, of the first operand"),
    ([launch(let(Load(Address(X, OFFSETS), 4)))], "Launch i: Let t: a GPU has no vector of offsets"),
    ([launch(Store(AT, ONES, YES))], "Launch i: Store X: a GPU's store has no mask"),
    ([launch(Exchange(x, ZERO, 1))], "Launch i: Exchange x: the value is 1 x int64, not 1 x float32"),
    ([launch(Exchange(v, ONES, 1))], "Launch i: Exchange v: only scalars are exchanged"),
    ([launch(Atomic(AT, "+", ZERO))], "Launch i: Atomic X: the value is 1 x int64, not 1 x float32"),
    ([launch(Atomic(AT, "or", ONE))], "Launch i: Atomic X: there is no atomic or on float32"),
    ([launch(LoadMatrices(A, AT, False))], "Launch i: LoadMatrices A: X is not in shared memory"),
    ([launch(StartCopy(AT, TILE, 1, YES))], "Launch i: StartCopy X: it goes from shared to argument memory"),
    ([launch(StartCopy(TILE, AT, 8, YES))], "Launch i: StartCopy T: it is not of 4, 8 or 16 bytes"),
    (
        [launch(*FRAGMENTS, MultiplyMatrices(C, A, C, F16))],
        "Launch i: MultiplyMatrices C: a factor is 8 x float32, not 4 x uint32",
    ),
]


@pytest.mark.parametrize(("body", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_planted_fault(body, message):
    with pytest.raises(CompilerBug) as caught:
        verify(*body)
    assert str(caught.value) == f"f: {message}"
