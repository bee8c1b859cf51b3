"""The disk cache: what a warm start skips, that it changes nothing else, and what a bad folder or entry costs."""

import json
import os
import shutil
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl import cli
from tcdsl.api.function import routine_of
from tcdsl.api.program import library_names
from tcdsl.driver import checked_file
from tcdsl.driver.plain import from_plain, to_plain
from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.disk_cache import CODE
from tcdsl.runtime.store import TUNING, digest
from tests.support.paths import ROOT

SCALE = "def f(num(N) X, int s = 2) -> (Y) { Y(i) = X(i) * s + 1 where i in 0:min(N, 9 * s) }"  # s is static
X = np.arange(6, dtype=np.float32)

pytestmark = pytest.mark.usefixtures("cache_folder")


def call_afresh():
    np.testing.assert_array_equal(tcdsl.define(SCALE).f(X), X * 2 + 1)


def python(script, root=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(root)}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=root, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_warm_process_neither_parses_nor_compiles():
    script = """
import json, sys, numpy as np, tcdsl
tcdsl.set_num_threads(2)
x, w = np.ones((2, 16, 40, 40), "f"), np.ones((16, 16, 3, 3), "f")
y = tcdsl.ops.conv2d(x, w)
f = tcdsl.define("def f(num(N, K) A) -> (Y) { T(i) +=! A(i, k)  Y(i) = T(i) * T(i) }").f
A = np.full((2, 3), 2.0)
results = [y, tcdsl.grad(f)(A, [1, 1]), tcdsl.jvp(f)(A, A), tcdsl.vjp(f, A)[1]([3, 3])]
heavy = {"lark", "tcdsl.check", "tcdsl.transforms.autodiff", "tcdsl.driver.pipeline", "tcdsl.ir.loops.nodes"}
print(json.dumps([[np.unique(r).tolist() for r in results], len(heavy & set(sys.modules))]))
"""
    values = [[144], [12], [72], [36]]
    assert json.loads(python(script)) == [values, 5]
    assert json.loads(python(script)) == [values, 0]


def test_an_edit_of_the_compiler_starts_afresh_and_spoils_nothing(tmp_path):
    for name in ("tcdsl", "grammars"):
        shutil.copytree(ROOT / name, tmp_path / name)
    recall = "from tcdsl.runtime import disk_cache as c; {}; print(c.remembered('key', lambda: b'{}').decode())"
    edit = "print('#', file=open('tcdsl/schedule/cpu/tile.py', 'a'), flush=True)"
    assert python(recall.format("pass", "old"), tmp_path) == "old\n"
    assert python(recall.format(f"{edit}; c.keep('key', b'mixed')", "unused"), tmp_path) == "old\n"
    assert python(recall.format("pass", "new"), tmp_path) == "new\n"


def test_whatever_changes_the_code_changes_the_key(compiles, monkeypatch):
    def call_all():
        for source, x, s, wanted in [
            (SCALE, X, 2, X * 2 + 1),
            (SCALE.replace("+ 1", "+ 3"), X, 2, X * 2 + 3),
            (SCALE, X, 5, X * 5 + 1),
            (SCALE, X[:4], 2, X[:4] * 2 + 1),
            (SCALE, X[::-1], 2, X[::-1] * 2 + 1),
            (SCALE, X.astype("int32"), 2, X * 2 + 1),
        ]:
            np.testing.assert_array_equal(tcdsl.define(source).f(x, s), wanted)
        tcdsl.compile(tcdsl.define(SCALE).f, X, target="cpu:neoverse-n1")

    call_all()
    call_all()
    assert len(compiles) == 7
    monkeypatch.setattr(jit, "version", lambda: "another LLVM")
    call_afresh()
    assert len(compiles) == 8


@pytest.mark.parametrize("name", library_names())
def test_a_def_comes_back_with_its_positions(name):
    program = tcdsl.library(name)
    for function in map(program.__getitem__, program):
        definition = routine_of(function).definition
        back = from_plain(json.loads(json.dumps(to_plain(definition))), definition.span.source)
        assert back == definition
        assert [(s.span, s.spans) for s in back.statements] == [(s.span, s.spans) for s in definition.statements]


def test_odd_constants_come_back(compiles):
    source = "def f(double(N) X) -> (A, B, C) { A(i) = X(i) * -0.0  B(i) = X(i) - inf  C(i) = X(i) * 0.1 }"
    for _ in range(2):
        a, b, c = tcdsl.define(source).f([1.0])
        assert (np.signbit(a[0]), b[0], c[0]) == (True, -np.inf, 0.1)
    assert len(compiles) == 1


def test_errors_and_warnings_are_the_same_warm_as_cold(compiles, monkeypatch):
    source = "def f(float(N) X, int(M) P, int(K) Q) -> (Y) {\n  Y(i) = X(P(i)) + 6 / Q(i)\n}"

    def messages(text=source):
        with warnings.catch_warnings(record=True, action="always") as caught:
            f = tcdsl.define(text, "pick.tc").f
        found, out = [(w.category.__name__, str(w.message)) for w in caught], np.zeros(2, "f")
        for arguments in ([X, [0, 9], [1, 1]], [X, [0, 1], [1, 0]], [[X], [0, 1], [1, 1]]):
            with pytest.raises(tcdsl.Error) as error:
                f(*arguments, out=out)
            found.append((error.type.__name__, str(error.value)))
        assert not out.any()
        return found

    cold, moved = messages(), messages("\n\n" + source)
    assert [kind for kind, _ in cold] == [
        "ExtentWarning",
        "SourceWarning",
        "BoundsError",
        "DivisionError",
        "ShapeError",
    ]
    assert cold[2][1].startswith("pick.tc:2:") and moved[2][1].startswith("pick.tc:4:")
    monkeypatch.delattr(checked_file, "parse")
    assert messages() == cold
    assert len(compiles) == 1


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut": lambda data, other: data[:-9],
    "flipped": lambda data, other: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
    "swapped": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, compiles):
    call_afresh()
    files = {path: path.read_bytes() for path in CODE.folder.iterdir()}
    contents = list(files.values())
    for n, (path, data) in enumerate(files.items()):
        path.write_bytes(DAMAGE[damage](data, contents[n - 1]))
    call_afresh()
    call_afresh()
    assert len(compiles) == 2


def test_entries_are_private(cache_folder):
    umask = os.umask(0)
    try:
        call_afresh()
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [cache_folder, *cache_folder.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("shared", ["folder", "files", "owner"])
def test_what_another_user_could_have_written_is_ignored(shared, compiles, monkeypatch):
    call_afresh()
    if shared == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        for path in [CODE.folder] if shared == "folder" else CODE.folder.iterdir():
            path.chmod(0o770)
    call_afresh()
    assert len(compiles) == 2


def test_an_unusable_folder_only_costs_speed(cache_folder, compiles, capsys):
    cache_folder.write_text("a file")
    call_afresh()
    call_afresh()
    assert (len(compiles), cache_folder.read_text()) == (2, "a file")
    assert cli.main(["cache", "info"]) == 0
    assert "is not used: Not a directory" in capsys.readouterr().out


def test_a_failed_write_leaves_the_old_entry_and_nothing_else(monkeypatch):
    def full(*args, **kwargs):
        raise OSError("no space left")

    disk_cache.keep("key", b"old")
    monkeypatch.setattr(os, "replace", full)
    disk_cache.keep("key", b"new")
    assert (disk_cache.recall("key"), len(os.listdir(CODE.folder))) == (b"old", 1)


def test_the_size_is_bounded_and_the_least_recently_used_go(monkeypatch):
    monkeypatch.setenv("TCDSL_CACHE_MB", "0.25")
    TUNING.write(digest("record"), b"tuned")
    disk_cache.keep("used", b"often")
    for n in range(100):
        disk_cache.keep(n, bytes(10_000))
        for path in CODE.folder.iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert disk_cache.recall("used") == b"often"
        assert sum(path.stat().st_size for path in CODE.folder.iterdir()) <= 2**18
    kept = [n for n in range(100) if disk_cache.recall(n)]
    assert len(kept) > 10 and kept == list(range(kept[0], 100))
    assert TUNING.read(digest("record")) == b"tuned"


def test_a_size_of_zero_switches_it_off(cache_folder, monkeypatch):
    monkeypatch.setenv("TCDSL_CACHE_MB", "0")
    call_afresh()
    assert not cache_folder.exists()
    monkeypatch.setenv("TCDSL_CACHE_MB", "1GB")
    with pytest.raises(tcdsl.Error, match="TCDSL_CACHE_MB is '1GB'"):
        call_afresh()


def test_clear_removes_only_our_code(cache_folder, capsys):
    def tcdsl_cache(*words):
        assert cli.main(["cache", *words]) == 0
        return capsys.readouterr().out

    assert "0 files" in tcdsl_cache("clear") and not cache_folder.exists()
    call_afresh()
    count, record = len(CODE.entries()), TUNING.write(digest("record"), b"tuned")
    theirs = {cache_folder / "thesis.tex", CODE.folder / "main.c", CODE.folder / "a.tcdsl", TUNING.folder / "piano"}
    for path in theirs:
        path.write_text("theirs")
    info = tcdsl_cache("info")
    assert str(cache_folder) in info and f"code: {count} files" in info and "tuning records: 1 file," in info
    assert f"removed code: {count} files" in tcdsl_cache("clear")
    assert set(filter(Path.is_file, cache_folder.rglob("*"))) == {*theirs, record}
    tcdsl_cache("clear", "--tuning")
    assert set(filter(Path.is_file, cache_folder.rglob("*"))) == theirs


def test_a_cubin_is_compiled_once(monkeypatch):
    from tcdsl.runtime.cuda import nvrtc

    source = 'extern "C" __global__ void one(float* y) { *y = 1; }'
    try:
        binary = nvrtc.compile_cuda(source, 80)
    except tcdsl.DeviceError as error:
        pytest.skip(error.message)
    assert binary.cubin.startswith(b"\x7fELF") and binary.usage["one"].registers
    assert nvrtc.compile_cuda(source, 90).cubin != binary.cubin
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.compile_cuda(source, 80) == binary
