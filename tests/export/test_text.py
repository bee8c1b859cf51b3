"""`tcdsl export` on awkward names and text, and what it leaves behind when it fails."""

import resource

import pytest

from tcdsl.cli import main
from tests.support.exporting import build, execute, export

DOUBLE = "def {}(float(N) X) -> (Y) {{ Y(i) = 2 * X(i) }}"
SIZE = "--size", "N=2"
TAKEN = (
    "main free y1 index printf pthread_create class restrict asm std errno linux NULL EINVAL I M_PIf INT32_MAX size_t"
)


def listing(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir() if path.suffix != ".tc"}


@pytest.mark.parametrize("name", [*TAKEN.split(), "features", "_start", "a__b", "tcdsl_kernel", "x" * 300])
def test_a_def_with_a_name_that_c_has_taken(tmp_path, capsys, name):
    assert export(tmp_path, DOUBLE.format(name), *SIZE) == 1
    message = capsys.readouterr().err
    assert "cannot be called" in message
    assert "--name" in message
    assert listing(tmp_path) == {}


@pytest.mark.parametrize("name", ["exp", "größe", "../up", "", "2d", "a b", "f\n", "f(void); int g"])
def test_a_bad_name_option(tmp_path, capsys, name):
    assert export(tmp_path, DOUBLE.format("f"), *SIZE, "--name", name) == 1
    assert "cannot be called" in capsys.readouterr().err
    assert listing(tmp_path) == {}


def test_names_that_only_cuda_has_taken(tmp_path, capsys):
    for name in "norm", "float4", "cudaFree":
        assert export(tmp_path, DOUBLE.format(name), *SIZE, "--target", "cuda") == 1
        assert "CUDA already uses" in capsys.readouterr().err
    assert export(tmp_path, DOUBLE.format("norm"), *SIZE) == 0


@pytest.mark.parametrize("compiler", ["cc -std=c99 -x c", "c++ -std=c++11 -x c++"])
def test_text_stays_text(tmp_path, compiler):
    source = """def free(float(EOF) I, float(EOF) class, float errno, int NULL = 1) -> (main, __x) {  # */ #error /* ??/
      # größe \u202e \U0001f600 $name {0} ??) *\\
      # ends with a backslash and a space \\\x20
      main(y1) = (I(y1 - NULL) ??-1) * class(y1) # */*/ ???/
      __x = errno
    }"""
    assert export(tmp_path, source, "--size", "EOF=2", "--name", "state", file='*ü ??" \\.tc') == 0
    assert (tmp_path / "state.h").read_bytes().isascii()
    (tmp_path / "caller.c").write_text("""
        #include <complex.h>
        #include <errno.h>
        #include <math.h>
        #include <stdio.h>
        #include "state.h"
        int main(void) {
          const float a[] = {2, 3}, b[] = {5, 7}, c = 11;
          float y[2], z;
          const int status = state(a, b, &c, y, &z);
          printf("%d %g %g %g", status, y[0], y[1], z);
        }
    """)
    build(tmp_path, *compiler.split(), "caller.c", "-x", "none", "state.o", "-o", "caller")
    assert execute(tmp_path / "caller") == b"0 -5 14 11"


def test_it_makes_the_folder_and_lists_the_files(tmp_path, capsys):
    folder = tmp_path / "new" / "kernels"
    assert main(["export", "conv", "conv1d", "--size", "N=1,C=1,IX=4,M=1,KX=2", "--grad", "-o", str(folder)]) == 0
    assert capsys.readouterr().out.split() == [str(folder / "conv1d_grad.h"), str(folder / "conv1d_grad.o")]
    assert sorted(listing(folder)) == ["conv1d_grad.h", "conv1d_grad.o"]


@pytest.fixture
def earlier(tmp_path):
    assert export(tmp_path, DOUBLE.format("f"), "--size", "N=3") == 0
    return listing(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "needs a value for N"),
        ((*SIZE, "--target", "reference"), "no code to export"),
        ((*SIZE, "--target", "cpu:z80"), "unknown CPU"),
        ((*SIZE, "--target", "gpu"), "not a target"),
    ],
)
def test_a_mistake_leaves_earlier_files(tmp_path, earlier, capsys, arguments, message):
    assert export(tmp_path, DOUBLE.format("f"), *arguments) == 1
    assert message in capsys.readouterr().err
    assert listing(tmp_path) == earlier


def test_the_header_stays_if_the_object_cannot_be_replaced(tmp_path, earlier, capsys):
    (tmp_path / "f.o").unlink()
    (tmp_path / "f.o").mkdir()
    assert export(tmp_path, DOUBLE.format("f"), *SIZE) == 1
    assert "f.o" in capsys.readouterr().err
    assert listing(tmp_path) == {"f.h": earlier["f.h"], "f.o": False}


def test_a_disk_with_room_only_for_the_header(tmp_path, earlier, capsys):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier["f.h"]) + 100, usual[1]))
    try:
        status = export(tmp_path, DOUBLE.format("f"), *SIZE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1
    assert "File too large" in capsys.readouterr().err
    assert listing(tmp_path) == earlier


def test_it_warns_of_the_other_targets_file(tmp_path, earlier, capsys):
    assert export(tmp_path, DOUBLE.format("f"), *SIZE, "--target", "cuda") == 0
    assert "f.o does not match the new f.h" in capsys.readouterr().err
    assert listing(tmp_path)["f.o"] == earlier["f.o"]


def test_the_source_is_never_replaced(tmp_path, capsys):
    assert export(tmp_path, DOUBLE.format("f"), *SIZE, file="f.o") == 1
    assert main(["export", str(tmp_path / "f.o"), *SIZE, "-o", str(tmp_path / "f.o")]) == 1
    assert "is not a folder" in capsys.readouterr().err
    assert listing(tmp_path) == {"f.o": DOUBLE.format("f").encode()}
