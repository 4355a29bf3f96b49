"""The design space for CPUs."""

from __future__ import annotations

from workbench.schedule.schedule import Schedule
from workbench.space.catalog import Postprocessor, Rule
from workbench.target import Target

RULES: list[Rule] = []
POSTPROCESSORS: dict[str, Postprocessor] = {}


def schedule_by_default(sch: Schedule, target: Target) -> None:
    """Schedule whatever is still unscheduled in the kernel being worked on."""
