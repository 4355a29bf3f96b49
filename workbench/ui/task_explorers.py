"""The explorers under a dashboard or a model's table: one for each task, so no step is lost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.target import Target
from workbench.ui.display import code_html, title_html
from workbench.ui.explorer import Explorer
from workbench.ui.shared.scripts import ModelTask


class TaskExplorers:
    """`changed` is called after a step in any of them."""

    def __init__(self, target: Target, changed: Callable[[], None]) -> None:
        self._target, self._changed = target, changed
        #: Each with the state at which it was last opened. A new cut of a model reuses names.
        self._explorers: dict[tuple[str, str], tuple[Explorer, State]] = {}
        self.current: Explorer | None = None

    def open(
        self,
        name: str,
        sch: Schedule,
        task: ModelTask | None,
        insist: bool = True,
        sizes: Mapping[str, Any] | None = None,
    ) -> Schedule:
        """Show a task at `sch`, and give the live schedule. What it showed stays as a branch.

        Without `insist`, steps that the user has taken there stay in view instead.
        """
        key = name, sch.original.script()
        if key not in self._explorers:
            explorer = Explorer(sch.copy(), target=self._target, sizes=sizes, task=task)
            explorer.observe(lambda _: self._changed(), "summary")
            opened = explorer.schedule.state
        else:
            explorer, opened = self._explorers[key]
            if insist or explorer.schedule.state is opened:
                if explorer.schedule.mod != sch.mod:
                    explorer.adopt(sch)
                opened = explorer.schedule.state
        self._explorers[key], self.current = (explorer, opened), explorer
        return explorer.schedule

    def html(self) -> str:
        """For a saved notebook: the steps of the open one, and of any that the user changed."""
        return "".join(
            title_html(f"In the explorer of {name}")
            + code_html(explorer.summary["script"])
            + explorer.summary["findings"]
            for (name, _), (explorer, opened) in list(self._explorers.items())
            if explorer is self.current or explorer.schedule.state is not opened
        )

    def close(self) -> None:
        for explorer, _ in self._explorers.values():
            explorer.close()
