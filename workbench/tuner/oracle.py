"""The inputs of a task, and whether a candidate's outputs are right."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from workbench.analysis.work import points
from workbench.errors import BoundsError, Error
from workbench.frontend.text import parse
from workbench.ir.printer import anonymous
from workbench.ir.program import IteratorKind, Kernel, as_kernel
from workbench.ir.tree import block_sites
from workbench.runtime.arguments import Array, aligned_empty, example_arrays
from workbench.runtime.build import build_kernel
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.target import Target

#: By the bytes of the narrowest float in the kernel: the error that needs no second look, as a
#: share of an element's size plus the typical size.
TOLERANCE = {2: 4e-3, 4: 5e-5, 8: 1e-10}
#: A candidate may be this many times further from the exact result than the plain loops are.
ROUNDING_FACTOR = 4.0
#: A block with fewer points than this runs as it is written.
LARGE_BLOCK = 1 << 22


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


def _copy(array: Array, dtype: object = None) -> Array:
    copy = aligned_empty(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


class Oracle:
    """Arrays for a kernel, and what its unscheduled loops make of them."""

    def __init__(self, kernel: Kernel, given: Sequence[Array | None], target: Target) -> None:
        self.kernel = kernel
        self._target = Target("cpu", target.threads if target.kind == "cpu" else None)
        self._outputs = [n for n, param in enumerate(kernel.params) if param in kernel.outputs]
        #: The outputs whose old contents may matter.
        self._updated = [n for n in self._outputs if _is_read_first(kernel, n)]
        floats = [buffer.dtype.bytes for buffer in kernel.buffers if buffer.dtype.is_float]
        self._tolerance = TOLERANCE[min(floats)] if floats else 0.0
        self.arrays, self._initial, self._expected = self._choose_inputs(given)
        self._allowed = {n: self._allowance(array) for n, array in self._expected.items()}

    @property
    def is_in_place(self) -> bool:
        return bool(self._updated)

    @property
    def bytes(self) -> int:
        kept = (*self.arrays, *self._initial.values(), *self._expected.values())
        return sum(array.nbytes for array in (*kept, *self._allowed.values()))

    def _variants(self, given: Sequence[Array | None]) -> Iterator[list[Array]]:
        """Made-up inputs, then tamer ones: for `log` or `sqrt`, and for indices made from data."""
        arrays = example_arrays(self.kernel)
        own = []
        for n, array in enumerate(given):
            # A pure output keeps its random contents, which show any element left unwritten.
            if array is not None and (n not in self._outputs or n in self._updated):
                arrays[n][...] = array
            else:
                own.append(arrays[n])
        yield arrays
        for array in own:
            np.abs(array, out=array)
        yield arrays
        for limit in (1, 0):
            for array in own:
                if array.dtype.kind in "iu":
                    np.minimum(array, limit, out=array)
            yield arrays

    def _choose_inputs(
        self, given: Sequence[Array | None]
    ) -> tuple[list[Array], dict[int, Array], dict[int, Array]]:
        plain = build_kernel(quickened(self.kernel), self._target)
        problem = None
        for attempt, arrays in enumerate(self._variants(given)):
            results = [_copy(a) if n in self._outputs else a for n, a in enumerate(arrays)]
            try:
                plain.run(results)
            except BoundsError as error:
                problem = problem or error
                continue
            if attempt or all(np.isfinite(results[n]).all() for n in self._outputs):
                initial = {n: arrays[n].copy() for n in self._outputs}
                return arrays, initial, {n: results[n] for n in self._outputs}
        assert problem is not None
        raise problem

    def _allowance(self, expected: Array) -> Array:
        if expected.dtype.kind != "f":
            return np.zeros((), np.float32)
        size = np.abs(np.where(np.isfinite(expected), expected, 0), dtype=_wide(expected))
        # The median keeps a few huge values, such as a mask's, from hiding errors in the rest.
        sample = size.reshape(-1)[:: size.size // 4096 | 1]
        sample = sample[sample > 0]
        typical = float(np.median(sample)) * 2 if sample.size else 0.0
        floor = float(np.finfo(expected.dtype).smallest_subnormal) * 2
        return np.asarray(size * self._tolerance + (typical * self._tolerance + floor))

    def reset(self) -> None:
        for n, array in self._initial.items():
            self.arrays[n][...] = array

    def mismatch(self) -> str:
        """After a run on `arrays`: the first element that is wrong, in words, or ""."""
        for n, expected in self._expected.items():
            wrong = _differs(self.arrays[n], expected, self._allowed[n])
            if wrong.any() and self._tolerance:
                wrong &= self._beyond_rounding(n, wrong)
            if wrong.any():
                place = np.unravel_index(int(wrong.argmax()), wrong.shape)
                return (
                    f"{self.kernel.params[n].name}[{', '.join(map(str, place)) or '()'}] is "
                    f"{self.arrays[n][place]!s}, and the unscheduled kernel gives "
                    f"{expected[place]!s} ({int(wrong.sum())} of {wrong.size} elements differ)"
                )
        return ""

    def _beyond_rounding(self, n: int, wrong: Array) -> Array:
        """Which elements no other order of summing explains.

        A long sum in a narrow type is itself far from exact. How far, the same loops in f64 tell.
        """
        got, expected = self.arrays[n], self._expected[n]
        if expected.dtype.kind != "f":
            # Rounding may carry a few floats across the step between two integers.
            if wrong.sum() > wrong.size // 1000:
                return wrong
            return np.asarray(np.abs(got.astype(np.float64) - expected) > 1)
        if self._exact is None:
            return wrong
        exact = self._exact[n]
        with np.errstate(all="ignore"):
            error = np.abs(expected - exact)
        noise = float(error[np.isfinite(error)].max(initial=0))
        return _differs(got, exact, self._allowed[n] + np.float64(ROUNDING_FACTOR * noise))

    @cached_property
    def _exact(self) -> list[Array] | None:
        # With anonymous names, these words can only be types.
        text = re.sub(r"\bf(16|32)\b", "f64", anonymous(self.kernel).script())
        arrays = [
            _copy(self._initial.get(n, array), np.float64 if array.dtype.kind == "f" else None)
            for n, array in enumerate(self.arrays)
        ]
        try:
            build_kernel(quickened(as_kernel(parse(text))), self._target).run(arrays)
        except Error:
            return None
        return arrays


def _is_read_first(kernel: Kernel, position: int) -> bool:
    param = kernel.params[position]
    first = next(block for block in kernel.blocks if param in (block.buffer, *block.reads))
    return param in first.reads


def _wide(array: Array) -> np.dtype[np.floating]:
    return np.result_type(array.dtype, np.float32)


def _differs(got: Array, expected: Array, allowed: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(got != expected)
    with np.errstate(all="ignore"):
        wrong = np.asarray(~(np.abs(np.subtract(got, expected, dtype=_wide(expected))) <= allowed))
    if wrong.any():
        wrong &= (got != expected) & ~(np.isnan(got) & np.isnan(expected))
    return wrong
