"""The memory of one run of a model, with the arguments of every step prepared."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from workbench.backends.llvm import jit
from workbench.backends.llvm.emit import CONTEXT_WORDS
from workbench.backends.llvm.sequence import sequence_module
from workbench.errors import BoundsError
from workbench.ir.index import Size
from workbench.models.outline import Layout, Outline, Place
from workbench.models.plan import ALIGNMENT, Plan, Slot, Step
from workbench.runtime.arguments import Array, aligned_empty
from workbench.runtime.cpu import CpuExecutable
from workbench.runtime.executable import Executable


def _in_layer(step: Step, message: object) -> BoundsError:
    return BoundsError(f"In the layer {step.node!r} (task {step.task}): {message}")


@dataclass(frozen=True, eq=False)
class BuiltTasks:
    """A built kernel for each task of an outline. Many layouts share one such choice."""

    outline: Outline
    built: Mapping[str, Executable]
    #: The sizes that each task takes after its arrays.
    sizes: Mapping[str, Sequence[Size]]

    @cached_property
    def native(self) -> _NativeCalls:
        return _NativeCalls(self)


class BuiltPlan(NamedTuple):
    layout: Layout
    tasks: BuiltTasks


class RunState:
    """Calls each step from Python, as the interpreter and the emulator need.

    It serves one plan at a time. Its memory grows to what the largest needs.
    """

    def __init__(self, weights: Any) -> None:
        self.memory = {"weights": weights}
        self.current: BuiltPlan | None = None
        self.arguments: list[list[Any]] = []
        self._room: dict[str, int] = {}

    @staticmethod
    def shared(weights: Array) -> Any:
        """The weights, in the form that every run of a plan is given."""
        return weights

    def allocate(self, size: int) -> Any:
        return aligned_empty([size], np.uint8, ALIGNMENT)

    def reserve(self, space: str, size: int) -> None:
        if self._room.get(space, -1) < size:
            # A cache that grows by a token at a time should not move at each.
            size += size // 4 * (self._room.pop(space, None) is not None)
            self.memory.pop(space, None)
            self.memory[space] = self.allocate(size)
            self._room[space] = size

    @property
    def plan(self) -> Plan:
        return self.layout.plan

    def switch_to(self, wanted: BuiltPlan) -> None:
        if wanted is not self.current:
            self.current, self.arguments = None, []
            self.layout, self.tasks = wanted
            self.reserve("arena", self.layout.arena_bytes)
            self.arrange()
            for slot, array in self.layout.tables:
                self.copy_in(slot, array)
            self.current = wanted

    def arrange(self) -> None:
        self.arguments = [[*map(self.view, step.arguments)] for step in self.plan.steps]

    def view(self, slot: Slot) -> Any:
        return slot.within(self.memory[slot.space])

    def copy_in(self, slot: Slot, array: Array) -> None:
        self.view(slot)[...] = array

    def write(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
            self.copy_in(self.layout.slot(self.layout.outline.inputs[name]), array)

    def read(self, slot: Slot) -> Array:
        return np.array(self.view(slot))

    def run(self, first: int, end: int) -> None:
        for step, arrays in zip(self.plan.steps[first:end], self.arguments[first:end], strict=True):
            try:
                self.tasks.built[step.task].run(arrays)
            except BoundsError as error:
                raise _in_layer(step, error) from None

    def results(self) -> list[Array]:
        """Run every step, and give the outputs as new arrays."""
        self.run(0, len(self.plan.steps))
        return [self.read(slot) for _, slot in self.plan.outputs]


class _NativeCalls:
    """Where each word that the steps are called with comes from.

    A run lists its values: the address of each tensor of the arena, the open sizes, and then the
    address of each constant.
    """

    def __init__(self, tasks: BuiltTasks) -> None:
        outline, built = tasks.outline, cast(Mapping[str, CpuExecutable], tasks.built)
        self.threads = max((each.target.threads for each in built.values()), default=1)
        codes = [each.compiled for each in built.values()]
        self.growing = [x for x in codes if any(part.terms for part in x.open_bytes)]
        fixed = (x for x in codes if not any(part.terms for part in x.open_bytes))
        self.least_scratch = max((x.scratch_bytes(self.threads) for x in fixed), default=0)
        sizes = {size: len(outline.lives) + n for n, size in enumerate(outline.domain.sizes)}
        constants: list[int] = []
        sources: list[int] = []
        calls = []
        for task, _, places in outline.steps:
            calls.append((built[task].address, 8 * len(sources)))
            for place in places:
                if place.space == "arena":
                    sources.append(place.start)
                else:
                    sources.append(len(outline.lives) + len(sizes) + len(constants))
                    constants.append(place.start)
            sources += (sizes[size] for size in tasks.sizes[task])
        self.sources = np.array(sources, np.intp)
        self.constants = np.array(constants, np.int64) + outline.weights.ctypes.data
        #: For each step, its entry point and where its words begin.
        self.table = np.array(calls, np.int64).reshape(-1, 2)
        written = {places[-1].start for _, _, places in outline.steps}
        owners = {x.start: n for n, (_, x) in enumerate(outline.outputs) if x.space == "arena"}
        #: The outputs that steps can write straight to the caller's arrays.
        self.direct = {number for tensor, number in owners.items() if tensor in written}
        #: The inputs that are no outputs too.
        self.lent = {name for name, x in outline.inputs.items() if x.start not in owners}


class NativeRunState(RunState):
    """Runs all steps in one native call, which releases the GIL. They share one scratch area."""

    calls: _NativeCalls | None = None

    def arrange(self) -> None:
        layout, calls = self.layout, self.tasks.native
        if calls is not self.calls:
            self.words, table = np.empty(len(calls.sources), np.int64), calls.table.copy()
            table[:, 1] += self.words.ctypes.data
            self.table = (ctypes.c_int64 * table.size).from_buffer_copy(table.tobytes())
            self.sequence = jit.resident(sequence_module).address("wb_sequence")
            self.calls = calls
        needs = (each.scratch_bytes(calls.threads, layout.values) for each in calls.growing)
        self.reserve("scratch", max([calls.least_scratch, *needs]))
        scratch = self.memory["scratch"].ctypes.data
        self.context = (ctypes.c_int64 * CONTEXT_WORDS)(scratch, calls.threads)
        sizes = [layout.values[size] for size in layout.outline.domain.sizes]
        self.planned = np.concatenate([np.array(layout.offsets + sizes, np.int64), calls.constants])
        self.planned[: len(layout.offsets)] += self.memory["arena"].ctypes.data

    def write(self, inputs: Mapping[str, Array]) -> None:
        """Steps read a dense input where it lies, so the caller keeps it alive for the run."""
        self.values, calls = self.planned.copy(), self.tasks.native
        for name, array in inputs.items():
            if name in calls.lent and array.flags.c_contiguous and array.flags.aligned:
                self.values[self.layout.outline.inputs[name].start] = array.ctypes.data
            else:
                super().write({name: array})
        self.words[:] = self.values[calls.sources]

    def results(self) -> list[Array]:
        layout, calls = self.layout, self.tasks.native
        places = [place for _, place in layout.outline.outputs]
        made = {}
        for number in calls.direct:
            _, tensor, shape, dtype = places[number]
            made[number] = aligned_empty(layout.numbers(shape), dtype.numpy)
            self.values[tensor] = made[number].ctypes.data
        self.words[:] = self.values[calls.sources]
        self.run(0, len(calls.table))
        owners = {places[number].start: array for number, array in made.items()}

        def copied(place: Place) -> Array:
            if place.space == "arena" and place.start in owners:
                return owners[place.start].reshape(layout.numbers(place.shape)).copy()
            return self.read(layout.slot(place))

        return [made[n] if n in made else copied(place) for n, place in enumerate(places)]

    def run(self, first: int, end: int) -> None:
        self.context[2] = 0
        stopped = jit.call(self.sequence, self.table, self.context, first, end)
        if stopped < end:
            step, (check, index) = self.plan.steps[stopped], self.context[2:4]
            checks = cast(CpuExecutable, self.tasks.built[step.task]).compiled.checks
            raise _in_layer(step, checks[check - 1].message(index))


class DeviceRunState(RunState):
    """Keeps every tensor on the GPU, and waits only once all steps are launched."""

    @staticmethod
    def shared(weights: Array) -> Any:
        from workbench.runtime.driver import DeviceArray

        return DeviceArray.from_numpy(weights)

    def allocate(self, size: int) -> Any:
        from workbench.runtime.driver import DeviceArray

        return DeviceArray.empty((size,), np.dtype(np.uint8))

    def view(self, slot: Slot) -> Any:
        return self.memory[slot.space].view(slot.shape, slot.dtype.numpy, slot.offset)

    def copy_in(self, slot: Slot, array: Array) -> None:
        self.view(slot).copy_from(np.array(array, order="C", copy=None))

    def read(self, slot: Slot) -> Array:
        return np.asarray(self.view(slot).numpy())

    def run(self, first: int, end: int) -> None:
        steps = self.plan.steps[first:end]
        for step, arrays in zip(steps, self.arguments[first:end], strict=True):
            sizes = {size: self.layout.values[size] for size in self.tasks.sizes[step.task]}
            cast(Any, self.tasks.built[step.task]).enqueue(arrays, sizes=sizes)
        failure = None
        for task, step in {step.task: step for step in steps}.items():
            try:
                cast(Any, self.tasks.built[task]).finish()
            except BoundsError as error:
                failure = failure or _in_layer(step, error)
        if failure:
            raise failure
