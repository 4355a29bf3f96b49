"""What a function takes from the scopes around it, as it is when a kernel is defined."""

from __future__ import annotations

import ast
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from workbench.errors import ParseError
from workbench.frontend.inspection import bound_names, enclosing_scopes, file_of, source_of
from workbench.frontend.libraries import ALIASES, MEMBERS, SPECIAL, Imported, recognised
from workbench.frontend.sizes import NamedSize
from workbench.frontend.source import Source
from workbench.ir.dtypes import DType
from workbench.ir.program import Printable


@dataclass(frozen=True)
class Unusable:
    """A value that a kernel cannot use. `reason` follows its name in the error."""

    reason: str


#: Python's None, since the parser's own None means that a node names nothing from outside.
NONE = Unusable("is None, not a number")
KERNEL = Unusable("is a kernel; to call it from another, make it a plain function")
_UNSET = Unusable("has no value yet; set it before the kernel is defined")
_ENDED = Unusable(
    "is a local of an enclosing scope that has ended, or has yet to set it; "
    "make the kernel in that scope, or name it in the body too"
)
_LATE = Unusable("is defined further down; move it above the kernel")
_UNSEEN = Unusable("was not captured when the kernel was defined; give it a name of its own")


@dataclass(frozen=True, eq=False)
class Definition:
    """A function, and what the names that it does not bind stand for.

    What Python evaluates outside the body, such as defaults, stands in the tree as constants.
    """

    source: Source
    node: ast.FunctionDef
    captured: Mapping[str, Any]
    #: The functions of a text share the scope of the kernel that calls them. And there a buffer
    #: may have the name of a function, as in what kernels print.
    is_text: bool = True


def _plain(value: Any) -> Any:
    """The value if it cannot change, or the library function that it is. Otherwise None."""
    if isinstance(
        value, int | float | str | np.generic | np.dtype | DType | NamedSize | Unusable | Imported
    ):
        return value
    if isinstance(value, type) and issubclass(value, np.generic):
        return value
    if type(value).__module__ == "numba.core.types.scalars":
        return vars(np).get(value.name)  # numba's types have the names of numpy's.
    return NONE if value is None else recognised(value)


def _origin(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    owner = (
        value
        if callable(value) and not hasattr(value, "__self__")
        else type(getattr(value, "__self__", value))
    )
    module, name = (getattr(owner, part, None) for part in ("__module__", "__name__"))
    return f"{module}.{name}" if module and name and module != "builtins" else ""


class Snapshot:
    """Any other object. It remembers each part that is read, and answers from that ever after."""

    def __init__(self, value: Any, capture: Capture) -> None:
        self.kind = "function" if inspect.isroutine(value) else type(value).__name__
        #: The dotted name of a module, or of a function or class in one.
        self.origin = _origin(value)
        self.is_mapping = isinstance(value, Mapping)
        #: The items of a named tuple.
        self.items = capture.frozen([*value]) if isinstance(value, tuple) else None
        self.live: tuple[Any, Capture] | None = value, capture
        self._parts: dict[tuple[str, Any], Any] = {}

    def _part(self, key: tuple[str, Any], read: Callable[[Any, Capture], Any]) -> Any:
        if key not in self._parts and self.live:
            try:
                self._parts[key] = read(*self.live)
            except (AttributeError, LookupError):
                self._parts[key] = None
        return self._parts.get(key, _UNSEEN)

    def attribute(self, name: str) -> Any:
        return self._part(("attribute", name), lambda x, capture: capture.frozen(getattr(x, name)))

    def item(self, key: Any) -> Any:
        return self._part(("item", key), lambda x, capture: capture.frozen(x[key]))

    def called(self) -> Definition | Unusable | None:
        """What a call of it runs, if that is written in Python."""
        return self._part(("call", ""), lambda x, capture: capture.called(x))  # type: ignore[no-any-return]


def items_of(value: Any) -> tuple[Any, ...] | None:
    """The items of a captured tuple or list."""
    return value.items if isinstance(value, Snapshot) else value if type(value) is tuple else None


def member(owner: Any, name: str) -> Any:
    """An attribute of a captured value, or None."""
    if isinstance(owner, Snapshot):
        return owner.attribute(name)
    if isinstance(owner, Unusable):
        return owner
    if name.startswith("_"):
        return None
    if not isinstance(owner, Imported):
        return _plain(getattr(owner, name)) if hasattr(owner, name) else None
    if owner.name:
        return None
    if owner.library == "scipy.special":
        return Imported(owner.library, name) if name in SPECIAL else None
    if name in MEMBERS[owner.library]:
        return _plain(MEMBERS[owner.library][name])
    # The words of the printed form, such as `block`, have no objects.
    return Imported(owner.library, name) if owner.library == "workbench" else None


def undefined(name: str) -> Any:
    """What a name means that no scope defines: a kernel needs no imports."""
    if name in ALIASES:
        return Imported(ALIASES[name])
    if name in ("inf", "nan", "pi"):
        return MEMBERS["workbench"][name]
    return Imported("builtins" if name in MEMBERS["builtins"] else "workbench", name)


def outer_names(node: ast.FunctionDef) -> list[str]:
    """The names that a function reads from outside."""
    # Python evaluates the annotations of arguments outside the function.
    own = bound_names(node) - {x.id for x in ast.walk(node.args) if isinstance(x, ast.Name)}
    names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return [name for name in dict.fromkeys(names) if name not in own]


def placed(node: ast.expr, where: ast.AST) -> ast.expr:
    """A made-up tree whose errors point at `where`."""
    for each in ast.walk(node):
        ast.copy_location(each, where)
    return node


class Capture:
    """Reads live objects for one kernel. After `close`, none of them is looked at again."""

    def __init__(self) -> None:
        #: Each object is kept beside its result, so that its id is not used again.
        self._seen: dict[int, tuple[Any, Any]] = {}
        #: The globals that functions name: each with its scope, and what it stood for.
        self.bindings: list[tuple[Mapping[str, Any], str, Any]] = []

    def close(self) -> None:
        for _, found in self._seen.values():
            if isinstance(found, Snapshot):
                found.live = None

    def frozen(self, value: Any) -> Any:
        """A value in a form that does not change later, and that pickles."""
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if (plain := _plain(value)) is not None:
            return plain
        if isinstance(value, Printable):
            return KERNEL
        if id(value) not in self._seen:
            self._seen[id(value)] = value, Unusable("holds itself")
            is_list = type(value) is tuple or isinstance(value, list)
            found = tuple(map(self.frozen, value)) if is_list else Snapshot(value, self)
            self._seen[id(value)] = value, found
        return self._seen[id(value)][1]

    def called(self, value: Any) -> Definition | Unusable | None:
        value = getattr(value, "py_func", value)  # What numba, or `wb.kernel`, has wrapped.
        if not isinstance(value, FunctionType | MethodType | type):
            value = value.__call__
        function = value.__func__ if isinstance(value, MethodType) else value
        if not isinstance(function, FunctionType):
            return None
        try:
            definition = self.definition(function)
        except ParseError as error:
            return Unusable(f"cannot be read: {error.reason}")
        given = definition.node.args
        if isinstance(value, MethodType):
            owner = (given.posonlyargs or given.args).pop(0).arg
            captured = {**definition.captured, owner: self.frozen(value.__self__)}
            return Definition(definition.source, definition.node, captured, False)
        return definition

    def definition(self, function: FunctionType) -> Definition:
        """A function whose names mean what they mean to Python now."""
        source, node = source_of(function)
        given, named = node.args, function.__kwdefaults__ or {}
        given.defaults = [self.node(each, node) for each in function.__defaults__ or ()]
        given.kw_defaults = [
            self.node(named[each.arg], node) if each.arg in named else None
            for each in given.kwonlyargs
        ]
        for line in ast.walk(node):
            if isinstance(line, ast.AnnAssign):
                line.annotation = self.resolved(line.annotation, function, bound_names(node))
        return Definition(source, node, self.outer_values(function, node), False)

    def outer_values(self, function: FunctionType, node: ast.FunctionDef) -> dict[str, Any]:
        # One that is defined further down must not be taken for a built-in of the same name.
        functions = (each for each in file_of(function) if isinstance(each, ast.FunctionDef))
        late = {x.name: _LATE for x in functions if not x.decorator_list and x.name != node.name}
        built_in = getattr(function, "__builtins__")  # noqa: B009
        scope = ChainMap(_cells(function), function.__globals__, late, built_in)
        self.bindings += [(scope.maps[1], x, scope.maps[1].get(x)) for x in outer_names(node)]
        return {name: self.frozen(scope[name]) for name in outer_names(node) if name in scope}

    def node(self, value: Any, where: ast.AST) -> ast.expr:
        """A tree that stands for a value."""
        if type(value) in (tuple, list):
            return placed(ast.Tuple([self.node(each, where) for each in value], ast.Load()), where)
        return placed(
            ast.Slice() if isinstance(value, slice) else ast.Constant(self.frozen(value)), where
        )

    def resolved(
        self, annotation: ast.expr, function: FunctionType, own: set[str] | None = None
    ) -> ast.expr:
        """An annotation that Python did not evaluate, with values in place of its outer names.

        One in the body sees the function's `own` names. One of an argument sees its class's.
        """

        @cache
        def scope() -> Mapping[str, Any]:
            around: list[Any] = [*enclosing_scopes(function, own is None, _ENDED)]
            is_method = own is None and not function.__code__.co_qualname.rpartition(".")[
                0
            ].endswith(">")
            return ChainMap(*around[:is_method], _cells(function), *around, function.__globals__)

        def value(name: ast.Name) -> ast.expr:
            if name.id in (own or ()) or name.id not in scope():
                return name
            found = scope()[name.id]
            found = Unusable(f"names {name.id}, which {found.reason}") if found is _ENDED else found
            return placed(ast.Constant(self.frozen(found)), name)

        return _Substitution(value).visit(annotation)  # type: ignore[no-any-return]


class _Substitution(ast.NodeTransformer):
    def __init__(self, change: Callable[[ast.Name], ast.expr]) -> None:
        self.change = change

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.change(node)


def _cells(function: FunctionType) -> dict[str, Any]:
    values = dict[str, Any].fromkeys(function.__code__.co_freevars, _UNSET)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values
