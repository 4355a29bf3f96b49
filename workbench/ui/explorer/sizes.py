"""The sizes at which an explorer shows and times a kernel whose sizes are open."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from workbench.analysis.work import argument_bytes
from workbench.errors import ArgumentError
from workbench.ir.expr import Buffer
from workbench.ir.program import Kernel, Module
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import sites
from workbench.runtime.arguments import at_sizes
from workbench.space.opening import sizes_for_each, typical_sizes

#: A value for each open size of a kernel, and for each other scalar that the user has chosen.
Sizes: TypeAlias = tuple[tuple[str, Any], ...]

#: Powers of two, at which rows collide in a cache, and two other lengths between each pair.
_LADDER = sorted(n << shift for shift in range(28) for n in (8, 10, 13))
#: A sweep has about this many points at most, and none whose arguments are larger.
_SWEEP_POINTS, _SWEEP_BYTES = 36, 1 << 28
#: Checking a kernel holds about this many copies of its arguments.
_COPIES = 6


def fixed(kernel: Kernel, sizes: Sizes) -> Kernel:
    """A kernel, scheduled or not, at some sizes. Its loops and blocks keep their ids."""
    return _fixed(kernel, sizes, tuple(sites(kernel)))


@lru_cache(maxsize=256)
def _fixed(kernel: Kernel, sizes: Sizes, _ids: tuple[int, ...]) -> Kernel:
    # Equal kernels may have other ids, as when a cell is run again.
    return at_sizes(kernel, own_sizes(kernel, sizes))


def size_names(kernel: Kernel) -> list[str]:
    """All that can be chosen: the open sizes, then the other scalars."""
    scalars = [param.name for param in kernel.params if param.is_scalar]
    return list(dict.fromkeys([*(size.name for size in sizes_in(kernel)), *scalars]))


def own_sizes(kernel: Kernel, sizes: Sizes) -> dict[str, Any]:
    names = size_names(kernel)
    return {name: value for name, value in sizes if name in names}


def sizes_text(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes)


def _scalar(param: Buffer, value: Any) -> float:
    if param.dtype.is_float:
        if isinstance(value, numbers.Real) and abs(float(value)) < float("inf"):
            return float(value)
        raise ArgumentError(f"{param.name} must be a finite number, not {value!r}.")
    low, high = param.dtype.limits
    if isinstance(value, numbers.Integral) and low <= int(value) <= high:
        return int(value)
    wanted = f"a whole number from {low:,} to {high:,}"
    raise ArgumentError(f"{param.name} must be {wanted}, not {value!r}.")


def completed(kernel: Kernel, given: Mapping[str, Any]) -> Sizes:
    """The given sizes, and usual ones for the rest."""
    found: dict[str, Any] = typical_sizes(kernel, given)
    for param in kernel.params:
        if param.is_scalar and param.name in given and param.name not in found:
            found[param.name] = _scalar(param, given[param.name])
    sizes = tuple(found.items())
    needed = _COPIES * argument_bytes(fixed(kernel, sizes))
    if sizes_in(kernel) and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ArgumentError(
            f"Checking {kernel.name} at {sizes_text(sizes)} takes {needed / 2**30:,.0f} GiB, "
            "which is more than this machine has. Choose smaller sizes."
        )
    return sizes


def first_sizes(module: Module, given: Mapping[str, Any] | None) -> dict[str, Sizes]:
    """`explore`'s argument, as the sizes of each kernel."""
    sizes_for_each(module, given)  # It refuses names that no kernel has.
    pairs = tuple((given or {}).items())
    return {name: completed(kernel, own_sizes(kernel, pairs)) for name, kernel in module.items()}


def _swept(kernel: Kernel, sizes: Sizes, axis: str) -> Iterator[tuple[int, Sizes]]:
    chosen = dict(sizes)
    moved = [axis] if axis else [size.name for size in sizes_in(kernel)]
    present = max(chosen[name] for name in moved)
    for length in sorted({*_LADDER, max(present, 1)}):
        shares = {name: chosen[name] / present if present > 0 else 1 for name in moved}
        scaled = {x: round(length * n) or int(n > 0) for x, n in shares.items()}
        point = tuple((chosen | scaled).items())
        try:
            if argument_bytes(fixed(kernel, point)) > _SWEEP_BYTES and length > present:
                return
        except ArgumentError:
            continue  # The kernel does not allow these.
        yield length, point


@lru_cache(maxsize=16)
def sweep(kernel: Kernel, sizes: Sizes, axis: str) -> list[tuple[int, Sizes]]:
    """Sizes to plot speed against, small ones first, each with its place on the plot.

    The size `axis` grows and the others stay; or with "", all grow in proportion.
    """
    points = list(_swept(kernel, sizes, axis))
    # A step of three would keep the powers of two alone, or none of them.
    step = next(n for n in (1, 2, 4) if len(points) <= n * _SWEEP_POINTS)
    return [each for n, each in enumerate(points) if n % step == 0 or each[1] == sizes]
