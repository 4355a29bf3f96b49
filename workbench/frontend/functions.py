"""The functions that a kernel may call, in plain Python, so that its body also runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from workbench.ir.operators import MATH


def maximum(*numbers: Any) -> Any:
    """The greatest of some numbers, or NaN if any of them is."""
    return reduce(np.maximum, numbers)


def minimum(*numbers: Any) -> Any:
    """The least of some numbers, or NaN if any of them is."""
    return reduce(np.minimum, numbers)


def rsqrt(number: Any) -> Any:
    """One over the square root."""
    return 1.0 / np.sqrt(number)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """`then if condition else otherwise`."""
    return then if condition else otherwise


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: meaning for name, (_, meaning) in MATH.items()},
    "abs": np.abs,
    "clip": np.clip,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "max": maximum,
    "min": minimum,
    "rsqrt": rsqrt,
    "where": where,
}
