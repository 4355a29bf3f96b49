"""The functions that a kernel knows, with the types that each one's library gives its result."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from workbench.frontend.functions import FUNCTIONS, KEEP_INTEGERS, grid
from workbench.ir import scalars
from workbench.ir.dtypes import BY_NAME, DType, boolean, f16, f32, f64, i64, promote, u64
from workbench.ir.expr import Const, IndexValue, call, cast, value_range
from workbench.ir.index import MAX_SIZE
from workbench.ir.operators import MATH
from workbench.ir.scalars import Scalar, TypingError

#: Other libraries' names for our functions.
SPELLINGS = {
    "fabs": "abs",
    "absolute": "abs",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "arctan2": "atan2",
    "round": "rint",
    "expit": "sigmoid",
}
#: What each library holds. A name that nothing defines is looked up in ours.
MEMBERS: dict[str, Mapping[str, Any]] = {
    "builtins": vars(builtins),
    "math": vars(math),
    "numpy": vars(np),
    "workbench": {
        **BY_NAME,
        **FUNCTIONS,
        **{name: vars(math)[name] for name in ("inf", "nan", "pi", "e", "tau")},
        "bool_": boolean,
        "grid": grid,
        "ENDLESS": MAX_SIZE,
    },
}
PYTHON_TYPES = {"int": i64, "float": f64, "bool": boolean}
#: The names under which libraries need no import.
ALIASES = {"wb": "workbench", "np": "numpy", **{x: x for x in ("workbench", "math", "numpy")}}
#: The ufuncs of `scipy.special` that a kernel has too.
SPECIAL = ("erf", "expit", "exp2", "expm1", "log1p")
_ARITIES = {**{name: arity for name, (arity, _) in MATH.items()}, "where": 3, "clip": 3}


@dataclass(frozen=True)
class Imported:
    """One of those libraries, or with `name`, a function of it."""

    library: str
    name: str = ""


def recognised(value: Any) -> Imported | None:
    """Which library, or which function of one, an object is."""
    if isinstance(value, type(math)):
        return Imported(value.__name__) if value.__name__ in MEMBERS else None
    name = getattr(value, "__name__", None) if callable(value) else None
    for library, members in MEMBERS.items() if isinstance(name, str) else ():
        if members.get(str(name)) is value:
            return Imported(library, str(name))
    if name == "prange" and getattr(value, "__module__", "").startswith("numba"):
        return Imported("numba", "prange")
    is_special = isinstance(value, np.ufunc) and name in SPECIAL
    return Imported("scipy.special", str(name)) if is_special else None


def can_call(function: Imported) -> bool:
    library, name = function.library, function.name
    if library == "builtins":
        return name in ("abs", "min", "max", "pow", "round", "int", "float", "bool")
    if library == "numpy" and name in ("min", "max"):
        return False  # These reduce an array along an axis.
    return SPELLINGS.get(name, name) in FUNCTIONS or name == "checked"


def applied(function: Imported, operands: list[Scalar]) -> Scalar:
    """The result of a function that `can_call` admits."""
    name = SPELLINGS.get(function.name, function.name)
    count = 2 if name == "checked" else _ARITIES.get(name, 1)
    if name in ("min", "max"):
        count = 2 if function.library == "numpy" else max(len(operands), 2)
    require_count(function.name, count, len(operands))
    return _RULES[function.library](function.name, operands)


def require_count(name: str, count: int, given: int) -> None:
    if given != count:
        raise TypingError(f"{name} takes {count} argument{'s' * (count != 1)}, not {given}")


def _ours(name: str, operands: list[Scalar]) -> Scalar:
    name, x = SPELLINGS.get(name, name), operands[0]
    if name in ("min", "max", "pow", "atan2"):
        return reduce(lambda a, b: scalars.binary(name, a, b), operands)
    if name == "rsqrt":
        return scalars.binary("div", scalars.number(1.0), scalars.unary("sqrt", x))
    if name == "isnan":
        return scalars.binary("ne", x, x)
    if name == "isinf":
        return scalars.binary("eq", scalars.unary("abs", x), scalars.number(math.inf))
    if name == "where":
        return scalars.choose(scalars.truth(x), *operands[1:])
    if name == "clip":
        return scalars.binary("min", scalars.binary("max", x, operands[1]), operands[2])
    if name == "checked":
        if (
            not isinstance(extent := cast(operands[1].expr, i64), Const | IndexValue)
            or extent.variables
        ):
            raise TypingError("the extent must be a constant or a size, as in checked(x, 8)")
        return Scalar(call(name, cast(x.expr, i64), extent))
    return scalars.unary(name, x)


def _whole(name: str, x: Scalar) -> Scalar:
    """`round`, `math.floor` and their like give a Python int."""
    if x.dtype in (i64, u64) and max(map(abs, value_range(x.expr))) > 1 << 53:
        return Scalar(x.expr, True)  # A float would lose its last digits.
    return Scalar(cast(_ours(name, [x]).expr, i64), True)


def _builtin(name: str, operands: list[Scalar]) -> Scalar:
    if name in ("int", "float", "bool"):
        dtype = PYTHON_TYPES[name]
        dtype = u64 if (dtype, operands[0].dtype) == (i64, u64) else dtype
        return Scalar(cast(operands[0].expr, dtype), True)
    return _whole(name, operands[0]) if name == "round" else _ours(name, operands)


def _math(name: str, operands: list[Scalar]) -> Scalar:
    if name in KEEP_INTEGERS:
        return _whole(name, operands[0])
    if name in ("isnan", "isinf"):
        return Scalar(_ours(name, operands).expr, True)
    result = _ours(name, [Scalar(cast(each.expr, f64), True) for each in operands])
    types = {each.dtype for each in operands if not each.weak}
    is_narrow = types == {f32} or (types == {f16} and len(operands) == 1)
    return Scalar(result.expr, True, _ours(name, operands).expr if is_narrow else None)


def _strong(value: Scalar, dtype: DType) -> Scalar:
    return Scalar(scalars.convert(value, dtype))


def numpy_kind(value: Scalar) -> Any:
    """An operand as `resolve_dtypes` takes it."""
    if value.weak and value.dtype is not boolean:
        return float if value.dtype.is_float else int
    return value.dtype.numpy


def _numpy(name: str, operands: list[Scalar]) -> Scalar:
    x = operands[0]
    if name == "where":
        dtype = scalars.common_type(*operands[1:])
        return _ours(name, [x, *(_strong(each, dtype) for each in operands[1:])])
    if name == "clip":
        # Only the bounds adapt, and numpy lets them lie outside the type.
        x = Scalar(x.expr)
        dtype = reduce(promote, (scalars.common_type(x, each) for each in operands[1:]))
        return _strong(_ours(name, [x, *operands[1:]]), dtype)
    if name == "round" and x.dtype.is_integer:
        return Scalar(x.expr)
    kinds = map(numpy_kind, operands)
    ufunc = np.rint if name == "round" else vars(np)[name]
    dtype = BY_NAME[ufunc.resolve_dtypes((*kinds, None))[0].name]
    if name in KEEP_INTEGERS and not dtype.is_float:
        return Scalar(x.expr)
    # A small power is written out as a product only while its exponent is a Python number.
    typed = [each if each.weak and name == "power" else _strong(each, dtype) for each in operands]
    return Scalar(_ours(name, typed).expr)


def _special(name: str, operands: list[Scalar]) -> Scalar:
    return _ours(name, [_strong(x, f32 if x.dtype is f32 else f64) for x in operands])


_RULES: dict[str, Callable[[str, list[Scalar]], Scalar]] = {
    "builtins": _builtin,
    "math": _math,
    "numpy": _numpy,
    "scipy.special": _special,
    "workbench": _ours,
}
