"""NumPy's own tests of `einsum`, as they are installed, with `tcdsl.einsum` in its place."""

import importlib.util
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tcdsl

# Each is a reason, and what the test then raises.
OBJECTS = "it computes with Python objects", tcdsl.ArgumentError
LONG_DOUBLE = "it computes in long double", tcdsl.ArgumentError
NO_ARGUMENTS = "a call with no arguments is Python's TypeError, and not a ValueError", TypeError
EXCEPTED = {
    "test_einsum_errors[einsum-True]": NO_ARGUMENTS,
    "test_einsum_errors[einsum-False]": NO_ARGUMENTS,
    "test_einsum_views": ("the result is a new array, and not a view", AssertionError),
    "test_einsum_object_errors": OBJECTS,
    "test_object_loop": OBJECTS,
    "test_einsum_sums_object": OBJECTS,
    "test_einsum_sums_longdouble": LONG_DOUBLE,
    "test_einsum_sums_clongdouble": LONG_DOUBLE,
    "test_different_paths[g]": LONG_DOUBLE,
    "test_different_paths[G]": LONG_DOUBLE,
}
QUICK = {
    "test_einsum_errors",
    "test_einsum_specific_errors",
    "test_einsum_0d_out",
    "test_subscript_range",
    "test_einsum_all_contig_non_contig_output",
    "test_small_boolean_arrays",
    "test_out_is_res",
    "test_output_order",
    "test_path_type_input",
    "test_path_type_input_internal_trace",
    "test_path_type_input_invalid",
    "test_spaces",
    "test_overlap",
}


def load():
    path = Path(np.__file__).parent / "_core" / "tests" / "test_einsum.py"
    spec = importlib.util.spec_from_file_location("numpy_test_einsum", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(np, "einsum", tcdsl.einsum):  # some tests take it as a parameter
        spec.loader.exec_module(module)
    return module


THEIRS = load()
COLLECTED = {name: value for name, value in vars(THEIRS).items() if name.startswith(("Test", "test_"))}
globals().update(COLLECTED)
for members in [COLLECTED, *(vars(value) for value in COLLECTED.values() if isinstance(value, type))]:
    for name, test in members.items():
        if name.startswith("test_") and name not in QUICK:
            pytest.mark.long(test)


@pytest.fixture(autouse=True)
def _ours_in_place(request):
    if request.node.name in EXCEPTED:
        reason, error = EXCEPTED[request.node.name]
        request.applymarker(pytest.mark.xfail(reason=reason, raises=error, strict=True))
    with mock.patch.object(np, "einsum", tcdsl.einsum):
        yield


@pytest.mark.parametrize("optimize", [True, False])
def test_the_errors_of_calls_that_have_arguments(optimize):
    THEIRS.TestEinsum().test_einsum_errors(optimize, lambda spec="", *rest, **named: tcdsl.einsum(spec, *rest, **named))


@pytest.mark.long
def test_the_values_of_what_would_be_views():
    with mock.patch.object(THEIRS, "assert_"):  # which that test uses only for `base` and flags
        THEIRS.TestEinsum().test_einsum_views()
