"""Statements of the kernel language: a function's body becomes loops and blocks."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.analysis.fitting import fitted, with_requirements
from workbench.analysis.verify import verify_input
from workbench.builder.nests import ALWAYS
from workbench.errors import Error, ParseError
from workbench.frontend import declarations
from workbench.frontend.captures import Definition
from workbench.frontend.explicit import explicit_block, store
from workbench.frontend.expressions import RESERVED, Variable
from workbench.frontend.inspection import bound_names
from workbench.frontend.loops import LoopParser
from workbench.frontend.scalar_arguments import as_size, shaping_names
from workbench.frontend.variables import Findings, holds_any, stored_names
from workbench.ir.dtypes import DType
from workbench.ir.expr import FALSE, TRUE, Buffer, Expr, IndexValue, Load, call, loads
from workbench.ir.index import Index
from workbench.ir.plain import fold_init
from workbench.ir.program import Block, Kernel, Loop, Statement
from workbench.ir.scalars import Scalar, TypingError
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import FreshNames, map_blocks

ADVICE = {
    ast.Return: "a kernel returns nothing; store its result in an argument",
    ast.FunctionDef: "a kernel cannot define functions; define this one outside, and call it",
    ast.Expr: "this line has no effect in a kernel; assign its value, or remove it",
}
_JUMPS = (ast.Break, ast.Continue)


def read_function(
    definition: Definition,
    dialect: type[FunctionParser],
    sizes: Mapping[str, int],
    findings: Findings,
) -> tuple[Kernel, list[ParseError]]:
    """The kernel that a definition means, and warnings. It is read until nothing new is found."""
    source, node = definition.source, definition.node
    while True:
        parser = dialect(definition, sizes, findings)
        try:
            kernel = parser.kernel(node)
            if parser.is_settled:  # Until then, it may lack some loops.
                parser.sort_arguments(kernel)
            if parser.is_settled:
                return parser.verified(kernel), parser.warnings
        except Error:
            if parser.is_settled:
                raise
        except RecursionError:
            raise source.error(node, "this nests too deeply; name some parts as locals") from None


def always_leaves(nodes: Sequence[ast.stmt], by: tuple[type, ...] = (ast.Return,)) -> bool:
    return any(
        isinstance(x, by)
        or (isinstance(x, ast.If) and always_leaves(x.body, by) and always_leaves(x.orelse, by))
        for x in nodes
    )


def _append(body: list[Statement], statement: Statement, may_fold: bool = True) -> None:
    """Add a statement, or make one reduction of it and the store before it."""
    is_plain = body and not body[-1].name and isinstance(statement, Loop)
    if is_plain and may_fold and (both := fold_init(body[-1], statement)):
        body[-1] = both
    else:
        body.append(statement)


def folded(statements: Sequence[Statement]) -> list[Statement]:
    body: list[Statement] = []
    for each in statements:
        _append(body, each)
    return body


class FunctionParser(LoopParser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.requires: list[Expr] = []
        #: The integer arguments that this reading takes for sizes.
        self.size_arguments: set[str] = set()

    def signature(self, node: ast.FunctionDef) -> Kernel:
        """The kernel without its body."""
        kernel = Kernel(node.name, self.parameters(node), ())
        for decorator in node.decorator_list:
            if isinstance(decorator, ast.Call) and self.library_name(decorator.func) == "kernel":
                options = declarations.keywords(self, decorator, ("name", "annotations"))
                name = (
                    declarations.string(self, options["name"]) if "name" in options else node.name
                )
                notes = declarations.notes(self, options.get("annotations"))
                kernel = replace(kernel, name=name, annotations=notes)
        return kernel

    def kernel(self, node: ast.FunctionDef) -> Kernel:
        kernel = self.signature(node)
        self.own_names = bound_names(node)
        for each in ast.walk(node):
            if isinstance(each, ast.For):
                self.taken |= set(stored_names([each.target]))
        self.scope = self.current = node.body
        copies: list[Statement] = []
        for param in kernel.params:
            # As in Python, assigning to an argument changes nothing for the caller.
            if param.is_scalar and self.times_stored(param.name):
                value = self.names[param.name]
                view = self.names[param.name] = self.new_local(param.name, param.name, value)
                copies += self.set_local(node, view, value)
        return self.completed(kernel, [*copies, *self.body(node.body)])

    def completed(self, header: Kernel, body: list[Statement]) -> Kernel:
        listings = dict.fromkeys([self.listing, *(line.listing for line in self.lines.values())])
        made = self.with_lines(self.named(body))
        return replace(header, body=made, requires=tuple(self.requires), listings=tuple(listings))

    def with_lines(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        return tuple(
            replace(each, source=self.lines.get(each.id))
            if isinstance(each, Block)
            else replace(each, source=self.lines.get(each.id), body=self.with_lines(each.body))
            for each in body
        )

    def sort_arguments(self, kernel: Kernel) -> None:
        """Have the next reading take an integer argument for a value, unless it shapes a loop."""
        if self.size_arguments and (values := self.size_arguments - shaping_names(kernel)):
            self.findings.values |= values
            self.findings.types.clear()
            self.is_settled = False

    def verified(self, kernel: Kernel) -> Kernel:
        if clash := [x for x in kernel.params if x.is_scalar and x.name in self.open_sizes]:
            reason = f"{clash[0].name} names both a size and an argument; rename one"
            raise self.error(self.source.body[0], reason)
        if sizes_in(kernel):
            kernel = fitted(with_requirements(kernel))
        if violation := verify_input(kernel):
            raise self.error(self.origins[violation.place.id], violation.reason)
        return kernel

    def plain_arguments(self, node: ast.FunctionDef) -> list[ast.arg]:
        given = node.args
        if given.vararg or given.kwarg or given.kwonlyargs or given.defaults:
            raise self.error(node, "a kernel takes only plain arguments, with no defaults")
        arguments = [*given.posonlyargs, *given.args]
        for each in arguments:
            if each.arg in RESERVED:
                raise self.error(each, f"{each.arg} names a number; give this buffer another name")
        return arguments

    def parameters(self, node: ast.FunctionDef) -> tuple[Buffer, ...]:
        arguments, params = self.plain_arguments(node), {}
        # The scalars come first, since a shape may name one.
        for argument in sorted(arguments, key=lambda x: isinstance(x.annotation, ast.Subscript)):
            name = argument.arg
            if argument.annotation is None:
                raise self.error(argument, f"{name} needs a type, as in `{name}: f32[64, 64]`")
            if name in self.names:
                raise self.error(argument, f"two arguments are called {name}")
            if scalar := declarations.scalar_type(self, argument.annotation):
                params[name] = self.scalar_argument(name, *scalar)
            else:
                params[name] = declarations.buffer_type(self, name, argument.annotation)
                self.names[name] = Variable(params[name])
            self.taken.add(name)
            self.buffer_names.add(name)
        return tuple(params[each.arg] for each in arguments)

    def scalar_argument(self, name: str, dtype: DType, weak: bool) -> Buffer:
        param = Buffer(name, (), dtype, is_scalar=True)
        self.names[name] = Scalar(Load(param, ()), weak)
        if dtype.is_integer and name not in self.findings.values:
            self.size_arguments.add(name)
            self.names[name] = Scalar(IndexValue(Index.of(as_size(param))), True)
        return param

    def requirement(self, node: ast.Assert) -> None:
        condition = self.condition(node.test)
        is_plain = not self.loops and self.conditions == ALWAYS and not loads(condition)
        if not is_plain:
            reason = (
                "`assert` is not supported, but for sizes at the top; check arrays before the call"
            )
            raise self.error(node, reason)
        if condition == FALSE:
            raise self.error(node, "this does not hold")
        self.requires += [condition] if condition != TRUE else []

    def named(self, body: list[Statement]) -> tuple[Statement, ...]:
        names = FreshNames()

        def name(block: Block) -> Block:
            if block.name in names.taken:
                raise self.error(self.origins[block.id], f"two blocks are called {block.name}")
            block = replace(block, name=block.name or names.free(block.buffer.name))
            names.taken.add(block.name)
            return block

        return map_blocks(body, name)

    def body(self, nodes: Sequence[ast.stmt]) -> list[Statement]:
        result: list[Statement] = []
        outer = self.before
        for node in nodes:
            self.current, self.before = nodes, []
            own = self.statement(node)
            for statement in (*self.before, *own):
                is_loop = isinstance(statement, Loop)
                _append(result, statement, is_loop and not holds_any([node], ast.With))
        self.before = outer
        return result

    def statement(self, node: ast.stmt) -> list[Statement]:
        try:
            match node:
                case ast.For():
                    return self.loop(node)
                case ast.While():
                    return self.repetition(node)
                case ast.Break() | ast.Continue():
                    return self.jump(node)
                case ast.Assert():
                    self.requirement(node)
                    return []
                case ast.If():
                    return self.branch(node)
                case ast.AnnAssign():
                    return self.declaration(node)
                case ast.Assign(targets=[ast.Subscript()]) | ast.AugAssign(target=ast.Subscript()):
                    return self.emit(node, *store(self, node))
                case ast.Assign():
                    return self.assignment(node)
                case ast.AugAssign():
                    new = self.binary(
                        self.operator(node), *self.operands([node.target, node.value])
                    )
                    return self.assign(node.target, new)
                case ast.With():
                    guards, rest = self.conditions
                    if rest != TRUE:
                        raise self.error(node, "put this block's condition inside the block")
                    block = explicit_block(self, node, guards)
                    if self.before or self.calls:
                        raise self.error(
                            node,
                            "a block is one store, so it does not mix with calls",
                        )
                    self.came_from(node, [block])
                    return [block]
                case ast.Return(value=None) if not self.loops and node is self.scope[-1]:
                    return []
                case ast.Pass() | ast.Expr(value=ast.Constant()):
                    return []
        except TypingError as error:
            raise self.error(node, str(error)) from None
        raise self.error(
            node, ADVICE.get(type(node), "a kernel holds only loops, `if` and assignments")
        )

    def branch(self, node: ast.If) -> list[Statement]:
        condition = self.condition(node.test)
        if condition in (TRUE, FALSE):
            return self.body(node.body if condition == TRUE else node.orelse)
        inside = [*node.body, *node.orelse]
        is_one_store = (
            len(stored_names(inside)) == 1
            and isinstance(node.body[0], ast.Assign | ast.AugAssign)
            and not holds_any(inside[1:], (ast.Call, ast.Return, ast.While, *_JUMPS))
        )
        condition = self.tested(node, condition, [] if is_one_store else inside)
        result: list[Statement] = []
        before, after = self.names, []
        for test, nodes in ((condition, node.body), (call("not", condition), node.orelse)):
            self.names = {**before}
            with self.under(test):
                result += self.body(nodes)
            if not always_leaves(nodes, (*_JUMPS, ast.Return) if self.can_return else _JUMPS):
                after.append(self.names)
        self.names = self.merged(node, condition, after[0], after[-1]) if after else before
        return result

    def tested(self, node: ast.If, condition: Expr, inside: Sequence[ast.stmt]) -> Expr:
        """A condition that holds still while `inside` run, since Python tests it only once."""
        if self.written(inside).isdisjoint(load.buffer for load in loads(condition)):
            return self.held(node.test, Scalar(condition), [node, *inside]).expr  # type: ignore[no-any-return]
        return self.keep("cond", node, Scalar(condition), self.before).expr

    def merged(
        self, node: ast.If, condition: Expr, then: dict[str, Any], otherwise: dict[str, Any]
    ) -> dict[str, Any]:
        """The names that have a value after a branch."""
        return {name: it for name, it in then.items() if otherwise.get(name) is it}
