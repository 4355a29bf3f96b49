"""Element types, and how they combine."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `f32[4, 8]` declares a buffer, and `f32(x)` is a cast."""

    name: str
    numpy_name: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name

    def __getitem__(self, shape: object) -> tuple[DType, object]:
        # Python evaluates a kernel's annotations, but the parser reads them from the source.
        return self, shape

    def __call__(self, value: Any) -> Any:
        """Cast as a kernel does, so that a kernel's body also runs as plain Python."""
        with np.errstate(all="ignore"):
            return np.asarray(value).astype(self.numpy)[()]

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.numpy_name)

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of a type that is not a float."""
        if self.kind == "int":
            return -(1 << (self.bits - 1)), (1 << (self.bits - 1)) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1

    def holds(self, other: DType) -> bool:
        """Whether every value of another type is exactly a value of this one."""
        # numpy calls i64 to f64 safe, though it rounds.
        return self is other or (other.bits < 64 and np.can_cast(other.numpy, self.numpy))


f16 = DType("f16", "float16", "float", 16)
f32 = DType("f32", "float32", "float", 32)
f64 = DType("f64", "float64", "float", 64)
i8 = DType("i8", "int8", "int", 8)
u8 = DType("u8", "uint8", "uint", 8)
i16 = DType("i16", "int16", "int", 16)
i32 = DType("i32", "int32", "int", 32)
i64 = DType("i64", "int64", "int", 64)
boolean = DType("boolean", "bool", "bool", 8)

ALL = (f16, f32, f64, i8, u8, i16, i32, i64, boolean)
BY_NAME = {name: dtype for dtype in ALL for name in (dtype.name, dtype.numpy_name)}


def find_dtype(spelling: Any) -> DType | None:
    """The type meant by one of ours, a name such as "f32" or "float32", or a numpy type."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, str):
        return BY_NAME.get(spelling)
    try:
        return BY_NAME.get(np.dtype(spelling).name)
    except (TypeError, ValueError):
        return None


@cache
def promote(first: DType, second: DType) -> DType:
    """The type in which numpy combines two values."""
    return BY_NAME[np.promote_types(first.numpy, second.numpy).name]
