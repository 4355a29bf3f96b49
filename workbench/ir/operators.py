"""The scalar operators and what each one means, stated in numpy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _erf(value: Any) -> Any:
    return np.asarray(value).dtype.type(math.erf(value))


def _sigmoid(value: Any) -> Any:
    return type(value)(1.0 / (1.0 + np.exp(-np.float64(value))))


#: Functions from floats to a float, with the number of their arguments.
MATH: dict[str, tuple[int, Callable[..., Any]]] = {
    "exp": (1, np.exp),
    "exp2": (1, np.exp2),
    "expm1": (1, np.expm1),
    "log": (1, np.log),
    "log2": (1, np.log2),
    "log10": (1, np.log10),
    "log1p": (1, np.log1p),
    "sqrt": (1, np.sqrt),
    "sin": (1, np.sin),
    "cos": (1, np.cos),
    "tan": (1, np.tan),
    "asin": (1, np.arcsin),
    "acos": (1, np.arccos),
    "atan": (1, np.arctan),
    "sinh": (1, np.sinh),
    "cosh": (1, np.cosh),
    "tanh": (1, np.tanh),
    "erf": (1, _erf),
    "sigmoid": (1, _sigmoid),
    "floor": (1, np.floor),
    "ceil": (1, np.ceil),
    "trunc": (1, np.trunc),
    "rint": (1, np.rint),
    "pow": (2, np.power),
    "atan2": (2, np.arctan2),
}

COMPARISONS = {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}

#: Every operator that evaluates all of its arguments. The others are "and" and "or", which stop
#: early, "select", which evaluates one arm, "cast", and "checked" (index, extent), which gives
#: the index or stops the kernel if it lies outside `range(extent)`.
STRICT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.logical_not,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    **COMPARISONS,
    **{name: meaning for name, (_, meaning) in MATH.items()},
}

#: Commutative and associative, so the updates of a reduction may come in any order.
COMBINERS = frozenset({"add", "mul", "min", "max", "bitand", "bitor", "bitxor", "and", "or"})
