"""`Dashboard`: the plots of a search, with an explorer under them for the trial that is opened."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from workbench.schedule.schedule import Schedule
from workbench.ui.explorer import Explorer
from workbench.ui.search import SearchView
from workbench.ui.search.best_script import model_task
from workbench.ui.task_explorers import TaskExplorers


class Dashboard(SearchView):
    """Live plots of a search.

    Give it a `run` from `wb.start_tuning`, or a `program` and any arguments of `wb.tune`; that
    search begins with the Start button or `start()`. A click on a trial calls `on_open` with its
    schedule; with no `on_open`, the schedule opens in an explorer under the plots.
    """

    @cached_property
    def _explorers(self) -> TaskExplorers:
        return TaskExplorers(self._state.target, self._save)

    @property
    def explorer(self) -> Explorer | None:
        """The explorer that shows the trial last opened, if there is no `on_open`."""
        return self._explorers.current

    def _show(self, task: str, schedule: Schedule) -> None:
        if self._on_open is not None:
            self._on_open(schedule)
            return
        sizes = self._state.result().task(task).sizes
        self._explorers.open(task, schedule, model_task(self._state, task), sizes=sizes)
        self._arrange()
        self._save()

    def _opened_best(self) -> None:
        super()._opened_best()
        if self.explorer is not None:
            self.explorer.explain()

    def _below(self) -> list[Any]:
        return [*filter(None, [self.explorer]), *super()._below()]

    def _saved_below(self) -> str:
        return self._explorers.html()

    def close(self) -> None:
        if self.comm is not None:
            self._explorers.close()
        super().close()
