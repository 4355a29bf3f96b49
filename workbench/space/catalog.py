"""The design space of each kind of target, and the checks that finish a candidate."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Protocol

from workbench.analysis.verify import verify
from workbench.errors import Error
from workbench.ir.program import Kernel
from workbench.schedule.schedule import Schedule
from workbench.space.sketch import Sketch
from workbench.target import Target

#: Gives the sketches that it can make for a kernel, most promising first; perhaps none.
Rule = Callable[[Kernel, Target], Sequence[Sketch]]
#: May add steps to the kernel being worked on. Gives the reason to reject it, or None.
Postprocessor = Callable[[Schedule, Target], str | None]


class Space(Protocol):
    """A module that describes a design space."""

    RULES: Sequence[Rule]
    POSTPROCESSORS: Mapping[str, Postprocessor]

    def schedule_by_default(self, sch: Schedule, target: Target) -> None:
        """Schedule whatever is still unscheduled in the kernel being worked on. Never fails."""


class RejectedError(Error):
    """A candidate that a postprocessor turned down."""

    def __init__(self, postprocessor: str, reason: str) -> None:
        super().__init__(postprocessor, reason)
        self.postprocessor = postprocessor
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def space_for(target: Target) -> Space:
    return resolve_name(f"workbench.space.{'gpu' if target.is_gpu else 'cpu'}")  # type: ignore[no-any-return]


def sketches(kernel: Kernel, target: Target, rules: Sequence[Rule] | None = None) -> list[Sketch]:
    """The sketches for a kernel, from the target's rules or the given ones."""
    chosen = space_for(target).RULES if rules is None else rules
    return [sketch for rule in chosen for sketch in rule(kernel, target)]


def working_kernel(sch: Schedule) -> Kernel:
    assert sch.func_working_on is not None, "choose a kernel with work_on first"
    return sch.mod[sch.func_working_on]


def postprocess(sch: Schedule, target: Target) -> None:
    """Finish and check the kernel being worked on. Raises `RejectedError`."""
    for name, postprocessor in space_for(target).POSTPROCESSORS.items():
        if reason := postprocessor(sch, target):
            raise RejectedError(name, reason)
    if violation := verify(working_kernel(sch)):
        raise RejectedError("verify", violation.reason)
