"""Steps that the search adds to a finished schedule on a CPU. Each move is one idea.

A move raises `ScheduleError` if it does not apply. Whether it pays is for the cost model to guess.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random
from typing import Any, TypeVar

from workbench.ir.program import Block, IteratorKind, Loop, LoopKind
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.options import suggested_arguments
from workbench.schedule.primitive import PRIMITIVES
from workbench.target import Target
from workbench.tuner.estimate import estimate
from workbench.tuner.named_steps import NamedStep, NodeName, Revision

T = TypeVar("T")

KIND_STEPS = {
    LoopKind.PARALLEL: "parallel",
    LoopKind.VECTORIZED: "vectorize",
    LoopKind.UNROLLED: "unroll",
}
TILE_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 4096)
JAM_SIZES = (2, 2, 3, 4, 4, 4, 6, 8)
#: The longest loop that is unrolled whole.
MAX_UNROLLED = 16
#: Steps that are never drawn by their declaration. Those of the first line are parts of the moves
#: here, and the others make no code faster on a CPU, or need an aim that a suggestion lacks.
UNDRAWN = frozenset(
    """
    split fuse reorder tile parallel vectorize unroll rfactor pack online_softmax
    add_unit_loop annotate unannotate bind blockize tensorize double_buffer set_scope set_dtype
    skew reorder_block_iter_var transform_block_layout loop_partition cache_index cache_read
    cache_write cache_inplace reindex reindex_cache_write decompose_reduction pad_einsum
    serial
    """.split()
)


class Mover:
    """Makes one move, around a block that is drawn by its share of the estimated time."""

    def __init__(self, revision: Revision, target: Target, rng: Random, keeps_kinds: bool) -> None:
        self._revision, self._target, self._rng = revision, target, rng
        self._take, self._keeps_kinds = revision.take, keeps_kinds
        costs = estimate(revision.kernel, target).blocks
        (chosen,) = rng.choices(costs, [each.cycles for each in costs])
        self._block = NodeName.of(chosen.block)
        self._lanes = chosen.lanes

    @property
    def _node(self) -> Any:
        return self._block.within(self._revision.kernel)

    @property
    def _loops(self) -> tuple[Loop, ...]:
        return site_of(self._revision.kernel, self._node).loops

    def _get(self, loop: object) -> Loop:
        return self._revision.sch.get(loop)  # type: ignore[no-any-return]

    def _any(self, options: Sequence[T]) -> T:
        if not options:
            raise ScheduleError("there is no place for this move")
        return self._rng.choice(options)

    def _size(self, loop: Loop, sizes: Sequence[int]) -> int:
        """Mostly one that leaves no tail."""
        return self._any([*sizes, *(x for x in [*sizes] * 3 if loop.extent % x == 0)])

    def _marked(self, kind: LoopKind) -> list[Loop]:
        return [loop for loop in self._loops if loop.kind is kind]

    def _is_reduced(self, loop: Loop) -> bool:
        block = self._node
        return loop.var in block.loops_of(block.iterators_of(IteratorKind.REDUCE))

    def _unmark(self, *loops: Loop) -> list[NamedStep]:
        """Take back the steps that gave loops their kinds, as most steps need plain loops."""
        marks = [
            NamedStep(KIND_STEPS[loop.kind], {"loop": NodeName.of(loop)})
            for loop in loops
            if loop.kind in KIND_STEPS
        ]

        def is_mark(step: NamedStep, mark: NamedStep) -> bool:
            if step.name != mark.name:
                return False
            (mine,), (theirs,) = step.addresses, mark.addresses
            return mine.name == theirs.name and not {*mine.blocks}.isdisjoint(theirs.blocks)

        if marks:
            steps = self._revision.steps
            self._revision.rewrite([x for x in steps if not any(is_mark(x, y) for y in marks)])
        return marks

    def _freed(self, loop: Loop, kind: LoopKind) -> Loop:
        """The loop, once no loop around the block has a kind."""
        address, marked = NodeName.of(loop), self._marked(kind)
        if marked and self._keeps_kinds:
            raise ScheduleError("the user chose that loop")
        self._unmark(*marked)
        return self._get(address.within(self._revision.kernel))

    def _split(self, loop: Loop, size: int) -> tuple[Loop, Loop]:
        """A parallel loop hands its kind to the outer part, and any other to the inner."""
        address, step = NodeName.of(loop), KIND_STEPS.get(loop.kind)
        self._unmark(loop)
        outer, inner = self._take("split", loop=address, factors=[None, size])
        if step:
            self._take(step, loop=outer if step == "parallel" else inner)
        return self._get(outer), self._get(inner)

    def _sink(self, loop: Loop, stops: Callable[[Loop], bool]) -> list[Loop]:
        """Move a loop inwards as far as is legal, by copies where the nest is imperfect."""
        loop, band = self._get(loop), []
        body = loop.body
        while len(body) == 1 and isinstance(body[0], Loop) and not stops(body[0]):
            band.append(body[0])
            body = body[0].body
        if band:
            self._take("reorder", ordered_loops=[*band, loop])
        if len(body) == 1 or all(isinstance(each, Block) or stops(each) for each in body):
            return [loop]
        sunk = []
        for copy in self._take("fission", loop=loop):
            try:
                with self._revision.sch.transaction():
                    sunk += self._sink(self._get(copy), stops)
            except ScheduleError:
                sunk.append(self._get(copy))
        return sunk

    def _band(self, loop: Loop) -> list[Loop]:
        """The perfectly nested loops around the block that hold this one."""
        loops = self._loops
        first = last = next(n for n, each in enumerate(loops) if each.id == loop.id)
        while first and len(loops[first - 1].body) == 1:
            first -= 1
        while last + 1 < len(loops) and len(loops[last].body) == 1:
            last += 1
        return list(loops[first : last + 1])

    def _tidy(self, before: set[str]) -> None:
        """Give lanes to the blocks that a move has made."""
        for name in [block.name for block in self._revision.kernel.blocks]:
            kernel = self._revision.kernel
            loops = site_of(kernel, NodeName(name, False, ()).within(kernel)).loops
            is_scalar = all(loop.kind is not LoopKind.VECTORIZED for loop in loops)
            if name not in before and is_scalar and loops and loops[-1].extent >= 4:
                with suppress(ScheduleError):
                    self._take("vectorize", loop=loops[-1])

    def tile(self) -> None:
        """Cut a loop into strips, and run the strips from further out."""
        loop = self._any([x for x in self._loops[1:] if x.extent >= 16 and x.kind != "unrolled"])
        size = self._size(loop, [size for size in TILE_SIZES if 2 * size <= loop.extent][-5:])
        outer, _ = self._split(loop, size)
        band = self._band(outer)
        if band[0].id == outer.id and len(above := site_of(self._revision.kernel, outer).loops):
            self._take("fission", loop=above[-1])
            band = self._band(self._get(outer))
        passed = band[: [each.id for each in band].index(outer.id)]
        start = self._any(range(len(passed)))
        self._take("reorder", ordered_loops=[outer, *passed[start:]])

    def reorder(self) -> None:
        """Put one loop elsewhere in its band."""
        band = [each for each in self._band(self._any(self._loops)) if each.extent > 1]
        old = self._any(range(len(band)))
        new = self._any([n for n in range(len(band)) if n != old])
        band.insert(new, band.pop(old))
        self._take("reorder", ordered_loops=band[min(old, new) : max(old, new) + 1])

    def jam(self) -> None:
        """Unroll and jam: do a few iterations of an outer loop together, in the innermost one."""
        outer = [x for x in self._loops[:-1] if x.extent > 1 and x.kind in ("serial", "parallel")]
        size = self._size(loop := self._any(outer), JAM_SIZES)
        if loop.extent > size or loop.kind is LoopKind.PARALLEL:
            loop = self._split(loop, min(size, loop.extent))[1]

        def stops(inner: Loop) -> bool:
            is_innermost = all(isinstance(each, Block) for each in inner.body)
            is_short = inner.kind is LoopKind.VECTORIZED and inner.extent <= 8 * self._lanes
            return inner.kind is LoopKind.UNROLLED or (is_short and is_innermost)

        for each in self._sink(loop, stops):
            self._take("unroll", loop=each)

    def unroll(self) -> None:
        loop = self._any(
            [x for x in self._loops if x.kind is LoopKind.SERIAL and x.extent > 1][-2:]
        )
        if loop.extent > MAX_UNROLLED:
            loop = self._split(loop, self._any((2, 4, 8)))[1]
        self._take("unroll", loop=loop)

    def lanes(self) -> None:
        """Choose the loop that takes the vector lanes, and how many registers it fills."""
        wide = [x for x in self._loops if 2 * x.extent >= self._lanes and x.kind != "unrolled"]
        loop = self._freed(self._any(wide), LoopKind.VECTORIZED)
        size = self._size(loop, [self._lanes * count for count in (1, 2, 2, 4, 4, 8)])
        is_reduced = self._is_reduced(loop)
        is_whole = not is_reduced and loop.kind is LoopKind.SERIAL and self._rng.random() < 0.4
        if loop.extent > size and not is_whole:
            loop = self._split(loop, size)[1]
        if is_reduced:
            self._factor(loop, "vectorize", -1)
        elif is_whole or self._rng.random() < 0.3:
            for each in self._sink(loop, lambda _: False):
                self._take("vectorize", loop=each)
        else:
            self._take("vectorize", loop=loop)

    def threads(self) -> None:
        """Choose the loop that the threads share."""
        loops = [x for x in self._loops[:4] if x.extent > 1 and x.kind != "unrolled"]
        loops = [x for x in loops if x.kind != "parallel" and self._target.threads > 1]
        loop = self._freed(self._any(loops), LoopKind.PARALLEL)
        if self._is_reduced(loop) or loop.kind is LoopKind.VECTORIZED:
            shares = self._target.threads * self._any((1, 1, 4))
            size = -(-loop.extent // (shares * self._lanes)) * self._lanes
            loop = self._split(loop, size if size < loop.extent else -(-loop.extent // shares))[0]
        band = self._band(loop)
        if self._is_reduced(loop):
            self._factor(loop, "parallel", 0)
            return
        if band[0].id != loop.id and self._rng.random() < 0.7:
            passed = band[: [each.id for each in band].index(loop.id)]
            self._take("reorder", ordered_loops=[loop, *passed])
        self._take("parallel", loop=loop)

    def _factor(self, loop: Loop, kind: str, axis: int) -> None:
        """Give each iteration a partial result, so that a loop of a reduction can have a kind."""
        before = {block.name for block in self._revision.kernel.blocks}
        self._block = NodeName.of(self._get(self._take("rfactor", loop=loop, factor_axis=axis)))
        factored = self._any([each for each in self._loops if each.name == loop.name])
        self._take(kind, loop=factored)
        self._tidy(before)

    def pack(self) -> None:
        """Copy one operand, so that the loops inside read it in one sweep."""
        before = {block.name for block in self._revision.kernel.blocks}
        operand = self._any(range(len({x for x in self._node.loads if x != self._node.target})))
        loop = self._any([each for each in self._loops[:-1] if each.kind != "unrolled"])
        self._take("pack", block=self._block, operand=operand, loop=loop)
        self._tidy(before)

    def declared(self) -> None:
        """Take any other step, with the arguments that its declaration suggests."""
        names = [x for x, its in PRIMITIVES.items() if its.suggest and x == its.name]
        name = self._any(sorted({*names} - UNDRAWN))
        places = [NodeName.of(each) for each in (self._node, *self._loops)]
        self._rng.shuffle(places)
        place, arguments = next(
            ((x, found) for x in places if (found := self._suggestions(name, x))), (self._block, [])
        )
        before, state = {x.name for x in self._revision.kernel.blocks}, self._revision.sch.state
        try:
            self._take(name, **self._any(arguments))
        except ScheduleError:
            # It may only have asked for plain loops.
            given = [x for y in self._any(arguments).values() for x in _listed(y)]
            self._revision.sch.restore(state)
            if not (marks := self._unmark(*(x for x in given if isinstance(x, Loop)))):
                raise
            self._take(name, **self._any(self._suggestions(name, place)))
            self._revision.attempt(marks)
        self._tidy(before)

    def _suggestions(self, name: str, place: NodeName) -> list[dict[str, Any]]:
        kernel = self._revision.kernel
        with suppress(ScheduleError):
            return list(suggested_arguments(kernel, PRIMITIVES[name], place.within(kernel)))
        return []


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


#: Each move, and how often it is drawn.
MOVES: dict[Callable[[Mover], None], float] = {
    Mover.jam: 3,
    Mover.lanes: 3,
    Mover.tile: 2,
    Mover.reorder: 1.5,
    Mover.threads: 1.5,
    Mover.unroll: 1,
    Mover.pack: 1,
    Mover.declared: 3,
}
