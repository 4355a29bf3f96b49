"""Sketches: families of schedules. A candidate is a sketch and a value for each of its knobs.

A search mutates, compares and rejects candidates in that form, before any IR exists.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from random import Random
from typing import TypeAlias

from workbench.schedule.schedule import Schedule

Choice: TypeAlias = int | str
Decisions: TypeAlias = Mapping[str, Choice]


class Sketch(ABC):
    """One structure for one kernel on one target. The same kernel gives the same sketches."""

    name: str
    #: The values of each knob. Numbers are in order, so that neighbours are alike.
    knobs: Mapping[str, tuple[Choice, ...]]

    @abstractmethod
    def default(self) -> Decisions:
        """The best guess without measuring."""

    @abstractmethod
    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        """Schedule the kernel that `sch` is working on. May raise `ScheduleError`."""

    def cost(self, decisions: Decisions) -> float:
        """A quick guess at the time, in no unit. Infinite for what is not worth building."""
        return 1.0

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        """Numbers for a cost model, beyond the decisions themselves."""
        return {}

    def sample(self, rng: Random) -> Decisions:
        """Random decisions, of finite cost unless very few are."""
        for _ in range(64):
            decisions = {name: rng.choice(values) for name, values in self.knobs.items()}
            if self.cost(decisions) < math.inf:
                return decisions
        return self.mutate(self.default(), rng)

    def mutate(self, decisions: Decisions, rng: Random) -> Decisions:
        """Decisions with one knob moved: a number mostly to a neighbour, else anywhere."""
        open_knobs = [name for name, values in self.knobs.items() if len(values) > 1]
        if not open_knobs:
            return decisions
        name = rng.choice(open_knobs)
        values, old = self.knobs[name], decisions[name]
        others = [value for value in values if value != old]
        if isinstance(old, int) and old in values and rng.random() < 0.6:
            position = values.index(old)
            others = [v for v in values[max(position - 2, 0) : position + 3] if v != old]
        return {**decisions, name: rng.choice(others)}
