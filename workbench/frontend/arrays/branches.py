"""Statements, branches and `return`, where names may stand for arrays."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.builder import tensors
from workbench.builder.nests import ALWAYS
from workbench.errors import ArgumentError
from workbench.frontend.arrays import refusals
from workbench.frontend.arrays.assignments import ArrayAssignments
from workbench.frontend.arrays.liveness import Liveness, liveness
from workbench.frontend.arrays.storage import reads_memory
from workbench.frontend.arrays.values import Array, Layout, Memory, computed
from workbench.frontend.calls import Exit, Step
from workbench.frontend.captures import Unusable
from workbench.frontend.expressions import Variable
from workbench.ir.expr import FALSE, TRUE, Buffer, Expr, Load, index_value, loads
from workbench.ir.index import Index
from workbench.ir.program import Statement
from workbench.ir.scalars import Scalar, TypingError

_UNLIKE = Unusable(
    "has another shape or type on each path, which only a run chooses between; make them alike"
)
SHARING = (
    "only a run can tell whether two names here are one array, which matters once either is "
    "written; add .copy() where one is assigned, or assign to its elements, as in `x[...] = y`"
)


class _Watched(NamedTuple):
    """A test or a bound that blocks evaluate again, though Python does so only once."""

    key: Hashable
    buffers: list[str]
    since: int


class _Merged(NamedTuple):
    """The value of a name after a branch, still to be assigned."""

    value: Any


def refuse_sharing() -> None:
    raise TypingError(SHARING)


class BranchParser(ArrayAssignments):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._watched: list[_Watched] = []
        self._has_merged = False

    @property
    def live(self) -> Liveness:
        return liveness(self.inlined[-1].function.node if self.inlined else self.function)

    def is_formula(self, node: ast.FunctionDef) -> bool:
        # These may store to an array of the function's own.
        parts = (x for top in node.body for x in ast.walk(top))
        return super().is_formula(node) and not any(
            isinstance(x, ast.AugAssign)
            or getattr(x, "arg", "") == "out"
            or (isinstance(x, ast.Expr) and isinstance(x.value, ast.Call))
            for x in parts
        )

    def written(self, nodes: Sequence[ast.stmt]) -> set[Buffer]:
        return set()  # Views hide that from the text, so `watched` finds it out.

    def watched(self, node: ast.AST, name: str, value: Expr) -> Expr:
        """A value that is stored if an earlier reading saw it change before its last use."""
        key = (*self.calls, node, name)
        if not reads_memory(value):
            return value
        if key in self.findings.stored:
            return self.keep(name, node, Scalar(value), self.before).expr
        self._watched.append(_Watched(key, [x.buffer.name for x in loads(value)], self.clock))
        return value

    @contextmanager
    def watching(self, spares_last: bool = False) -> Iterator[None]:
        """With `spares_last`, a last store to one element may change what was tested for it."""
        outer, self._watched, self._has_merged = self._watched, [], False
        yield
        is_spared = spares_last and not self._has_merged and self.last_depth == len(self.loops)
        for key, buffers, since in self._watched:
            times = self.times_written(since, buffers)
            if times and not (is_spared and times == [self.clock]):
                self.must_store(key)
        self._watched = outer

    def tested(self, node: ast.If, condition: Expr, inside: Sequence[ast.stmt]) -> Expr:
        return self.watched(node, "cond", super().tested(node, condition, inside))

    def steady_bound(self, node: ast.For, bound: Index) -> Index:
        return self.watched(node.iter, "bound", index_value(bound)).as_index()

    def statement(self, node: ast.stmt) -> list[Statement]:
        outer, self.place = self.place, node
        with self.reading(node), self.watching(isinstance(node, ast.If)):
            made = self.performed(node)
        self.place = outer
        return made

    def performed(self, node: ast.stmt) -> list[Statement]:
        if reason := refusals.SYNTAX.get(type(node)):
            raise TypingError(reason)
        match node:
            case ast.Assign() | ast.AugAssign():
                self.count(node)
                return (
                    self.assignment(node) if isinstance(node, ast.Assign) else self.augmented(node)
                )
            case ast.AnnAssign(target=ast.Name(id=name), value=None):
                made = self.declaration(node) if isinstance(node.annotation, ast.Subscript) else []
                if isinstance(view := self.names.get(name), Variable) and not view.is_scalar:
                    self.names[name] = self.whole_array(view)
                return made
            case ast.AnnAssign(value=ast.expr() as value) if (
                not self.dtype(node.annotation) or self.library_name(node.annotation) == "bool"
            ):
                return self.assign(node.target, self.anything(value))
            case ast.Expr(value=ast.Call() as made_call):
                self.anything(made_call)
                return []
            case ast.Delete() if all(isinstance(each, ast.Name) for each in node.targets):
                return []
            case ast.Assert() | ast.Raise():
                holding = self.condition(node.test) if isinstance(node, ast.Assert) else FALSE
                if holding == TRUE:
                    return []
                is_reached = not self.loops and self.conditions == ALWAYS
                if holding == FALSE and is_reached and self.assumed.has_call:
                    raise ArgumentError("the function refuses these arguments")
                if isinstance(node, ast.Raise):
                    raise TypingError(
                        "only a test of sizes and types may raise; check arrays before the call"
                    )
        return super().statement(node)

    def whole_array(self, view: Variable, is_argument: bool = False) -> Array:
        def at(position: tensors.Position) -> Expr:
            return Load(view.buffer, (*view.prefix, *position))

        shape = tuple(x if x.terms else x.constant for x in view.buffer.lengths[len(view.prefix) :])
        memory = Memory(view.buffer, len(self.loops), is_argument)
        return Array(
            tensors.Tensor(shape, view.buffer.dtype, at, view.buffer), memory, view.buffer.name
        )

    def either(self, condition: Expr, then: Any, otherwise: Any) -> Any:
        if not isinstance(then, Array) or not isinstance(otherwise, Array) or then is otherwise:
            is_equal = isinstance(then, str) and then == otherwise
            return then if is_equal else super().either(condition, then, otherwise)
        if then.tensor.buffer and then.tensor.buffer == otherwise.tensor.buffer:
            return then if then.doubt else otherwise
        self._has_merged = True
        try:
            pair = self.same_shape([then, otherwise])
        except ArgumentError:
            return _UNLIKE
        if then.dtype is not otherwise.dtype:
            return _UNLIKE
        made = computed(
            tensors.where(self.as_array(Scalar(condition)).tensor, *(x.tensor for x in pair)), *pair
        )
        made = replace(made, layout=min(made.layout, *(x.layout or Layout.UNKNOWN for x in pair)))
        shared = [x for x in pair if x.doubt or self.is_shared(x.owner, self.merging)]
        if not shared:
            return made
        sources = [x.owner.buffer.name for x in shared if isinstance(x.owner, Memory)]
        sources += [name for x in shared if x.doubt for name in x.doubt.sources]
        return self.doubted(made, sources, refuse_sharing)

    #: The name whose values `either` is given.
    merging = ""

    def merged(
        self, node: ast.If, condition: Expr, then: dict[str, Any], otherwise: dict[str, Any]
    ) -> dict[str, Any]:
        result = {}
        for name in (x for x in then if x in otherwise):
            if then[name] is otherwise[name]:
                result[name] = then[name]
            elif name in self.live.after[node]:
                self.frames.append({x: it for x, it in then.items() if x != name})
                self.merging, pair = name, (self.now(then[name]), self.now(otherwise[name]))
                result[name] = _Merged(self.either(condition, *pair))
                self.frames.pop()
        self.merging = ""
        return result

    def branch(self, node: ast.If) -> list[Statement]:
        super().branch(node)
        merged = {name: it.value for name, it in self.names.items() if isinstance(it, _Merged)}
        # One may read the local that another is about to be stored to.
        many = sum(isinstance(it, Scalar) for it in merged.values()) > 1 and not self.in_formula
        for name, value in merged.items():
            value = (
                self.lasting((node, name), name, value)
                if many or not isinstance(value, Scalar)
                else value
            )
            self.names[name] = value
        for name in (x for x in merged if isinstance(self.names[x], Scalar)):
            value = self.names.pop(name)
            self.before += self.assign(self.target_for(node, name), value)
        return []

    def target_for(self, node: ast.stmt, name: str) -> ast.Name:
        """A node that stands for an assignment which the source only implies."""
        made = ast.copy_location(ast.Name(name, ast.Store()), node)
        return self.findings.targets.setdefault((node, name), made)

    def returned(self, steps: list[Step]) -> Any:
        outer = self.place
        found = super().returned(steps)
        if self.inlined:  # The kernel's own results are stored later, at their `return`.
            self.place = outer
        return found

    def result(self, node: ast.Return) -> Any:
        self.place, name = node, self.inlined[-1].function.node.name if self.inlined else "result"
        parts = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
        self.destinations |= {each: name for each in parts if each}
        with self.reading(node):
            found = super().result(node)
            if self.conditions == ALWAYS or isinstance(found, Scalar):
                return found
            return self.lasting(node, name, found)  # The other paths are read next.

    def returned_by_branch(self, node: ast.If, rest: list[Step]) -> Any:
        self.place = node
        with self.watching(), self.reading(node):
            return super().returned_by_branch(node, rest)

    def new_result(self, node: ast.Return, position: int, value: Any) -> Any:
        if not isinstance(value, Array):
            return super().new_result(node, position, value)
        if any(Index.of(length).variables.difference(self.loops) for length in value.shape):
            raise TypingError("the shape of this changes with the loop; return its bounds instead")
        return self.allocated("found", value.shape, value.dtype)

    def set_result(self, node: ast.Return, exit: Exit, position: int, value: Any) -> None:
        assert exit.results is not None
        if not isinstance(kept := exit.results[position], Array):
            super().set_result(node, exit, position, value)
            return
        x = self.same_shape([kept, self.as_array(value)])[1]
        if x.dtype is not kept.dtype:
            raise TypingError(f"this {_UNLIKE.reason}")
        self.write(replace(kept, doubt=None), x.tensor)
        if isinstance(x.owner, Memory) and x.owner.depth <= len(exit.loops):
            exit.results[position] = self.doubted(kept, [x.owner.buffer.name], refuse_sharing)
