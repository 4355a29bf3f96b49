"""Reading an ONNX file and the tensors in it, without trusting either."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from workbench.errors import ArgumentError
from workbench.models.graph import NARROW, ModelError
from workbench.models.operators.elementwise import onnx_dtype
from workbench.runtime.arguments import Array


def read_model(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that its external data may come from."""
    if isinstance(source, onnx.ModelProto):
        model, folder, label = source, None, "The model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        model, folder, label = onnx.ModelProto(), path.absolute().parent, str(path)
        try:
            model.ParseFromString(path.read_bytes())
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
        except DecodeError:
            raise ModelError(
                f"{path} is not a valid ONNX file: it is truncated or damaged, or another format."
            ) from None
    else:
        raise ArgumentError(f"Expected a path or an onnx.ModelProto, not {type(source).__name__}.")
    if not model.graph.output or not model.opset_import:
        lacking = "opset" if model.graph.output else "graph outputs"
        raise ModelError(f"{label} has no {lacking}: it is empty or truncated, or not ONNX.")
    return model, folder


def _external(
    proto: onnx.TensorProto, folder: Path | None, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Array:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    about = f"The external data of {proto.name!r}, in {location!r},"
    if folder is None:
        raise ModelError(f"{about} is not loaded. Pass the model's path, so that it can be found.")
    try:
        path = (folder / location).resolve()
        if os.path.isabs(location) or not path.is_relative_to(folder.resolve()):
            raise ModelError(f"{about} lies outside the model's folder, and is not read.")
        if not path.is_file():
            raise ModelError(f"{about} is missing: there is no such file in {folder}.")
        count, offset = math.prod(shape), int(entries.get("offset", 0))
        size = count * dtype.itemsize
        if int(entries.get("length", size)) < size or not 0 <= offset <= path.stat().st_size - size:
            raise ModelError(f"{about} is truncated: it needs {size} bytes from offset {offset}.")
        return np.fromfile(path, dtype, count, offset=offset).reshape(shape)
    except ModelError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"{about} cannot be read: {error}.") from None


def read_tensor(proto: onnx.TensorProto, folder: Path | None) -> Array:
    dtype = onnx_dtype(proto.data_type, f"The constant {proto.name!r}", may_widen=True)
    shape = tuple(proto.dims)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        name = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name
        if name not in NARROW:
            return _external(proto, folder, dtype.numpy, shape)
        size = -(-math.prod(shape) * NARROW[name][0] // 8)
        packed = _external(proto, folder, np.dtype(np.uint8), (size,)).tobytes()
        proto = onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=packed)
    try:
        return onnx.numpy_helper.to_array(proto)
    except ValueError:
        raise ModelError(f"The data of {proto.name!r} does not fill its shape {shape}.") from None


def read_attribute(proto: onnx.AttributeProto, folder: Path | None) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value, folder)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
