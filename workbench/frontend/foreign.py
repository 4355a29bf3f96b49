"""Other libraries' arrays as numpy views of the same memory."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.errors import ArgumentError


def _speaks_old_dlpack(value: Any) -> bool:
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        return True
    return "versioned" not in repr(capsule)


def _from_dlpack(value: Any) -> Any:
    array = np.from_dlpack(value)
    if array.flags.writeable or not _speaks_old_dlpack(value):
        return array
    # Before version 1, DLPack had no flag for read-only memory, and numpy assumes the worst.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def borrowed(value: Any, label: str) -> Any:
    """A view of a DLPack, buffer-protocol or array-interface object; anything else as it is."""
    if isinstance(value, np.ndarray | np.generic):
        return value
    try:
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        if hasattr(value, "__array_interface__"):
            return np.asarray(value)
        try:
            view = memoryview(value)
        except TypeError:
            return value
        return np.asarray(view)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{label} is a {type(value).__name__} that cannot be used in place on the CPU: {error}"
        ) from None
