"""Loop Workbench as an `onnx.backend.base.Backend`.

A prepared model is compiled for the shapes of the inputs that it first sees, and again for other
shapes, or for other values of an input that decides a shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from workbench.errors import ArgumentError
from workbench.models.importer import check_operators, switch_of, unsupported_operators
from workbench.models.load import load_onnx
from workbench.models.onnx_call import NotConstantError
from workbench.models.operators import OPERATORS
from workbench.models.runner import ModelExecutable
from workbench.target import Target, as_target

#: How many builds of one prepared model are kept.
KEPT_BUILDS = 8


def supported_operators() -> list[str]:
    """The ONNX operator types that can be imported."""
    return sorted(OPERATORS)


class BackendRep(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, target: Target, database: Any = None) -> None:
        self._model = model
        self._target = target
        self._database = database
        stored = {each.name for each in model.graph.initializer}
        self._names = [each.name for each in model.graph.input if each.name not in stored]
        self._deciding = set(filter(None, [switch_of(model.graph, ())]))
        self._builds: dict[Any, ModelExecutable] = {}

    def _built(self, feeds: Mapping[str, Any]) -> ModelExecutable:
        while True:
            fixed = {n: a for n, a in feeds.items() if n in self._deciding or n not in self._names}
            key = tuple((n, a.shape, a.tobytes() if n in fixed else None) for n, a in feeds.items())
            if built := self._builds.get(key):
                return built
            shapes = {name: array.shape for name, array in feeds.items() if name not in fixed}
            try:
                model = load_onnx(self._model, shapes, constants=fixed)
            except NotConstantError as error:
                self._deciding.update(error.inputs)
                continue
            built = model.build_for(self._target, self._database)
            self._builds = {**dict(list(self._builds.items())[1 - KEPT_BUILDS :]), key: built}
            return built

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, for inputs given by name or in the graph's order."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._names):
                raise ArgumentError(f"The model takes {len(self._names)} inputs, not {len(given)}.")
            inputs = dict(zip(self._names, given, strict=True))
        if missing := [name for name in self._names if name not in inputs]:
            raise ArgumentError(f"These inputs are missing: {', '.join(missing)}.")
        feeds = {name: np.asarray(array) for name, array in inputs.items()}
        run = self._built(feeds)
        results = run({name: feeds[name] for name in run.plan.inputs})
        return base.namedtupledict("Outputs", [name for name, _ in run.plan.outputs])(*results)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        if device.partition(":")[0] == "CUDA":
            from workbench.runtime.driver import device_problem

            return device_problem() is None
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device) and not unsupported_operators(model)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Takes `target` and `database`, as `wb.build` does."""
        check_operators(model)
        target = as_target(kwargs.get("target") or device.partition(":")[0].lower())
        return BackendRep(model, target, kwargs.get("database"))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        feeds = {name: np.asarray(array) for name, array in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, results)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(
            feeds
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
