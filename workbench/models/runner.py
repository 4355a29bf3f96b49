"""A model, built for a target."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from workbench.analysis.work import operations
from workbench.builder.lengths import shape_text
from workbench.builder.nests import shaped
from workbench.errors import ArgumentError, RunError
from workbench.frontend.foreign import borrowed
from workbench.ir.program import Kernel
from workbench.ir.sizes import checked_sizes, sizes_in, specialized
from workbench.measure.stopwatch import Measurement, Stopwatch, timer_of
from workbench.models.caches import size_of
from workbench.models.outline import Layout, Outline
from workbench.models.plan import Plan
from workbench.models.run_state import (
    BuiltPlan,
    BuiltTasks,
    DeviceRunState,
    NativeRunState,
    RunState,
)
from workbench.pytorch import untraced
from workbench.runtime.arguments import Array
from workbench.runtime.build import build_kernel
from workbench.runtime.executable import Executable
from workbench.runtime.sizes import sizes_of_shapes
from workbench.target import Target

_STATES: dict[str, type[RunState]] = {"cpu": NativeRunState, "cuda": DeviceRunState}
#: For how many shapes of the inputs the plans are kept.
KEPT_PLANS = 64

Shapes: TypeAlias = tuple[tuple[int, ...], ...]


class _Planner:
    """Gives the plan for inputs of some shapes, which are checked."""

    def __init__(self, outline: Outline, built: Mapping[Kernel, Executable]) -> None:
        self.outline, self.built = outline, built
        self.shapes = [place.shape for place in outline.inputs.values()]
        axes = ((n, axis, x) for n, shape in enumerate(self.shapes) for axis, x in enumerate(shape))
        #: For each size, an input's axis that has just that length.
        self.telling = {size.name: (n, axis) for n, axis, x in axes if (size := size_of(x))}
        self.choices: dict[tuple[Kernel, ...], BuiltTasks] = {}

    def plainly(self, shapes: Shapes) -> Layout | None:
        """The quick way, for shapes that are right and tell every size outright."""
        if len(self.telling) == len(self.outline.domain.sizes):
            with suppress(IndexError, ArgumentError):
                sizes = {name: shapes[n][axis] for name, (n, axis) in self.telling.items()}
                layout = Layout(self.outline, sizes)
                if tuple(map(layout.numbers, self.shapes)) == shapes:
                    return layout
        return None

    def solved(self, shapes: Shapes) -> Layout:
        outline = self.outline
        for (name, place), shape in zip(outline.inputs.items(), shapes, strict=True):
            pairs = zip(place.shape, shape, strict=False)
            differs = any(isinstance(a, int) and a != b for a, b in pairs)
            if differs or len(shape) != len(place.shape):
                wanted = shape_text(place.shape)
                raise ArgumentError(f"The input {name} must have shape {wanted}, not {shape}.")
        params = tuple(shaped(name, x.shape, x.dtype) for name, x in outline.inputs.items())
        return Layout(outline, sizes_of_shapes(Kernel(outline.name, params, ()), shapes))

    def __call__(self, shapes: Shapes) -> BuiltPlan:
        layout = self.plainly(shapes) or self.solved(shapes)
        if (key := tuple(layout.kernels.values())) not in self.choices:
            built = {name: self.built[kernel] for name, kernel in layout.kernels.items()}
            sizes = {name: sizes_in(kernel) for name, kernel in layout.kernels.items()}
            self.choices[key] = BuiltTasks(self.outline, built, sizes)
        return BuiltPlan(layout, self.choices[key])


class ModelExecutable:
    """`run({"data": image})` gives the outputs, in the graph's order.

    Calls from several threads are safe: each takes an arena of its own, which later calls reuse.
    """

    def __init__(self, outline: Outline, target: Target) -> None:
        self.target = target
        self._outline = outline
        scheduled = [each.kernel for variants in outline.variants.values() for each in variants]
        scheduled += (kernel for each in outline.steppings for kernel in each.kernels.values())
        self._built = {each: build_kernel(each, target) for each in dict.fromkeys(scheduled)}
        self._kind = _STATES.get(target.kind, RunState)
        self._spare: list[RunState] = []
        self._for_shapes = lru_cache(KEPT_PLANS)(_Planner(outline, self._built))

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelExecutable, (self._outline, self.target)

    def __repr__(self) -> str:
        inputs = ", ".join(self._outline.inputs)
        return f"<{self._outline.name}({inputs}), built for {self.target.kind}>"

    @cached_property
    def plan(self) -> Plan:
        """The calls and the place of every tensor. Open sizes have usual values in it."""
        return self._outline.at(self._outline.domain.typical)

    @property
    def kernels(self) -> dict[str, Executable]:
        """The built kernel of each task."""
        return {name: self._built[x[-1].kernel] for name, x in self._outline.variants.items()}

    @cached_property
    def _weights(self) -> Any:
        return self._kind.shared(self._outline.weights)

    def _checked(self, feeds: Any) -> dict[str, Array]:
        slots = self._outline.inputs
        feeds = borrowed(feeds, "The input")
        if isinstance(feeds, np.ndarray) and len(slots) == 1:
            feeds = dict.fromkeys(slots, feeds)
        if not isinstance(feeds, Mapping):
            raise ArgumentError(
                f"A model is called with a dict of its inputs ({', '.join(slots)}), "
                f"not with a {type(feeds).__name__}."
            )
        if feeds.keys() != slots.keys():
            missing = ", ".join(name for name in slots if name not in feeds)
            unknown = ", ".join(str(name) for name in feeds if name not in slots)
            detail = f"; missing: {missing}" * bool(missing) + f"; unknown: {unknown}" * bool(
                unknown
            )
            raise ArgumentError(f"The model's inputs are {', '.join(slots) or 'none'}{detail}.")
        arrays = {name: np.asarray(borrowed(feeds[name], f"The input {name}")) for name in slots}
        narrow = self._outline.narrow
        for name, array in arrays.items():
            if array.dtype != (dtype := narrow.get(name) or slots[name].dtype.numpy):
                raise ArgumentError(
                    f"The input {name} must have dtype {dtype}, not {array.dtype}; "
                    "convert it with astype."
                )
            if name in narrow:
                arrays[name] = array.astype(slots[name].dtype.numpy)
        return arrays

    def _branch(self, feeds: Any) -> tuple[ModelExecutable, Any]:
        """The build that serves a call, and the inputs that it takes."""
        return self, feeds

    @contextmanager
    def _state(self, feeds: Any) -> Iterator[RunState]:
        build, feeds = self._branch(feeds)
        arrays = build._checked(feeds)
        wanted = build._for_shapes(tuple([array.shape for array in arrays.values()]))
        try:
            state = build._spare.pop()
        except IndexError:
            state = build._kind(build._weights)
        try:
            state.switch_to(wanted)
        except (MemoryError, ValueError):
            size = wanted.layout.arena_bytes
            raise RunError(f"There is no room for the model's {size:,} bytes.") from None
        try:
            state.write(arrays)
            yield state
        finally:
            build._spare.append(state)

    @untraced
    def __call__(self, feeds: Mapping[str, Any] | Array) -> list[Array]:
        with self._state(feeds) as state:
            try:
                results = state.results()
            except MemoryError:
                raise RunError("There is no room for the model's outputs.") from None
        if narrow := self._outline.narrow:
            pairs = zip(self._outline.outputs, results, strict=True)
            return [x.astype(narrow.get(name, x.dtype), copy=False) for (name, _), x in pairs]
        return results

    def _timing_feeds(self, feeds: Any, sizes: Mapping[str, Any] | None) -> Any:
        if self.target.kind == "emulator":
            raise RunError("The emulator checks results; it cannot time a model.")
        if feeds is not None:
            if sizes:
                raise ArgumentError("The inputs tell the sizes. Give them or `sizes`, not both.")
            return feeds
        outline = self._outline
        given = checked_sizes(outline.name, outline.domain.sizes, sizes or {})
        # Integer inputs are mostly indices and masks, for which 1 is valid wherever any value is.
        rng = np.random.default_rng(0)
        return {
            name: (
                rng.normal(size=slot.shape) if slot.dtype.is_float else np.ones(slot.shape)
            ).astype(outline.narrow.get(name) or slot.dtype.numpy)
            for name, slot in outline.at(outline.domain.typical | given).inputs.items()
        }

    def measure(
        self, feeds: Any = None, seconds: float = 0.5, sizes: Mapping[str, Any] | None = None
    ) -> Measurement:
        """Time a run, in about `seconds` in all: on the given inputs, or else on made-up ones.

        `sizes` are the open sizes of the made-up ones.
        """
        with self._state(self._timing_feeds(feeds, sizes)) as state:
            plan = state.plan
            work = {
                name: operations(specialized(x, {n.name: plan.sizes[n.name] for n in sizes_in(x)}))
                for name, x in plan.kernels.items()
            }
            watch = Stopwatch(timer_of(lambda: state.run(0, len(plan.steps))))
            return watch.measure(seconds, operations=sum(work[step.task] for step in plan.steps))

    def profile(
        self, feeds: Any = None, seconds: float = 0.5, sizes: Mapping[str, Any] | None = None
    ) -> dict[str, float]:
        """The seconds that each task takes in one run, over all its layers, timed in place."""
        with self._state(self._timing_feeds(feeds, sizes)) as state:
            steps = state.plan.steps
            times: list[list[float]] = [[] for _ in steps]
            state.run(0, len(steps))
            end, rounds = time.perf_counter() + seconds, 0
            while rounds < 3 or (rounds < 200 and time.perf_counter() < end):
                rounds += 1
                for number, found in enumerate(times):
                    start = time.perf_counter()
                    state.run(number, number + 1)
                    found.append(time.perf_counter() - start)
        totals = dict.fromkeys((step.task for step in steps), 0.0)
        for step, found in zip(steps, times, strict=True):
            totals[step.task] += statistics.median(found)
        return totals

    def source(self, form: str | None = None) -> str:
        """The generated code of every task."""
        return "\n".join(each.source(form) for each in self.kernels.values())
