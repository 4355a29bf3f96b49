"""Assignments: locals, their types and storage, and the blocks that stores become."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from workbench.builder.nests import Conditions, per_iteration
from workbench.errors import ParseError
from workbench.frontend import declarations
from workbench.frontend.captures import Definition, items_of
from workbench.frontend.expressions import RESERVED, ExpressionParser, Variable, base_name
from workbench.ir import scalars
from workbench.ir.dtypes import DType, boolean, i64
from workbench.ir.expr import (
    Buffer,
    Expr,
    Load,
    loads,
)
from workbench.ir.index import Var
from workbench.ir.origins import SourceLine
from workbench.ir.program import (
    Block,
    Statement,
    blocks_in,
    combined_operand,
)
from workbench.ir.scalars import Scalar
from workbench.ir.tree import fresh_name


@dataclass
class Findings:
    """What one reading of a function learns too late to use, and the next knows from the start."""

    #: The types of the locals that widened, by the calls and the node that first assign each.
    types: dict[Hashable, tuple[DType, bool]] = field(default_factory=dict)
    #: The names of the buffers that a called function changes for its caller.
    changed_by_calls: set[str] = field(default_factory=set)
    #: The integer arguments that turned out to be mere values, and no sizes.
    values: set[str] = field(default_factory=set)
    #: The open sizes that it names.
    sizes: dict[str, None] = field(default_factory=dict)


class _FirstAssignment(NamedTuple):
    place: Hashable
    siblings: Sequence[ast.stmt]
    value: Scalar


def holds_any(nodes: Iterable[ast.AST], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(each, kinds) for top in nodes for each in ast.walk(top))


def stored_names(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that statements assign to, or whose elements they assign to."""
    return [*chain.from_iterable(map(_stored_names, nodes))]


@lru_cache(maxsize=1 << 12)
def _stored_names(node: ast.AST) -> list[str]:
    if not isinstance(node, ast.Name | ast.Subscript):
        return stored_names(ast.iter_child_nodes(node))
    return [base_name(node)] if isinstance(node.ctx, ast.Store) and base_name(node) else []


class VariableParser(ExpressionParser):
    def __init__(
        self, definition: Definition, sizes: Mapping[str, int], findings: Findings
    ) -> None:
        super().__init__(definition.source, definition.captured, sizes)
        self.is_text = definition.is_text
        self.findings, self.open_sizes = findings, findings.sizes
        self.is_settled = True
        self.warnings: list[ParseError] = []
        self.first_assignments: dict[Variable, _FirstAssignment] = {}
        #: For each buffer, the locals set from it; and those whose source has widened since.
        self.derived: dict[str, set[str]] = defaultdict(set)
        self.outdated: set[str] = set()
        self.loops: list[Var] = []
        self.conditions = Conditions()
        #: The calls that are being inlined, outermost first.
        self.calls: tuple[ast.AST, ...] = ()
        #: What must run before the blocks of the statement that is being read.
        self.before: list[Statement] = []
        #: Whether the function being read may `return` anywhere.
        self.can_return = False
        self.taken: set[str] = {*RESERVED}
        self.buffer_names: set[str] = set()
        self.origins: dict[int, ast.AST] = {}
        #: The function being read, and the line that each block and loop stands for.
        self.listing = definition.source.listing(definition.node)
        self.lines: dict[int, SourceLine] = {}
        #: The statements being read, and those of the innermost loop.
        self.current: Sequence[ast.stmt] = ()
        self.scope: Sequence[ast.stmt] = ()
        #: Locals of this loop that only some branches have set so far.
        self.partly_set: dict[str, Variable] = {}
        self._store_counts: dict[int, Counter[str]] = {}

    @contextmanager
    def under(self, condition: Expr) -> Iterator[None]:
        outer, self.conditions = self.conditions, self.conditions.also(condition)
        yield
        self.conditions = outer

    def times_stored(self, name: str) -> int:
        """How many statements of the innermost loop assign to a name or to its elements."""
        if id(self.scope) not in self._store_counts:
            self._store_counts[id(self.scope)] = Counter(stored_names(self.scope))
        return self._store_counts[id(self.scope)][name]

    def written(self, nodes: Sequence[ast.stmt]) -> set[Buffer]:
        """The buffers now in scope that some statements store to."""
        views = [self.names.get(name) for name in {*stored_names(nodes)}]
        return {view.buffer for view in views if isinstance(view, Variable)}

    def emit(self, node: ast.AST, target: Load, value: Expr) -> list[Statement]:
        blocks = self.conditions.store(self.loops, target, value)
        self.came_from(node, blocks)
        for block in blocks_in(blocks):
            self.note_write(block)
        return blocks

    def note_write(self, block: Block) -> None:
        """Learn of each block, in the order in which they run."""

    def note_buffer(self, name: str) -> None:
        self.taken.add(name)
        self.buffer_names.add(name)

    def came_from(self, node: ast.AST, made: Iterable[Statement]) -> None:
        """Note the place of some blocks and loops, for errors and for the explorer."""
        for each in made:
            self.origins[each.id] = (*self.calls, node)[0]
            if isinstance(node, ast.expr | ast.stmt):
                self.lines[each.id] = SourceLine(self.listing, self.source.line_of(node))

    def fresh_view(self, buffer: Buffer, is_scalar: bool = False, weak: bool = False) -> Variable:
        name = fresh_name(buffer.name, self.taken)
        self.note_buffer(name)
        return Variable(*per_iteration(replace(buffer, name=name), self.loops), is_scalar, weak)

    def keep(self, name: str, node: ast.AST, value: Scalar, into: list[Statement]) -> Scalar:
        """Store a value in a new local, and give a load of that."""
        view = self.fresh_view(Buffer(name, (), value.dtype))
        into += self.set_local(node, view, value)
        return Scalar(Load(view.buffer, view.prefix), value.weak)

    def set_local(self, node: ast.AST, view: Variable, value: Scalar) -> list[Statement]:
        for load in loads(value.expr):
            self.derived[load.buffer.name].add(view.buffer.name)
            if load.buffer.name in self.outdated:
                self.outdated.add(view.buffer.name)
        element = Load(view.buffer, view.prefix)
        return self.emit(node, element, scalars.convert(value, element.dtype))

    def new_local(self, key: Hashable, name: str, value: Scalar) -> Variable:
        place = (*self.calls, key)
        dtype, weak = self.findings.types.get(place, (value.dtype, value.weak))
        view = self.fresh_view(Buffer(name, (), dtype), True, weak)
        self.first_assignments[view] = _FirstAssignment(place, self.current, value)
        return view

    def widen(self, view: Variable, value: Scalar) -> None:
        """Let a local's type hold a value: from here on, and from its start in the next reading."""
        first, old = self.first_assignments[view], Scalar(Load(view.buffer, view.prefix), view.weak)
        dtype, weak = scalars.common_type(old, value), old.weak and value.weak
        # A Python integer that the other type cannot hold, such as -1 beside a u8, stays exact.
        if not all(scalars.fits(x, dtype) for x in (value, first.value) if not loads(x.expr)):
            dtype = i64
        if (dtype, weak) == (old.dtype, old.weak):
            return
        name = view.buffer.name
        if self.outdated.isdisjoint([name, *(load.buffer.name for load in loads(value.expr))]):
            self.findings.types[first.place] = dtype, weak
            view.buffer, view.weak, self.is_settled = replace(view.buffer, dtype=dtype), weak, False
            pending = {name}
            while pending := {x for each in pending for x in self.derived.pop(each, ())} - {name}:
                self.outdated |= pending

    def declaration(self, node: ast.AnnAssign) -> list[Statement]:
        target = node.target
        if not isinstance(target, ast.Name):
            raise self.error(target, "only a plain name can be declared")
        if node.value and self.library_name(node.annotation) in ("int", "float"):
            return self.assign(target, self.value(node.value))  # A hint, which changes nothing.
        if target.id in self.names:
            raise self.error(target, f"{target.id} is already in use; choose another name")
        if node.value is not None and (dtype := self.dtype(node.annotation)):
            value = self.value(node.value)
            view = self.names[target.id] = self.fresh_view(Buffer(target.id, (), dtype), True)
            return self.set_local(node, view, value)
        buffer = declarations.buffer_type(self, target.id, node.annotation)
        if node.value is not None:
            buffer = declarations.storage_options(self, buffer, node.value)
        self.names[target.id] = self.fresh_view(buffer)
        return []

    def assignment(self, node: ast.Assign) -> list[Statement]:
        target = node.targets[0]
        if len(node.targets) == 1 and isinstance(target, ast.Name):
            return self.assign(target, self.value(node.value))
        # Python evaluates the whole right side before it assigns anything.
        right = self.anything(node.value)
        given = [self.constant(node.value, each) for each in items_of(right) or [right]]
        given = [self.keep("item", node, x, self.before) if loads(x.expr) else x for x in given]
        for target in node.targets:
            targets = target.elts if isinstance(target, ast.Tuple) else [target]
            if len(targets) != len(given):
                raise self.error(node, f"{len(given)} values for {len(targets)} targets")
            for each, value in zip(targets, given, strict=True):
                self.before += self.assign(each, value)
        return []

    def assign(self, target: ast.expr, value: Scalar) -> list[Statement]:
        if isinstance(target, ast.Subscript):
            element = self.element(target)
            return self.emit(target, element, scalars.convert(value, element.dtype))
        if not isinstance(target, ast.Name):
            raise self.error(target, "only a name or an element of a buffer can be assigned")
        name = target.id
        view = self.names.get(name) or self.partly_set.get(name)
        if not isinstance(view, Variable | None):
            kind = "a loop variable" if isinstance(view, Scalar) else "not a number"
            raise self.error(target, f"{name} is {kind} and cannot be assigned")
        if view is not None and not view.is_scalar:
            example = f"{name}[{', '.join('ijklmn'[: len(view.shape)]) or '()'}] = ..."
            raise self.error(target, f"{name} is an array; assign one element, as in {example}")
        is_small = scalars.size(value.expr) <= scalars.REPEATABLE_SIZE
        if view is None and is_small and not loads(value.expr) and self.times_stored(name) == 1:
            self.names[name] = value  # A name for an index or a constant needs no storage.
            return []
        if view in self.first_assignments and view is not None:
            is_other_type = (value.dtype, value.weak) != (view.buffer.dtype, view.weak)
            if is_other_type and self.first_assignments[view].siblings is self.current:
                view = None  # Straight-line code gives the name a value of another type.
            else:
                self.widen(view, value)
                self.check_accumulator(target, view, value)
        if view is None:
            view = self.partly_set[name] = self.new_local(target, name, value)
        self.names[name] = view
        return self.set_local(target, view, value)

    def check_accumulator(self, target: ast.Name, view: Variable, value: Scalar) -> None:
        """Warn of a sum that starts as a Python number, and takes a narrow type from its terms."""
        dtype, name, total = view.buffer.dtype, target.id, Load(view.buffer, view.prefix)
        if (
            self.first_assignments[view].value.weak
            and dtype is not boolean
            and dtype.bits < 32
            and len(self.loops) > len(view.prefix)
            and (update := combined_operand(value.expr, total))
            and update[0] in ("add", "mul")
        ):
            wide, fault = ("f32", "loses digits") if dtype.is_float else ("i64", "wraps around")
            reason = (
                f"{name} takes the type {dtype} from its terms, as in numpy, so it soon {fault}. "
                f"To widen it, start it as `{name} = {wide}(...)`"
            )
            self.warnings.append(self.error(target, reason))
