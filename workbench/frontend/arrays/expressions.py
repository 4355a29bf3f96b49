"""Expressions whose values may be arrays."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from workbench.builder.lengths import product
from workbench.errors import ArgumentError, BoundsError
from workbench.frontend import libraries
from workbench.frontend.arrays import refusals
from workbench.frontend.arrays.indexing import IndexParser
from workbench.frontend.arrays.library import arranging, making, products, reducing, ufuncs
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.table import FUNCTIONS, METHODS, Entry
from workbench.frontend.arrays.values import Array, Selection
from workbench.frontend.captures import NONE, Snapshot, Unusable, items_of, member
from workbench.frontend.expressions import BINARY, COMPARE, Variable
from workbench.frontend.libraries import Imported
from workbench.ir import scalars
from workbench.ir.dtypes import DType
from workbench.ir.expr import FALSE, TRUE, Expr, call
from workbench.ir.index import Index
from workbench.ir.scalars import Scalar, TypingError

_UNARY = {ast.USub: "negative", ast.UAdd: "positive", ast.Invert: "invert"}


def _is_arrays(value: Any) -> bool:
    return isinstance(value, Array | Selection)


class ArrayExpressions(IndexParser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The variables that the values of some nodes go straight into.
        self.destinations: dict[ast.AST, str] = {}

    @contextmanager
    def reading(self, node: ast.AST) -> Iterator[None]:
        """Give errors their place. Those that numpy would raise too keep their kind."""
        try:
            yield
        except TypingError as error:
            raise self.error(node, str(error)) from None
        except (ArgumentError, BoundsError) as error:
            if hasattr(error, "line"):
                raise
            placed = self.error(node, str(error).rstrip("."))
            again = type(error) if isinstance(error, BoundsError) else ArgumentError
            raised = again(str(placed))
            vars(raised)["line"] = placed.line
            raise (raised if self.assumed.has_call else placed) from None

    def outside(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Constant):
            base: ast.expr = node
            while isinstance(base, ast.Attribute | ast.Subscript):
                base = base.value
            if base is node or not _holds_data(self.outside(base)):
                found = super().outside(node)
                return None if _is_arrays(found) else found
        return None

    def dotted(self, node: ast.expr) -> str:
        """The full name of what a node names in some library, or ""."""
        found = self.outside(node)
        if isinstance(found, Imported):
            return f"{found.library}.{found.name}".rstrip(".")
        if isinstance(found, Snapshot) and found.origin:
            return found.origin
        if isinstance(node, ast.Attribute) and (owner := self.dotted(node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def anything(self, node: ast.expr) -> Any:
        with self.reading(node):
            if reason := refusals.SYNTAX.get(type(node)):
                raise TypingError(reason)
            found = self.evaluated(node)
        if isinstance(found, Array) and not found.rank and not found.owner:
            return self.only_number(found)
        return scalars.limited(found) if isinstance(found, Scalar) else found

    def evaluated(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=complex()):
                raise TypingError(refusals.COMPLEX)
            case ast.Name(id=name) if isinstance(found := self.names.get(name), Unusable):
                if found is not NONE:
                    raise self.unusable(node, found)
                return found
            case ast.Name(id=name) if name in self.names or name in self.own_names:
                found = self.names.get(name)
                return self.read_name(node) if isinstance(found, Variable | None) else found
            case ast.Name(id=name) if name not in self.captured and not self.is_known(node):
                return self.read_name(node)
            case ast.Name() | ast.Constant():
                return self.typed(node, self.outside(node))
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return tuple(self.spread(parts))
            case ast.Slice():
                ends = (x and self.anything(x) for x in (node.lower, node.upper, node.step))
                return slice(*(None if each is NONE else each for each in ends))
            case ast.Attribute():
                return self.attribute(node)
            case ast.Subscript():
                return self.subscripted(node)
            case ast.Call():
                return self.called(node)
            case ast.BinOp():
                return self.operated(node, *self.spread([node.left, node.right]))
            case ast.UnaryOp(op=ast.Not()) | ast.UnaryOp(operand=ast.Constant()):
                return self.read_unaryop(node)
            case ast.UnaryOp():
                return self.signed(node, self.anything(node.operand))
            case ast.Compare(ops=[op], comparators=[right]):
                return self.compared(op, *self.spread([node.left, right]))
            case ast.IfExp():
                return self.chosen(node)
        return super().value(node)

    def is_known(self, node: ast.Name) -> bool:
        """Whether a name that nothing defines needs no import."""
        found = self.outside(node)
        return (
            not isinstance(found, Imported)
            or not found.name
            or found.name in libraries.MEMBERS[found.library]
        )

    def value(self, node: ast.expr) -> Scalar:
        found = self.anything(node)
        with self.reading(node):
            return self.scalar(found)

    def condition(self, node: ast.expr) -> Expr:
        if isinstance(node, ast.BoolOp):
            return super().condition(node)
        found = self.anything(node)
        if found is NONE or isinstance(found, str) or type(found) is tuple:
            return TRUE if found is not NONE and found else FALSE
        with self.reading(node):
            return self.assumed.decided(scalars.truth(self.scalar(found)))

    def joined(self, node: ast.BoolOp, read: Any) -> Scalar:
        # What a settled answer skips may make no sense, as in `b is not None and b[0] > 0`.
        stop = FALSE if isinstance(node.op, ast.And) else TRUE
        is_over = False

        def operand(each: ast.expr) -> Scalar:
            nonlocal is_over
            found: Scalar = Scalar(stop, True) if is_over else read(each)
            is_over = found.expr == stop
            return found

        return super().joined(node, operand)

    def indices(self, nodes: list[ast.expr]) -> list[Index]:
        values = [x for each in self.spread(nodes) for x in items_of(each) or [each]]
        with self.reading(nodes[0] if nodes else self.place):
            return [self.position(each) for each in values]

    def no_array(self, value: Any) -> str:
        if value == ():
            return refusals.LISTS
        if isinstance(value, Snapshot) and value.kind == "ndarray":
            return "a kernel cannot use an array from outside; pass it as an argument"
        if isinstance(value, Unusable):
            return f"this {value.reason}"
        if isinstance(value, Snapshot) and value.kind.startswith("complex"):
            return refusals.COMPLEX
        kind = value.kind if isinstance(value, Snapshot) else type(value).__name__
        return f"a number or an array is needed here, not a {kind}"

    def held(self, node: ast.expr, value: Any, later: Sequence[ast.AST]) -> Any:
        calls = (x for top in later for x in ast.walk(top) if isinstance(x, ast.Call))
        if self.findings.changed_by_calls and any(map(self.is_own_call, calls)):
            return self.steady(node, value)
        return value

    def is_own_call(self, node: ast.Call) -> bool:
        return (
            isinstance(node.func, ast.Name)
            and node.func.id in self.own_names
            or (not isinstance(self.outside(node.func), Imported | None))
        )

    def steady(self, node: ast.AST, value: Any, name: str = "item") -> Any:
        if type(value) is tuple:
            return tuple(self.steady_item((node, n), node, x, name) for n, x in enumerate(value))
        return self.steady_item(node, node, value, name)

    def steady_item(self, key: Hashable, node: ast.AST, value: Any, name: str) -> Any:
        if _is_arrays(value) or type(value) is tuple:
            return self.lasting((key, name), name, value)
        return super().steady(node, value, name)

    def named_value(self, node: ast.AST, name: str, value: Any) -> Any:
        if type(value) is tuple:
            return self.lasting((node, name), name, value)
        return super().named_value(node, name, value)

    def attribute(self, node: ast.Attribute) -> Any:
        if reason := refusals.advice_for(self.dotted(node)):
            raise TypingError(reason)
        owner, name = self.anything(node.value), node.attr
        if isinstance(owner, Selection) and name in ("size", "dtype"):
            return owner.values.dtype if name == "dtype" else reducing.length_of(self, owner, True)
        if isinstance(owner, Array | Selection | Scalar):
            x = self.as_array(owner)
            known: dict[str, Callable[[], Any]] = {
                "shape": lambda: making.shape_of(self, x),
                "size": lambda: number_of(product(x.shape)),
                "ndim": lambda: number_of(x.rank),
                "dtype": lambda: x.dtype,
                "T": lambda: arranging.transposed(self, x),
            }
            if name not in known:
                raise TypingError(f"of an array's attributes, a kernel has {', '.join(known)}")
            return known[name]()
        if isinstance(owner, DType) and name == "type":
            return owner
        if (found := member(owner, name)) is None:
            raise TypingError(f"{ast.unparse(node)} is not known; bind it to a name outside")
        return self.typed(node, found)

    def key_of(self, node: ast.Subscript) -> tuple[Any, ...]:
        key = self.anything(node.slice)
        return key if type(key) is tuple and not isinstance(node.slice, ast.List) else (key,)

    def subscripted(self, node: ast.Subscript) -> Any:
        owner = self.held(node.value, self.anything(node.value), [node.slice])
        if (items := items_of(owner)) is None and isinstance(owner, Snapshot) and owner.is_mapping:
            return self.typed(node, self.item(owner, node))
        if items is None:
            key = self.key_of(node)
            self.wanted = ""
            return self.indexed(self.as_array(owner), key)
        items, place = self.typed(node, items), self.anything(node.slice)
        if isinstance(place, slice):
            ends = (place.start, place.stop, place.step)
            return items[slice(*(x and self.whole(x, "this bound") for x in ends))]
        if self.assumed.here(self.position(place)) is None:
            self.wanted = ""
            return self.indexed(self.as_array(items), (place,))
        if not -len(items) <= (position := self.whole(place, "this index")) < len(items):
            raise BoundsError(f"there is no item {position} among {len(items)}")
        return items[position]

    def operated(self, node: ast.BinOp | ast.AugAssign, first: Any, second: Any) -> Any:
        self.wanted = self.destinations.get(node, "") if isinstance(node.op, ast.MatMult) else ""
        if isinstance(node.op, ast.MatMult):
            return products.matmul(self, first, second)
        op = BINARY[type(node.op)]
        if op == "add" and type(first) is type(second) is tuple:
            return first + second
        if _is_arrays(first) or _is_arrays(second):
            return ufuncs.ufunc(ufuncs.OPERATORS[op], self, first, second)
        if tuple in (type(first), type(second)):
            raise TypingError(refusals.LISTS)
        second = ufuncs.known_exponent(self, first, second) if op == "pow" else second
        return self.binary(op, self.scalar(first), self.scalar(second))

    def signed(self, node: ast.UnaryOp, value: Any) -> Any:
        if _is_arrays(value):
            return ufuncs.ufunc(_UNARY[type(node.op)], self, value)
        number = self.scalar(value)
        if isinstance(node.op, ast.Invert):
            return self.inverted(number)
        return scalars.unary("neg", number) if isinstance(node.op, ast.USub) else number

    def compared(self, op: ast.cmpop, first: Any, second: Any) -> Any:
        self.wanted = ""
        is_denied = isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn)
        if isinstance(op, ast.Is | ast.IsNot) and (first is NONE or second is NONE):
            return scalars.number((first is second) != is_denied)
        if isinstance(op, ast.In | ast.NotIn) and type(second) is tuple:
            found: Expr = FALSE
            for each in second:
                found = call("or", found, self.scalar(self.compared(ast.Eq(), first, each)).expr)
            return Scalar(call("not", found) if is_denied else found, True)
        if type(op) not in COMPARE:
            raise TypingError("`is` takes None, and `in` a tuple; compare with == or <")
        if (
            _is_arrays(first)
            or _is_arrays(second)
            or isinstance(first, Scalar)
            and isinstance(second, Scalar)
        ):
            sides = (second, first) if isinstance(op, ast.Gt | ast.GtE) else (first, second)
            return self.mapped(partial(self.binary, COMPARE[type(op)]), *sides)
        if not isinstance(op, ast.Eq | ast.NotEq):
            raise TypingError(self.no_array(second if isinstance(first, Scalar) else first))
        same = self.are_same(first, second)
        return Scalar(call("not", same) if is_denied else same, True)

    def are_same(self, first: Any, second: Any) -> Expr:
        """Whether two tuples, types, strings or None are equal."""
        if type(first) is type(second) is tuple:
            same: Expr = TRUE if len(first) == len(second) else FALSE
            for pair in zip(first, second, strict=False):
                same = call("and", same, self.scalar(self.compared(ast.Eq(), *pair)).expr)
            return same
        if any(isinstance(each, DType | np.dtype) for each in (first, second)):
            first, second = self.dtype_of(first), self.dtype_of(second)
        for each in (first, second):
            if isinstance(each, Snapshot | Unusable) and each is not NONE:
                raise TypingError(self.no_array(each))
        return TRUE if first == second else FALSE

    def chosen(self, node: ast.IfExp) -> Any:
        condition = self.condition(node.test)
        if condition in (TRUE, FALSE):
            return self.anything(node.body if condition == TRUE else node.orelse)
        condition = self.held(node, Scalar(condition), [node.body, node.orelse]).expr
        with self.under(condition):
            then = self.held(node.body, self.anything(node.body), [node.orelse])
        with self.under(call("not", condition)):
            otherwise = self.anything(node.orelse)
        if isinstance(found := self.either(condition, then, otherwise), Unusable) and found != then:
            raise TypingError(f"this {found.reason}")
        return found

    def called(self, node: ast.Call) -> Any:
        func = node.func
        if reason := refusals.advice_for(dotted := self.dotted(func)):
            raise TypingError(reason)
        library, _, name = dotted.partition(".")
        if library == "numpy" and (name in FUNCTIONS or not self.dtype(func)):
            name = getattr(vars(np).get(name), "__name__", name)
            if name not in FUNCTIONS:
                raise TypingError(refusals.unknown_function(name))
            return self.entered(node, FUNCTIONS[name], [])
        if function := self.own_function(node):
            return self.inline(node, function)
        callee = self.callee(func)
        if callee is None and isinstance(func, ast.Attribute):
            owner = self.held(func.value, self.anything(func.value), node.args)
            if isinstance(owner, DType) and func.attr == "type":
                return self.applied(node, owner)
            if items_of(owner) is not None and func.attr in refusals.LIST_METHODS:
                raise TypingError(refusals.LISTS)
            if not isinstance(owner, Array | Selection | Scalar):
                raise self.uncallable(func, owner if isinstance(owner, Unusable) else None)
            if func.attr not in METHODS:
                raise TypingError(f".{func.attr}() is not supported; write its loops")
            return self.entered(node, METHODS[func.attr], [owner])
        return self.applied(node, callee)

    def entered(self, node: ast.Call, entry: Entry, first: list[Any]) -> Any:
        """A call of one of numpy's functions or methods."""
        if any(each.arg is None for each in node.keywords):
            raise TypingError("`**` is not supported in a call; name each argument")
        values = self.spread([*node.args, *(each.value for each in node.keywords)])
        given = [None if each is NONE else each for each in values]
        count = len(given) - len(node.keywords)
        named = {str(each.arg): x for each, x in zip(node.keywords, given[count:], strict=True)}
        out = named.pop("out", None)
        try:
            bound = entry.signature.bind(self, *first, *given[:count], **named)
        except TypeError as error:
            shown = ", ".join([*entry.signature.parameters][1 + len(first) :]) or "no arguments"
            raise TypingError(f"{error}; here {ast.unparse(node.func)} takes {shown}") from None
        self.wanted = "" if out else self.destinations.get(node, "")
        result = entry.run(*bound.args, **bound.kwargs)
        self.wanted = ""
        if (out or result is None) and getattr(self.place, "value", None) is not node:
            raise TypingError("a call that stores must be a statement of its own")
        if out:
            self.update(self.as_array(out), result)
        return out or (NONE if result is None else result)

    def update(self, target: Array, value: Any) -> None:
        """Store the result of an operator, which may narrow, but may not change its kind."""
        dtype = self.as_array(value).dtype
        if not np.can_cast(dtype.numpy, target.dtype.numpy, "same_kind"):
            kinds = f"{dtype.numpy_name} result in an array of {target.dtype.numpy_name}"
            raise ArgumentError(f"numpy does not store a {kinds}; assign it to `x[...]`")
        self.write(*self.fitting(value, target))

    def applied(self, node: ast.Call, callee: Any) -> Any:
        """A call of a type, of one of Python's functions, or of one that takes numbers."""
        name = callee.name if isinstance(callee, Imported) else ""
        is_builtin = callee == Imported("builtins", name)
        dtype = callee if isinstance(callee, DType) else not is_builtin and self.dtype(node.func)
        if is_builtin and name == "float" and isinstance((*node.args, 0)[0], ast.Constant):
            return self.read_call(node)
        is_known = bool(name) and libraries.can_call(callee)
        if not (
            dtype or is_known or (is_builtin and name in ("len", "sum", "any", "all", "tuple"))
        ):
            raise self.uncallable(node.func, callee)
        if node.keywords:
            raise TypingError(f"in a kernel, {ast.unparse(node.func)} takes no keyword arguments")
        values = self.spread(node.args)
        self.wanted = self.destinations.get(node, "")
        if dtype or not is_known:
            libraries.require_count(ast.unparse(node.func), 1, len(values))
        if dtype:
            return ufuncs.converted(self, values[0], dtype)
        if not is_known or (is_builtin and name in ("min", "max") and len(values) == 1):
            return self.over_items(name, values[0])
        if is_builtin and name in ("abs", "pow") and any(map(_is_arrays, values)):
            return ufuncs.ufunc({"abs": "absolute", "pow": "power"}[name], self, *values)
        if callee.library in ("builtins", "math"):
            values = [*map(self.scalar, values)]
        return self.mapped(lambda *numbers: libraries.applied(callee, [*numbers]), *values)

    def over_items(self, name: str, value: Any) -> Any:
        """One of Python's functions that go through the items of a sequence."""
        items = items_of(value)
        if name == "tuple" and items is not None:
            return items
        if name == "len" and isinstance(value, Selection):
            return reducing.length_of(self, value, False)
        if name == "len" and (items is not None or self.as_array(value).rank):
            return number_of(value.shape[0] if items is None else len(items))
        if name in ("min", "max") and items:
            numbers = [*map(self.scalar, self.typed(self.place, items))]  # type: ignore[arg-type]
            return libraries.applied(Imported("builtins", name), numbers * 2)
        x = value if isinstance(value, Selection) else self.as_array(value)
        elements = x.values if isinstance(x, Selection) else x
        if name == "sum" and elements.rank:
            # Python starts from its own 0, so the elements keep their type.
            dtype = scalars.common_type(scalars.number(0), Scalar(self.sample(elements)))
            return reducing.total(self, x, number_of(0), dtype)
        if name not in METHODS or elements.rank != 1:
            raise TypingError(f"{name}(...) takes a vector or a tuple here")
        found = self.scalar(METHODS[name].run(self, x))
        return Scalar(found.expr, name in ("any", "all"))


def _holds_data(found: Any) -> bool:
    """Whether what `outside` gave for a name is, or holds, something that only a run knows."""
    if type(found) is tuple:
        return any(isinstance(each, Array | Selection) or _holds_data(each) for each in found)
    return found is None
