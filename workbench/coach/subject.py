"""What the coach is asked about: one kernel as it is scheduled, a target, and sizes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.errors import ArgumentError
from workbench.ir.program import Kernel, as_kernel
from workbench.measure.worker import Checkpoint
from workbench.runtime.arguments import at_sizes, with_example
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target

Sizes = tuple[tuple[str, Any], ...]


class Subject(NamedTuple):
    kernel: Kernel
    target: Target
    sizes: Sizes
    #: The state of the schedule that it came from, with the steps that led there.
    state: State
    #: Called between pieces of work in this process. It raises to cancel them.
    checkpoint: Checkpoint = lambda: None

    def sized(self, kernel: Kernel) -> Kernel:
        """A kernel with its open sizes fixed. Its loops and blocks keep their ids."""
        return _sized(kernel, id(kernel), self.sizes) if self.sizes else kernel

    def fixed(self) -> Subject:
        """The subject of what `sized` gives, which has only scalars left to choose."""
        kernel = self.sized(self.kernel)
        names = {param.name for param in kernel.params if param.is_scalar}
        return self._replace(kernel=kernel, sizes=tuple(x for x in self.sizes if x[0] in names))


@lru_cache(maxsize=64)
def _sized(kernel: Kernel, _identity: int, sizes: Sizes) -> Kernel:
    # Equal kernels may differ in their ids, so the very object is part of the key.
    return at_sizes(kernel, dict(sizes))


def _is_launchable(kernel: Kernel) -> bool:
    from workbench.lower.gpu.pipeline import is_bound

    return all(map(is_bound, kernel.body))


def subject_of(program: object, target: Target | str, sizes: Mapping[str, Any] | None) -> Subject:
    target = as_target(target)
    if target.kind == "reference":
        raise ArgumentError('The interpreter has no speed to improve. Use the target "cpu".')
    is_plain = isinstance(sizes, Mapping) and not any(
        isinstance(each, list | dict | set) for each in sizes.values()
    )
    if sizes is not None and not is_plain:
        raise ArgumentError(f'sizes has one number for each, as in {{"N": 64}}, not {sizes!r}.')
    sch = program if isinstance(program, Schedule) else Schedule(program)
    state = sch.state
    kernel = as_kernel(state.mod[state.working_on] if state.working_on else state.mod)
    sizes = with_example(kernel, sizes)
    at_sizes(kernel, sizes)  # It names any size that is missing or unknown.
    if target.kind == "cuda" and not _is_launchable(kernel):
        target = Target("emulator", arch=target.arch)  # A device cannot run it yet.
    return Subject(kernel, target, tuple(sizes.items()), state)
