"""The ONNX operators. A new one is a function under `@operator("Name")` in any module here."""

from workbench.models.operators import elementwise, networks, reductions, resize, shapes
from workbench.models.site import OPERATORS

__all__ = ["OPERATORS", "elementwise", "networks", "reductions", "resize", "shapes"]
