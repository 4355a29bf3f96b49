"""What a widget leaves in a saved notebook: two more outputs, hidden while the widget lives.

One is HTML and one a picture, since Jupyter's export keeps no picture that is inside HTML.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Sequence
from typing import Any

import anywidget
import traitlets
from IPython import display as ipython_display

from workbench.ui.shared.drawing import arranged, picture_bundle
from workbench.ui.shared.notebook import ASSETS, running_cell, running_request

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTE = '<div style="opacity:0.6"><i>A saved copy. Run the cell to go on working.</i></div>'


class _Keeper(anywidget.AnyWidget):
    """Carries the outputs to the page, which puts them in the notebook. It is never displayed.

    Updates by a display's id do not do: a page forgets those ids when it loads again.
    """

    _esm = (ASSETS / "keeper.js").read_text("utf-8")

    html: Any = traitlets.Dict().tag(sync=True)
    picture: Any = traitlets.Dict().tag(sync=True)


class SavedCopy:
    """A static copy that is displayed after a widget, and kept up to date.

    The widget's view hides it by adding the style `hiding_rule` to the page. The HTML should keep
    to what `display` does, so that it stays legible when it is exported. Pictures are SVG text,
    with a `width` and a `height`.
    """

    def __init__(self) -> None:
        self._name = f"lwb-saved-{uuid.uuid4().hex}"
        self._keeper: _Keeper | None = None
        self._is_kept_by_page = False
        self._cell = self._request = ""
        self._lock = threading.RLock()

    @property
    def is_shown(self) -> bool:
        return self._keeper is not None

    @property
    def is_cleared(self) -> bool:
        """Whether the cell that showed it is running again, and has not shown it this time."""
        return "" != self._cell == running_cell() and self._request != running_request()

    @property
    def hiding_rule(self) -> str:
        own = f'.{self._name},img[src*="{self._name}"]'
        return f"{own},.jp-OutputArea-child:has({own}){{display:none!important}}"

    def show(self, widget: Any, html: str, text: str, pictures: Sequence[str] = ()) -> None:
        """Display `widget`, then the copy."""
        with self._lock:
            if self._keeper is None:
                self._keeper = _Keeper()
                self._keeper.on_msg(lambda *_: setattr(self, "_is_kept_by_page", True))
            self._changed_parts(html, text, pictures)
            self._is_kept_by_page = False
            self._cell, self._request = running_cell(), running_request()
            view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
            _publish({_WIDGET_VIEW: view, "text/plain": ""})
            for part in ("html", "picture"):
                self._publish_part(part, update=False)

    def update(self, html: str, text: str, pictures: Sequence[str] = ()) -> None:
        """Replace the copy. Any thread may call this, while any cell runs."""
        with self._lock:
            for part in self._changed_parts(html, text, pictures) if self.is_shown else ():
                if not self._is_kept_by_page:
                    self._publish_part(part, update=True)

    def close(self) -> None:
        """Leave the copy as it is from now on."""
        with self._lock:
            keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.close()

    def _changed_parts(self, html: str, text: str, pictures: Sequence[str]) -> list[str]:
        wrapped = f'<div class="lwb-saved {self._name}">{html}{_NOTE}</div>'
        bundles = {
            "html": {"text/html": wrapped, "text/plain": text},
            "picture": picture_bundle(arranged(pictures, name=self._name)),
        }
        changed = []
        for part, data in bundles.items():
            old = getattr(self._keeper, part)
            if old.get("data") != data:
                revision = old["metadata"]["loop_workbench"]["revision"] + 1 if old else 0
                mark = {"id": f"{self._name}-{part}", "revision": revision}
                setattr(self._keeper, part, {"data": data, "metadata": {"loop_workbench": mark}})
                changed.append(part)
        return changed

    def _publish_part(self, part: str, update: bool) -> None:
        transient = {"display_id": f"{self._name}-{part}"}
        _publish(**getattr(self._keeper, part), transient=transient, update=update)


def _publish(data: dict[str, Any], **options: Any) -> None:
    publish: Any = ipython_display.publish_display_data
    publish(data, **options)
