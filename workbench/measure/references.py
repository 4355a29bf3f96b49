"""The forms of an unscheduled kernel that the judge runs, and the inputs that it tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from workbench.analysis.work import points
from workbench.ir.dtypes import DType, f64, float_limits, is_float_array
from workbench.ir.expr import Buffer, Call, Const, Expr, Load, call, cast, const, rebuild
from workbench.ir.index import Index, Opaque
from workbench.ir.program import Block, IteratorKind, Kernel, as_kernel
from workbench.ir.tree import block_sites, fresh_buffer_name, map_blocks
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule

Array: TypeAlias = NDArray[Any]

#: A block with fewer points than this runs as it is written.
LARGE_BLOCK = 1 << 22
#: The length of the table of factors that `jittered` adds. A prime, so that no stride repeats it.
JITTERS = 251


def quickened(kernel: Kernel) -> Kernel:
    """The plain loops, with each large reduction run along rows and on all cores.

    No element's updates change their order, and nothing is tiled, cached or packed: the steps in
    which a candidate is most likely to go wrong.
    """
    sch = Schedule(kernel, verify_steps=True)
    for site in block_sites(kernel):
        block = site.node
        if points(block) < LARGE_BLOCK:
            continue
        spatial = block.loops_of(block.iterators_of(IteratorKind.SPATIAL))
        free = [loop for loop in site.loops if loop.var in spatial and loop.extent > 1]
        if not free:
            continue
        with suppress(ScheduleError):
            sch.reorder(*(loop for loop in site.loops if loop is not free[-1]), free[-1])
            sch.vectorize(free[-1])
        if len(free) > 1:
            with suppress(ScheduleError):
                sch.parallel(free[0])
    return as_kernel(sch)


def _rewritten(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """The block with every node of its statement changed, innermost first."""

    def on_index(index: Index) -> Index:
        return index.map_leaves(lambda x: visit(x.expr).as_index() if type(x) is Opaque else None)

    def visit(value: Expr) -> Expr:
        if isinstance(value, Call):  # Not folded, as the types are at odds until `change` is done.
            return change(replace(value, args=tuple(map(visit, value.args))))
        return change(rebuild(value, visit, on_index))

    return replace(
        block,
        indices=tuple(map(on_index, block.indices)),
        value=visit(block.value),
        condition=visit(block.condition),
        init=block.init and visit(block.init),
    )


def widened(kernel: Kernel) -> Kernel:
    """The kernel with every float an `f64`."""

    def wide(buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=f64) if buffer.dtype.is_float else buffer

    def widen(value: Expr) -> Expr:
        if isinstance(value, Load):
            return Load(wide(value.buffer), value.indices)
        if not value.dtype.is_float:
            return value
        if isinstance(value, Call):
            return cast(value.args[0], f64) if value.op == "cast" else replace(value, dtype=f64)
        return const(value.value, f64) if isinstance(value, Const) else value

    body = map_blocks(kernel.body, lambda x: replace(_rewritten(x, widen), buffer=wide(x.buffer)))
    return replace(kernel, params=tuple(map(wide, kernel.params)), body=body)


def jittered(kernel: Kernel, working: DType) -> Kernel:
    """The kernel with one more argument: factors near 1, for data too coarse to be nudged itself.

    An integer or a narrow float is multiplied by one of them where it becomes a `working` float.
    """
    table = Buffer(fresh_buffer_name(kernel, "jitter"), (JITTERS,), f64)
    offsets = itertools.count()

    def jitter(block: Block) -> Block:
        place = sum((Index.of(v) * 7**n for n, v in enumerate(block.iterators)), Index.of(0))

        def change(value: Expr) -> Expr:
            if isinstance(value, Call) and value.op == "cast" and value.dtype.is_float:
                source = value.args[0].dtype
                if not source.is_float or source.tolerance > working.tolerance:
                    factor = Load(table, ((place + next(offsets)) % JITTERS,))
                    return call("mul", value, cast(factor, value.dtype))
            return value

        return replace(_rewritten(block, change), indices=block.indices, init=block.init)

    return replace(kernel, params=(*kernel.params, table), body=map_blocks(kernel.body, jitter))


def _positive(array: Array) -> None:
    if is_float_array(array) or array.dtype.kind == "i":
        np.abs(array, out=array)


def _dominant(array: Array) -> None:
    """Make square matrices safe to factor and to solve with: noise has a norm near 1.2 sqrt(n)."""
    if is_float_array(array) and array.ndim > 1 and array.shape[-1] == array.shape[-2]:
        along = np.arange(array.shape[-1])
        array[..., along, along] = np.abs(array[..., along, along]) + 2 * math.sqrt(array.shape[-1])


def _small(array: Array) -> None:
    if is_float_array(array):
        array /= min(max(array.shape, default=1), float(float_limits(array.dtype).max) ** 0.5)


def _at_most(limit: int) -> Callable[[Array], None]:
    def clip(array: Array) -> None:
        if array.dtype.kind in "iu":
            np.clip(array, 0, limit, out=array)

    return clip


def tamings(kernel: Kernel) -> Iterator[Sequence[Callable[[Array], None]]]:
    """Ways to change random inputs in place, the likeliest to suit the kernel first.

    They are for pivots, for `log` and `sqrt`, for recurrences that grow, and for computed indices.
    """
    reads = (load.indices for block in kernel.blocks for load in block.loads)
    if any(len(at) > 1 and at[-1] == at[-2] and at[-1].terms for at in reads):
        yield [_dominant]
    yield from ([], [_positive], [_small], [_positive, _dominant], [_positive, _small])
    if not all(param.dtype.is_float for param in kernel.params):
        yield from ([_positive, _at_most(1)], [_positive, _at_most(0)])
