"""`@wb.kernel`, and the names that a kernel's body uses."""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from workbench.errors import ArgumentError, ParseError
from workbench.frontend.source import Source
from workbench.frontend.templates import define


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Turn a function into a `Kernel`. Its source is read; the function is never called.

    Numbers that it names from the enclosing scope are captured as they are now. If some are
    `wb.sizes`, the result has `specialize`, and takes its sizes from the arrays when called.
    """
    frame = sys._getframe(1)
    outer = dict(frame.f_locals)
    if function is None:
        # The options, `name` and `annotations`, are read from the source like the rest.
        return lambda inner: _read(inner, outer)
    return _read(function, outer)


def _read(function: Callable[..., Any], outer: dict[str, Any]) -> Any:
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise ArgumentError("@wb.kernel decorates a function made by `def`.")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise ParseError(
            f"Python keeps no source for {function.__name__} here; define it in a file or a "
            "notebook cell, or pass its text to wb.parse"
        ) from None
    filename = function.__code__.co_filename
    is_cell = "ipykernel" in filename or filename.startswith("<")
    source = Source("".join(lines), "" if is_cell else filename, first_line)
    node = source.body[0]
    if not isinstance(node, ast.FunctionDef):
        raise source.error(node, "a kernel must be a plain `def`")
    scope = {**function.__globals__, **outer}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:
            continue  # Not bound yet, so the parser reports it if the kernel uses it.
    return define(source, node, scope)


def grid(*extents: int) -> Iterator[Any]:
    """Nested loops: `for i, j in grid(4, 8)`. It also works in plain Python."""
    if len(extents) == 1:
        return iter(range(extents[0]))
    return itertools.product(*map(range, extents))
