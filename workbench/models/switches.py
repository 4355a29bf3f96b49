"""Models whose `If` is decided by an input of each call, as in a merged decoder.

Each branch is a model of its own. The one for a true switch is that which tasks, plans and tuning
are about: in a decoder it is the one that reads the cache.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.frontend.foreign import borrowed
from workbench.models.graph import Graph
from workbench.models.model import Model
from workbench.models.open_sizes import Domain
from workbench.models.outline import Outline
from workbench.models.runner import ModelExecutable
from workbench.target import Target
from workbench.tuner.database import Database


class SwitchedModel(Model):
    def __init__(
        self, graph: Graph, domain: Domain, other: Model, switch: str, shape: tuple[int, ...]
    ) -> None:
        super().__init__(graph, domain, other.name)
        self.switch, self._shape, self._other = switch, shape, other
        other._own = self._own

    @property
    def inputs(self) -> dict[str, tuple[Any, ...]]:
        return self._other.inputs | super().inputs | {self.switch: self._shape}

    def _executable(
        self, outline: Outline, target: Target, database: Database | str | None
    ) -> ModelExecutable:
        other = self._other.build_for(target, database)
        return SwitchedExecutable(outline, target, other, self.switch)


class SwitchedExecutable(ModelExecutable):
    """A call may leave out the inputs that only its other branch reads."""

    def __init__(
        self, outline: Outline, target: Target, other: ModelExecutable, switch: str
    ) -> None:
        super().__init__(outline, target)
        self._other, self._switch = other, switch

    def __reduce__(self) -> tuple[Any, ...]:
        return SwitchedExecutable, (self._outline, self.target, self._other, self._switch)

    def _timing_feeds(self, feeds: Any, sizes: Mapping[str, Any] | None) -> Any:
        found = super()._timing_feeds(feeds, sizes)
        return found | {self._switch: True} if feeds is None else found

    def _branch(self, feeds: Any) -> tuple[ModelExecutable, Any]:
        name = self._switch
        if not isinstance(feeds, Mapping) or name not in feeds:
            raise ArgumentError(f"The model is called with a dict of its inputs, {name} included.")
        flag = np.asarray(borrowed(feeds[name], f"The input {name}"))
        if flag.dtype != bool or flag.size != 1:
            raise ArgumentError(
                f"The input {name} must be one bool, not {flag.dtype} of shape {flag.shape}."
            )
        chosen, idle = (self, self._other) if flag.item() else (self._other, self)
        unread = {name, *idle._outline.inputs}.difference(chosen._outline.inputs)
        return chosen, {key: array for key, array in feeds.items() if key not in unread}
