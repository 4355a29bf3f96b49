"""`for`, `while`, `break` and `continue`.

A loop that data can end has a flag, which every block under it tests first; see `analysis.exits`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from workbench.analysis.verify import MAX_DEPTH
from workbench.frontend import declarations
from workbench.frontend.captures import Snapshot
from workbench.frontend.expressions import RESERVED, Variable
from workbench.frontend.variables import VariableParser, holds_any
from workbench.ir.expr import FALSE, TRUE, Buffer, Load, all_of, holds, index_value, loads
from workbench.ir.index import LONG, MAX_SIZE, Index, Var
from workbench.ir.limits import loop_stop
from workbench.ir.program import Annotations, Loop, LoopKind, Statement
from workbench.ir.scalars import Scalar
from workbench.ir.tree import fresh_name, substitute_loops

LOOP_KINDS = dict.fromkeys(("range", "prange"), LoopKind.SERIAL) | {
    kind.value: kind for kind in LoopKind
}
THREADS = {
    "vthread",
    *(f"{x}.{axis}" for x in ("blockIdx", "threadIdx", "vthread") for axis in "xyz"),
}


def jumps(nodes: Sequence[ast.stmt]) -> set[type]:
    """Which of `break` and `continue` some statements hold for the loop around them."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, ast.If):
            found |= jumps([*node.body, *node.orelse])
        elif isinstance(node, ast.Break | ast.Continue):
            found.add(type(node))
    return found


class LoopParser(VariableParser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        #: The flag that each kind of jump clears, in the innermost loop.
        self.flags: dict[type, Variable] = {}
        #: The ends of the loops being read that their blocks are expected to imply.
        self._stated_ends: dict[Var, Index] = {}

    def body(self, nodes: Sequence[ast.stmt]) -> list[Statement]:
        raise NotImplementedError

    def loop(self, node: ast.For) -> list[Statement]:
        over, backwards = node.iter, False
        if isinstance(over, ast.Call) and self.library_name(over.func) == "reversed" and over.args:
            over, backwards = over.args[0], True
        function = self.library_name(over.func) if isinstance(over, ast.Call) else None
        function = "grid" if function == "ndindex" else function
        if isinstance(over, ast.Call) and (word := self.word(over.func)) in {*LoopKind}:
            found = self.callee(over.func)
            function = None if isinstance(found, Snapshot) and found.called() else word
        if not isinstance(over, ast.Call) or (function != "grid" and function not in LOOP_KINDS):
            advice = "index arrays inside it"
            if isinstance(over, ast.Call) and (word := self.word(over.func)) in ("range", "grid"):
                advice = f"but here {word} is a name of your own"
            raise self.error(over, f"a loop runs over range(...) or grid(...); {advice}")
        arguments = self.indices(over.args)
        ranges = [[extent] for extent in arguments] if function == "grid" else [arguments]
        options = declarations.keywords(self, over, ("annotations", "thread"))
        kind = LOOP_KINDS.get(str(function), LoopKind.SERIAL)
        if (kind is LoopKind.THREAD) != ("thread" in options):
            raise self.error(over, 'a GPU loop is `thread_binding(32, thread="threadIdx.x")`')
        thread = declarations.string(self, options["thread"]) if "thread" in options else ""
        notes = declarations.notes(self, options.get("annotations"))
        return self.nest(node, ranges, backwards, kind, thread, notes)

    def steady_bound(self, node: ast.For, bound: Index) -> Index:
        """A bound that the loop cannot change, since Python reads it only once."""
        value = Scalar(index_value(bound), True)
        if not loads(value.expr):
            return bound
        if self.written(node.body).isdisjoint(load.buffer for load in loads(value.expr)):
            value = self.held(node.iter, value, node.body)
        else:
            value = self.keep("bound", node.iter, value, self.before)
        return value.expr.as_index()

    def raised_flag(self, name: str, node: ast.stmt, into: list[Statement]) -> Variable:
        """A new flag that is true. What is read from here on runs only while it is."""
        flag = self.fresh_view(Buffer(name, (), TRUE.dtype), True)
        into += self.set_local(node, flag, Scalar(TRUE))
        self.conditions = self.conditions.also(Load(flag.buffer, flag.prefix))
        return flag

    @contextmanager
    def inside_loop(self, node: ast.For | ast.While, stem: str) -> Iterator[None]:
        if node.orelse:
            word = type(node).__name__.lower()
            raise self.error(
                node.orelse[0], f"`{word} ... else` is not supported; dedent these lines"
            )
        own = ("names", "loops", "conditions", "scope", "partly_set", "flags")
        saved = {name: vars(self)[name] for name in own}
        self.flags = {}
        if isinstance(node, ast.While) or ast.Break in jumps(node.body):
            self.flags[ast.Break] = self.raised_flag(f"{stem}_goes_on", node, self.before)
        self.names, self.loops = {**self.names}, [*self.loops]
        self.scope, self.partly_set = node.body, {}
        yield
        vars(self).update(saved)

    def iteration(self, node: ast.For | ast.While) -> list[Statement]:
        first: list[Statement] = []
        if ast.Continue in jumps(node.body):
            name = f"{self.loops[-1].name}_is_on"
            self.flags[ast.Continue] = self.raised_flag(name, node, first)
        return [*first, *self.body(node.body)]

    def jump(self, node: ast.Break | ast.Continue) -> list[Statement]:
        if type(node) not in self.flags:
            raise self.error(node, f"`{type(node).__name__.lower()}` belongs inside a loop")
        return self.set_local(node, self.flags[type(node)], Scalar(FALSE))

    def repetition(self, node: ast.While) -> list[Statement]:
        self.require_room(node)
        variable = Var(fresh_name("step", self.taken), MAX_SIZE)
        self.taken.add(variable.name)
        with self.inside_loop(node, variable.name):
            self.loops.append(variable)
            outer, self.before = self.before, []
            if (test := self.condition(node.test)) != TRUE:
                self.before += self.set_local(node, self.flags[ast.Break], Scalar(test))
            tests, self.before = self.before, outer
            body = (*tests, *self.iteration(node))
        if not body:
            raise self.error(node, "this loop never ends, and does nothing")
        loop = Loop(variable, body)
        self.came_from(node, [loop])
        return [loop]

    def nest(
        self,
        node: ast.For,
        ranges: list[list[Index]],
        backwards: bool,
        kind: LoopKind,
        thread: str,
        notes: Annotations,
    ) -> list[Statement]:
        """The loops of one `for`, given the arguments of each one's range."""
        targets = node.target.elts if isinstance(node.target, ast.Tuple) else [node.target]
        if len(targets) != len(ranges):
            raise self.error(
                node.target, f"this loop needs {len(ranges)} names, not {len(targets)}"
            )
        if kind is LoopKind.THREAD and thread not in THREADS:
            raise self.error(node.iter, f"{thread} is no GPU axis; write one like threadIdx.x")
        ranges = [[self.steady_bound(node, each) for each in bounds] for bounds in ranges]
        depth = len(self.loops)
        with self.inside_loop(node, getattr(targets[-1], "id", "loop") if targets else "loop"):
            for target, bounds in zip(targets, ranges, strict=True):
                self.enter_loop(target, node.iter, bounds, backwards)
            loops = self.loops
            body = tuple(self.iteration(node)) if all(v.extent for v in loops[depth:]) else ()
        for position in reversed(range(depth, len(loops) if body else 0)):
            body = (self.ended(Loop(loops[position], body, kind, thread, notes), loops[:position]),)
            self.came_from(node, body)
        return list(body)

    def ended(self, loop: Loop, outer: Sequence[Var]) -> Loop:
        """A loop whose blocks keep to its stated end."""
        stop = self._stated_ends.pop(loop.var, None)
        if stop is None or loop_stop(loop, outer) == stop:
            return loop
        guards = declarations.below(Index.of(loop.var), stop)
        return replace(loop, body=substitute_loops(loop.body, {}, tuple(guards)))

    def enter_loop(
        self, target: ast.expr, over: ast.expr, bounds: list[Index], backwards: bool
    ) -> None:
        if not isinstance(target, ast.Name):
            raise self.error(target, "a loop variable must be a plain name")
        name = target.id
        if name in self.names and name not in ("_", *RESERVED):
            raise self.error(target, f"{name} is already in use; give this loop another name")
        # The caller of an inlined function may have a loop or a buffer of the same name.
        taken = {variable.name for variable in self.loops}
        if name in RESERVED or name in self.buffer_names:
            taken |= self.taken
        name = fresh_name(name, taken)
        self.taken.add(name)
        self.open_loop(target, name, over, bounds, backwards, self.is_scheduled_text)

    @property
    def is_scheduled_text(self) -> bool:
        return holds_any(self.scope, ast.With)

    def require_room(self, node: ast.AST) -> None:
        if len(self.loops) == MAX_DEPTH:
            raise self.error(node, f"loops nest more than {MAX_DEPTH} deep")

    def open_loop(
        self,
        target: ast.Name,
        name: str,
        over: ast.expr,
        bounds: list[Index],
        backwards: bool,
        may_restate: bool = False,
    ) -> None:
        """With `may_restate`, the end of an open loop may only repeat what its blocks say."""
        self.require_room(target)
        variable, value, guards, test = declarations.loop_range(self, over, name, bounds, backwards)
        self.names[target.id] = Scalar(index_value(value), True)
        self.loops.append(variable)
        is_simple = test == TRUE and value.as_var and not any(x.terms for x in bounds[:-1])
        if may_restate and variable.extent >= LONG and is_simple and len(bounds) < 3:
            if guards == [value - variable.start, *declarations.below(value, bounds[-1])]:
                self._stated_ends[variable], guards = bounds[-1], []
        self.conditions = self.conditions.also(all_of([*map(holds, guards), test]))
