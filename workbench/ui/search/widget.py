"""`SearchView`: the widget that shows a search, and starts, stops and resumes it."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets
import traitlets

from workbench.errors import ArgumentError, Error
from workbench.schedule.schedule import Schedule
from workbench.tuner import events
from workbench.tuner.background import TuningRun, running_searches
from workbench.tuner.options import Options
from workbench.tuner.state import SearchState
from workbench.tuner.tasks import read_tuning_list
from workbench.ui.display import card, code_html, note_html, title_html
from workbench.ui.search import library
from workbench.ui.search.best_script import BestScript
from workbench.ui.search.picture import picture
from workbench.ui.search.report import report
from workbench.ui.search.scene import Scene, title_of
from workbench.ui.shared.notebook import after_each_cell, running_request, widget_script
from workbench.ui.shared.page import unused_path, write_page
from workbench.ui.shared.saved import SavedCopy
from workbench.ui.shared.scripts import ModelTask

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("library.js", "series.js", "plots.js", "view.js")
#: Seconds between updates of the plots, and of the saved picture.
_PLOT_PERIOD, _PICTURE_PERIOD = 0.4, 2.0
_BUDGETS = ("max_trials", "max_trials_per_task", "max_seconds")


class SearchView(anywidget.AnyWidget):
    """`on_open` gets all that is tuned, with the clicked trial for its task and the best for the
    others; `on_best` follows it if that was the best. `task` is where in a model the program is
    from, and `host` is the saved copy of the widget that shows this one. `Dashboard` has the rest.
    """

    _esm = widget_script(*(_ASSETS / name for name in _SCRIPTS))
    _css = (_ASSETS / "view.css").read_text(encoding="utf-8")

    #: The title, the status line and the best schedule, for the side panel.
    summary = traitlets.Dict().tag(sync=True)
    _search = traitlets.Dict().tag(sync=True)
    _points = traitlets.Bytes().tag(sync=True)
    #: "ready", "running", "stopping" or "ended".
    phase = traitlets.Unicode()
    _others: Any = traitlets.List().tag(sync=True)
    _settings = traitlets.Dict().tag(sync=True)
    _hiding_rule = traitlets.Unicode().tag(sync=True)
    #: Whether the cell that started it has been run again since.
    _is_left_over = traitlets.Bool().tag(sync=True)

    #: The latest run of a cell to show a dashboard, which lists all other running searches.
    _last_showing: ClassVar[str] = ""

    def __init__(
        self,
        run: TuningRun | None = None,
        program: object = None,
        *,
        on_open: Callable[[Schedule], object] | None = None,
        on_best: Callable[[], object] = lambda: None,
        task: ModelTask | None = None,
        host: SavedCopy | None = None,
        **arguments: Any,
    ) -> None:
        if (run is None) == (program is None):
            raise ArgumentError("A Dashboard needs either a run or a program to tune.")
        self._run = run or TuningRun(program, Options().changed(**arguments), is_held=True)
        super().__init__()
        self._on_open, self._on_best = on_open, on_best
        self._arguments = arguments if run else {}
        # The search's thread, the painter's thread and the page's messages all meet here.
        self._lock = threading.RLock()
        self._is_painting = self._is_offering = False
        self._task, self._script = task, BestScript(self._state, task)
        #: Dashboards of other searches, which the user has asked to see.
        self._guests: dict[TuningRun, SearchView] = {}
        self._saved = SavedCopy()
        self._home = host or self._saved
        self._hiding_rule = self._saved.hiding_rule
        self._frame = ipywidgets.VBox([self])
        self._heard_from_page = threading.Event()
        self.on_msg(self._receive)
        self._unhook = after_each_cell(self._cell_ended)
        self._unsubscribe = self._run.subscribe(self._heard)
        self._catch_up()

    @property
    def _state(self) -> SearchState:
        return self._run.state

    @property
    def run(self) -> TuningRun | None:
        """The search, or None before it has been started."""
        return None if self._state.phase == "ready" else self._run

    @property
    def has_ended(self) -> bool:
        return self._state.phase == "ended"

    def start(self, **changed: Any) -> TuningRun:
        """Start the search, or resume it, with any arguments of `wb.tune` changed.

        It stays the same run, unless more than its budget and its choice of tasks is changed.
        """
        run = self._run.go_on(**{**self._arguments, **changed})
        self._arguments = {}
        if run is not self._run:
            self._unsubscribe()
            self._run, self._script = run, BestScript(run.state, self._task)
            self._unsubscribe = run.subscribe(self._heard)
            self._catch_up()
        return run

    def stop(self) -> None:
        """Ask the search to end. What it has found is kept."""
        self._run.stop()
        self._paint()

    def open_trial(self, number: int) -> Schedule:
        """Open a trial, counted from 1 as in the plots, and give its schedule.

        The records of earlier searches count down from -1.
        """
        task, schedule = self._state.schedule_of(number)
        self._show(task, schedule)
        return schedule

    def _show(self, task: str, schedule: Schedule) -> None:
        if self._on_open is not None:
            self._on_open(self._state.result().schedule_with({task: schedule}))
        elif self._is_left_over:
            raise ArgumentError(
                "The explorer of this search is gone. Press Tune in the new one, and these trials "
                "show there as earlier ones."
            )

    def _opened_best(self) -> None:
        self._on_best()

    def picture(self) -> str:
        """The plots as they are now, as SVG text."""
        return picture(Scene(self._state))

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one page with the plots and each trial's code, which needs no kernel or network."""
        return write_page(path, report(self._state))

    def close(self) -> None:
        """Stop showing the search. It goes on, and `wb.running_searches` has it."""
        if self.comm is not None:
            self._unsubscribe()
            self._unhook()
            self._saved.close()
            for guest in self._guests.values():
                guest.close()
        super().close()

    def _below(self) -> list[Any]:
        return [guest._frame for guest in self._guests.values()]

    def _arrange(self) -> None:
        self._frame.children = self, *self._below()

    def __repr__(self) -> str:
        return f"<Dashboard. {self.summary.get('title')}. {self.summary.get('status')}>"

    def _ipython_display_(self, **_: Any) -> None:
        with self._lock:
            self._saved.show(self._frame, *self._static_forms())
            self._home, SearchView._last_showing = self._saved, running_request()
            if not self._is_offering:
                self._is_offering = True
                library.offer(self._send_library, self._heard_from_page)

    def _heard(self, event: events.Event) -> None:
        # At once and not by the painter: the notebook may be saved as `tune` returns.
        if isinstance(event, events.SearchStarted | events.SearchFinished):
            self._catch_up()

    def _cell_ended(self) -> None:
        """It may have given the program a name, or started a search that nothing else shows."""
        with self._lock:
            self._script.rename()
            if self._script.text() != self.summary["script"]:
                self._paint(with_picture=True)
            self._keep_up()
            is_listed = SearchView._last_showing == running_request()
            if self._state.is_running and self._home.is_cleared and not is_listed:
                self._come_back()

    def _come_back(self) -> None:
        """Its cell was run again and shows no search now, yet this one still takes the cores."""
        if self._home is not self._saved:
            self._on_open = None
        self._is_left_over = True
        self._ipython_display_()

    def _catch_up(self) -> None:
        with self._lock:
            given = {**self._run.arguments, **self._arguments}
            listed = read_tuning_list(given["tuning_list"])
            self._settings = {**{name: given[name] for name in _BUDGETS}, "tuning_list": listed}
            self._paint(with_picture=True)
            self._keep_up()

    def _keep_up(self) -> None:
        if (self._state.is_running or running_searches()) and not self._is_painting:
            self._is_painting = True
            # With logging not set up, Python prints a search's warnings into whichever cell ran
            # last. They are shown here instead, and handlers that the user has added get them.
            printer = logging.lastResort or logging.NullHandler()
            printer.addFilter(self._is_printed)
            name, arguments = "workbench-dashboard", (printer,)
            threading.Thread(None, self._keep_painting, name, arguments, daemon=True).start()

    def _is_printed(self, record: logging.LogRecord) -> bool:
        is_warning = (record.threadName, record.levelno) == ("workbench-tuner", logging.WARNING)
        return not (is_warning and self._state.is_running)

    def _keep_painting(self, printer: logging.Handler) -> None:
        """However fast trials come, the page gets a few updates a second."""
        last_picture = time.monotonic()
        while True:
            time.sleep(_PLOT_PERIOD)
            with self._lock:
                is_last = self.comm is None or not (self._state.is_running or running_searches())
                if self.comm is not None:
                    self._others = self._other_searches()
                if is_last:
                    self._is_painting = False
                    printer.removeFilter(self._is_printed)
                    return
                if self._state.is_running:
                    is_due = time.monotonic() - last_picture > _PICTURE_PERIOD
                    last_picture = time.monotonic() if is_due else last_picture
                    self._paint(with_picture=is_due)

    def _other_searches(self) -> list[dict[str, Any]]:
        return [
            {
                "id": id(run),
                "text": f"{title_of(run.state)}, {len(run.state.tried):,} trials so far",
                "canShow": self._saved.is_shown and run not in self._guests,
            }
            for run in running_searches()
            if run is not self._run
        ]

    def _paint(self, with_picture: bool = False) -> None:
        with self._lock:
            scene = Scene(self._state)
            with self.hold_sync():
                self._search = {**scene.as_json(), "isAwaited": self._run.is_awaited}
                self._points = scene.points()
                self.summary = {
                    "kind": "search",
                    "title": scene.title,
                    "status": scene.status,
                    "script": self._script.text(),
                }
                self.phase = scene.phase
            if with_picture:
                self._save()

    def _save(self) -> None:
        with self._lock:
            if self._saved.is_shown:
                self._saved.update(*self._static_forms())

    def _static_forms(self) -> tuple[str, str, list[str]]:
        scene, script = Scene(self._state), self.summary["script"]
        lines = [f"{scene.title}. {scene.status}", *scene.notices]
        best = script and title_html("The best schedule") + code_html(script)
        html = card("".join(map(note_html, lines)) + best + self._saved_below())
        return html, "\n".join(lines), [picture(scene)]

    def _saved_below(self) -> str:
        return ""

    def _send_library(self) -> None:
        self.send({"kind": "library"}, [library.compressed_plotly()])

    def _receive(self, _widget: object, message: Any, _buffers: object) -> None:
        self._heard_from_page.set()
        try:
            match message:
                case {"kind": "library"}:
                    self._send_library()
                # The second click of a double click finds it running.
                case {"kind": "start", "settings": dict(settings)} if not self._state.is_running:
                    self.start(**{key: settings[key] for key in self._settings if key in settings})
                case {"kind": "stop"}:
                    self.stop()
                case {"kind": "stop_other" | "show_other" as kind, "id": wanted}:
                    for run in (each for each in running_searches() if id(each) == wanted):
                        run.stop() if kind == "stop_other" else self._invite(run)
                case {"kind": "save"}:
                    self._save_page()
                case {"kind": "open", "trial": number}:
                    self._open_clicked(number)
                case {"kind": "best"}:
                    name = message.get("task") or Scene(self._state).heaviest
                    self._show(name, self._run.best_schedule(name))
                    self._opened_best()
                    self._note(f"The best schedule of {name} is open in the explorer.")
        except Error as error:
            self._note(str(error), is_problem=True)

    def _save_page(self) -> None:
        """The page gets the file too, since the kernel may be on another machine."""
        path = self.save_html(unused_path(title_of(self._state).lower()))
        note = {"kind": "note", "text": f"Saved {path.resolve()}. ", "file": path.name}
        self.send(note, [path.read_bytes()])

    def _invite(self, run: TuningRun) -> None:
        if run not in self._guests:
            self._guests[run] = type(self)(run)
            self._arrange()

    def _note(self, text: str, is_problem: bool = False) -> None:
        self.send({"kind": "note", "text": text, "isProblem": is_problem})

    def _open_clicked(self, number: Any) -> None:
        scene = Scene(self._state)
        dot = next((dot for dot in scene.dots if dot.number == number), None)
        is_failed = dot is not None and dot.seconds == math.inf
        opened = ""
        # Why a trial failed is worth telling even if its steps do not replay.
        with suppress(Error) if is_failed else nullcontext():
            self.open_trial(number)
            opened = " It is open in the explorer."
        if dot is not None:
            heading, details = scene.describe(dot)
            self._note(f"{heading}.{opened}\n{details}", is_failed)
