"""The tests of ranges from data that take `run`, as CUDA."""

# ruff: noqa: F401
from tests.lower.test_data_ranges import (
    test_a_guard_never_fails_where_a_range_would,
    test_compiled_gradients,
    test_odd_offsets_are_empty_or_out_of_bounds,
    test_only_the_entries_in_a_range_are_checked,
    test_ranges_inside_ranges,
    test_values_against_scipy,
)
