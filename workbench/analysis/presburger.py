"""Exact questions about sets of iterations, put to isl.

Only generated names and numbers reach isl's parser. What is not affine is left unconstrained,
so a set built here is never too small. Open sizes are isl's parameters.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, TypeVar

from workbench.analysis.accesses import Access
from workbench.ir.expr import FALSE, Call, Expr, Holds, loads
from workbench.ir.expr_text import index_text
from workbench.ir.index import Atom, Div, Index, Opaque, Size, Var

T = TypeVar("T")

#: isl gives up after this many steps, which keeps a refusal quick and repeatable.
MAX_OPERATIONS = 250_000
#: After this many, the least point of a set is found one coordinate at a time.
_LEXMIN_OPERATIONS = 3_000

_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class UndecidedError(Exception):
    """The analysis gave up. Callers refuse, and say that they cannot prove the step safe."""


class ImpatienceError(Exception):
    """A question was dropped by `impatiently`. It is no verdict, so nothing may remember it."""


_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def impatiently(seconds: float) -> Iterator[None]:
    """For a caller that has other things to try: drop hard questions, and all after some time."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


@cache
def _isl() -> Any:
    import islpy

    return islpy


@cache
def _context() -> Any:
    context = _isl().Context()
    context.set_max_operations(MAX_OPERATIONS)
    return context


def decide(question: Callable[[], T]) -> T:
    """Run a function that uses isl, under its lock and its limit on work."""
    if (deadline := _deadline.get()) and time.monotonic() > deadline:
        raise ImpatienceError
    with _lock:
        _context().set_max_operations(MAX_OPERATIONS // (8 if deadline else 1))
        _context().reset_operations()
        try:
            return question()
        except _isl().Error as error:
            raise (ImpatienceError if deadline else UndecidedError)(str(error)) from None


def renew_budget() -> None:
    """Start the count of steps again, so that an answer never depends on what was cached."""
    _context().reset_operations()


_sizes: dict[str, Size] = {}


@cache
def _size_name(size: Size) -> str:
    with _lock:
        name = f"size{len(_sizes)}"
        _sizes[name] = size
    return name


def _written(tuples: str, constraints: Iterable[str], names: Iterable[str] = ()) -> str:
    """A set or a map in isl's syntax, with the sizes that it names and their ranges."""
    text = conjunction(constraints)
    names = sorted({*names, *re.findall(r"size\d+", tuples + text)}, key=lambda x: _sizes[x].key)
    ranges = "".join(f" and {_sizes[x].low} <= {x} <= {_sizes[x].high}" for x in names)
    return f"[{', '.join(names)}] -> {{ {tuples} : {text}{ranges} }}"


def make_set(names: Sequence[str], constraints: Iterable[str]) -> Any:
    text = _written(f"[{', '.join(names)}]", constraints)
    return _isl().Set.read_from_str(_context(), text)


def make_map(source: str, target: str, constraints: Iterable[str]) -> Any:
    renew_budget()
    found = _read_map(_written(f"{source} -> {target}", constraints))
    renew_budget()
    return found


@lru_cache(maxsize=1 << 11)
def _read_map(text: str) -> Any:
    # Parsing costs as much as solving, and a step leaves most accesses as they were.
    return _isl().UnionMap.read_from_str(_context(), text)


def last_writes(read_times: Any, write_times: Any, width: int) -> tuple[Any, Any]:
    """For each read, the latest of its writes' times before its own; and the reads with none.

    Both maps go from reads to times of `width` digits.
    """
    # isl's `compute_flow` loses reads of strided writes, and can pick a write that is not the
    # last. This follows the definition, digit by digit: a write that agrees with the read for
    # longer is later, and most reads find theirs within a few digits.
    mine, theirs = (f"[{', '.join(f'{prefix}{n}' for n in range(width))}]" for prefix in "rw")
    orders = [
        make_map(mine, theirs, [*(f"r{n} = w{n}" for n in range(digit)), f"w{digit} < r{digit}"])
        for digit in range(width)
    ]
    found, open_reads = write_times.subtract(write_times), read_times
    for digit in reversed(range(width)):
        earlier = write_times.intersect(open_reads.apply_range(orders[digit]))
        if not earlier.is_empty():
            last = earlier.lexmax().coalesce()
            found = found.union(last)
            open_reads = open_reads.subtract_domain(last.domain()).coalesce()
            if open_reads.is_empty():
                break
    return found, open_reads.domain()


class Witness(list[int]):
    """The coordinates of a point, and the open sizes at which it exists."""

    sizes: dict[str, int]

    @property
    def at_sizes(self) -> str:
        """The sizes, as the end of a sentence."""
        shown = " and ".join(f"{name} is {value}" for name, value in self.sizes.items())
        return shown and f" when {shown}"


def _least(points: Any) -> Any:
    """`lexmin` is quickest, but its numbers can grow until a single step takes seconds."""
    context = _context()
    allowed = context.get_max_operations()
    context.set_max_operations(_LEXMIN_OPERATIONS)
    context.reset_operations()
    try:
        with suppress(_isl().Error):
            return points.lexmin()
    finally:
        context.set_max_operations(allowed)
        context.reset_operations()
    kind = _isl().dim_type.set
    for position in range(points.dim(kind)):
        points = points.fix_val(kind, position, points.dim_min_val(position))
    return points


def first_point(points: Any) -> Witness | None:
    """The lexicographically least point of a bounded set, at the least sizes that have one."""
    if points.is_empty():
        return None
    kind, parameter = _isl().dim_type.set, _isl().dim_type.param
    names = sorted(points.get_var_names(parameter), key=lambda name: _sizes[name].key)
    if names:
        points = points.intersect_params(
            _isl().Set.read_from_str(_context(), _written("", (), names))
        )
        if points.is_empty():
            return None
    for position, name in enumerate(names):
        points = points.move_dims(
            kind, position, parameter, points.find_dim_by_name(parameter, name), 1
        )
    point = _least(points).sample_point()
    values = [point.get_coordinate_val(kind, n).to_python() for n in range(points.dim(kind))]
    found = Witness(values[len(names) :])
    found.sizes = {index_text(Index.of(_sizes[x])): n for x, n in zip(names, values, strict=False)}
    return found


def last_point(points: Any) -> list[int] | None:
    """The lexicographically greatest point of a bounded set, if no size moves it."""
    last = points.lexmax().project_out_all_params()
    if not last.is_singleton():
        raise UndecidedError("the last point depends on a size")
    return first_point(last)


def project(points: Any, keep: int) -> Any:
    """A set reduced to its first `keep` coordinates."""
    kind = _isl().dim_type.set
    return points.project_out(kind, keep, points.dim(kind) - keep)


def conjunction(constraints: Iterable[str]) -> str:
    return " and ".join(f"({each})" for each in constraints) or "true"


def precedes(first: Sequence[str], second: Sequence[str], or_equal: bool = False) -> str:
    """That one tuple comes before another."""
    cases = [
        conjunction([*(f"{a} = {b}" for a, b in zip(first[:n], second, strict=False)), last])
        for n, last in enumerate(f"{a} < {b}" for a, b in zip(first, second, strict=True))
    ]
    if or_equal:
        cases.append(conjunction(f"{a} = {b}" for a, b in zip(first, second, strict=True)))
    return " or ".join(f"({case})" for case in cases) or "false"


class Point:
    """Names for one point of some loops, and constraints over them.

    The first `shared` variables get the same name in every `Point`.
    """

    def __init__(self, prefix: str, variables: Sequence[Var], shared: int = 0) -> None:
        self.name_of = {v: f"{'o' if n < shared else prefix}{n}" for n, v in enumerate(variables)}
        self.names = list(self.name_of.values())

    def ranges(self) -> list[str]:
        return [f"{v.low} <= {name} <= {v.high}" for v, name in self.name_of.items()]

    def index(self, index: Index) -> str | None:
        """The index in isl's syntax, or None if isl cannot express it."""
        parts = [str(index.constant)]
        for atom, factor in index.terms:
            if (text := self._atom(atom)) is None:
                return None
            parts.append(f"{factor}*({text})")
        return " + ".join(parts)

    def _atom(self, atom: Atom) -> str | None:
        if isinstance(atom, Var):
            return self.name_of[atom]
        if isinstance(atom, Size):
            if atom.name in ("min", "max") and atom.parts:
                return f"{atom.name}({', '.join(str(self.index(x)) for x in atom.parts)})"
            return _size_name(atom)
        if isinstance(atom, Opaque):
            value = atom.expr
            if isinstance(value, Call) and value.op in ("min", "max"):
                first, second = (self.index(arg.as_index()) for arg in value.args)
                return first and second and f"{value.op}({first}, {second})"
            return None
        if (inner := self.index(atom.inner)) is None:
            return None
        if isinstance(atom, Div):
            return f"floor(({inner})/{atom.divisor})"
        return f"({inner}) mod {atom.divisor}"

    def condition(self, condition: Expr) -> str:
        if isinstance(condition, Holds):
            return f"{self.index(condition.guard)} >= 0"
        if isinstance(condition, Call) and condition.op in ("and", "or"):
            return f" {condition.op} ".join(f"({self.condition(arg)})" for arg in condition.args)
        return "false" if condition == FALSE else "true"

    def happens(self, access: Access) -> list[str]:
        """That the point is in its loops, and the access may happen there."""
        guards = [f"{text} >= 0" for guard in access.guards if (text := self.index(guard))]
        return [*self.ranges(), *guards, self.condition(access.condition)]

    def touches(self, access: Access, element: Sequence[str]) -> list[str]:
        """That the access may touch `element` at this point."""
        constraints = self.happens(access)
        for name, index, length in zip(element, access.indices, access.buffer.lengths, strict=True):
            text = self.index(index)
            constraints.append(
                f"{name} = {text}" if text else f"{index.low} <= {name} <= {index.high}"
            )
            constraints.append(f"0 <= {name} < {self.index(length)}")
        return constraints

    def is_exact(self, access: Access) -> bool:
        """Whether `touches` describes the access exactly."""
        return _is_affine(access.condition) and all(
            self.index(index) is not None for index in (*access.indices, *access.guards)
        )


def _is_affine(condition: Expr) -> bool:
    if isinstance(condition, Call):
        return condition.op in ("and", "or") and all(map(_is_affine, condition.args))
    return not loads(condition)


def element_names(access: Access) -> list[str]:
    return [f"e{axis}" for axis in range(len(access.indices))]
