"""The explorer as a Jupyter widget: it carries requests to a `Presenter`, and its views back."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

from workbench.errors import Error
from workbench.measure.stopwatch import format_seconds
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target
from workbench.ui.display import counted, note_html, schedule_html, times_html
from workbench.ui.explorer.code import Json
from workbench.ui.explorer.presenter import Presenter
from workbench.ui.explorer.recording import ASSETS, SCRIPTS, recorded_page
from workbench.ui.explorer.sizes import sizes_text
from workbench.ui.explorer.timing import baselines_from, scheduler
from workbench.ui.search import SearchView
from workbench.ui.shared import notebook
from workbench.ui.shared.page import unused_path, write_page
from workbench.ui.shared.saved import SavedCopy
from workbench.ui.shared.scripts import ModelTask, Names

#: Requests that take a while. Each has a thread, so that no click waits for one.
_SLOW = ("options", "source", "order", "threads", "request", "remedy", "page")
#: Requests that may change what is shown without a step.
_SETTINGS = (
    "show",
    "retime",
    "roofs",
    "pause",
    "watch",
    "resize",
    "go_to_length",
    "sweep",
    "restore",
    "suggest",
    "explain",
)
#: How long `save_html` waits for the times that have not been taken yet.
_TIMING_SECONDS = 20
#: How far the saved picture of a running search may lag.
_PICTURE_SECONDS = 3
_LOG = logging.getLogger("workbench")


class ExplorerPage(anywidget.AnyWidget):
    """The part that the browser draws."""

    _esm = notebook.widget_script(*SCRIPTS, ASSETS / "widget.js")
    _css = (ASSETS / "explorer.css").read_text("utf-8")

    view: Any = traitlets.Dict().tag(sync=True)
    timings: Any = traitlets.Dict().tag(sync=True)
    summary: Any = traitlets.Dict().tag(sync=True)
    #: The style that hides the static copy for as long as the page lives.
    hiding_rule = traitlets.Unicode().tag(sync=True)


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """What `explore` gives. `schedule` is live: steps made on it from code show at once."""

    summary: Any = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        program: object,
        baseline: object = None,
        target: Target | str = "cpu",
        sizes: Mapping[str, Any] | None = None,
        *,
        coach: bool | str = True,
        task: ModelTask | None = None,
    ) -> None:
        self._endings: list[Callable[[], None]] = []
        schedule = program if isinstance(program, Schedule) else Schedule(program)
        cell, baselines = notebook.running_cell(), baselines_from(baseline)
        self._presenter = Presenter(
            schedule, as_target(target), baselines, self._timed, cell, sizes, coach
        )
        self._task = task
        self._saved = SavedCopy()
        self._page = ExplorerPage(hiding_rule=self._saved.hiding_rule)
        super().__init__([self._page])
        #: The dashboard that the Tune button opened, if any.
        self.dashboard: SearchView | None = None
        self._search_picture: list[str] = []
        self._search_drawn = 0.0
        self._viewers = 0
        self._is_paused = False
        #: The cells that have made or changed the schedule. A written cell goes after them all,
        #: so it can use the variables that there were when they ended.
        self._cells = [cell]
        self._usable = set(notebook.variables())
        self._scripts: Json = {}
        self._endings = [schedule.subscribe(self._stepped), notebook.after_each_cell(self._ran)]
        self._presenter.bench.is_held = self._is_held
        self._page.on_msg(lambda _widget, message, _buffers: self._received(message))
        self._changed()

    @property
    def schedule(self) -> Schedule:
        return self._presenter.schedule

    @property
    def sizes(self) -> dict[str, Any]:
        """The open sizes and scalars at which the kernel on show is checked and timed."""
        return dict(self._presenter.sizes[self._presenter.kernel_name])

    def adopt(self, other: Schedule) -> None:
        """Go to the steps of another schedule of these kernels. These stay as a branch."""
        self._presenter.adopt(other)

    def explain(self) -> None:
        """Turn to the Explain tab, which says what each idea of the schedule is worth."""
        if self._presenter.coaching.level != "off":
            self._presenter.explain()
            self._changed()

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the whole history as one page that needs no kernel and no network.

        Steps that have no time yet are timed first, for up to 20 seconds.
        """
        return write_page(path, self._page_text())

    def close(self) -> None:
        """Stop following the schedule, and timing it."""
        endings, self._endings = self._endings, []
        if endings:
            for end in endings:
                end()
            if self.dashboard is not None:
                self.dashboard.stop()
            scheduler().remove(self._presenter.bench)
            for each in (*self.children, self._saved):
                each.close()
        super().close()

    def __repr__(self) -> str:
        return f"<explorer of {', '.join(self.schedule.mod)}>"

    def _ipython_display_(self, **_: Any) -> None:
        with self._presenter.lock:
            self._saved.show(self, *self._static_forms())

    def _static_forms(self) -> tuple[str, str, list[str]]:
        """What a saved notebook keeps: HTML, text and pictures."""
        presenter, sch = self._presenter, self.schedule
        search = note_html(self.dashboard.summary["status"] if self.dashboard else "")
        times, sizes = times_html(presenter.times.named(presenter.kernel_name)), self._at_sizes()
        timed = note_html(times and sizes and f"Timed{sizes}.") + times
        html = schedule_html(sch, timed + presenter.coaching.html() + search)
        return html, repr(sch), presenter.still() + self._search_picture

    def _at_sizes(self) -> str:
        return f" at {sizes_text(tuple(self.sizes.items()))}" if self.sizes else ""

    def _save(self) -> None:
        with self._presenter.lock:
            if self._saved.is_shown:
                self._saved.update(*self._static_forms())

    def _page_text(self) -> str:
        if not self._is_standing_back():
            self._presenter.time_every_step(_TIMING_SECONDS)
        return recorded_page(self._presenter)

    def _is_standing_back(self) -> bool:
        search = self.dashboard and self.dashboard.run
        return self._is_paused or (search is not None and not search.done)

    def _is_held(self) -> bool:
        return self._viewers <= 0 or self._is_standing_back()

    def _stepped(self, _: Schedule) -> None:
        try:
            if (cell := notebook.running_cell()) and cell not in self._cells:
                self._cells.append(cell)
            self._changed()
        except Exception:
            # The step itself has been taken, and a fault in drawing it must not undo that.
            _LOG.exception("The explorer cannot show this step.")

    def _ran(self) -> None:
        """A cell has ended, which may have given things other names."""
        if notebook.running_cell() in self._cells:
            self._usable |= notebook.variables().keys()
        if notebook.is_unattended() and self._saved.is_shown and not self._presenter.still():
            presenter = self._presenter
            draw = presenter.ask_threads if presenter.target.is_gpu else presenter.ask_order
            with suppress(Error):
                draw(presenter.history.current.id)
                self._save()
        if self._written_scripts() != self._scripts:
            self._changed(is_in_front=False)

    def _written_scripts(self) -> Json:
        """`script` makes a new schedule. `cell` sets this very one, which other cells may use."""
        sch, names = self.schedule, Names(usable=self._usable)
        live = f"{own}.schedule" if (own := names.of(self)) else names.of(sch)
        return {
            "script": Names().script(sch, self._task),
            "cell": names.script(sch, self._task, live),
        }

    def _changed(self, is_in_front: bool = True) -> None:
        presenter = self._presenter
        with presenter.lock, self._page.hold_sync():
            if is_in_front:
                presenter.follow()
            self._scripts = self._written_scripts()
            self._page.view = presenter.view(self._scripts["script"])
            self._timed()

    def _timed(self) -> None:
        with self._presenter.lock, self._page.hold_sync():
            node, name = self._presenter.history.current, self._presenter.kernel_name
            timings = self._presenter.timings(name)
            self._page.timings = timings | {"isPaused": self._is_paused}
            seconds = timings["steps"].get(str(node.id), {}).get("seconds")
            status = counted(node.state.steps, "step")
            status += f", {format_seconds(seconds)}{self._at_sizes()}" if seconds else ""
            self._page.summary = self.summary = self._scripts | {
                "kind": "explorer",
                "title": name,
                "subject": " ".join(node.state.mod),
                "status": status,
                "findings": self._presenter.coaching.html(),
                "after": list(self._cells),
            }
            # The copy leaves ahead of the view, so no save can hold less than the page has shown.
            self._save()

    def _received(self, message: Json) -> None:
        scheduler().give_way()
        if message["topic"] in _SLOW:
            threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        else:
            self._answer(message)

    def _answer(self, message: Json) -> None:
        topic = message["topic"]
        reply: Json = {"id": message["id"]}
        try:
            own = getattr(self, f"_ask_{topic}", None)
            method = own or getattr(self._presenter, f"ask_{topic}")
            reply["result"] = method(**message["arguments"])
            if topic in _SETTINGS:
                self._changed()
            elif topic in ("order", "threads"):
                self._save()
        except Error as error:
            reply["error"] = str(error)
        except Exception as error:
            _LOG.debug("The explorer's request %s failed.", topic, exc_info=True)
            reply["error"] = f"This is a fault in Loop Workbench: {error!r}"
        self._page.send(reply)

    def _ask_watch(self, change: int) -> None:
        self._viewers += change
        if not change < 0 < self._viewers:  # A new view has another tab open.
            self._presenter.is_sweeping = self._presenter.coaching.is_explaining = False
        if self._viewers <= 0:
            self._presenter.coaching.suggest(False)

    def _ask_pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def _ask_page(self) -> Json:
        text = self._page_text()
        path = write_page(unused_path(f"{self._presenter.kernel_name}_steps"), text)
        return {"name": path.name, "path": str(path.resolve()), "text": text}

    def _ask_tune(self) -> None:
        earlier = self.dashboard
        # A search has one value for each name, and the kernel on show has the last word.
        sizes = {name: x for each in self._presenter.sizes.values() for name, x in each}
        self.dashboard = dashboard = SearchView(
            program=self.schedule.copy(),
            on_open=self.adopt,
            on_best=self.explain,
            task=self._task,
            host=self._saved,
            target=self._presenter.target,
            sizes=sizes | self.sizes or None,
        )
        dashboard.observe(lambda _: self._searched(dashboard), "summary")
        self.children = self._page, dashboard
        if earlier is not None:
            earlier.stop()
            earlier.close()
        dashboard.start()

    def _searched(self, dashboard: SearchView) -> None:
        is_due = time.monotonic() > self._search_drawn + _PICTURE_SECONDS
        if dashboard is self.dashboard and (dashboard.has_ended or is_due):
            self._search_drawn = time.monotonic()
            self._search_picture = [dashboard.picture()]
            self._save()
