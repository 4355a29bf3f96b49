"""What a kernel takes from the scope around it."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from workbench.frontend.functions import FUNCTIONS

#: The libraries whose functions a kernel may call, by the names under which they need no import.
LIBRARIES = {
    "wb": "workbench",
    "workbench": "workbench",
    "math": "math",
    "np": "numpy",
    "numpy": "numpy",
}


class Imported(NamedTuple):
    """One of those libraries, or with `name`, something from it."""

    library: str
    name: str = ""

    def statement(self, alias: str) -> str:
        renamed = "" if alias == (self.name or self.library) else f" as {alias}"
        if self.name:
            return f"from {self.library} import {self.name}{renamed}"
        return f"import {self.library}{renamed}"


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, Imported)


def imports(node: ast.Import | ast.ImportFrom) -> dict[str, Imported]:
    """The names that an import statement takes from the libraries."""
    known = LIBRARIES.values()
    if isinstance(node, ast.Import):
        return {x.asname or x.name: Imported(x.name) for x in node.names if x.name in known}
    if node.module is None or node.module not in known:
        return {}
    return {x.asname or x.name: Imported(node.module, x.name) for x in node.names}


def frozen(value: Any) -> Any:
    """A captured value in a form that cannot change later, and that pickles."""
    if isinstance(value, ModuleType) and value.__name__ in LIBRARIES.values():
        return Imported(value.__name__)
    if isinstance(value, BuiltinFunctionType | np.ufunc):
        own_name = value.__name__
        for library in (math, np):
            if vars(library).get(own_name) is value:
                return Imported(library.__name__, own_name)
    for name, function in FUNCTIONS.items() if callable(value) else ():
        if function is value:
            return Imported("workbench", name)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return value[()]
    return tuple(value) if isinstance(value, list) else value


def captured_by(node: ast.FunctionDef, scope: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the names that a function reads from `scope`."""
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    own |= {each.arg for each in (*node.args.posonlyargs, *node.args.args)}
    # Python evaluates the annotations of arguments outside the function.
    own -= {each.id for each in ast.walk(node.args) if isinstance(each, ast.Name)}
    used = dict.fromkeys(each.id for each in names if each.id not in own)
    return {name: frozen(scope[name]) for name in used if name in scope}
