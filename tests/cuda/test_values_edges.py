"""Tests of rounding, range, wrapping and guards that hold on every target: here `run` runs them as CUDA."""

# ruff: noqa: F401
from tests.lower.test_long_scatters import test_rows_with_and_without_a_busy_one
from tests.lower.test_narrow_guards import test_neighbourhoods_in_a_plane
from tests.lower.test_rounding import (
    test_an_expression_has_numpys_bits_in_every_place,
    test_each_maximum_passes_on_its_seed,
)
from tests.lower.test_scales import test_a_sum_over_the_rows_of_a_group, test_terms_that_are_finite_as_written
from tests.lower.test_wrapping import test_values as test_wrapped_values
