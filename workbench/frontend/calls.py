"""Calls of the user's own functions, which are inlined.

A function that only names values and branches becomes one expression, so the store that calls it
stays one block. Any other becomes statements that run before its caller's.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from inspect import Parameter, Signature
from typing import Any

from workbench.builder.nests import Conditions
from workbench.errors import ParseError
from workbench.frontend.captures import NONE, Definition, Snapshot, Unusable, items_of
from workbench.frontend.expressions import Variable, base_name
from workbench.frontend.inspection import bound_names
from workbench.frontend.loops import jumps
from workbench.frontend.statements import FunctionParser, always_leaves
from workbench.frontend.variables import holds_any, stored_names
from workbench.ir import scalars
from workbench.ir.expr import FALSE, TRUE, Buffer, Expr, Load, call, index_value, loads
from workbench.ir.index import Var
from workbench.ir.program import Block, Statement
from workbench.ir.scalars import Scalar, TypingError

#: The most statements that inlining reads for one kernel. Each level of calls can double them.
MAX_INLINED = 20_000
#: What the parser keeps for each function apart.
_OWN: tuple[str, ...] = (
    "source",
    "captured",
    "is_text",
    "names",
    "own_names",
    "scope",
    "current",
    "partly_set",
)
_OWN += ("flags", "listing", "exit", "can_return")
_MIXED = Unusable("does not give a number on every path; end each one with `return`")

#: A statement, and the list that it stands in.
Step = tuple[ast.stmt, Sequence[ast.stmt]]


@dataclass
class Exit:
    """Where a `return` inside a loop leaves its value, and the flag that skips what follows."""

    loops: list[Var]
    conditions: Conditions
    done: Variable
    results: list[Any] | None = None
    is_tuple: bool = False


@dataclass
class _Inlined:
    """A call that is being read."""

    call: ast.Call
    function: Definition
    is_formula: bool
    buffers: set[str] = field(default_factory=set)


def steps_of(nodes: Sequence[ast.stmt]) -> list[Step]:
    return [(node, nodes) for node in nodes]


@lru_cache(maxsize=1 << 8)
def _is_formula(node: ast.FunctionDef) -> bool:
    """Whether a function has no loop, and no storage that it declares or stores to."""
    return not any(
        isinstance(x, ast.For | ast.While | ast.AnnAssign)
        or (isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
        for top in node.body
        for x in ast.walk(top)
    )


@lru_cache(maxsize=1 << 8)
def _signature(given: ast.arguments) -> Signature:
    plain = [*given.posonlyargs, *given.args]
    defaults = dict(zip(reversed(plain), reversed(given.defaults), strict=False))
    defaults |= {x: d for x, d in zip(given.kwonlyargs, given.kw_defaults, strict=True) if d}
    groups: dict[Any, Sequence[ast.arg | None]] = {
        Parameter.POSITIONAL_ONLY: given.posonlyargs,
        Parameter.POSITIONAL_OR_KEYWORD: given.args,
        Parameter.VAR_POSITIONAL: [given.vararg],
        Parameter.KEYWORD_ONLY: given.kwonlyargs,
        Parameter.VAR_KEYWORD: [given.kwarg],
    }
    return Signature(
        [
            Parameter(each.arg, kind, default=defaults.get(each, Parameter.empty))
            for kind, group in groups.items()
            for each in group
            if each
        ]
    )


def _has_no_other_end(node: ast.stmt) -> bool:
    """Whether a statement is a loop that only `return` leaves."""
    is_endless = isinstance(node, ast.While) and getattr(node.test, "value", None) in (True, 1)
    return is_endless and ast.Break not in jumps(getattr(node, "body", ()))


class KernelParser(FunctionParser):
    """The whole kernel language."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.inlined: list[_Inlined] = []
        self.inlined_statements = 0
        self.exit: Exit | None = None

    def is_formula(self, node: ast.FunctionDef) -> bool:
        return _is_formula(node)

    def either(self, condition: Expr, then: Any, otherwise: Any) -> Any:
        """The value of something that two paths give."""
        if then is otherwise:
            return then
        if isinstance(then, Scalar) and isinstance(otherwise, Scalar):
            return scalars.choose(condition, then, otherwise)
        if type(then) is type(otherwise) is tuple and len(then) == len(otherwise):
            return tuple(self.either(condition, *x) for x in zip(then, otherwise, strict=True))
        return _MIXED

    @property
    def in_formula(self) -> bool:
        return bool(self.inlined) and self.inlined[-1].is_formula

    def own_function(self, node: ast.AST) -> Definition | None:
        """The user's function that a node calls."""
        if not isinstance(node, ast.Call):
            return None
        found = self.callee(node.func)
        found = found.called() if isinstance(found, Snapshot) else found
        if isinstance(found, Unusable):
            raise self.unusable(node.func, found)
        return found if isinstance(found, Definition) else None

    def read_call(self, node: ast.Call) -> Scalar:
        if function := self.own_function(node):
            return self.constant(node, self.inline(node, function))
        return super().read_call(node)

    def anything(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and (function := self.own_function(node)):
            return self.inline(node, function)
        if isinstance(node, ast.Subscript) and self.array(base_name(node)):
            found = self.part(node)
            return found if found.shape else Scalar(Load(found.buffer, found.prefix))
        return super().anything(node)

    def held(self, node: ast.expr, value: Any, later: Sequence[ast.AST]) -> Any:
        is_at_risk = self.findings.changed_by_calls and holds_any(later, ast.Call)
        return self.steady(node, value) if is_at_risk else value

    def steady(self, node: ast.AST, value: Any, name: str = "item") -> Any:
        """A value that no call can change: it is stored if it reads what one writes."""
        if type(value) is tuple:
            return tuple(self.steady(node, each, name) for each in value)
        if isinstance(value, Variable):
            indices = (self.steady(node, Scalar(index_value(x)), name) for x in value.prefix)
            return replace(value, prefix=tuple(each.expr.as_index() for each in indices))
        changed = self.findings.changed_by_calls
        if isinstance(value, Scalar) and any(x.buffer.name in changed for x in loads(value.expr)):
            return self.keep(name, node, value, self.before)
        return value

    def named_value(self, node: ast.AST, name: str, value: Any) -> Any:
        """A value that a name may stand for wherever it is used."""
        if type(value) is tuple:
            return tuple(self.named_value(node, name, each) for each in value)
        if isinstance(value, Scalar) and scalars.size(value.expr) > scalars.REPEATABLE_SIZE:
            return self.keep(name, node, value, self.before)
        return self.steady(node, value, name)

    def fresh_view(self, buffer: Buffer, is_scalar: bool = False, weak: bool = False) -> Variable:
        if not self.inlined:
            return super().fresh_view(buffer, is_scalar, weak)
        name = f"{self.inlined[-1].function.node.name}_{buffer.name}"
        return super().fresh_view(replace(buffer, name=name), is_scalar, weak)

    def note_buffer(self, name: str) -> None:
        super().note_buffer(name)
        if self.inlined:
            self.inlined[-1].buffers.add(name)

    def note_write(self, block: Block) -> None:
        name, changed = block.buffer.name, self.findings.changed_by_calls
        if self.inlined and name not in self.inlined[-1].buffers and name not in changed:
            changed.add(name)
            self.is_settled = False

    def inline(self, node: ast.Call, function: Definition) -> Any:
        """What a call gives. The statements that it takes are added to `before`."""
        name = ast.unparse(node.func)[:60]
        if any(each.call is node and each.function is function for each in self.inlined):
            raise self.error(
                node, f"{name} calls itself, and recursion cannot be inlined; write it as a loop"
            )
        if any(each.arg is None for each in node.keywords):
            raise self.error(node, "`**` is not supported in a call; name each argument")
        given = self.spread([*node.args, *(each.value for each in node.keywords)])
        count = len(given) - len(node.keywords)
        named = {str(each.arg): x for each, x in zip(node.keywords, given[count:], strict=True)}
        try:
            bound = _signature(function.node.args).bind(*given[:count], **named)
        except (TypeError, ValueError) as error:
            raise self.error(node, f"this call does not fit {name}: {error}") from None
        bound.apply_defaults()
        with self.inside(node, function):
            for key, value in bound.arguments.items():
                value = self.anything(value) if isinstance(value, ast.expr) else value
                self.receive(function.node, key, value)
            return self.returned(steps_of(function.node.body))

    @contextmanager
    def inside(self, node: ast.Call, function: Definition) -> Iterator[None]:
        """Read in the scope of a called function."""
        caller, calls = {name: vars(self)[name] for name in _OWN}, self.calls
        self.source, self.listing = function.source, function.source.listing(function.node)
        self.captured = self.captured if function.is_text else function.captured
        self.is_text, self.own_names = function.is_text, bound_names(function.node)
        self.names, self.partly_set, self.flags = {}, {}, {}
        self.scope = self.current = function.node.body
        self.exit, self.can_return = None, True
        self.calls += (node,)
        self.inlined.append(_Inlined(node, function, self.is_formula(function.node)))
        try:
            yield
        except (ParseError, TypingError) as error:
            inner = (
                error if isinstance(error, ParseError) else self.error(function.node, str(error))
            )
            if calls:
                raise inner from None
            line = caller["source"].error(node, "").line
            reason = f"{inner.reason} (in a call of {ast.unparse(node.func)[:60]} on line {line})"
            raise ParseError(reason, inner.line, inner.column, inner.text, inner.filename) from None
        self.inlined.pop()
        vars(self).update(caller, calls=calls)

    def receive(self, function: ast.FunctionDef, name: str, value: Any) -> None:
        """Give a parameter its value."""
        is_changed = self.times_stored(name) or (isinstance(value, Scalar) and loads(value.expr))
        if isinstance(value, Scalar) and is_changed and not self.in_formula:
            view = self.names[name] = self.new_local(name, name, value)
            self.before += self.set_local(function, view, value)
        else:
            self.names[name] = self.named_value(function, name, value)

    def returned(self, steps: list[Step]) -> Any:
        """The value that the rest of a function returns."""
        for position, (node, siblings) in enumerate(steps):
            self.current, rest = siblings, steps[position + 1 :]
            if isinstance(node, ast.Return):
                self.count(node)
                return self.result(node)
            if not holds_any([node], ast.Return):
                self.before += self.statement(node)
            elif isinstance(node, ast.If) and (
                always_leaves(node.body)
                or always_leaves(node.orelse)
                or all(isinstance(each, ast.Return) for each, _ in rest)
            ):
                return self.returned_by_branch(node, rest)
            else:
                return self.returned_by_flag(node, rest)
        return NONE

    def result(self, node: ast.Return) -> Any:
        return self.anything(node.value) if node.value else NONE

    def returned_by_branch(self, node: ast.If, rest: list[Step]) -> Any:
        condition = self.condition(node.test)
        if condition in (TRUE, FALSE):
            return self.returned(steps_of(node.body if condition == TRUE else node.orelse) + rest)
        condition = self.tested(node, condition, [node, *(each for each, _ in rest)])
        before, results = (self.names, self.partly_set), []
        for test, nodes in ((condition, node.body), (call("not", condition), node.orelse)):
            self.names, self.partly_set = ({**each} for each in before)
            with self.under(test):
                results.append(self.returned(steps_of(nodes) + rest))
        return self.either(condition, *results)

    def returned_by_flag(self, node: ast.stmt, rest: list[Step]) -> Any:
        flag = self.fresh_view(Buffer("returned", (), FALSE.dtype), True)
        self.before += self.set_local(node, flag, Scalar(FALSE))
        exit = self.exit = Exit(self.loops, self.conditions, flag)
        done = Load(flag.buffer, flag.prefix)
        with self.under(call("not", done)):
            self.before += self.statement(node)
            otherwise = self.returned(rest)
        if exit.results is None:
            return otherwise
        results = tuple(map(self.now, exit.results))
        found = results if exit.is_tuple else (*results, NONE)[0]
        return found if _has_no_other_end(node) else self.either(done, found, otherwise)

    def now(self, value: Any) -> Any:
        """What a name gives that stands for `value`."""
        if isinstance(value, Variable) and not value.shape:
            return Scalar(Load(value.buffer, value.prefix), value.weak)
        return value

    def leave(self, node: ast.Return, exit: Exit) -> list[Statement]:
        found = self.result(node)
        values = () if found is NONE else items_of(found) or (found,)
        if exit.results is None:
            # They outlive the loops that the `return` stands in.
            inner = self.loops, self.conditions
            self.loops, self.conditions = exit.loops, exit.conditions
            exit.results = [self.new_result(node, n, x) for n, x in enumerate(values)]
            (self.loops, self.conditions), exit.is_tuple = inner, items_of(found) is not None
        if len(values) != len(exit.results):
            raise self.error(node, "each `return` in a loop must give as many values as the first")
        for position, value in enumerate(values):
            self.set_result(node, exit, position, value)
        return self.set_local(node, exit.done, Scalar(TRUE))

    def new_result(self, node: ast.Return, position: int, value: Any) -> Any:
        number = self.constant(node.value or ast.Constant(None), value)
        return self.new_local((node, position), "result", number)

    def set_result(self, node: ast.Return, exit: Exit, position: int, value: Any) -> None:
        assert exit.results is not None
        number = self.constant(node.value or ast.Constant(None), value)
        self.widen(exit.results[position], number)
        self.before += self.set_local(node, exit.results[position], number)

    def count(self, node: ast.stmt) -> None:
        self.inlined_statements += bool(self.inlined)
        if self.inlined_statements > MAX_INLINED:
            raise self.error(node, f"inlining makes more than {MAX_INLINED:,} statements")

    def statement(self, node: ast.stmt) -> list[Statement]:
        self.count(node)
        match node:
            case ast.Expr(value=ast.Call() as made) if function := self.own_function(made):
                self.inline(made, function)
                return []
            case ast.Return() if self.exit:
                return self.leave(node, self.exit)
            case ast.AugAssign(target=ast.Name(id=name)) if self.in_formula and self.array(name):
                raise self.error(node, f"{name} is an array; assign one element of it")
        return super().statement(node)

    def assignment(self, node: ast.Assign) -> list[Statement]:
        if not self.in_formula:
            return super().assignment(node)
        value = self.named_value(
            node, (*stored_names(node.targets), "item")[0], self.anything(node.value)
        )
        for target in node.targets:
            self.assign(target, value)
        return []

    def assign(self, target: ast.expr, value: Any) -> list[Statement]:
        if not self.in_formula:
            return super().assign(target, value)
        if isinstance(target, ast.Name):
            self.names[target.id] = self.named_value(target, target.id, value)
        elif isinstance(target, ast.Tuple) and len(items := items_of(value) or ()) == len(
            target.elts
        ):
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each, self.typed(each, item))
        else:
            raise self.error(target, "only plain names can be assigned, one for each value")
        return []

    def tested(self, node: ast.If, condition: Expr, inside: Sequence[ast.stmt]) -> Expr:
        if not self.in_formula:
            return super().tested(node, condition, inside)
        return self.named_value(node, "cond", Scalar(condition)).expr  # type: ignore[no-any-return]

    def merged(
        self, node: ast.If, condition: Expr, then: dict[str, Any], otherwise: dict[str, Any]
    ) -> dict[str, Any]:
        if not self.in_formula:
            return super().merged(node, condition, then, otherwise)
        both = {x: self.either(condition, then[x], otherwise[x]) for x in then if x in otherwise}
        return {x: it for x, it in both.items() if it is not _MIXED}

    def branch(self, node: ast.If) -> list[Statement]:
        self.before += super().branch(node)
        if self.in_formula:
            # Each branch can double a merged value, so a large one is stored.
            self.names = {x: self.named_value(node, x, it) for x, it in self.names.items()}
        return []
