"""Assignments to names and through subscripts."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from workbench.builder import tensors
from workbench.errors import ArgumentError
from workbench.frontend.arrays import refusals
from workbench.frontend.arrays.expressions import ArrayExpressions
from workbench.frontend.arrays.library.ufuncs import converted
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.values import Array, Deferred, Memory, Selection, arrays_in
from workbench.frontend.captures import Definition, items_of
from workbench.frontend.expressions import Variable
from workbench.frontend.variables import VariableParser
from workbench.ir import scalars
from workbench.ir.expr import loads
from workbench.ir.program import Statement
from workbench.ir.scalars import Scalar, TypingError

#: The most items that an array is unpacked into, or that a loop over a tuple is written out for.
MAX_ITEMS = 64


class ArrayAssignments(ArrayExpressions):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The names of the functions that are waiting for a call to return.
        self.frames: list[dict[str, Any]] = []
        #: The arrays in which the innermost loop keeps some names from one iteration to the next.
        self.cells: dict[str, Any] = {}

    @contextmanager
    def inside(self, node: ast.Call, function: Definition) -> Iterator[None]:
        outer = self.frames, self.cells, self.place
        self.frames, self.cells = [*self.frames, self.names], {}
        with super().inside(node, function):
            yield
        self.frames, self.cells, self.place = outer

    def is_shared(self, owner: Memory | Deferred | None, but: str = "") -> bool:
        """Whether the caller, or any name but one, can reach some memory."""
        others = [it for name, it in self.names.items() if name != but]
        others += [it for frame in self.frames for it in frame.values()]
        is_argument = isinstance(owner, Memory) and owner.is_argument
        return is_argument or any(x.owner is owner for x in arrays_in(tuple(others)) if owner)

    def receive(self, function: ast.FunctionDef, name: str, value: Any) -> None:
        if isinstance(value, Scalar) and (self.is_final(value) or not loads(value.expr)):
            self.names[name] = self.named_value(function, name, value)
        else:
            super().receive(function, name, value)

    def assignment(self, node: ast.Assign) -> list[Statement]:
        first = node.targets[0]
        if isinstance(first, ast.Name) and first.id not in self.cells:
            self.destinations[node.value] = first.id
        self.unclaimed = None
        value = self.anything(node.value)
        if len(node.targets) > 1 or isinstance(first, ast.Tuple | ast.List):
            # Python evaluates the whole right side before it assigns anything.
            value = self.apart(node, first, value)
        elif isinstance(first, ast.Subscript):
            value = self.held(node.value, value, [first])
        for target in node.targets:
            self.before += self.assign(target, value)
        return []

    def apart(self, node: ast.Assign, target: ast.expr, value: Any) -> Any:
        """A value that assigning its parts one by one does not change."""
        self.unclaimed = None
        if isinstance(target, ast.Tuple | ast.List) and type(value) is tuple:
            if len(value) == len(target.elts):
                return tuple(map(self.apart, [node] * len(value), target.elts, value))
        name = target.id if isinstance(target, ast.Name) else "item"
        return self.lasting(target, name if not isinstance(value, Scalar) else "item", value)

    def items(self, value: Any, count: int | None = None) -> tuple[Any, ...]:
        if (found := items_of(value)) is not None:
            found = self.typed(self.place, found)  # type: ignore[arg-type]
        elif isinstance(value, Array) and value.rank:
            length = self.whole(number_of(value.shape[0]), "the number of items")
            found = tuple(
                self.indexed(value, (number_of(n),)) for n in range(min(length, MAX_ITEMS + 1))
            )
            found = self.lasting(self.place, "item", found)
        else:
            raise TypingError("only a tuple or an array can be unpacked")
        if count not in (None, len(found)):
            raise ArgumentError(f"there are {len(found)} values for {count} names")
        return tuple(found)

    def assign(self, target: ast.expr, value: Any) -> list[Statement]:
        with self.reading(target):
            if isinstance(target, ast.Name):
                return self.bind(target, value)
            if isinstance(target, ast.Subscript):
                self.store(self.destination(target), value)
            elif isinstance(target, ast.Tuple | ast.List):
                for each, item in zip(
                    target.elts, self.items(value, len(target.elts)), strict=True
                ):
                    self.before += self.assign(each, item)
            else:
                raise TypingError("only names, elements and slices can be assigned")
        return []

    def bind(self, target: ast.Name, value: Any) -> list[Statement]:
        name = target.id
        old, cell = self.names.get(name), self.cells.get(name)
        if isinstance(value, Scalar):
            self.unclaimed = None
            if self.in_formula:
                return super().assign(target, value)
            is_small = scalars.size(value.expr) <= scalars.REPEATABLE_SIZE
            if not isinstance(old, Variable):
                if self.is_final(value) or (is_small and not loads(value.expr)):
                    self.names[name] = value
                    return []
                self.names.pop(name, None)
            return VariableParser.assign(self, target, value)
        if isinstance(cell, Array) and self.can_take_over(name, cell, value):
            self.names[name] = cell = replace(cell, doubt=None)
            self.write(cell, value.tensor)
        else:
            self.names[name] = self.lasting(target, name, value)
        return []

    def can_take_over(self, name: str, cell: Array, value: Any) -> bool:
        """Whether a new value can go straight to where the loop keeps the name."""
        return (
            isinstance(value, Array)
            and (value.shape, value.dtype) == (cell.shape, cell.dtype)
            and not isinstance(value.owner, Memory)
            and not value.doubt
            and not self.is_shared(value.owner)
            and not self.is_shared(cell.owner, name)
            and len(getattr(self.place, "targets", [name])) == 1
        )

    def destination(self, target: ast.Subscript) -> Array | Selection:
        owner = self.anything(target.value)
        if items_of(owner) is not None:
            raise TypingError(refusals.LISTS)
        return self.place_of(self.as_array(owner), self.key_of(target))

    def store(self, place: Array | Selection, value: Any) -> None:
        self.wanted = ""
        if isinstance(place, Array):
            self.write(*self.fitting(value, place))
            return
        if not isinstance(value, Scalar):
            value = self.beside(
                value, place if place.axes else replace(place, axes=place.mask.rank)
            )
        target, new = self.fitting(converted(self, value, place.values.dtype), place.values)
        mask = replace(place.mask.tensor, shape=target.shape)
        self.write(target, tensors.where(mask, new, target.tensor))

    def augmented(self, node: ast.AugAssign) -> list[Statement]:
        target = node.target
        if isinstance(target, ast.Subscript):
            place: Any = self.destination(target)
            old = place.tensor.scalar() if isinstance(place, Array) and not place.rank else place
        elif isinstance(target, ast.Name):
            place = old = self.evaluated(ast.copy_location(ast.Name(target.id, ast.Load()), target))
        else:
            raise TypingError("only names, elements and slices can be assigned")
        old, self.unclaimed = self.held(target, old, [node.value]), None
        value = self.anything(node.value)
        op = {ast.Add: "add", ast.Sub: "sub"}.get(type(node.op))
        if op and isinstance(place, Array) and isinstance(value, Array | Scalar):
            if self.reduced_into(place, self.as_array(value).tensor, op):
                return []
        self.unclaimed = None
        new = self.operated(node, old, value)
        if isinstance(old, Array):
            self.update(old, new)
        elif isinstance(place, Array | Selection) and isinstance(target, ast.Subscript):
            self.store(place, new)
        else:
            return self.assign(target, new)
        return []
