"""The design space of each kind of target, and the checks that finish a candidate."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from inspect import isfunction
from typing import Protocol

from workbench.analysis.verify import verify
from workbench.errors import Error
from workbench.ir.program import Kernel
from workbench.schedule.errors import ScheduleError
from workbench.schedule.schedule import Schedule
from workbench.space import cpu
from workbench.space.common_steps import working_kernel
from workbench.space.sketch import Acceptance, Postprocessor, Rule, Sketch
from workbench.target import Target

__all__ = ["RejectedError", "Rule", "postprocess", "sketches", "space_for"]


class TargetSpace(Protocol):
    """A module that describes a design space."""

    RULES: list[Rule]
    POSTPROCESSORS: dict[str, Postprocessor]

    def schedule_by_default(
        self, sch: Schedule, target: Target, accept: Acceptance | None = None
    ) -> None:
        """Schedule whatever is still unscheduled in the kernel being worked on. Never fails."""


class RejectedError(Error):
    """A candidate that a postprocessor turned down."""

    def __init__(self, postprocessor: str, reason: str) -> None:
        super().__init__(postprocessor, reason)
        self.postprocessor = postprocessor
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


def space_for(target: Target) -> TargetSpace:
    if not target.is_gpu:
        return cpu
    from workbench.space import gpu  # It loads the GPU's lowering, which most programs never need.

    return gpu


def sketches(kernel: Kernel, target: Target, rules: Sequence[Rule] | None = None) -> list[Sketch]:
    """The sketches for a kernel, from the target's rules or the given ones."""
    chosen = space_for(target).RULES if rules is None else rules
    return [sketch for rule in chosen for sketch in rule(kernel, target)]


def stands_in(rule: Rule, target: Target) -> bool:
    """Whether a rule is one of the target's own with other settings, and so takes its place."""
    return not isfunction(rule) and type(rule) in map(type, space_for(target).RULES)


def with_built_in(given: Sequence[Rule], target: Target) -> list[Rule]:
    """Some rules, and those of the target that none of them stands in for."""
    replaced = {type(rule) for rule in given if stands_in(rule, target)}
    return [*given, *(rule for rule in space_for(target).RULES if type(rule) not in replaced)]


def schedule_by_default(
    sch: Schedule, target: Target, rules: Sequence[Rule] = (), accept: Acceptance | None = None
) -> None:
    """Schedule what is left of a kernel: by the first sketch of `rules` that works, if any does."""

    def apply(sketch: Sketch) -> None:
        sketch.apply(sch, sketch.default())
        try:
            postprocess(sch, target)
        except RejectedError as error:
            raise ScheduleError(error.reason) from None
        if accept:
            accept(sch)

    kernel, reasons = working_kernel(sch), []
    for sketch in sketches(kernel, target, rules):
        try:
            with sch.transaction():
                apply(sketch)
            return
        except ScheduleError as error:
            reasons.append(f"{sketch.name}: {error.reason}")
    if rules:
        reason = reasons[0] if reasons else "they have no sketch for it"
        warnings.warn(
            f"{kernel.name} is scheduled without the given rules ({reason}).", stacklevel=3
        )
    space_for(target).schedule_by_default(sch, target, accept)


def postprocess(sch: Schedule, target: Target) -> None:
    """Finish and check the kernel being worked on. Raises `RejectedError`."""
    for name, postprocessor in space_for(target).POSTPROCESSORS.items():
        if reason := postprocessor(sch, target):
            raise RejectedError(name, reason)
    if violation := verify(working_kernel(sch)):
        raise RejectedError("verify", violation.reason)
