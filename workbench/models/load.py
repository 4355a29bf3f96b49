"""`wb.load_onnx`."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.models.graph import ModelError
from workbench.models.model import Model
from workbench.models.switches import SwitchedModel


def load_onnx(
    source: Any,
    shapes: Mapping[str, Any] | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    winograd: bool = True,
) -> Model:
    """Read a model from a path or an `onnx.ModelProto`. No layer is compiled yet.

    `shapes` fixes open dimensions: it maps inputs to their shapes, or names of dimensions to
    sizes. The others stay open, and one build serves all their sizes.
    `constants` gives inputs a fixed value, as those that decide a shape need.
    With `winograd`, large 3×3 convolutions on a CPU take a quarter of the multiplications, round
    a little more, and turn the neighbours of an infinite input into NaN.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModelError("Reading ONNX needs the extra: pip install 'loop-workbench[onnx]'.")
    from workbench.models.importer import import_graph, switch_of, unread_inputs
    from workbench.models.onnx_files import read_model

    for name, given in (("shapes", shapes), ("constants", constants)):
        if not isinstance(given, Mapping | None):
            raise ArgumentError(
                f"{name} is a dict with the names of inputs as keys, not {given!r}."
            )
    proto, folder = read_model(source)
    name = Path(source).stem if folder else proto.graph.name or "model"
    shapes, constants = shapes or {}, constants or {}
    if (switch := switch_of(proto.graph, constants)) is None:
        return Model(*import_graph(proto, folder, shapes, constants, winograd), name)
    (info,) = (each for each in proto.graph.input if each.name == switch)
    ones = (1,) * len(info.type.tensor_type.shape.dim)
    taken, other = (
        import_graph(
            proto,
            folder,
            {key: shape for key, shape in shapes.items() if key != switch},
            {**constants, switch: np.full(ones, value)},
            winograd,
            unread_inputs(proto.graph, switch, value),
        )
        for value in (True, False)
    )
    return SwitchedModel(*taken, Model(*other, name), switch, ones)
