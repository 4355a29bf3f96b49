"""The ONNX operators. A new one is a function under `@operator("Name")` in any module here."""

from workbench.models.onnx_call import OPERATORS
from workbench.models.operators import (
    attention,
    elementwise,
    indexing,
    microsoft,
    networks,
    quantization,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "OPERATORS",
    "attention",
    "elementwise",
    "indexing",
    "microsoft",
    "networks",
    "quantization",
    "reductions",
    "resize",
    "shapes",
]
