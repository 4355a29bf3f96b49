"""The explorer as a Jupyter widget: it carries requests to a `Session`, and its views back."""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display

from workbench.errors import Error
from workbench.runtime.timing import format_seconds
from workbench.schedule.schedule import Schedule
from workbench.target import Target, as_target
from workbench.ui.display import counted, schedule_html
from workbench.ui.explorer.code import Json
from workbench.ui.explorer.session import Session
from workbench.ui.explorer.timing import baselines_from, scheduler

_ASSETS = Path(__file__).parent / "assets"
#: Joined in this order into one module, since a widget's code cannot import files beside it.
_SCRIPTS = "dom link code forms inspector history charts order threads tabs main".split()
#: Requests that take a while. Each has a thread, so that no click waits for one.
_SLOW = ("options", "source", "order", "threads")


class Page(anywidget.AnyWidget):
    """The part that the browser draws."""

    _esm = "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    _css = (_ASSETS / "explorer.css").read_text("utf-8")

    view: Any = traitlets.Dict().tag(sync=True)
    timings: Any = traitlets.Dict().tag(sync=True)
    summary: Any = traitlets.Dict().tag(sync=True)
    #: The class of the static copy, which the page hides for as long as it lives.
    saved_class = traitlets.Unicode().tag(sync=True)


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """What `explore` gives. `schedule` is live: steps made on it from code show at once."""

    summary: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, program: object, baseline: object = None, target: Target | str = "cpu"):
        schedule = program if isinstance(program, Schedule) else Schedule(program)
        session = Session(schedule, as_target(target), baselines_from(baseline), self._timed)
        self._session = session
        self._page = Page(saved_class=f"lwb-saved-{uuid.uuid4().hex}")
        super().__init__([self._page])
        #: The dashboard that the Tune button opened, if any.
        self.dashboard: Any = None
        self._viewers = 0
        self._is_paused = False
        self._copies: list[DisplayHandle] = []
        self._unsubscribe: Callable[[], None] = schedule.subscribe(lambda _: self._changed())
        session.bench.is_held = self._is_held
        self._page.on_msg(lambda _widget, message, _buffers: self._received(message))
        self._changed()

    @property
    def schedule(self) -> Schedule:
        return self._session.schedule

    def close(self) -> None:
        """Stop following the schedule, and timing it."""
        if getattr(self, "_unsubscribe", None):
            self._unsubscribe()
            del self._unsubscribe
            scheduler().remove(self._session.bench)
            for child in self.children:
                child.close()
        super().close()

    def __repr__(self) -> str:
        return f"<explorer of {', '.join(self.schedule.mod)}>"

    def _ipython_display_(self) -> None:
        # A notebook reopened with no kernel tries a widget's output as a widget, and as nothing
        # else. So the static copy is an output of its own.
        display(self._repr_mimebundle_(), raw=True)  # type: ignore[no-untyped-call]
        self._copies.append(display(self._static(), raw=True, display_id=True))  # type: ignore[no-untyped-call]

    def _static(self) -> Json:
        html = (
            f'<div class="lwb-saved {self._page.saved_class}">{schedule_html(self.schedule)}</div>'
        )
        return {"text/html": html, "text/plain": repr(self.schedule)}

    def _is_held(self) -> bool:
        search = getattr(self.dashboard, "run", None)
        return self._viewers <= 0 or self._is_paused or (search is not None and not search.done)

    def _changed(self) -> None:
        with self._session.lock:
            self._session.follow()
            view = self._session.view()
            is_new = view["script"] != self._page.view.get("script")
            with self._page.hold_sync():
                self._page.view = view
                self._timed()
            for copy in self._copies if is_new else ():
                copy.update(self._static(), raw=True)  # type: ignore[no-untyped-call]

    def _timed(self) -> None:
        with self._session.lock:
            node = self._session.history.current
            timings = self._session.timings() | {"isPaused": self._is_paused}
            seconds = timings["steps"].get(str(node.id), {}).get("seconds")
            status = counted(node.state.steps, "step")
            summary = {
                "kind": "explorer",
                "title": self._session.kernel_name,
                "status": f"{status}, {format_seconds(seconds)}" if seconds else status,
                "script": self._page.view["script"],
            }
            with self._page.hold_sync():
                self._page.timings = timings
                self.summary = self._page.summary = summary

    def _received(self, message: Json) -> None:
        if message["topic"] in _SLOW:
            threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        else:
            self._answer(message)

    def _answer(self, message: Json) -> None:
        topic = message["topic"]
        reply: Json = {"id": message["id"]}
        try:
            method = getattr(self, f"_ask_{topic}", None) or getattr(self._session, f"ask_{topic}")
            reply["result"] = method(**message["arguments"])
            if topic in ("show", "retime", "roofs", "pause", "watch"):
                self._changed()
        except Error as error:
            reply["error"] = str(error)
        except Exception as error:
            logging.getLogger("workbench").debug("Request %s failed.", topic, exc_info=True)
            reply["error"] = f"This is a fault in Loop Workbench: {error!r}"
        self._page.send(reply)

    def _ask_watch(self, change: int) -> None:
        self._viewers += change

    def _ask_pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def _ask_tune(self) -> None:
        from workbench.ui.dashboard import Dashboard

        if self.dashboard is not None:
            self.dashboard.stop()
            self.dashboard.close()
        self.dashboard = Dashboard(
            program=self.schedule.copy(), on_open=self._session.adopt, target=self._session.target
        )
        self.children = [self._page, self.dashboard]
        self.dashboard.start()


def explore(program: object, baseline: object = None, target: Target | str = "cpu") -> Explorer:
    """A widget in which to schedule a kernel or module by clicking. Its `.schedule` is live.

    Given a `Schedule`, it works on that very schedule. Each step is built for `target`, checked
    and timed in the background. `baseline` is what to compare the times with: a function of the
    kernel's arrays, a schedule, a time in seconds, or a dict of those by name. By default it is
    numpy, where numpy has a direct way to do the same work.
    """
    return Explorer(program, baseline, target)
