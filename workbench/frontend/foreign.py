"""Other libraries' arrays as numpy views of the same memory.

A view is writable only if its owner says that it may be written.
"""

from __future__ import annotations

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench import pytorch
from workbench.errors import ArgumentError
from workbench.ir.dtypes import bf16

_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def speaks_old_dlpack(value: Any) -> bool:
    """Before version 1, DLPack had no flag for read-only memory."""
    if not hasattr(value, "__dlpack__"):
        return False
    try:
        capsule = value.__dlpack__(max_version=(1, 0))
    except TypeError:
        return True
    return "versioned" not in repr(capsule)


def _from_interface(value: Any) -> Any:
    """A view through the array interface or the buffer protocol, or None if it has neither."""
    if hasattr(value, "__array_interface__"):
        return np.asarray(value)
    try:
        view = memoryview(value)
    except TypeError:
        return None
    return np.asarray(view)


def _from_dlpack(value: Any) -> Any:
    array = np.from_dlpack(value)
    with suppress(*_REFUSALS):
        # These have always had a read-only flag.
        other = _from_interface(value)
        if other is not None and other.__array_interface__["data"][0] == array.ctypes.data:
            if (other.dtype, other.shape) == (array.dtype, array.shape):
                return other
    if array.flags.writeable and speaks_old_dlpack(value):
        array.flags.writeable = False  # Some versions of numpy assume the best.
    return array


def _from_tensor(tensor: Any) -> Any:
    """PyTorch has no read-only tensors. Its own `numpy()` would forbid resizing them for ever."""
    tensor = pytorch.without_gradient(tensor)
    if (bits := pytorch.bf16_as_bits(tensor)) is not None:  # numpy's DLPack knows no bf16.
        return _from_tensor(bits).view(bf16.numpy)
    array = np.from_dlpack(tensor)
    if array.flags.writeable:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def borrowed(value: Any, label: str) -> Any:
    """A view of a tensor or of a DLPack, buffer or array-interface object; else `value` itself."""
    if isinstance(value, np.ndarray | np.generic):
        return value
    try:
        if pytorch.is_tensor(value):
            return _from_tensor(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
        view = _from_interface(value)
        return value if view is None else view
    except _REFUSALS as error:
        raise ArgumentError(
            f"{label} is a {type(value).__name__} that cannot be used in place on the CPU: {error}"
        ) from None
