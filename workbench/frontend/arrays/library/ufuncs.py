"""Functions of single elements. numpy itself is asked for the types in which each one works."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.builder.tensors import Tensor
from workbench.frontend import libraries
from workbench.frontend.arrays.assumptions import is_of_sizes
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.table import numpy
from workbench.frontend.arrays.values import Array
from workbench.frontend.libraries import Imported
from workbench.ir.dtypes import DType, boolean, find_dtype
from workbench.ir.expr import Const, call, const
from workbench.ir.operators import MATH
from workbench.ir.scalars import Scalar, TypingError, binary, choose, convert, number, truth, unary

GROUP = "Elementwise"
_Formula = Callable[..., Scalar]


def _sign(x: Scalar) -> Scalar:
    zero, one = (Scalar(const(n, x.dtype)) for n in (0, 1))
    negative = choose(binary("lt", x, zero).expr, Scalar(const(-1, x.dtype)), x)
    return choose(binary("lt", zero, x).expr, one, negative)


def _reciprocal(x: Scalar) -> Scalar:
    if not x.dtype.is_float:
        raise TypingError("the reciprocal of an integer is mostly 0; write 1 / x")
    return binary("div", number(1), x)


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    """Scaled by the greater, since the squares may overflow."""
    sides = unary("abs", x), unary("abs", y)
    small, great = binary("min", *sides), binary("max", *sides)
    ratio = binary("div", small, great)
    scale = unary("sqrt", binary("add", binary("mul", ratio, ratio), number(1)))
    is_equal = binary("eq", small, great).expr  # Also two zeros, or two infinities.
    return binary("mul", great, choose(is_equal, number(math.sqrt(2)), scale))


def _ignoring_nan(op: str, x: Scalar, y: Scalar) -> Scalar:
    return choose(binary("ne", x, x).expr, y, choose(binary("ne", y, y).expr, x, binary(op, x, y)))


def _logical(op: str, *operands: Scalar) -> Scalar:
    return Scalar(call(op, *map(truth, operands)))


#: The ufunc behind each operator of `ir.scalars`.
OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "shl": "left_shift",
    "shr": "right_shift",
    "bitand": "bitwise_and",
    "bitor": "bitwise_or",
    "bitxor": "bitwise_xor",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    "min": "minimum",
    "max": "maximum",
}
#: These compare exactly, whatever the types.
_COMPARING: dict[str, _Formula] = {
    **{OPERATORS[op]: partial(binary, op) for op in ("lt", "le", "eq", "ne")},
    "greater": lambda x, y: binary("lt", y, x),
    "greater_equal": lambda x, y: binary("le", y, x),
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "not")},
    "logical_xor": partial(_logical, "ne"),
}
#: These get their operands in the types that numpy's loop has.
_CONVERTING: dict[str, _Formula] = {
    **{name: partial(binary, op) for op, name in OPERATORS.items() if name not in _COMPARING},
    "negative": partial(unary, "neg"),
    "positive": lambda x: x,
    "invert": partial(unary, "invert"),
    "square": lambda x: binary("mul", x, x),
    "reciprocal": _reciprocal,
    "sign": _sign,
    "hypot": _hypot,
    "fmax": partial(_ignoring_nan, "max"),
    "fmin": partial(_ignoring_nan, "min"),
    "isfinite": lambda x: binary("lt", unary("abs", x), number(math.inf)),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: binary("mul", x, number(math.pi / 180))),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: binary("mul", x, number(180 / math.pi))),
}
#: Those that the kernel language has too.
_SHARED = [
    x for x in (*MATH, *libraries.SPELLINGS, "isnan", "isinf") if type(vars(np).get(x)) is np.ufunc
]


def _loop_types(name: str, operands: tuple[Scalar, ...]) -> list[DType]:
    try:
        kinds = vars(np)[name].resolve_dtypes((*map(libraries.numpy_kind, operands), None))
    except TypeError:
        given = " and ".join(each.dtype.numpy_name for each in operands)
        raise TypingError(f"numpy has no {name} of {given}; convert with astype") from None
    return [find_dtype(kind) or operands[0].dtype for kind in kinds[:-1]]


def _applied(name: str, *operands: Scalar) -> Scalar:
    if name in _COMPARING:
        return Scalar(_COMPARING[name](*operands).expr)
    if name not in _CONVERTING:
        return libraries.applied(Imported("numpy", name), [*operands])
    pairs = zip(operands, _loop_types(name, operands), strict=True)
    typed = [Scalar(convert(each, dtype)) for each, dtype in pairs]
    if name == "power" and operands[1].weak and isinstance(operands[1].expr, Const):
        typed[1] = operands[1]  # A small power is then written out as a product.
    return Scalar(_CONVERTING[name](*typed).expr)


def ufunc(name: str, at: IndexParser, *operands: Any) -> Any:
    """What the ufunc of that name gives."""
    libraries.require_count(name, vars(np)[name].nin, len(operands))
    if name == "power":
        operands = operands[0], known_exponent(at, *operands)
    return at.mapped(partial(_applied, name), *operands)


def known_exponent(at: IndexParser, base: Any, exponent: Any) -> Any:
    """An integer is raised only to a constant."""
    if isinstance(exponent, Scalar) and exponent.dtype.is_integer and exponent.weak:
        if isinstance(base, Array | Scalar) and not base.dtype.is_float:
            if at.assumed.has_call and is_of_sizes(exponent.expr):
                return number(at.whole(exponent, "the exponent"))
    return exponent


def _outer(name: str, at: IndexParser, a: Any, b: Any) -> Any:
    x, y = at.as_array(a), at.as_array(b)
    return ufunc(name, at, x.view(x.tensor[..., *[None] * y.rank]), y)


for _name in {vars(np)[x].__name__ for x in (*_COMPARING, *_CONVERTING, *_SHARED)}:
    numpy(GROUP, _name)(partial(ufunc, _name))
for _name in ("add", "subtract", "multiply", "minimum", "maximum"):
    numpy("Products", f"{_name}.outer")(partial(_outer, _name))


@numpy(GROUP, "where")
def _where(at: IndexParser, condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None or y is None:
        raise TypingError("the length of this depends on the data; use the mask itself")
    return at.mapped(partial(_applied, "where"), condition, x, y)


@numpy(GROUP, "clip", "clip")
def _clip(
    at: IndexParser,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if low is not None and high is not None:
        return at.mapped(partial(_applied, "clip"), a, low, high)
    if low is None and high is None:
        return ufunc("positive", at, a)
    return ufunc("minimum", at, a, high) if low is None else ufunc("maximum", at, a, low)


@numpy(GROUP, "round around", "round")
def _round(at: IndexParser, a: Any, decimals: Any = None) -> Any:
    digits = 0 if decimals is None else at.whole(decimals, "the number of decimals")
    forth, back = ("mul", "div") if digits >= 0 else ("div", "mul")
    scale = number(10.0 ** abs(digits))

    def rounded(x: Scalar) -> Scalar:
        if not digits or (digits > 0 and not x.dtype.is_float):
            return _applied("round", x)
        return Scalar(binary(back, unary("rint", binary(forth, x, scale)), scale).cast(x.dtype))

    return at.mapped(rounded, a)


def converted(at: IndexParser, value: Any, dtype: DType) -> Any:
    return at.mapped(lambda x: Scalar(truth(x) if dtype is boolean else x.cast(dtype)), value)


@numpy("Making", "astype", "astype")
def _astype(at: IndexParser, x: Any, dtype: Any, copy: Any = True) -> Any:
    wanted = at.dtype_of(dtype)
    is_kept = isinstance(x, Array) and x.dtype is wanted and not at.flag(copy, "copy")
    return x if is_kept else converted(at, x, wanted)


def tensor_of(at: IndexParser, value: Any, dtype: DType) -> Tensor:
    return at.as_array(converted(at, value, dtype)).tensor
