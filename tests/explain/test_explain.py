"""`kernel.explain()` agrees with the code that is emitted, and names the cause of each slow path."""

import re
from pathlib import Path

import pytest

import tcdsl
from tcdsl import Spec, cli
from tcdsl.driver import records
from tcdsl.driver.recipe import Recipe
from tcdsl.schedule.cpu.blocking import best_plan

CPU, GPU = "cpu:haswell", "cuda:sm_80"

PROGRAM = tcdsl.define("""
def dense(num(N, K) A, num(K, M) B) -> (Y) {
  twice(i, k) = 2 * A(i, k)
  T(i, j) +=! twice(i, k) * B(k, j)
  Y(i, j) = max(T(i, j), 0)
}
def product(num(N, K) A, num(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }
def chain(num(N, N) A) -> (Y) { Y(i, j) +=! A(i, k) * A(k, l) * A(l, j) }
def norm(num(N, D) X) -> (Y) {
  square(n) +=! X(n, d) * X(n, d)
  Y(n, d) = X(n, d) * rsqrt(square(n))
}
def scale(num(N, H, W) X, num(N) S) -> (Y, T) { Y(n, h, w) = X(n, h, w) * S(n)  T +=! X(n, h, w) }
def lookup(num(N) X, int(M) P) -> (Y) { Y(i) = asin(X(P(i))) + sin(X(P(i))) + float(i / P(i)) }
def histogram(int(N) P, num(N) V) -> (num(50000) H) { H(P(i)) +=! V(i) }
def turn(num(N, N) A) -> (Y) { Y(i, j) = A(j, i) }
def sample(num(N) X) -> (Y) { Y(i) = exp(X(9 * i)) }
""")


def kernel_of(name, *shapes, target=CPU, dtype="float32"):
    function = PROGRAM[name] if isinstance(name, str) else name
    names = function.__signature__.parameters
    specs = [Spec(shape, "int32" if name == "P" else dtype) for name, shape in zip(names, shapes, strict=True)]
    return tcdsl.compile(function, *specs, target=target)


CASES = {
    "dense": [(4, 256), (256, 4)],
    "chain": [(64, 64)],
    "norm": [(4096, 512)],
    "scale": [(30, 30, 30), (30,)],
    "lookup": [(1000,), (100000,)],
    "histogram": [(100000,), (100000,)],
    "turn": [(128, 128)],
}


@pytest.mark.parametrize("target", [CPU, GPU])
def test_texts(target, golden):
    kernels = {name: kernel_of(name, *shapes, target=target) for name, shapes in CASES.items()}
    texts = {name: kernel.explain() for name, kernel in kernels.items()}
    golden(f"explain/{target.partition(':')[0]}.txt", "\n".join(texts.values()))
    assert "twice is inlined into Y" in texts["dense"] and "Y is an epilogue of the sum T" in texts["dense"]
    assert re.search("factorised: Y'2 sums over [kl] first", texts["chain"])
    assert re.search("square.* and Y take turns on blocks of n", texts["norm"])
    assert "checks that X(P(i)) stays inside X (line 14)" in texts["lookup"]
    assert "i / P(i) does not divide by zero" in texts["lookup"]
    assert re.search("X is gathered.*values of P", texts["lookup"])
    assert "points can reach the same element" in texts["histogram"]
    assert [name for name in texts if "slow:" in texts[name]] == ["lookup", "histogram"]


def test_cpu_numbers_are_those_of_the_loops():
    kernel = kernel_of("product", (256, 256), (256, 256))
    text, loops = kernel.explain(), kernel.emit("loops")
    assert re.findall(r"(\d+) chunks", text)[-1] == re.findall(r"parallel \S+ in 0:(\d+)", loops)[-1]
    rows, columns = map(int, re.search(r"8 lanes along \w; tile i:(\d+) x j:(\d+)", text).groups())
    assert rows * columns // 8 <= loops.count("muladd")


def test_gpu_numbers_are_those_of_the_launches():
    kernel = kernel_of("product", (256, 256), (256, 256), target=GPU, dtype="float16")
    launches = [(str(entry.grid[0]), str(entry.block[0])) for entry in kernel._prepared.module().entries]
    assert re.findall(r"(\d+) blocks? of (\d+) threads", kernel.explain()) == launches
    assert "tensor cores" in kernel.explain() and "mma.sync" in kernel.emit("cuda")


def test_merged_indices_keep_their_names():
    text = kernel_of("scale", (30, 30, 30), (30,)).explain()
    assert "lanes along h*w" in text and "lanes along n*h*w" in text


@pytest.mark.parametrize(
    ("value", "slow"), [("asin(X(i))", "asin"), ("X(i) % 3", "%"), ("sin(X(i)) * exp(X(i)) * acos(X(0))", None)]
)
def test_library_calls(value, slow):
    function = tcdsl.define(f"def f(num(N) X) -> (Y) {{ Y(i) = {value} }}").f
    assert re.findall("called lane by lane for (.*)", kernel_of(function, (256,)).explain()) == [slow] * bool(slow)


def test_a_tuning_record_is_followed():
    kernel = kernel_of("sample", (900000,))
    backend, plans = kernel._prepared, {}

    def record(nest, cpu):
        plain = {"lane": None, "width": 1, "tile": {}, "packed": [], "shared": [], "blocks": {}}
        plans[records.nest_name(nest)] = records.encode(best_plan(nest, cpu), nest) | plain

    tcdsl.driver.pipeline.lower(backend.program, backend.cpu, Recipe(planner=record))
    assert "tuned" not in kernel.explain() and "8 lanes along i" in kernel.explain()
    backend.retune(records.write_record(plans, {}))
    text = kernel.explain()
    assert "no lanes; one thread; tuned" in text
    assert "slow: no lanes, as the tuning record" in text and "slow: one thread, as the tuning record" in text


@pytest.mark.parametrize("target", [CPU, GPU, "reference"])
@pytest.mark.parametrize("size", [0, 1])
def test_empty_and_single_points(target, size):
    text = kernel_of("norm", (size, size), target=target).explain()
    assert text.startswith(f"norm(N={size}, D={size})\ntarget: {target}")
    assert ("slow: each statement is interpreted" in text) == ("slow" in text) == (target == "reference")


def test_command(capsys, tmp_path):
    path = Path(tmp_path, "turn.tc")
    path.write_text(PROGRAM.turn.source)
    assert cli.main(["emit-kernel", str(path), "--size", "N=64", "--target", CPU, "--emit", "explain"]) == 0
    assert capsys.readouterr().out == kernel_of("turn", (64, 64)).explain()
