"""Rounding plain integers.

ceil_div(10, 4)    ->  3
round_up(10, 4)    ->  12
even_piece(10, 6)  ->  5
"""

from __future__ import annotations


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_piece(length: int, most: int) -> int:
    """The least size of piece that cuts `length` into no more pieces than size `most` does."""
    return ceil_div(length, ceil_div(length, most))


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def divisor_near(extent: int, least: int, wanted: int) -> int:
    """A block size that leaves no rest if there is one nearby, as a rest needs code of its own."""
    sizes = [*range(wanted, max(least * 2 // 3, wanted // 2), -1), *range(wanted + 1, 3 * wanted // 2 + 1)]
    return next((size for size in sizes if extent % size == 0), wanted)
