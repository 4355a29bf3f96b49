"""`@wb.kernel`."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from workbench.errors import ArgumentError
from workbench.frontend.captures import Capture, Definition, placed
from workbench.frontend.defining import define, has_types
from workbench.frontend.libraries import Imported
from workbench.ir.dtypes import DType


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function. Its source is read; the function is never called.

    With a type on every argument, the result is a `Kernel`. The values of its outer names are
    captured as they are now. Those that are `wb.sizes` stay open, and a call takes them from its
    arrays. Any other function takes its types from each call, and `for_arguments` gives the kernel
    of one. The options are `name` and `annotations`.
    """
    if function is None:
        return lambda inner: kernel(inner, **options)
    function = getattr(function, "py_func", function)  # What numba has wrapped.
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise ArgumentError("@wb.kernel decorates a function made by `def`.")
    if hasattr(function, "__wrapped__"):
        raise ArgumentError(
            f"Another decorator has wrapped {function.__name__}, and a kernel cannot do what it "
            "adds. Put @wb.kernel directly above the `def`."
        )
    with closing(Capture()) as capture:
        definition = _definition(function, options, capture)
        if has_types(definition):
            return define(definition)
    from workbench.frontend.untyped import UntypedFunction

    return UntypedFunction(function, partial(_again, function, definition))


def _definition(function: FunctionType, options: Mapping[str, Any], capture: Capture) -> Definition:
    definition = capture.definition(function)
    _annotate(definition, function, capture)
    node = definition.node
    if node.args.vararg or node.args.kwarg:
        raise definition.source.error(node, "a kernel takes no *args or **kwargs; name each one")
    keywords = [ast.keyword(key, _option(x, capture, node)) for key, x in options.items()]
    marker = ast.Call(capture.node(Imported("workbench", "kernel"), node), [], keywords)
    node.decorator_list = [placed(marker, node)] if options else []
    return definition


def _again(function: FunctionType, first: Definition, capture: Capture) -> Definition:
    """The text as it was read, with the values that its outer names have now."""
    return replace(first, captured=capture.outer_values(function, first.node))


def _option(value: Any, capture: Capture, where: ast.AST) -> ast.expr:
    if not isinstance(value, Mapping):
        return capture.node(value, where)
    return ast.Dict([*map(ast.Constant, value)], [capture.node(x, where) for x in value.values()])


def _annotate(definition: Definition, function: FunctionType, capture: Capture) -> None:
    """Give the arguments the types that the function holds, which its file may no longer do."""
    given = definition.node.args
    arguments = [*given.posonlyargs, *given.args, *given.kwonlyargs]
    try:
        held = function.__annotations__
    except NameError:
        # From Python 3.14 on they are evaluated only now, and may use names that need no import.
        held = {each.arg: ast.unparse(each.annotation) for each in arguments if each.annotation}
    for argument in arguments:
        value, where = held.get(argument.arg), argument.annotation or argument
        if isinstance(value, str):
            tree = placed(_parsed(value), where)
            argument.annotation = capture.resolved(tree, function)
        elif type(value) is tuple and len(value) == 2 and isinstance(value[0], DType):
            dtype, shape = (capture.node(each, where) for each in value)
            argument.annotation = placed(ast.Subscript(dtype, shape, ast.Load()), where)
        else:
            argument.annotation = None if value is None else capture.node(value, where)


def _parsed(annotation: str) -> ast.expr:
    try:
        tree = ast.parse(annotation.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return ast.Constant(annotation)
    is_quoted = isinstance(tree, ast.Constant) and isinstance(tree.value, str)
    return _parsed(ast.literal_eval(tree)) if is_quoted else tree
