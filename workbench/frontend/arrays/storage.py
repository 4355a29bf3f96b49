"""Which arrays get a buffer, and the loops that store to one.

An expression is a `Tensor`, so its operators fuse. A reading also leaves a named array as its
expression, and notes in the findings if that turns out to be wrong, because something that it
reads changes, or wasteful. The next reading then stores it.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Any

from workbench.builder.lengths import Length, Shape
from workbench.builder.nests import Conditions, NestBuilder
from workbench.builder.tensors import Position, Tensor, as_tensor
from workbench.frontend.arrays.assumptions import Assumptions
from workbench.frontend.arrays.overlap import overlapping, scatters
from workbench.frontend.arrays.values import Array, Deferred, Doubt, Memory, Selection
from workbench.frontend.calls import KernelParser
from workbench.frontend.captures import Definition
from workbench.frontend.inspection import bound_names
from workbench.frontend.variables import Findings
from workbench.ir import scalars
from workbench.ir.dtypes import DType, i64
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    call,
    cast,
    const,
    guarded_loads,
    loads,
)
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.plain import only_block, without_init
from workbench.ir.program import Block, Statement, blocks_in, statements
from workbench.ir.scalars import Scalar, TypingError
from workbench.ir.tree import map_blocks


@dataclass
class ArrayFindings(Findings):
    #: The places whose value has to be stored there.
    stored: set[Hashable] = field(default_factory=set)
    #: The sizes that follow from others.
    solved: dict[str, Index] = field(default_factory=dict)
    #: What each loop was found to need.
    loops: dict[Hashable, Any] = field(default_factory=dict)
    #: Nodes for the assignments that the source only implies. Findings are filed under them.
    targets: dict[Hashable, ast.Name] = field(default_factory=dict)


class _Nests(NestBuilder):
    """Gives its loops letters that the user's function has no use for."""

    avoided: frozenset[str] = frozenset()

    def _open(
        self,
        outer: Sequence[Var],
        where: Conditions,
        lengths: Mapping[str, Length],
        at_least: int = 0,
    ) -> tuple[list[Var], list[Index], Conditions]:
        used, named = {*self.avoided, *(each.name for each in outer)}, {}
        for wanted, length in lengths.items():
            letters = chain("ijlmnpqrs", (f"i{n}" for n in count(1)))
            spare = (x for x in letters if x not in lengths)
            name = next(
                x for x in chain([wanted], spare) if not (x in used or x in self.names.taken)
            )
            used.add(name)
            named[name] = length
        return super()._open(outer, where, named, at_least)


def reads_memory(value: Expr) -> bool:
    """Whether a store could change it. None changes an argument that is a number."""
    return any(not load.buffer.is_scalar for load in loads(value))


def _is_cheaper_than_a_load(value: Expr) -> bool:
    """A constant or an index, or a sum or product of a row and a column, which stay in cache."""
    if not isinstance(value, Call):
        return not loads(value)
    return value.op in ("add", "sub", "mul") and all(
        isinstance(each, Load) and each.variables < value.variables for each in value.args
    )


class StorageParser(KernelParser):
    findings: ArrayFindings

    def __init__(self, definition: Definition, *arguments: Any) -> None:
        super().__init__(definition, *arguments)
        self.function = definition.node
        self.assumed = Assumptions(self.findings.solved)
        #: The statement being read, and what to call the array that its current part makes.
        self.place: ast.stmt = definition.node
        self.wanted = ""
        self._builder = _Nests()
        self._avoided = frozenset(bound_names(definition.node))
        #: The count of stores so far, and what it was after each one to a buffer.
        self.clock = 0
        self._written_at = defaultdict[str, list[int]](list)
        #: The number of loops around the last store.
        self.last_depth = 0
        #: The result of the last reduction, while no name and no other value refers to it.
        self.unclaimed: Tensor | None = None
        self._final: set[Expr] = set()
        #: Whether a deferred array's value is only being looked at.
        self._is_asking = False
        #: The temporaries that start with no value.
        self.unfilled: dict[str, Hashable] = {}

    @property
    def facts(self) -> Guards:
        return self.conditions.guards

    def always(self, guard: Index) -> bool:
        return self.assumed.always(guard, self.facts)

    def note_write(self, block: Block) -> None:
        super().note_write(block)
        self.clock, self.last_depth = self.clock + 1, len(block.iterators)
        self._written_at[block.buffer.name].append(self.clock)

    def times_written(self, since: int, names: Iterable[str]) -> list[int]:
        """When some buffers were written after a time: the last two times of each."""
        return [x for name in {*names} for x in self._written_at[name][-2:] if x > since]

    def keep(self, name: str, node: ast.AST, value: Scalar, into: list[Statement]) -> Scalar:
        kept = super().keep(name, node, value, into)
        self._final.add(kept.expr)
        return kept

    def only_number(self, x: Array) -> Scalar:
        """That of a new array with no axes. If it has a buffer, nothing stores to that again."""
        found = x.tensor.scalar()
        self._final.update([found.expr] if x.tensor.buffer else [])
        return found

    def is_final(self, value: Scalar) -> bool:
        """Whether a number is as cheap as a local, and no store can change it."""
        is_argument = isinstance(value.expr, Load) and value.expr.buffer.is_scalar
        return is_argument or value.expr in self._final

    def must_store(self, key: Hashable) -> None:
        if key not in self.findings.stored:
            self.findings.stored.add(key)
            self.is_settled = False

    @contextmanager
    def nests(self) -> Iterator[NestBuilder]:
        """A builder for this place. Its loops run before the blocks of the current statement."""
        known = set(self.taken)
        self._builder = builder = _Nests(self.loops, self.conditions, self.taken)
        builder.avoided = self._avoided
        yield builder
        for name in self.taken - known:
            self.note_buffer(name)
        for block in blocks_in(builder.body):
            self.note_write(block)
        self.came_from(self.place, statements(builder.body))
        self.before += builder.body

    def sample(self, x: Array) -> Expr:
        return self._builder.sample(x.tensor)

    def name_for(self, x: Array | None, word: str) -> str:
        """The user's variable if the result goes straight into one, else such as `x_sum`."""
        return self.wanted or (f"{x.name}_{word}" if x and x.name else word)

    def allocated(self, name: str, shape: Shape, dtype: DType) -> Array:
        with self.nests() as nests:
            return self.owning(Array(nests.temporary(name, shape, dtype), name=name))

    def owning(self, x: Array) -> Array:
        assert x.tensor.buffer is not None
        return replace(x, owner=Memory(x.tensor.buffer, len(self.loops)))

    def stored(self, x: Array, name: str) -> Array:
        """The value of `x` in a buffer of its own."""
        made = self.allocated(name, x.shape, x.dtype)
        with self.nests() as nests:
            nests.fill(made.tensor, replace(x.tensor, walk=None))
        return replace(made, layout=x.copy().layout)

    def cheap(self, x: Array) -> Array:
        """`x` in a form fit to read many times."""
        one = self.sample(x)
        one = one.args[0] if isinstance(one, Call) and one.op == "cast" else one
        if not isinstance(one, Call) or not loads(one):
            return x
        if isinstance(x.owner, Deferred):
            self.must_store(x.owner.key)
            return x
        return self.stored(x, f"{x.name or 'array'}_term")

    def once(self, value: Any) -> Any:
        """An operand of an array's. A number that takes work is then not made for each element."""
        is_work = isinstance(value, Scalar) and isinstance(value.expr, Call)
        if is_work and reads_memory(value.expr) and not self.is_final(value):
            if len(loads(value.expr)) > 1 or not any(x.variables for x in loads(value.expr)):
                return self.keep("number", self.place, value, self.before)
        return value

    def lasting(self, key: Hashable, name: str, value: Any) -> Any:
        """A value that stays what it is now, whatever is stored later."""
        if type(value) is tuple:
            return tuple(self.lasting((key, n), name, x) for n, x in enumerate(value))
        if isinstance(value, Selection):
            return Selection(
                self.lasting(key, name, value.values),
                self.lasting((key, "mask"), f"{name}_mask", value.mask),
                value.axes,
            )
        if isinstance(value, Scalar) and reads_memory(value.expr) and not self.is_final(value):
            return self.keep(name, self.place, value, self.before)
        if not isinstance(value, Array) or value.owner:
            return value
        self.unclaimed = None
        if value.tensor.buffer:
            return replace(self.owning(value), name=name)
        key = (*self.calls, key)
        if key in self.findings.stored:
            return replace(self.stored(value, name), doubt=value.doubt)
        return self._deferred(Deferred(key), replace(value, name=name))

    def _deferred(self, owner: Deferred, x: Array) -> Array:
        born, depth = self.clock, len(self.loops)

        def at(position: Position) -> Expr:
            if self._is_asking:
                return stand_in if owner.key in self.findings.stored else x.tensor.at(position)
            # If this one has to be stored, the arrays that it is made of need not be.
            self._is_asking = True
            value, self._is_asking = x.tensor.at(position), False
            if not self._builder.is_sampling:
                owner.uses.add((self.calls, self.place, *position))
            is_repeated = len(owner.uses) > 1 or len(self.loops) > depth
            if (
                scalars.size(value) > scalars.REPEATABLE_SIZE
                or (is_repeated and not _is_cheaper_than_a_load(value))
                or self.times_written(born, (load.buffer.name for load in loads(value)))
            ):
                self.must_store(owner.key)
            # The next reading stores it, so this one need not carry a value that may double.
            return stand_in if owner.key in self.findings.stored else x.tensor.at(position)

        stand_in = Load(Buffer(x.name, (), x.dtype), ())
        return replace(x, tensor=Tensor(x.shape, x.dtype, at), owner=owner)

    def doubted(self, x: Array, sources: Iterable[str], settle: Callable[[], None]) -> Array:
        """`x`, of which numpy may have made another name for the buffers `sources`."""
        earlier = x.doubt.sources if x.doubt else ()
        doubt = Doubt(frozenset([*sources, *earlier]), self.clock, settle)

        def at(position: Position) -> Expr:
            self.check(doubt)
            return x.tensor.at(position)

        return replace(x, tensor=replace(x.tensor, at=at), doubt=doubt)

    def check(self, doubt: Doubt | None) -> None:
        if doubt and self.times_written(doubt.since, doubt.sources):
            doubt.settle()

    def _is_writable(self, target: Array) -> bool:
        if target.doubt:
            target.doubt.settle()
        if isinstance(target.owner, Deferred):
            self.must_store(target.owner.key)
        elif target.owner is None:
            raise TypingError("this stores to a copy, which is then lost; give the array a name")
        return isinstance(target.owner, Memory)

    def write(self, target: Array, value: Tensor) -> None:
        """Store `value` as if it were all computed first. It has the shape of the target."""
        if not self._is_writable(target) or self.reduced_into(target, value):
            return
        with self.nests() as nests:
            nests.fill(target.tensor, replace(value, walk=None))
            block = blocks_in(nests.body)[0] if nests.body else None
            if block is None:
                return
            depth = len(self.loops)
            clashes = overlapping(block, depth, block.loads, self.assumed.guards)
            if not clashes:
                return
            made = nests.body.pop()
            if copies := self._copied_operands(nests, block, target, clashes):
                nests.body += map_blocks([made], lambda _: block.map_loads(copies))
                return
            name = block.buffer.name
            whole = nests.store(f"{name}_new", replace(value, walk=None, buffer=None))
            nests.fill(target.tensor, replace(whole, walk=None))

    def _copied_operands(
        self, nests: NestBuilder, block: Block, target: Array, clashes: list[Load]
    ) -> Callable[[Load], Expr] | None:
        """Copy some loads beforehand, if each is smaller than the result: a row, or a number."""
        loops = dict(zip(block.iterators[len(self.loops) :], target.shape, strict=True))
        sure = {load for load, when in guarded_loads(block.value) if when == TRUE}
        if scatters(block, len(self.loops)) or not all(
            load in sure and len(loads(load)) == 1 and not load.variables >= loops.keys()
            for load in clashes
        ):
            return None

        def copy(load: Load) -> Expr:
            own = [each for each in loops if each in load.variables]
            part = Tensor(
                tuple(loops[each] for each in own),
                load.dtype,
                lambda position: load.substitute(dict(zip(own, position, strict=True))),
            )
            return nests.store(f"{load.buffer.name}_old", part).at([*map(Index.of, own)])

        copies = {load: copy(load) for load in clashes}
        return lambda load: copies.get(load, load)

    def reduced_into(self, target: Array, value: Tensor, op: str = "") -> bool:
        """Have the reduction that just made `value` work on the target, and so need no buffer.

        With `op`, its terms are added to the target, or taken from it.
        """
        block = only_block(self.before[-1])[1] if self.before else None
        if block is None or block.init is None or not block.accumulation:
            return False
        depth, (combiner, term) = len(self.loops), block.accumulation
        position = [*map(Index.of, block.iterators[depth : depth + value.rank])]
        if (
            self.unclaimed is None
            or block.buffer != self.unclaimed.buffer
            or value.shape != self.unclaimed.shape
            or not isinstance(target.owner, Memory)
            or (value.shape, value.dtype) != (target.shape, target.dtype)
            or len(position) != value.rank
            or value.at(position) != block.target
            or (op and (combiner != "add" or target.doubt))
        ):
            return False
        element = target.tensor.at(position)
        assert isinstance(element, Load)
        moved = block.map_accesses(lambda x: element if x == block.target else x)
        if op:
            moved = replace(without_init(moved), value=call(op, element, term))
        reads = [*loads(term), *loads(block.condition)]
        if scatters(moved, depth) or overlapping(moved, depth, reads, self.assumed.guards, True):
            return False
        self.before[-1:] = map_blocks(self.before[-1:], lambda _: moved)
        self.note_write(moved)
        return True

    def require(self, condition: Expr, name: str) -> None:
        """Stop a run in which a condition fails. The error has the name."""
        place = call("checked", cast(call("not", condition), i64), const(1, i64))
        self.keep(name, self.place, Scalar(place), self.before)

    def as_array(self, value: Any) -> Array:
        if isinstance(value, Scalar):
            return Array(as_tensor(value))
        if isinstance(value, Selection):
            raise TypingError(
                "the length of a selection by a mask depends on the data; reduce it, assign to "
                "it, or keep the shape with np.where"
            )
        if type(value) is tuple and value:
            return self.literal(value)
        if not isinstance(value, Array):
            raise TypingError(self.no_array(value))
        return value

    def literal(self, items: tuple[Any, ...]) -> Array:
        raise NotImplementedError

    def no_array(self, value: Any) -> str:
        raise NotImplementedError
