"""The functions that a kernel may call, in plain Python, so that its body also runs as it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from workbench.ir.dtypes import is_float_array
from workbench.ir.operators import MATH

#: These give an integer back as it is.
KEEP_INTEGERS = ("floor", "ceil", "trunc")


def grid(*extents: int) -> Iterator[Any]:
    """Nested loops: `for i, j in grid(4, 8)`. It also works in plain Python."""
    if len(extents) == 1:
        return iter(range(extents[0]))
    return itertools.product(*map(range, extents))


def _typed(name: str, meaning: Callable[..., Any]) -> Callable[..., Any]:
    """A function with a kernel's types, as an object of its own that is not taken for numpy's."""
    takes_floats = name in (*MATH, "rsqrt") and name not in ("pow", *KEEP_INTEGERS)

    def function(*numbers: Any, **options: Any) -> Any:
        is_python = all(type(each) in (bool, int, float) for each in numbers)
        if takes_floats and not any(is_float_array(np.asarray(each)) for each in numbers):
            numbers = tuple(map(np.float64, numbers))
        result = meaning(*numbers, **options)
        return np.asarray(result).item() if is_python else result

    function.__module__, function.__name__, function.__qualname__ = "workbench", name, name
    function.__doc__ = f"`{name}` as a kernel computes it. Python numbers give a Python number."
    return function


_MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: meaning for name, (_, meaning) in MATH.items()},
    "abs": np.abs,
    "clip": np.clip,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "max": lambda *numbers: reduce(np.maximum, numbers),
    "min": lambda *numbers: reduce(np.minimum, numbers),
    "rsqrt": lambda number: 1.0 / np.sqrt(number),
    "where": lambda condition, then, otherwise: then if condition else otherwise,
}
FUNCTIONS = {name: _typed(name, meaning) for name, meaning in _MEANINGS.items()}
