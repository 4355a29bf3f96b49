"""Buffers and scalar expressions.

The operands of an operator have one type; conversions are explicit. Build calls with `call`,
`cast` and `select`, which fold what they can, so that equal expressions are equal nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from workbench.ir.dtypes import DType, bf16, boolean, f64, i64
from workbench.ir.guards import Guards, reduced, tidy
from workbench.ir.index import Index, Mod, Opaque, Size, Var, combined
from workbench.ir.node import Node, node, per_node
from workbench.ir.operators import COMPARISONS, STRICT


@node
class Buffer(Node):
    """A row-major array: an argument of a kernel, or a temporary."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    scope: str = "global"
    #: `(axis, factor, offset)`: pad so that the axis's stride is `offset` modulo `factor`.
    alignments: tuple[tuple[int, int, int], ...] = ()
    #: If some axis is open, the length of each; `shape` then holds the most that they can be.
    dims: tuple[Index, ...] = ()
    #: Whether it is an argument that is passed as a number. It has no axes, and is never written.
    is_scalar: bool = False

    @property
    def lengths(self) -> tuple[Index, ...]:
        """The length of each axis, open or not."""
        return self.dims or tuple(map(Index.of, self.shape))

    def resized(self, lengths: Sequence[Index]) -> Buffer:
        dims = tuple(lengths) if any(each.terms for each in lengths) else ()
        return replace(self, shape=tuple(max(each.high, 0) for each in lengths), dims=dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def strides(self, extents: Sequence[int]) -> tuple[int, ...]:
        """The elements between neighbours along each axis, when a box of these extents is kept."""
        aligned = {axis: (factor, offset) for axis, factor, offset in self.alignments}
        strides, size = [], 1
        for axis in reversed(range(len(extents))):
            factor, offset = aligned.get(axis, (1, 0))
            strides.append(size + (offset - size) % factor)
            size = strides[-1] * extents[axis]
        return tuple(reversed(strides))


class Expr(Node):
    """A scalar value."""

    __slots__ = ()
    dtype: DType

    @property
    def variables(self) -> frozenset[Var]:
        return _variables(self)

    def substitute(self, values: Mapping[Var, Index]) -> Expr:
        """Replace variables, all at once."""
        if self.variables.isdisjoint(values):
            return self
        return rebuild(self, lambda e: e.substitute(values), lambda i: i.substitute(values))

    def as_index(self) -> Index:
        """The normal form of an integer expression."""
        return _as_index(cast(self, i64))


@node
class Const(Expr):
    """A literal. It is held as text, since 1 == 1.0 and 0.0 == -0.0 but nan != nan."""

    text: str
    dtype: DType

    @property
    def value(self) -> Any:
        if self.dtype.is_float:
            return self.dtype.numpy.type(float(self.text)).item()
        return int(self.text)


@node
class IndexValue(Expr):
    """An affine index used as an `i64` value."""

    index: Index
    dtype: DType = field(default=i64, compare=False, repr=False)


@node
class Holds(Expr):
    """The affine condition `guard >= 0`."""

    guard: Index
    dtype: DType = field(default=boolean, compare=False, repr=False)


@node
class Load(Expr):
    """One element of a buffer."""

    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype


@node
class Call(Expr):
    """An operator of `workbench.ir.operators`, applied."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType


def const(value: Any, dtype: DType) -> Const:
    """A literal, rounded or wrapped to its type."""
    typed = dtype(value)
    if dtype is bf16:
        # Its own text has digits to spare, and no point: "-0" would be read as an integer.
        short = (float(f"{float(typed):.{digits}g}") for digits in range(1, 5))
        return Const(str(next((x for x in short if dtype(x) == typed), math.nan)), dtype)
    return Const(str(typed) if dtype.is_float else str(int(typed)), dtype)


TRUE = const(True, boolean)
FALSE = const(False, boolean)


def index_value(index: Index) -> Expr:
    """An index as an `i64` expression."""
    if not index.terms:
        return const(index.constant, i64)
    if index.is_affine:
        return IndexValue(index)
    affine, rest = index.partition(lambda atom: Index.of(atom).is_affine)
    total = index_value(affine + rest.constant)
    for atom, factor in rest.terms:
        assert not isinstance(atom, Var | Size)
        if isinstance(atom, Opaque):
            part: Expr = atom.expr
        else:
            op = "mod" if isinstance(atom, Mod) else "floordiv"
            part = call(op, index_value(atom.inner), const(atom.divisor, i64))
        if factor != 1:
            part = call("mul", part, const(factor, i64))
        total = part if total == const(0, i64) else call("add", part, total)
    return total


def holds(guard: Index) -> Expr:
    """The condition `guard >= 0`."""
    if guard.low >= 0:
        return TRUE
    if guard.high < 0:
        return FALSE
    if not guard.is_affine:
        return call("le", const(0, i64), index_value(guard))
    return Holds(reduced(guard))


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = call("and", result, condition)
    return result


@per_node
def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if isinstance(condition, Call) and condition.op == "and":
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return () if condition == TRUE else (condition,)


def split_condition(condition: Expr) -> tuple[Guards, Expr]:
    """The affine guards that a condition implies, and what else it asks."""
    parts = conjuncts(condition)
    guards = tidy(part.guard for part in parts if isinstance(part, Holds))
    rest = [part for part in parts if not isinstance(part, Holds)]
    return guards, condition if len(rest) == len(parts) else all_of(rest)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return const(value.dtype(value.value), dtype)
    return Call("cast", (value,), dtype)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`then if condition else otherwise`; only the chosen arm is evaluated."""
    assert then.dtype is otherwise.dtype
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    return Call("select", (condition, then, otherwise), then.dtype)


def call(op: str, *args: Expr) -> Expr:
    """Apply an operator other than "cast" to operands of one type."""
    if op == "select":
        return select(*args)
    dtype = args[0].dtype
    assert all(arg.dtype is dtype for arg in args), f"{op} of mixed types"
    if op in ("and", "or", "not"):
        return _logic(op, args)
    result = boolean if op in COMPARISONS else dtype
    if op in STRICT and dtype in (i64, f64) and all(isinstance(arg, Const) for arg in args):
        with np.errstate(all="ignore"):
            values = (dtype(arg.value) for arg in args if isinstance(arg, Const))
            return const(STRICT[op](*values), result)
    if dtype is i64 and all(isinstance(arg, Const | IndexValue) for arg in args):
        folded = _affine(op, [arg.as_index() for arg in args])
        if folded is not None:
            return folded
    return Call(op, args, result)


def _logic(op: str, args: tuple[Expr, ...]) -> Expr:
    first = args[0]
    if op == "not":
        if isinstance(first, Const):
            return FALSE if first.value else TRUE
        if isinstance(first, Holds):
            return holds(-first.guard - 1)
        if isinstance(first, Call) and first.op == "not":
            return first.args[0]
        if isinstance(first, Call) and first.op in ("and", "or"):
            dual = "or" if first.op == "and" else "and"
            return call(dual, *(call("not", arg) for arg in first.args))
        return Call(op, args, boolean)
    second = args[1]
    neutral = TRUE if op == "and" else FALSE
    if isinstance(first, Const):
        return second if first == neutral else first
    if isinstance(second, Const):
        return first if second == neutral else second
    if isinstance(second, Call) and second.op == op:
        return call(op, call(op, first, second.args[0]), second.args[1])
    return Call(op, args, boolean)


def _are_sizes(operands: list[Index]) -> bool:
    return all(each.is_affine and not each.variables for each in operands)


def _arithmetic(op: str, operands: list[Index]) -> Index | None:
    """The result of an operator on indices, where the normal form can hold it."""
    first, second = operands[0], operands[-1]
    result = None
    if op == "add":
        result = first + second
    elif op == "sub":
        result = first - second
    elif op == "neg":
        result = -first
    elif op == "mul" and (not (first.terms and second.terms) or _are_sizes(operands)):
        result = combined(op, first, second)
    elif op in ("floordiv", "mod") and not second.terms and second.constant:
        result = first // second.constant if op == "floordiv" else first % second.constant
    if result is not None and not i64.limits[0] <= result.low <= result.high <= i64.limits[1]:
        return None  # It may wrap, which the normal form does not model.
    return result


def _affine(op: str, operands: list[Index]) -> Expr | None:
    if (result := _arithmetic(op, operands)) is not None:
        return index_value(result)
    first, second = operands[0], operands[-1]
    gap = second - first
    if op in ("lt", "le"):
        return holds(gap - (op == "lt"))
    if op in ("eq", "ne"):
        same = call("and", holds(gap), holds(-gap))
        return same if op == "eq" else call("not", same)
    if op in ("min", "max") and (gap.low >= 0 or gap.high <= 0 or _are_sizes(operands)):
        return index_value(combined(op, first, second))
    if op == "checked" and first.low >= 0 and gap.low > 0:
        return index_value(first)
    return None


@per_node
def _as_index(value: Expr) -> Index:
    if isinstance(value, Const):
        return Index.of(value.value)
    if isinstance(value, IndexValue):
        return value.index
    if isinstance(value, Call) and value.op in ("add", "sub", "neg", "mul", "floordiv", "mod"):
        result = _arithmetic(value.op, [arg.as_index() for arg in value.args])
        if result is not None:
            return result
    return Index.of(Opaque(value, *value_range(value), value.variables))


@per_node
def value_range(value: Expr) -> tuple[int, int]:
    """Bounds of an expression that is not a float."""
    if isinstance(value, Const):
        return value.value, value.value
    if isinstance(value, IndexValue):
        return value.index.low, value.index.high
    limits = value.dtype.limits
    if not isinstance(value, Call) or value.args[-1].dtype.is_float:
        return limits
    low, high = limits
    ranges = [value_range(arg) for arg in value.args]
    (a, b), (c, d) = ranges[0], ranges[-1]
    match value.op:
        case "cast":
            low, high = a, b
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "mul":
            low, high = min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "min":
            low, high = min(a, c), min(b, d)
        case "max":
            low, high = max(a, c), max(b, d)
        case "abs":
            low, high = 0, max(-a, b)
        case "mod" if c >= 0:
            low, high = 0, max(d - 1, 0)
        case "floordiv" if a >= 0 and c > 0:
            low, high = a // d, b // c
        case "bitand" if c >= 0:
            low, high = 0, d
        case "select":
            low, high = min(ranges[1][0], c), max(ranges[1][1], d)
        case "checked":
            low, high = 0, max(ranges[1][1] - 1, 0)
    return (low, high) if limits[0] <= low and high <= limits[1] else limits


@per_node
def _variables(value: Expr) -> frozenset[Var]:
    parts = value.args if isinstance(value, Call) else indices_of(value)
    return frozenset().union(*(part.variables for part in parts))


def indices_of(value: Expr) -> tuple[Index, ...]:
    """The indices that a node holds directly."""
    if isinstance(value, Load):
        return value.indices
    if isinstance(value, IndexValue):
        return (value.index,)
    return (value.guard,) if isinstance(value, Holds) else ()


def rebuild(
    value: Expr, on_expr: Callable[[Expr], Expr], on_index: Callable[[Index], Index]
) -> Expr:
    """A node with its operands and indices changed, folded again."""
    if isinstance(value, Call):
        args = tuple(on_expr(arg) for arg in value.args)
        if all(new is old for new, old in zip(args, value.args, strict=True)):
            return value
        return cast(args[0], value.dtype) if value.op == "cast" else call(value.op, *args)
    if isinstance(value, Load):
        indices = tuple(on_index(index) for index in value.indices)
        return value if indices == value.indices else Load(value.buffer, indices)
    if isinstance(value, IndexValue):
        return index_value(on_index(value.index))
    return holds(on_index(value.guard)) if isinstance(value, Holds) else value


def replaced(value: Expr, old: Expr, new: Expr) -> Expr:
    """An expression with one part replaced wherever it stands, except inside indices."""
    return new if value == old else rebuild(value, lambda x: replaced(x, old, new), lambda x: x)


def map_loads(value: Expr, change: Callable[[Load], Expr]) -> Expr:
    """Replace every load, those inside indices too, innermost first."""
    if isinstance(value, Const | IndexValue | Holds):
        return value
    result = rebuild(value, lambda e: map_loads(e, change), lambda i: map_index_loads(i, change))
    return change(result) if isinstance(value, Load) and isinstance(result, Load) else result


def map_index_loads(index: Index, change: Callable[[Load], Expr]) -> Index:
    return index.map_leaves(
        lambda leaf: map_loads(leaf.expr, change).as_index() if isinstance(leaf, Opaque) else None
    )


def walk(value: Expr) -> Iterator[Expr]:
    """Every node of an expression, those inside indices too, outermost first."""
    pending = [value]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, Call):
            pending += reversed(value.args)
        elif isinstance(value, Load):
            pending += [atom.expr for x in value.indices for atom in x.opaque_atoms()][::-1]


@per_node
def loads(value: Expr) -> tuple[Load, ...]:
    if isinstance(value, Call):
        return sum(map(loads, value.args), ())
    return tuple(part for part in walk(value) if isinstance(part, Load))


def guarded_loads(value: Expr, when: Expr = TRUE) -> Iterator[tuple[Load, Expr]]:
    """Every load, with the condition under which it is evaluated."""
    if isinstance(value, Load):
        yield value, when
        for index in value.indices:
            for atom in index.opaque_atoms():
                yield from guarded_loads(atom.expr, when)
    elif isinstance(value, Call):
        for arg, condition in zip(value.args, argument_conditions(value), strict=True):
            if loads(arg):
                yield from guarded_loads(arg, call("and", when, condition))


def argument_conditions(value: Call) -> list[Expr]:
    """For each argument of a call, the condition under which it is evaluated."""
    first = value.args[0]
    if value.op == "select":
        return [TRUE, first, call("not", first)]
    if value.op in ("and", "or"):
        return [TRUE, first if value.op == "and" else call("not", first)]
    return [TRUE] * len(value.args)
