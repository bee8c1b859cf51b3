"""The default number of threads under a CPU quota, in Python and in exported code. The control groups are made up."""

import os
from pathlib import Path

import pytest

from tcdsl.runtime import quota, threads
from tests.support.exporting import build, execute, export

CORES = 64
V2 = "30 22 0:26 {root} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "37 36 0:33 {root} {at} rw,relatime - cgroup cgroup rw,cpu,cpuacct\n"
OVERLAY = f"20 1 0:20 / / rw - overlay overlay rw,lowerdir={'/a/layer:' * 1000}\n"


def v1(group, quota, period=100000):
    return {f"{group}/cpu.cfs_quota_us": f"{quota}\n", f"{group}/cpu.cfs_period_us": f"{period}\n"}


# The process's groups, the mounts, the groups' files, and the right number of threads.
MACHINES = {
    "docker": ("0::/", V2.format(root="/", at="sys"), {"sys/cpu.max": "200000 100000\n"}, 2),
    "no limit": ("0::/", V2.format(root="/", at="sys"), {"sys/cpu.max": "max 100000\n"}, CORES),
    "a fraction": ("0::/", "", {"sys/cpu.max": "125000 50000\n"}, 3),
    "less than a core": ("0::/", "", {"sys/cpu.max": "1000 100000\n"}, 1),
    "more than the cores": ("0::/", "", {"sys/cpu.max": "20000000 100000\n"}, CORES),
    "the least is between": (
        "0::/pods/a pod/b:c",
        OVERLAY + V2.format(root="/", at="elsewhere"),
        {
            "elsewhere/pods/cpu.max": "900000 100000\n",
            "elsewhere/pods/a pod/cpu.max": "500000 100000\n",
            "elsewhere/pods/a pod/b:c/cpu.max": "700000 100000\n",
            "elsewhere/pods/other/cpu.max": "100000 100000\n",
            "cpu.max": "100000 100000\n",
        },
        5,
    ),
    "v1": (
        "5:cpuset:/small\n4:cpuacct,cpu:/a/b\n1:name=systemd:/small\n0::/",
        V1.format(root="/", at="old") + V2.format(root="/", at="sys/unified"),
        v1("old", -1) | v1("old/a", 350000) | v1("old/a/b", -1) | v1("old/small", 100000),
        4,
    ),
    "v1 in a container": ("4:cpu,cpuacct:/docker/abc", "", v1("sys/cpu", 600000), 6),
    "a group inside a container": (
        "4:cpu:/docker/abc/job",
        V1.format(root="/docker/abc", at="sys/cpu"),
        v1("sys/cpu", 600000) | v1("sys/cpu/job", 30000, 10000),
        3,
    ),
    "another group's mount": ("4:cpu:/ab", V1.format(root="/a", at="old"), v1("old", 100000), CORES),
    "nonsense": ("0::/a\n\n:\nx", " - cgroup2 \n", {"sys/cpu.max": "5 0\n", "sys/a/cpu.max": "many\n"}, CORES),
    "no control groups": (None, None, {}, CORES),
}

# Its own `sched_getaffinity` stands in for the C library's.
COUNTER = f"""
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include "waves.h"
int sched_getaffinity(int process, size_t size, void *mask) {{
  (void)process, (void)size;
  memset(mask, 255, {CORES // 8});
  return 0;
}}
static float x[1 << 22], y[1 << 22];
int main(void) {{
  int count = -2, status = waves(x, y);
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  printf("%d", count);
  return status;
}}
"""


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """A program that prints how many threads it has after a call. It reads the files of its working folder."""
    folder = tmp_path_factory.mktemp("quota")
    with pytest.MonkeyPatch.context() as patch:
        use_working_folder(patch)
        assert export(folder, "def waves(float(N) X) -> (Y) { Y(i) = sin(X(i)) }", "--size", f"N={1 << 22}") == 0
    (folder / "counter.c").write_text(COUNTER)
    build(folder, "cc", "counter.c", "waves.o", "-o", "counter")
    return folder / "counter"


def use_working_folder(patch):
    patch.setattr(quota, "PROCESS", "process")
    patch.setattr(quota, "USUAL_MOUNT", "sys")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """`enter(name)` makes up that machine, and gives the right number."""
    monkeypatch.chdir(tmp_path)
    use_working_folder(monkeypatch)
    for name, value in {"_count": None, "_fallback": None, "_rationed": {}, "torch_threads": lambda: 0}.items():
        monkeypatch.setattr(threads, name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(CORES), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: CORES)
    monkeypatch.delenv("TCDSL_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def enter(name):
        groups, mounts, files, expected = MACHINES[name]
        process = {"process/cgroup": f"{groups}\n", "process/mountinfo": mounts} if groups else {}
        for path, text in (files | process).items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text(text)
        return expected

    return enter


@pytest.mark.parametrize("machine", MACHINES)
def test_the_default_keeps_to_the_quota(enter, machine):
    assert enter(machine) == threads.get_num_threads()


@pytest.mark.parametrize("machine", MACHINES)
def test_exported_code_keeps_to_the_quota(counter, enter, machine):
    assert enter(machine) == int(execute(counter))


@pytest.mark.parametrize("variable", ["TCDSL_NUM_THREADS", "OMP_NUM_THREADS"])
def test_a_number_that_is_asked_for_may_exceed_it(counter, enter, monkeypatch, variable):
    enter("docker")
    monkeypatch.setenv(variable, "7")
    assert threads.get_num_threads() == int(execute(counter, **{variable: "7"})) == 7


@pytest.mark.parametrize(
    ("machine", "theirs", "expected"),
    [("docker", CORES, 2), ("docker", CORES // 2, 2), ("docker", 1, 1), ("docker", 5, 5), ("no limit", 32, 32)],
)
def test_only_the_default_of_pytorch_is_rationed(enter, monkeypatch, machine, theirs, expected):
    enter(machine)
    monkeypatch.setattr(threads, "torch_threads", lambda: theirs)
    assert threads.get_num_threads() == expected
