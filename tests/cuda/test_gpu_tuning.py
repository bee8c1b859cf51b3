"""Tuning CUDA kernels. On the stand-in the kernels are real, and the test says how long each takes."""

import json
import random
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tcdsl
from tcdsl.api import autotune
from tcdsl.cli import main
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.live import retune
from tcdsl.driver.records import write_record
from tcdsl.runtime.cuda import launch
from tcdsl.runtime.cuda.driver import open_device
from tcdsl.runtime.cuda.stopwatch import Stopwatch
from tcdsl.runtime.device.array import Place
from tcdsl.runtime.store import TUNING
from tcdsl.schedule.machines import Gpu
from tcdsl.support.errors import CompilerBug
from tcdsl.support.thresholds import Thresholds
from tcdsl.tuning import gpu as tuner
from tcdsl.tuning import proposals, search
from tests.support.cuda.device_arrays import Interface
from tests.support.cuda.toolchain import ON_GPU
from tests.support.defs import last_def
from tests.support.recipes import prepared
from tests.support.sweeps import long, sweep

ROWS = "def rows(float(N, D) X) -> (S) { S(n) +=! X(n, d) }"
CHANNELS = "def channels(float(N, C, S) X) -> (Y) { Y(c) +=! X(n, c, s) }"
MATMUL = "def matmul(float(M, K) A, float(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }"
X = np.random.default_rng(0).integers(-9, 9, (6, 64)).astype(np.float32)
NAME = "S(n:6; d:64) from X"
PLAN = {
    "kind": "threads",
    "tile": {"d": 4},
    "left": ["n"],
    "reduced": ["d"],
    "threads": 64,
    "team": 4,
    "is_team_inner": True,
    "splits": 2,
}


class Card:
    """A kernel takes a second to compile. `speed(n)` is the time of the nth; 0 is the default."""

    def __init__(self):
        self.now, self.sources, self.ran = 0.0, [], []
        self.speed, self.spoil = lambda n: 4e-3 * 0.8**n, lambda n, source: source

    def duration(self, source, symbol, words):
        if symbol == "tcdsl_wait":
            return words[-1] * 2e-9
        self.ran.append(source)
        is_first = symbol == re.search(r"__global__ .*? (\w+)\(\n", source)[1]
        return self.speed(self.sources.index(source)) if is_first and source in self.sources else 0


@pytest.fixture
def card(stand_in, cache_folder, monkeypatch):
    card, compile = Card(), CudaCall.compile

    def slow_compile(*args):
        module = compile(*args)
        card.now += 1
        card.sources.append(card.spoil(len(card.sources), module.source))
        return type(module)(card.sources[-1], module.steps, module.workspace_bytes)

    stand_in.duration = card.duration
    monkeypatch.setattr(CudaCall, "compile", slow_compile)
    monkeypatch.setattr(autotune, "time", SimpleNamespace(perf_counter=lambda: card.now))
    monkeypatch.setattr(search, "clock", lambda: card.now)
    monkeypatch.setattr(tuner, "_compilers", lambda: 1)
    monkeypatch.setattr(proposals, "Random", lambda: random.Random(0))
    yield card
    for entry in TUNING.entries():  # prepared calls outlive a test
        retune(entry.name.partition(".")[0], None)


def records():
    return [json.loads(TUNING.read(entry.name.partition(".")[0])) for entry in TUNING.entries()]


def cuda_of(source=ROWS, *arrays, target="cuda"):
    return tcdsl.compile(last_def(source), *arrays or [X], target=target).emit("cuda")


def tuned(seconds, *arrays, source=ROWS):
    session = autotune.start_session(last_def(source), arrays or (X,), {}, seconds, "cuda")
    session.run()
    return session.outcome


def with_record(plans, source=ROWS, *arrays):
    arrays = arrays or [X]
    TUNING.write(prepared(last_def(source), *arrays, target="cuda").tuning_key(Gpu(80)), write_record(plans, {}))
    return tcdsl.compile(last_def(source), *arrays, target="cuda")


def test_the_fastest_is_kept_for_its_architecture_and_later_calls_run_it(card):
    rows, default, other = last_def(ROWS), cuda_of(), cuda_of(target="cuda:sm_90")
    x = Interface.of(X)
    rows(x)
    card.speed = lambda n: [4e-3, 3e-3, 2e-3][n] if n < 3 else 5e-3
    kernel = tcdsl.autotune(rows, x, seconds=9)
    assert card.now <= 9
    assert kernel.emit("cuda") == cuda_of() == cuda_of(target="cuda:sm_80") == card.sources[2] != default
    assert cuda_of(target="cuda:sm_90") == other
    assert "tuned" in kernel.explain()
    [record] = records()
    assert (record["format"], record["about"]["gpu"], record["about"]["speed_up"]) == (1, "sm_80", 2)
    np.testing.assert_array_equal(np.asarray(rows(x)), X.sum(1))
    assert card.ran[-1] == card.sources[2]


def test_a_shape_with_a_record_leaves_the_kernel_with_run_time_sizes(card):
    rows = last_def(ROWS)
    for count in (4, 5):
        rows(Place(0).upload(X[:count]))
    assert tuned(7, tcdsl.Spec(X.shape, "float32")).plans
    np.testing.assert_array_equal(np.asarray(rows(Place(0).upload(X))), X.sum(1))
    assert card.ran[-1] == cuda_of() in card.sources[1:]


GATHER = "def f(float(N) X, int(M, K) I) -> (S) { S(m) +=! X(I(m, k)) }"
AWKWARD = {
    "reversed": (ROWS, X[::-1, ::-1]),
    "broadcast": (ROWS, np.broadcast_to(X[0], X.shape)),
    "with gaps": (ROWS, X[::2, ::8]),
    "with NaNs": (ROWS, np.where(X == 8, np.nan, X)),
    "with no terms": (ROWS, X[:, :0]),
    "scalars": ("def f(float(N, D) X, float a, int k) -> (S) { S(n) +=! a * X(n, d) + k }", X, 2.0, 3),
    "checked subscripts": (GATHER, X[0], abs(X).astype(np.int32)),
    "a loop": (
        "def f(float(B, T) X) -> (float(B, T) Y) { for t in 0:T { Y(b, t) = X(b, t) - (Y(b, t - 1) ?? 0) } }",
        X,
    ),
}


@pytest.mark.parametrize("name", sweep(AWKWARD, quick=[]))
def test_awkward_arguments(card, name):
    source, *given = AWKWARD[name]
    arguments = [Place(0).upload(x) if isinstance(x, np.ndarray) else x for x in given]
    outcome = tuned(7, *arguments, source=source)
    assert outcome.plans
    assert outcome.wrong == outcome.unfit == 0
    np.testing.assert_array_equal(np.asarray(last_def(source)(*arguments)), last_def(source)(*given))
    assert card.ran[-1] != card.sources[0]


def after_the_signature(source, text):
    return re.sub(r"(__global__ [^{]*\{)", rf"\1 {text}", source, count=1)


SPOILERS = {
    "other values": (lambda source: re.sub(r"(\bS\[.*\] = )", r"\1 1.0f + ", source), "wrong"),
    "nothing written": (lambda source: after_the_signature(source, "if (threadIdx.x < 4096) return;"), "wrong"),
    "refused by the compiler": (lambda source: source + "syntax error", "unfit"),
    "refused at the launch": (lambda source: re.sub(r"bounds__\(\d+", "bounds__(1", source), "unfit"),
}


@pytest.mark.parametrize("how", sweep(SPOILERS, ["other values", "refused at the launch"]))
def test_a_fast_candidate_that_is_wrong_or_cannot_run_is_dropped(card, how):
    spoil, count = SPOILERS[how]
    card.spoil = lambda n, source: spoil(source) if n else source
    outcome = tuned(7)
    assert getattr(outcome, count) == outcome.tried > 0
    assert not outcome.plans
    assert not records()


def test_a_candidate_that_damages_its_input_is_dropped_and_the_next_has_a_whole_one(card, stand_in):
    def damage(source, symbol, words):
        if symbol != "tcdsl_wait" and card.sources.index(source) == 1:
            stand_in._bytes(words[0] + 4 * X.size - 4, 4).view(np.float32)[0] = 0.0001
        return card.duration(source, symbol, words)

    stand_in.duration, x = damage, Place(0).upload(np.concatenate([X.ravel()[:-1], [0]], dtype="f").reshape(X.shape))
    outcome = tuned(8, x)
    assert outcome.wrong == 1 < outcome.tried
    assert outcome.plans
    assert np.asarray(x)[-1, -1] == 0


def test_a_candidate_that_spills_is_dropped(card, monkeypatch):
    compile_cuda = launch.compile_cuda

    def spilling(source, arch):
        binary = compile_cuda(source, arch)
        if source in card.sources[1:]:
            for symbol, usage in binary.usage.items():
                binary.usage[symbol] = type(usage)(usage.registers, 8, usage.shared_bytes)
        return binary

    monkeypatch.setattr(launch, "compile_cuda", spilling)
    outcome = tuned(7)
    assert outcome.unfit == outcome.tried > 0
    assert set(card.ran) == {card.sources[0]}


def test_a_compile_that_does_not_end_is_not_waited_for(card, monkeypatch):
    binary_for, release = tuner.binary_for, threading.Event()

    def stuck(module, device):
        if module.source != card.sources[0]:
            release.wait(60)
            raise CompilerBug("too late")
        return binary_for(module, device)

    monkeypatch.setattr(tuner, "binary_for", stuck)
    monkeypatch.setattr(search.Search, "_afford", lambda *_: None)
    outcome = tuned(4.3)
    release.set()
    assert outcome.tried == 0


@pytest.mark.parametrize("launch_seconds", [5e-6, 1e-4])
def test_the_time_that_the_host_takes_to_launch_is_not_counted(card, stand_in, launch_seconds):
    call, device = prepared(last_def(ROWS), X, target="cuda"), open_device(0)
    loaded, arrays = launch.LoadedModule(call.module(), device), [Place(0).upload(x) for x in (X, X[:, 0].copy())]
    card.sources, card.speed, stand_in.launch_seconds = [call.module().source], lambda n: 2e-6, launch_seconds

    def work():
        for _ in range(20):
            loaded.enqueue(queue, [x.address for x in arrays], 0, loaded.at_sizes()[1])

    stopwatch = Stopwatch(device)
    with device.queue(stand_in.new_stream()) as queue:
        assert stopwatch.seconds(queue, work, 20) == pytest.approx(40e-6, abs=1e-6)


def test_the_commands_and_ctrl_c(card, capsys, tmp_path, monkeypatch):
    (tmp_path / "rows.tc").write_text(ROWS)
    sized = [str(tmp_path / "rows.tc"), "--size", "N=6,D=64", "--target", "cuda"]
    agrees = tuner.GpuTrial.agrees

    def interrupted(trial, kernel):
        if records():
            raise KeyboardInterrupt
        return agrees(trial, kernel)

    monkeypatch.setattr(tuner.GpuTrial, "agrees", interrupted)
    assert main(["tune", *sized]) == 130
    assert re.search(r"for sm_80 on stand-in, interrupted.*3.20 ms, 1.25 times as fast", capsys.readouterr().out, re.S)
    assert main(["emit-kernel", *sized]) == 0
    assert capsys.readouterr().out.strip() == card.sources[1].strip()
    assert main(["bench", *sized]) == 0
    assert re.search(r"GPU 0 \(stand-in, sm_80\).*time +3.20 ms", capsys.readouterr().out, re.S)
    assert main(["export", *sized, "-o", str(tmp_path)]) == 0
    [plan] = records()[0]["plans"].values()
    assert f"__launch_bounds__({plan['threads']}, 1) tcdsl_" in (tmp_path / "rows.cu").read_text()


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", ["export", "emit-kernel"])
def test_a_command_that_opens_no_gpu_says_if_another_architecture_is_tuned(cache_folder, capsys, tmp_path, command):
    def complaint(target):
        arguments = [str(tmp_path / "rows.tc"), "--size", "N=6,D=64", "--target", target, "-o", str(tmp_path / "out")]
        assert main([command, *arguments]) == 0
        return capsys.readouterr().err

    (tmp_path / "rows.tc").write_text(ROWS)
    assert not complaint("cuda")
    TUNING.write(prepared(last_def(ROWS), X, target="cuda").tuning_key(Gpu(90)), write_record({NAME: PLAN}, {}))
    assert "untuned code for sm_80: give --target cuda:sm_90 for the tuned code" in complaint("cuda")
    assert not complaint("cuda:sm_80")


@pytest.mark.parametrize("grad", [False, long(True)])
def test_a_step_in_pytorch(card, randn, grad):
    rows, x = last_def(ROWS), randn(6, 64).requires_grad_(grad)

    def step():
        y = rows(x)
        if grad:
            y.backward(randn(6))
        return y

    card.speed = lambda n: 4e-3 if card.sources[n] in before else 1e-3
    with tcdsl.autotuning(seconds=16 if grad else 7) as report:
        step(), step()
        before = set(card.ran)
    assert [kernel.calls for kernel in report.kernels] == [2] * (1 + grad)
    assert report.kernels[0].speed_up == 4
    card.ran.clear()
    np.testing.assert_allclose(step().tolist(), x.sum(1).tolist(), atol=1e-5)
    assert set(card.ran) - before


def test_a_step_goes_on_when_pytorch_has_no_memory_for_the_copies(card, randn, monkeypatch):
    def full(place, size):
        raise pytest.importorskip("torch").OutOfMemoryError("CUDA out of memory")

    with tcdsl.autotuning(seconds=7) as report:
        last_def(ROWS)(randn(6, 64))
        monkeypatch.setattr("tcdsl.interop.pytorch.cuda.TorchPlace.allocate", full)
    assert [kernel.note for kernel in report.kernels] == ["failed: out of memory"]


BINS = "def bins(float(N) X, int64(N) I) -> (float(4) Y) { Y(I(n)) +=! X(n) }"


@pytest.mark.parametrize("way", sweep(["alone", "in a step", "at run-time sizes"], ["at run-time sizes"]))
def test_the_deterministic_kernel_is_tuned_apart_from_the_usual_one(card, randn, monkeypatch, way):
    bins, x = last_def(BINS), randn(96)
    places = x.new_tensor(np.arange(96) % 4).long()
    usual = prepared(bins, x, places, target="cuda") if way != "at run-time sizes" else None
    monkeypatch.setattr("tcdsl.interop.pytorch.cuda.TorchPlace.wants_determinism", lambda self: True)
    card.speed = lambda n: 1e-3 if n else 4e-3
    if way == "alone":
        tcdsl.autotune(bins, x, places, seconds=7)
    else:
        if not usual:
            bins(x[:90], places[:90])
        with tcdsl.autotuning(seconds=7):
            bins(x, places)
    assert len(records()) == 1
    np.testing.assert_allclose(bins(x, places).tolist(), x.reshape(-1, 4).sum(0).tolist(), atol=1e-5)
    assert card.ran[-1] in card.sources[1:]
    assert not (usual or prepared(bins, x, places, target="cuda")).tuning(Gpu(80))


def test_the_deterministic_kernel_follows_the_usual_record_until_it_has_its_own(cache_folder):
    call = prepared(last_def(ROWS), X, target="cuda")
    twin, default = call.deterministic, call.emit("deterministic")
    retune(call.tuning_key(Gpu(80)), write_record({NAME: PLAN}, {}))
    assert twin.emit("cuda") != default
    retune(twin.tuning_key(Gpu(80)), write_record({}, {}))
    assert twin.emit("cuda") == default
    for each in call, twin:
        retune(each.tuning_key(Gpu(80)), None)


def test_a_record_also_serves_unaligned_arguments(card):
    kernel, skewed = with_record({NAME: PLAN}), Place(0).upload(np.concatenate([[0], X.ravel()], dtype="f"))[1:]
    for x in (X, skewed.reshape(X.shape)):
        np.testing.assert_array_equal(np.asarray(kernel(x)), X.sum(1))
    assert len(set(card.ran)) == 2
    assert all("__launch_bounds__(64, 1)" in source and "rows_1" in source for source in card.ran)


FAULTS = [
    *[{"tile": tile} for tile in ({"d": 5}, {"d": 0}, {"d": -4}, {"e": 2}, {"d": 4.0}, {"d": 64}, {"d": 64, "n": 6})],
    *[{"team": team} for team in (0, 3, -4, 32, 128, True, "4", 1 << 70)],
    *[{"splits": splits} for splits in (0, -1, 5, 1 << 70)],
    *[{"threads": threads} for threads in (0, 2, 48, 2048)],
    *[{"left": left} for left in ([], ["d"], ["n", "n"], "n")],
    *[{"kind": kind} for kind in ("product", "block", "future", None, [])],
    {"reduced": []},
]


def test_a_plan_that_is_not_legal_is_passed_over(cache_folder):
    default = cuda_of()
    assert with_record({NAME: PLAN}).emit("cuda") != default
    for data in [*(PLAN | fault for fault in FAULTS), None, 7, [], {}, {"lane": "d", "width": 8}]:
        assert with_record({NAME: data}).emit("cuda") == default, data


def test_a_record_cannot_make_a_long_sum_inaccurate(cache_folder):
    x, name, alone = tcdsl.Spec((6, 1 << 20), "float32"), "S(n:6; d:1048576) from X", PLAN | {"team": 1, "splits": 1}
    for plan in alone, PLAN:
        assert "carried into float64 every 512 terms; tuned" in with_record({name: plan}, ROWS, x).explain()
    a, b = tcdsl.Spec((64, 1 << 16), "float32"), tcdsl.Spec((1 << 16, 64), "float32")
    name, plan = "C(i:64, j:64; k:65536) from A, B", PRODUCT | {"splits": 8}
    assert "8 shares, which another launch merges; tuned" in with_record({name: plan}, MATMUL, a, b).explain()
    assert "tuned" not in with_record({name: plan | {"splits": 7}}, MATMUL, a, b).explain()


PRODUCT = {
    "kind": "product",
    "tile": [64, 32],
    "share": [4, 4],
    "depth": 16,
    "tiled": ["k"],
    "tensor_type": None,
    "along_depth": [True, False],
    "async": [False, True],
    "stages": 3,
    "splits": 1,
}


def test_plans_that_overfill_shared_memory_give_way_to_the_defaults_of_that_precision(cache_folder, monkeypatch):
    specs = [tcdsl.Spec((256, 256), "float32")] * 2
    monkeypatch.setattr("tcdsl.schedule.gpu.kernel.most", lambda size: 1 << 30)
    with tcdsl.options(precision="fast"):
        default = cuda_of(MATMUL, *specs)
        assert with_record({"C(i:256, j:256; k:256) from A, B": PRODUCT}, MATMUL, *specs).emit("cuda") == default
    assert "tf32" in default


def test_the_search_varies_every_part_of_a_plan(card):
    """Only proposals are drawn, so nothing is compiled for them."""
    seen = {}
    for source, *shapes in [(MATMUL, (256, 512), (512, 128)), (SOFTMAX, (4096, 8, 96)), (CHANNELS, (9, 5, 96))]:
        specs = [tcdsl.Spec(shape, "float32") for shape in shapes]
        call = prepared(last_def(source), *specs, target="cuda")
        subject = tuner.GpuSubject(call, specs, Place(0))
        subject.default()
        drawn, best = proposals.Proposals(subject.explorers()), {}
        for turn in range(120):
            name, data = drawn.next(best, 1)
            best |= {name: data} if turn > 60 and turn % 10 < 3 else {}
            for key, value in data.items():
                seen.setdefault((source, name, data["kind"], key), set()).add(json.dumps(value))
    varied = {f"{kind} {key}" for (*_, kind, key), values in seen.items() if len(values) > 1}
    assert varied >= {"block threads", *(f"threads {key}" for key in PLAN if key != "kind")}
    assert varied >= {f"product {key}" for key in PRODUCT if key not in ("kind", "tiled", "tensor_type")}
    assert {kind for source, _, kind, _ in seen if source is MATMUL} == {"product", "threads"}


def test_a_plan_in_a_block_follows_the_size_of_that_block(cache_folder):
    x, name = tcdsl.Spec((4096, 8, 96), "float32"), "Top(n@rows:4096; d:768) from X"
    plan = PLAN | {"tile": {"d": 2}, "left": [], "team": 64, "splits": 1}
    text = with_record({name: plan, f"block of {name}": {"kind": "block", "threads": 256}}, SOFTMAX, x).explain()
    assert "blocks of 256 threads" in text
    assert "teams of 256 threads share a reduction; tuned" in text


def test_attention_is_tried_in_each_shape_of_block_and_in_separate_launches(card):
    specs = [tcdsl.Spec((16, 1024, 16), "float32")] * 3
    subject = tuner.GpuSubject(prepared(last_def(ATTENTION), *specs, target="cuda"), specs, Place(0))
    subject.default()
    drawn, shapes = proposals.Proposals(subject.explorers()), Thresholds().gpu_pairs_blocks
    entries = [drawn.next({}, 1) for _ in range(len(shapes) + 1)]
    assert entries == [("blocks of pairs", {"shape": shape}) for shape in [*map(list, shapes), None]]
    assert subject.usable(dict(entries[:1])) == dict(entries[:1])
    texts = [
        with_record({"blocks of pairs": {"shape": shape}}, ATTENTION, *specs).explain()
        for shape in ([3, 3], list(shapes[-1]), None)
    ]
    assert texts[0].count("\n") == texts[1].count("\n") != texts[2].count("\n")
    assert texts[0] != texts[1]


ATTENTION = """def f(float(B, N, D) Q, float(B, N, D) K, float(B, N, D) V) -> (O) {
  S(b, i, j) +=! Q(b, i, d) * K(b, j, d)
  O(b, i, d) +=! exp(S(b, i, j)) * V(b, j, d)
}"""
SOFTMAX = """def f(float(N, H, D) X) -> (Y) {
  Top(n) max=! X(n, h, d)
  Z(n) +=! exp(X(n, h, d) - Top(n))
  Y(n, h, d) = exp(X(n, h, d) - Top(n)) / Z(n)
}"""


@pytest.mark.skipif(not ON_GPU, reason="it needs a real GPU")
@pytest.mark.parametrize(
    ("source", "shapes"), [(MATMUL, [(1000, 512), (512, 768)]), (SOFTMAX, [(4096, 8, 96)])], ids=["matmul", "softmax"]
)
def test_on_a_real_gpu_no_candidate_is_wrong(gpu, cache_folder, source, shapes):
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    outcome = tuned(10, *map(Place(0).upload, arrays), source=source)
    print(outcome)
    assert outcome.tried >= 2
    assert outcome.wrong == 0
    assert 2e-6 < outcome.default_seconds < 1e-2
    function = last_def(source)
    np.testing.assert_allclose(tcdsl.compile(function, *arrays, target="cuda")(*arrays), function(*arrays), rtol=1e-4)
