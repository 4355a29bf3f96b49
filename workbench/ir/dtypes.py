"""Element types, and how they combine."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal

import numpy as np


def _ml_dtypes() -> Any:
    """Importing it can take longer than all else that a worker does to start, so that waits."""
    return import_module("ml_dtypes")


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `f32[4, 8]` declares a buffer, and `f32(x)` is a cast."""

    name: str
    numpy_name: str
    kind: Literal["float", "int", "uint", "bool"]
    bits: int
    #: The error that the judge allows where this is the coarsest float, as a share of a size.
    tolerance: float = 0.0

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
        return np.dtype(_ml_dtypes().bfloat16 if self is bf16 else self.numpy_name)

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

    @property
    def is_half(self) -> bool:
        """Whether it is a float of 16 bits. Each operation on one is done in `f32`, and rounded."""
        return self.is_float and self.bits == 16

    @property
    def precision(self) -> Any:
        return float_limits(self.numpy)

    def holds(self, other: DType) -> bool:
        """Whether every value of another type is exactly a value of this one."""
        if not self.is_float:
            (low, high), (least, greatest) = self.limits, other.limits
            return not other.is_float and low <= least and greatest <= high
        if other.is_float:
            return self is other or self.bits > other.bits
        return other.limits[1].bit_length() <= int(self.precision.nmant) + 1


f16 = DType("f16", "float16", "float", 16, 4e-3)
bf16 = DType("bf16", "bfloat16", "float", 16, 3.2e-2)
f32 = DType("f32", "float32", "float", 32, 5e-5)
f64 = DType("f64", "float64", "float", 64, 1e-10)
i8 = DType("i8", "int8", "int", 8)
u8 = DType("u8", "uint8", "uint", 8)
i16 = DType("i16", "int16", "int", 16)
u16 = DType("u16", "uint16", "uint", 16)
i32 = DType("i32", "int32", "int", 32)
u32 = DType("u32", "uint32", "uint", 32)
i64 = DType("i64", "int64", "int", 64)
u64 = DType("u64", "uint64", "uint", 64)
boolean = DType("boolean", "bool", "bool", 8)

ALL = (f16, bf16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64, boolean)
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
    """The type in which numpy combines two values. What `bf16` cannot hold, it meets as an f32."""
    if bf16 in (first, second):
        other = second if first is bf16 else first
        return bf16 if bf16.holds(other) else promote(f32, other)
    return BY_NAME[np.promote_types(first.numpy, second.numpy).name]


def float_limits(dtype: Any) -> Any:
    """What `np.finfo` says of a float type, though it knows no `bf16`, nor any of 8 bits."""
    is_own = np.issubdtype(dtype, np.floating)
    return np.finfo(dtype) if is_own else _ml_dtypes().finfo(dtype)


def is_float_array(array: Any) -> bool:
    """numpy takes `bf16` for a kind of its own."""
    return bool(array.dtype.kind == "f" or array.dtype.type.__name__ == bf16.numpy_name)
