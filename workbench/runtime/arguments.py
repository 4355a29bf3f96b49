"""Checking the arrays of a call, and making up arrays for a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from workbench.analysis.data_ranges import holds_offsets, value_limits
from workbench.errors import ArgumentError
from workbench.frontend.foreign import borrowed, speaks_old_dlpack
from workbench.ir.dtypes import bf16
from workbench.ir.expr import Buffer
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in, specialized
from workbench.pytorch import note_write

Array: TypeAlias = NDArray[Any]


def in_order(kernel: Kernel, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """The arguments of a call, one for each parameter."""
    names = [param.name for param in kernel.params]
    rest = names[len(positional) :]
    if len(positional) > len(names) or set(named) != set(rest):
        missing = [name for name in rest if name not in named]
        unknown = [name for name in named if name not in rest]
        noun = "arguments" if any(param.is_scalar for param in kernel.params) else "arrays"
        detail = f"; missing: {', '.join(missing)}" if missing else ""
        detail += f"; not expected: {', '.join(unknown)}" if unknown else ""
        raise ArgumentError(
            f"{kernel.name} takes {len(names)} {noun} ({', '.join(names)}), "
            f"but got {len(positional) + len(named)}{detail}."
        )
    return [*positional, *(named[name] for name in rest)]


def _problem(param: Buffer, given: Any, array: Any, is_written: bool) -> str | None:
    is_right = isinstance(array, np.ndarray) and (array.dtype, array.ndim) == (param.dtype.numpy, 0)
    if param.is_scalar and not is_right:
        low, high = (0, 0) if param.dtype.is_float else param.dtype.limits
        wanted = f"a whole number from {low:,} to {high:,}" if high else "a number"
        shown = repr(given) if isinstance(given, int | float | np.generic) else type(given).__name__
        return f"must be {wanted}, not {shown}"
    if not isinstance(array, np.ndarray):
        library = "ml_dtypes" if param.dtype is bf16 else "np"
        advice = f"use np.asarray(x, {library}.{param.dtype.numpy})"
        return f"must be an array, not {type(array).__name__}; {advice}"
    if array.dtype != param.dtype.numpy:
        return f"must have dtype {param.dtype.numpy}, not {array.dtype}; convert it with astype"
    if param.dims and array.ndim != len(param.dims):
        return f"needs {len(param.dims)} axes, not {array.ndim}"
    if not param.dims and array.shape != param.shape:
        return f"must have shape {param.shape}, not {array.shape}"
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        return "must be aligned to its element size; copy it"
    # Its flag would warn, of a view that numpy means to make read-only.
    if is_written and array.__array_interface__["data"][1]:
        problem = "is written by the kernel, but the array is read-only, not writable"
        if given is not array and speaks_old_dlpack(given):
            problem += (
                f", as far as we can know: {type(given).__name__} has a DLPack from before "
                "version 1, which does not say. Upgrade its library, or pass a numpy array"
            )
        return problem
    return None


def _number(param: Buffer, number: Any) -> Any:
    """A number as an array of rank 0. A Python one takes the parameter's type, if it fits."""
    if isinstance(number, np.generic) and not param.is_scalar:
        return np.asarray(number)
    number = number.item() if isinstance(number, np.generic) else number
    fits = param.dtype.is_float or (
        isinstance(number, int) and param.dtype.limits[0] <= number <= param.dtype.limits[1]
    )
    return np.asarray(number, param.dtype.numpy if fits else None)


def checked_arrays(kernel: Kernel, given: Sequence[Any]) -> list[Array]:
    """The arguments as arrays of the right types. How they lie in memory is not looked at."""
    written = [param in kernel.outputs for param in kernel.params]
    arrays = [
        _number(param, each)
        if isinstance(each, int | float | np.generic) and not is_written
        else borrowed(each, f"Argument {param.name} of {kernel.name}")
        for param, each, is_written in zip(kernel.params, given, written, strict=True)
    ]
    for param, each, array, is_written in zip(kernel.params, given, arrays, written, strict=True):
        if problem := _problem(param, each, array, is_written):
            raise ArgumentError(f"Argument {param.name} of {kernel.name} {problem}.")
    for each in compress(given, written):
        note_write(each)
    return arrays


def aligned_empty(shape: Sequence[int], dtype: Any, alignment: int = 64) -> Array:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + alignment, np.uint8)
    skip = -raw.ctypes.data % alignment
    aligned: Array = raw[skip : skip + size].view(dtype).reshape(shape)
    return aligned


def with_example(kernel: Kernel, sizes: Mapping[str, Any] | None) -> dict[str, Any]:
    """The given sizes and scalars, and for the rest, those of the call that it was read for."""
    names = {*(x.name for x in sizes_in(kernel)), *(x.name for x in kernel.params if x.is_scalar)}
    return {name: value for name, value in kernel.example if name in names} | dict(sizes or {})


def at_sizes(kernel: Kernel, sizes: Mapping[str, Any] | None) -> Kernel:
    """The kernel with all of its sizes fixed. `sizes` may name its other scalars too."""
    wanted = [size.name for size in sizes_in(kernel)]
    others = {param.name for param in kernel.params if not param.shape}.difference(wanted)
    given = {
        name: value for name, value in with_example(kernel, sizes).items() if name not in others
    }
    if missing := [name for name in wanted if name not in given]:
        example = dict.fromkeys(missing, 256)
        raise ArgumentError(f"{kernel.name} has open sizes. Give them, as in sizes={example}.")
    return specialized(kernel, given)


def _example_integers(kernel: Kernel, param: Buffer, limit: int | None, rng: Any) -> Any:
    low, high = param.dtype.limits
    if limit is None:
        is_scalar = not param.shape and param not in kernel.outputs
        return rng.integers(1 if is_scalar else max(low, -9), min(high, 9) + 1, param.shape)
    high = min(high, limit - 1)
    values = rng.integers(0, high + 1, param.shape)
    if param.size and holds_offsets(kernel, param):
        values.sort()
        values[..., -1], values[..., 0] = high, 0
    return values


def example_arrays(
    kernel: Kernel, seed: int = 0, sizes: Mapping[str, Any] | None = None
) -> list[Array]:
    """Seeded arguments for a kernel: no zeros or denormals, and indices and bounds within range.

    `sizes` has the open sizes, and the value of any scalar that is not to be made up.
    """
    sizes = with_example(kernel, sizes)
    kernel, rng = at_sizes(kernel, sizes), np.random.default_rng(seed)
    limits = value_limits(kernel)
    arrays = []
    for param in kernel.params:
        array = aligned_empty(param.shape, param.dtype.numpy)
        if not param.shape and param.name in sizes:
            array[...] = sizes[param.name]
        elif param.dtype.is_float:
            values = rng.random(param.shape, np.float32) * 0.9 + 0.1
            array[...] = (
                values
                if param in limits or not param.shape
                else values * (rng.integers(0, 2, param.shape, np.int8) * 2 - 1)
            )
        else:
            array[...] = _example_integers(kernel, param, limits.get(param), rng)
        arrays.append(array)
    return arrays
