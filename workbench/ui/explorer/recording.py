"""An explorer's whole history as one HTML page, which assets/reader.js plays back."""

from __future__ import annotations

import gzip
import json
from base64 import b64encode
from pathlib import Path
from typing import Any

from workbench.errors import Error
from workbench.schedule.editing import at_state
from workbench.ui.display import schedule_html
from workbench.ui.explorer.code import Json, diff
from workbench.ui.explorer.history import Waypoint
from workbench.ui.explorer.pictures import order_picture, threads_picture
from workbench.ui.explorer.presenter import Presenter
from workbench.ui.shared.page import page_text
from workbench.ui.shared.scripts import Names

ASSETS = Path(__file__).parent / "assets"
#: What the live page and a saved one share. They are joined in this order into one module.
SCRIPTS = [
    ASSETS / f"{name}.js"
    for name in (
        *"dom link code finder forms inspector history charts sizes order threads".split(),
        *"origin assembly coach tabs app".split(),
    )
]
#: A picture takes a while to make, so in a longer history only the ends of groups have one.
MAX_PICTURES = 16


class _Values:
    """Each distinct value once. The views of a history's steps have most of theirs in common."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def numbered(self, view: Json) -> dict[str, int]:
        texts = {key: json.dumps(value) for key, value in view.items()}
        return {key: self.numbers.setdefault(x, len(self.numbers)) for key, x in texts.items()}


def _is_landmark(node: Waypoint) -> bool:
    ends = {group["last"] for group in node.tip().groups}
    return node.parent is None or node.next is None or node.state.steps in ends


def _picture(presenter: Presenter, node: Waypoint, name: str) -> Json:
    sizes = presenter.sizes[name]
    try:
        if presenter.target.is_gpu:
            kernels = node.state.mod[name], presenter.history.start.state.mod[name]
            return {"result": threads_picture(*kernels, presenter.target, sizes)}
        return {"result": order_picture(node.state, name, sizes, None, presenter.cached)}
    except Error as error:
        return {"error": str(error)}


def recorded_page(presenter: Presenter) -> str:
    values, views, pictures = _Values(), {}, {}
    with presenter.lock:
        current, shown = presenter.history.current, presenter.kernel_name
        nodes = list(presenter.history.nodes.values())
        names = list(current.state.mod)
        timings = {name: presenter.timings(name, is_for_page=True) for name in names}
        wanted = [(node, node.kernel or shown) for node in nodes]
        wanted = list(dict.fromkeys([*wanted, *((current, name) for name in names)]))
        for node, name in wanted:
            script = Names({}).script(at_state(node.state))
            changes = diff((node.parent or node).state.mod[name], node.state.mod[name])
            view = presenter.view_of(node, name, script) | {"changes": changes}
            views[f"{node.id} {name}"] = values.numbered(view)
    for node, name in wanted:
        if len(wanted) <= MAX_PICTURES or node is current or _is_landmark(node):
            pictures[f"{node.id} {name}"] = _picture(presenter, node, name)
    recording: dict[str, Any] = {
        "values": list(values.numbers),
        "views": views,
        "pictures": pictures,
        "timings": timings,
        "node": current.id,
        "kernel": shown,
    }
    return page_text(
        f"The schedule of {', '.join(names)}",
        schedule_html(at_state(current.state)),  # For where scripts do not run.
        (ASSETS / "explorer.css").read_text("utf-8"),
        "\n".join(each.read_text("utf-8") for each in (*SCRIPTS, ASSETS / "reader.js")),
        b64encode(gzip.compress(json.dumps(recording).encode(), 6)).decode(),
    )
