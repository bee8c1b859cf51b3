"""Element types and how they combine.

promote(Type.INT8, Type.FLOAT32)     ->  FLOAT32
promote(Type.INDEX, Type.UINT32)     ->  UINT32
promote(Type.NUM, Type.FLOAT32)      ->  NUM_FLOAT, which is float32 unless `num` is float64
promote(Type.FLOAT64, Type.COMPLEX64)   ->  COMPLEX128
"""

from __future__ import annotations

from enum import Enum
from functools import cached_property, reduce


class Type(Enum):
    """A value is its name in .tc source (and in NumPy), except for the last three."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"  # complex types count as floats; `lower/complex/` turns them into pairs of their parts
    COMPLEX128 = "complex128"
    NUM = "num"  # only until a call binds it; counts as a float
    NUM_FLOAT = "num_float"  # these four: the type in which `num` meets that float
    NUM_HALF = "num_half"
    NUM_BFLOAT16 = "num_bfloat16"
    NUM_COMPLEX = "num_complex"
    INDEX = "index"  # integer literals, indices, sizes and static scalars: exact, 64 bits
    REAL = "real"  # floats made only of literals and integers: double precision
    COMPLEX = "complex"  # likewise

    __hash__ = object.__hash__  # Enum's own is slow, and types are hashed for every node

    def __init__(self, name: str) -> None:
        self.is_generic: bool = name.startswith("num")
        self.is_complex: bool = "complex" in name
        self.is_float: bool = "float" in name or name == "real" or self.is_generic or self.is_complex
        self.is_integer: bool = "int" in name or name == "index"
        self.is_unsigned: bool = name.startswith("uint")
        self.is_weak: bool = name in ("index", "real", "complex")
        digits = "".join(filter(str.isdigit, name))
        unnamed = {"bool": 8, "complex": 128}.get(name, 64)
        self.bits: int = 32 if self.is_generic else int(digits) if digits else unnamed
        self.bytes: int = self.bits // 8

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer or bool type."""
        if self is Type.BOOL:
            return 0, 1
        if self.is_unsigned:
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def stored(self) -> Type:
        """The type of memory that holds these values."""
        return Type.INT64 if self is Type.INDEX else self

    @property
    def arithmetic(self) -> Type:
        """The type that arithmetic on this one runs in."""
        if self.is_generic and not self.is_complex:
            return Type.NUM_FLOAT
        if self.bits >= 32:
            return self
        return Type.FLOAT32 if self.is_float else Type.INT32

    @property
    def part(self) -> Type:
        """The type of a value's real part, and of its imaginary one."""
        return _PARTS.get(self, self)

    @property
    def complex(self) -> Type:
        """The type of a complex number whose parts have this one."""
        return promote(self, Type.COMPLEX)

    @property
    def double(self) -> Type:
        """The type of double precision that holds these values."""
        return Type.COMPLEX128 if self.is_complex else Type.FLOAT64

    @property
    def may_be_half(self) -> bool:
        """Whether this is a 16-bit float, or can be one once `num` is bound."""
        return self.is_float and self.arithmetic is not self

    def given(self, num: Type) -> Type:
        """What this type is when `num` has that type."""
        if self is Type.NUM:
            return num
        return promote(num, _FLOORS[self]) if self.is_generic else self


_FLOORS = {
    Type.NUM_FLOAT: Type.FLOAT32,
    Type.NUM_HALF: Type.FLOAT16,
    Type.NUM_BFLOAT16: Type.BFLOAT16,
    Type.NUM_COMPLEX: Type.COMPLEX64,
}
_WITH_NUM = {floor: generic for generic, floor in _FLOORS.items()}
_PARTS = {
    Type.COMPLEX64: Type.FLOAT32,
    Type.COMPLEX128: Type.FLOAT64,
    Type.NUM_COMPLEX: Type.NUM_FLOAT,
    Type.COMPLEX: Type.REAL,
}
_WITH_PARTS = {part: complex for complex, part in _PARTS.items()}


def integer_type(bits: int, unsigned: bool = False) -> Type:
    return Type(f"{'u' if unsigned else ''}int{bits}")


def promote(a: Type, b: Type) -> Type:
    """The type in which two values meet, before small integers widen for arithmetic."""
    if a is b:
        return a
    if a.is_complex or b.is_complex:
        return _promote_complex(*((a, b) if a.is_complex else (b, a)))
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        if Type.REAL in (a, b):
            return b if a is Type.REAL else a
        if a.is_generic or b.is_generic:
            floor = reduce(promote, [_FLOORS.get(type, type) for type in (a, b) if type is not Type.NUM])
            return _WITH_NUM.get(floor, floor)
        return Type.FLOAT64 if 64 in (a.bits, b.bits) else Type.FLOAT32
    if Type.BOOL in (a, b):
        return b if a is Type.BOOL else a
    if Type.INDEX in (a, b):
        return b if a is Type.INDEX else a
    return integer_type(max(a.bits, b.bits), a.is_unsigned and b.is_unsigned)


def _promote_complex(complex: Type, other: Type) -> Type:
    """As in NumPy, an integer that float32 cannot hold needs complex128."""
    if other.is_integer and other.bits >= 32 and not (other.is_weak or complex.is_weak):
        return Type.COMPLEX128
    return _WITH_PARTS[promote(complex.part, other.part).arithmetic]
