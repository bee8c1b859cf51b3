"""Memory, control flow and symbols of generated code, and the machine code that it becomes."""

import ctypes
import gc
import mmap
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tcdsl.codegen import abi
from tcdsl.codegen.abi import MAX_DETAILS
from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.dtypes import dtype_of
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
    Prefetch,
    Section,
    Shuffle,
    Space,
    Store,
)
from tcdsl.ir.types import Type
from tcdsl.runtime import targets
from tcdsl.runtime.jit import assembly, compile_object
from tcdsl.runtime.pool import pool_llvm
from tcdsl.runtime.targets import cpu_target, runs_here
from tcdsl.support.errors import CompilerBug, Error
from tests.support.loop_kernels import buffers, call, index, kernel_of, load, op, run

TYPES = [t for t in Type if not (t.is_weak or t.is_generic or t.is_complex)]
SIZES = [Type.BOOL, Type.INT8, Type.BFLOAT16, Type.FLOAT32, Type.INT64]
ZERO, i, j = index(0), index("i"), index("j")


@pytest.fixture(params=[None, "haswell", "x86-64"], ids=str)
def cpu(request):
    if not runs_here(cpu_target(request.param)):
        pytest.skip(f"this processor cannot run code for {request.param}")
    return cpu_target(request.param)


def asm(body, arguments, name):
    return assembly(print_llvm(kernel_of(arguments, body), cpu_target(name)), cpu_target(name))


def fenced(values):
    """A copy of the array that ends where an unreadable page starts."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("type", SIZES, ids=str)
@pytest.mark.parametrize("is_constant", [True, False])
def test_masked_lanes_touch_no_memory(cpu, type, is_constant):
    source, copy = fenced(np.arange(1, 12).astype(dtype_of(type))), fenced(np.zeros(11, dtype_of(type)))
    whole, active = np.ones(16, dtype_of(type)), (np.arange(16) < 11) & (np.arange(16) != 2)
    S, C, W, M = buffers(source, copy, whole, active)
    mask = Literal(tuple(active.tolist()), Type.BOOL, 16) if is_constant else Load(Address(M, ZERO), 16)
    value = Load(Address(S, index(3), -3), 16, mask)
    body = [Store(Address(C, ZERO), value, mask), Store(Address(W, ZERO), value)]
    run([*body, Prefetch(Address(S, index(1 << 40)), write=True)], source, copy, whole, active, cpu=cpu)
    expected = np.where(active, np.arange(1, 17), 0).astype(dtype_of(type))
    assert whole.tolist() == expected.tolist()
    assert copy.tolist() == expected[:11].tolist()


@pytest.mark.parametrize("type", SIZES, ids=str)
@pytest.mark.parametrize("offset_type", [np.int32, np.int64])
def test_gather_and_scatter(cpu, type, offset_type):
    rng = np.random.default_rng(0)
    table, places = rng.integers(0, 3, 40).astype(dtype_of(type)), rng.permutation(40)[:16]
    active = rng.random(16) < 0.7
    good, wild = (places - 20).astype(offset_type), np.where(active, places, 2**30).astype(offset_type)
    gathered, scattered = np.ones(32, dtype_of(type)), np.ones(80, dtype_of(type))
    arrays = table, good, wild, active, gathered, scattered
    T, *inputs, G, S = buffers(*arrays)
    near, far, mask = (Load(Address(x, ZERO), 16) for x in inputs)
    body = [
        Store(Address(G, ZERO), Load(Address(T, near, 20), 16)),
        Store(Address(G, ZERO, 16), Load(Address(T, far), 16, mask)),
        Store(Address(S, near, 20), Load(Address(T, ZERO), 16)),
        Store(Address(S, far, 40), Load(Address(T, ZERO), 16), mask),
    ]
    run(body, *arrays, cpu=cpu)
    assert gathered.tolist() == [*table[places].tolist(), *(table[places] * active).tolist()]
    expected = np.ones(80, dtype_of(type))
    expected[places], expected[places[active] + 40] = table[:16], table[:16][active]
    assert scattered.tolist() == expected.tolist()


@pytest.mark.parametrize("type", SIZES, ids=str)
@pytest.mark.parametrize(("first", "second", "lanes"), [(16, 16, 16), (8, 8, 16), (16, 4, 8), (1, 1, 2), (4, 8, 1)])
def test_shuffle(cpu, type, first, second, lanes):
    rng = np.random.default_rng(lanes)
    source, result = rng.integers(0, 5, first + second).astype(dtype_of(type)), np.zeros(lanes, dtype_of(type))
    picks = rng.integers(0, source.size, lanes)
    picks[2:3] = -1
    S, R = buffers(source, result)
    halves = Load(Address(S, ZERO), first), Load(Address(S, index(first)), second)
    run([Store(Address(R, ZERO), Shuffle(*halves, tuple(picks.tolist())))], source, result, cpu=cpu)
    assert result[picks >= 0].tolist() == source[picks[picks >= 0]].tolist()


def test_variables_loops_and_branches(cpu):
    x, sums = np.random.default_rng(0).integers(-20, 3, (9, 16)), np.zeros((2, 16), np.int64)
    X, S = buffers(x, sums)
    total, before, row = (Name(name, Type.INT64, 16) for name in ("total", "before", "row"))
    step = (
        Let(row, Load(Address(X, op("*", j, 16)), 16)),
        If(
            op("any", op(">", row, 0), lanes=1),
            (Assign(total, op("+", total, row)),),
            (Assign(total, op("select", op("<", i, 4), total, op("broadcast", j, lanes=16))),),
        ),
    )
    body = [
        Declare(total, Literal(1, Type.INT64, 16)),
        Let(before, total),
        For(i, index(-1), index(12), 1, (For(j, op("max", i, 0), index(9), 2, step),)),
        For(index("never"), index(3), index(3), 1, (Assign(total, before),)),
        Store(Address(S, ZERO), total),
        Store(Address(S, index(16)), before),
    ]
    run(body, x, sums, cpu=cpu)
    expected = np.ones(16, np.int64)
    for outer in range(-1, 12):
        for inner in range(max(outer, 0), 9, 2):
            if (x[inner] > 0).any():
                expected += x[inner]
            elif outer >= 4:
                expected[:] = inner
    assert sums.tolist() == [expected.tolist(), [1] * 16]


def test_a_failure_stops_the_kernel():
    x = np.zeros(8, np.int64)
    (X,) = buffers(x)
    value = Load(Address(X, i))
    check = If(op("<", value, 0), (Fail(5, (i, value, *[index(9)] * (MAX_DETAILS - 2))),))
    checks = Section("outer", (Section("inner", (For(i, ZERO, index(8), 1, (check,)),)),))
    kernel = load(kernel_of([X], [checks, Store(Address(X, ZERO), index(1))]))
    x[[3, 6]] = -7
    assert call(kernel, x) == (5, [3, -7] + [9] * (MAX_DETAILS - 2))
    assert x[0] == 0
    x[:] = 0
    assert call(kernel, x) is None
    assert x[0] == 1


def test_shared_operands_are_printed_once():
    x = np.ones(1)
    value = Load(Address(*buffers(x), ZERO))
    for _ in range(100):
        value = op("+", value, value)
    run([Store(Address(*buffers(x), ZERO), value)], x)
    assert x[0] == 2.0**100


@pytest.mark.parametrize("text", ["", "0", "call", "entry", "chunk", "exp", 'a"\n; @b\\', "größe", "x" * 5000])
def test_names_stay_text(text):
    x = np.zeros(4, np.int64)
    X = Buffer(text, Type.INT64, Space.ARGUMENT, 0, 4)
    chunk, twice = index(text), index(text + "!")
    loop = Parallel(chunk, 4, (), (Declare(twice, op("*", chunk, 2)), Store(Address(X, chunk), twice)))
    call(load(kernel_of([X], [Section(text, (loop,))], name=text)), x)
    assert x.tolist() == [0, 2, 4, 6]


def test_mismatched_operands_are_a_compiler_bug():
    with pytest.raises(CompilerBug, match=r"\+ mixes 1 x int64 with 1 x int32"):
        run([Let(Name("x", Type.INT32), op("+", ZERO, Literal(1, Type.INT32)))])
    with pytest.raises(CompilerBug, match="i is not bound"):
        run([Let(i, ZERO), Section("s", (Let(j, i),))])


def sines():
    x = np.zeros(64, np.float32)
    (X,) = buffers(x)
    place = Address(X, op("*", i, 16))
    return kernel_of([X], [Section("sin", (Parallel(i, 4, (), (Store(place, op("sin", Load(place, 16))),)),))])


def test_only_the_entry_is_visible():
    text = print_llvm(sines(), cpu_target("haswell"), entry='my "entry"')
    assert re.findall(r"^define (?!internal).*", text, re.M) == ['define i32 @"my \\22entry\\22"(ptr %call) #0 {']
    assert text == print_llvm(sines(), cpu_target("haswell"), entry='my "entry"')
    with pytest.raises(Error, match="cannot be called 'sinf'"):
        print_llvm(sines(), cpu_target("haswell"), entry="sinf")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_object_links_into_a_c_program(tmp_path):
    host = cpu_target(None)
    (tmp_path / "sines.o").write_bytes(compile_object(print_llvm(sines(), host, entry="sines"), host))
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        int sines(void **);
        int main(void) {
            float x[64] = {[63] = 1};
            void *call[] = {0, 0, 0, (void *)1, x};
            return sines(call) || printf("%f", x[63]) < 0;
        }""")
    subprocess.run(["cc", "main.c", "sines.o", "-lm", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "main", text=True) == f"{np.sin(1):f}"


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_code_is_freed_with_its_kernel():
    def executable_bytes():
        gc.collect()
        spans = re.findall(r"^(\w+)-(\w+) r.x. 00000000 00:00 0 *$", Path("/proc/self/maps").read_text(), re.M)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    before = executable_bytes()
    kernels = [load(kernel_of([], [])) for _ in range(5)]
    assert executable_bytes() > before
    kernels.clear()
    assert executable_bytes() == before


def register_tile(lanes):
    """14 rows by 2 vectors of accumulators, carried through two loops and a branch."""
    X, W, Y = buffers(*[np.zeros(1, np.float32)] * 3)
    sums = {(row, v): Name(f"sum{row}_{v}", Type.FLOAT32, lanes) for row in range(14) for v in range(2)}
    weights = [Name(f"w{v}", Type.FLOAT32, lanes) for v in range(2)]
    step = [Let(w, Load(Address(W, op("*", j, 2 * lanes), v * lanes), lanes)) for v, w in enumerate(weights)]
    for row in range(14):
        x = Name(f"x{row}", Type.FLOAT32, lanes)
        step.append(Let(x, op("broadcast", Load(Address(X, op("+", op("*", j, 64), i), row)), lanes=lanes)))
        step += [Assign(sums[row, v], op("muladd", x, w, sums[row, v])) for v, w in enumerate(weights)]
    guarded = If(op(">", Load(Address(Y, i)), 0), (For(j, ZERO, index(32), 1, tuple(step)),))
    body = [Declare(name, Literal(0.0, Type.FLOAT32, lanes)) for name in sums.values()]
    body.append(For(i, ZERO, index(3), 1, (guarded,)))
    body += [Store(Address(Y, ZERO, k * lanes), name) for k, name in enumerate(sums.values())]
    return body, (X, W, Y)


@pytest.mark.parametrize("name", ["skylake-avx512", "sapphirerapids", "znver4"])
def test_accumulators_stay_in_512_bit_registers(name):
    text = asm(*register_tile(16), name)
    assert len(re.findall(r"vfmadd\w+ps.*zmm", text)) == 28
    assert not re.search(r"ymm|\(%rsp\)", text)
    inner_loop = text[text.index("vbroadcastss") : text.rindex("vfmadd")]
    assert not re.search(r"lea|vmovaps", inner_loop)


@pytest.mark.parametrize("name", ["neoverse-n1", "apple-m1"])
def test_arm_multiplies_and_adds_vectors(name):
    assert len(re.findall(r"fmla(\.4s\s|\sv\d+\.4s)", asm(*register_tile(4), name))) == 28


@pytest.mark.parametrize("name", ["x86-64", "haswell", "sapphirerapids", "cortex-a72", "apple-m1"])
def test_casts_and_extremes_call_nothing(name):
    arguments = buffers(*(np.zeros(1, dtype_of(type)) for type in TYPES))
    body = []
    for lanes, source in ((lanes, source) for lanes in (1, 8) for source in arguments):
        x = Load(Address(source, ZERO), lanes)
        stores = [Store(Address(y, index(8)), op("cast", x, type=y.type)) for y in arguments]
        if source.type in (Type.FLOAT32, Type.INT32):
            y = Load(Address(source, index(8)), lanes)
            stores += [Store(Address(source, index(k)), op(o, x, y)) for k, o in enumerate(["min", "fmax"])]
        body.append(Section("casts", tuple(stores)))
    callees = re.findall(r"^\s(?:callq?|bl)\s+(\S+)", asm(body, arguments, name), re.M)
    assert len(callees) == len(body)
    assert all("tcdsl.casts" in callee for callee in callees)


def test_llvm_knows_every_named_processor(capfd):
    for name in targets._NAMED:
        assert "ret" in asm([], [], name)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("name", ["haswell", "apple-m1"])
def test_the_pool_and_kernels_compile_for_other_systems(monkeypatch, platform, name):
    monkeypatch.setattr(targets.sys, "platform", platform)
    cpu = cpu_target.__wrapped__(name)
    monkeypatch.undo()
    assert b"pthread_create" in compile_object(pool_llvm(cpu), cpu)
    assert abi.ENTRY.encode() in compile_object(print_llvm(sines(), cpu), cpu)


@pytest.mark.parametrize("name", ["hazwell", "", "help", "i386"])
def test_unknown_processors_are_errors(name, capfd):
    with pytest.raises(Error, match="unknown CPU"):
        cpu_target(name)
    assert capfd.readouterr().err == ""


def test_targets():
    shapes = {
        name: (cpu.vector_bytes, cpu.registers, cpu.has_fma)
        for name in ("x86-64", "znver3", "skylake-avx512", "apple-m1")
        for cpu in [cpu_target(name)]
    }
    assert list(shapes.values()) == [(16, 16, False), (32, 16, True), (64, 32, True), (16, 32, True)]
    assert runs_here(cpu_target(None))
    assert runs_here(cpu_target("x86-64")) != runs_here(cpu_target("cortex-a53"))
