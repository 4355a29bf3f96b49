"""Loops over ranges and arrays, and the names that they carry from one iteration to the next.

A number that a loop carries is a local. An array that it only writes to needs nothing. Names that
swap their arrays have the body written out until each has its own back, so nothing is copied. Any
other name that gets a new array has a cell, into which each iteration puts its last one.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from workbench.builder.lengths import extreme, steps_between, unclamped
from workbench.errors import ArgumentError, BoundsError
from workbench.frontend.arrays.assignments import MAX_ITEMS
from workbench.frontend.arrays.branches import BranchParser, refuse_sharing
from workbench.frontend.arrays.liveness import assigned
from workbench.frontend.arrays.shapes import number_of
from workbench.frontend.arrays.values import Array, Memory
from workbench.frontend.captures import items_of
from workbench.frontend.expressions import Variable
from workbench.frontend.loops import jumps
from workbench.ir import scalars
from workbench.ir.expr import TRUE, Const, Expr, call, holds, index_value
from workbench.ir.index import Index
from workbench.ir.program import LoopKind, Statement
from workbench.ir.scalars import Scalar, TypingError


class Walk(NamedTuple):
    """What a `for` goes through."""

    count: Index  # type: ignore[assignment]
    item: Callable[[Index], Any]
    #: The arrays that it reads, and whether its items differ in kind, so that each needs its code.
    arrays: tuple[Array, ...] = ()
    is_tuple: bool = False


@dataclass
class Needs:
    """What earlier readings found out about one loop."""

    #: For each name that swaps, the name whose array it has after one iteration.
    swaps: dict[str, str] = field(default_factory=dict)
    cells: set[str] = field(default_factory=set)
    #: For a cell, the buffers that it may stand for in numpy.
    lent: dict[str, set[str]] = field(default_factory=dict)
    #: The numbers that it is the first to set, and that are read after it.
    outliving: set[str] = field(default_factory=set)
    #: Whether its first iteration is written out before it, because that one is unlike the rest.
    is_peeled: bool = False
    #: Whether it is left out: the call never runs it, and numpy would refuse its body.
    is_skipped: bool = False


@dataclass
class _Carrying:
    """A loop that is being read."""

    node: ast.For | ast.While
    needs: Needs
    can_peel: bool
    entry: dict[str, Any] = field(default_factory=dict)
    #: What the swapping names stand for after each number of iterations.
    states: list[dict[str, Any]] = field(default_factory=list)
    #: Which of those holds, if only a run can tell.
    state: Variable | None = None
    walk: Walk | None = None
    depth: int = 0


class ArrayLoops(BranchParser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.carrying: list[_Carrying] = []
        #: The loops that were written as `prange`.
        self.claimed_parallel: list[int] = []

    def walk_of(self, node: ast.expr) -> Walk:
        name = self.library_name(node.func) if isinstance(node, ast.Call) else None
        if not isinstance(node, ast.Call) or name not in (
            "range",
            "prange",
            "reversed",
            "enumerate",
            "zip",
        ):
            return self.walk_over(node, self.anything(node))
        if name in ("range", "prange"):
            *bounds, step = self.range_of(node)
            count = steps_between(bounds[0], bounds[1], step.constant)
            return Walk(count, lambda turn: number_of(bounds[0] + turn * step.constant))
        walks = [self.walk_of(x) for x in node.args[: None if name == "zip" else 1]]
        options = [*node.args[len(walks) :], *(each.value for each in node.keywords)]
        if not walks or len(options) > (name != "reversed"):
            raise TypingError(f"these arguments do not fit {name}")
        first = walks[0]
        if name == "reversed":
            return first._replace(item=lambda turn: first.item(first.count - 1 - turn))
        if name == "enumerate":
            start = self.steady_index(self.index(options[0])) if options else Index()
            return first._replace(item=lambda turn: (number_of(start + turn), first.item(turn)))
        count = first.count
        for other in walks[1:]:
            if (
                options
                and self.condition(options[0]) == TRUE
                and not self.assumed.equate(count, other.count)
            ):
                raise TypingError("the arguments of zip have different lengths")
            count = Index.of(extreme("min", count, other.count, self.facts))
        arrays, is_tuple = sum((x.arrays for x in walks), ()), any(x.is_tuple for x in walks)
        return Walk(count, lambda turn: tuple(x.item(turn) for x in walks), arrays, is_tuple)

    def walk_over(self, node: ast.expr, value: Any) -> Walk:
        if (items := items_of(value)) is not None:
            given = self.lasting(node, "item", self.typed(node, items))
            return Walk(Index.of(len(given)), lambda turn: given[turn.constant], is_tuple=True)
        x = self.lasting(node, "items", self.as_array(value))
        if not x.rank:
            raise TypingError("a loop runs over a range, an array or a tuple, not over a number")
        return Walk(unclamped(x.shape[0]), lambda turn: self.indexed(x, (number_of(turn),)), (x,))

    def range_of(self, node: ast.Call) -> list[Index]:
        given = self.indices(node.args)
        if not 1 <= len(given) <= 3 or node.keywords:
            raise TypingError("a range takes one to three arguments")
        step = self.whole(number_of(given[2]), "the step of a range") if given[2:] else 1
        if not step:
            raise TypingError("the step of a range cannot be 0")
        return [*map(self.steady_index, [Index(), *given[:2]][-2:]), Index.of(step)]

    def loop(self, node: ast.For) -> list[Statement]:
        over, needs = node.iter, self.needs_of(node)
        name = self.library_name(over.func) if isinstance(over, ast.Call) else None
        if node.orelse:
            raise self.error(node.orelse[0], "`for ... else` is not supported; use a flag")
        if name in ("grid", "ndindex", *LoopKind):
            return self.carried(_Carrying(node, needs, False), partial(super().loop, node))
        can_peel = not jumps(node.body)
        if (
            isinstance(over, ast.Call)
            and name in ("range", "prange")
            and not (needs.swaps or needs.is_peeled)
        ):
            start, stop, step = self.range_of(over)
            turns = steps_between(start, stop, step.constant)
            if can_peel and turns == Index.of(1):
                return self.turn(node, number_of(start))
            made = self.carried(
                _Carrying(node, needs, can_peel),
                lambda: self.nest(node, [[start, stop, step]], False, LoopKind.SERIAL, "", ()),
                turns,
            )
            self.claimed_parallel += [each.id for each in made if name == "prange"]
            return made
        with self.reading(over):
            walk = self.walk_of(over)
        if walk.is_tuple:
            return self.written_out(node, walk)
        if needs.is_peeled and self.always(walk.count - 1):
            self.before += self.turn(node, walk.item(Index()))
            item = walk.item
            walk = walk._replace(count=walk.count - 1, item=lambda turn: item(turn + 1))
        carrying = _Carrying(node, needs, can_peel and not needs.is_peeled, walk=walk)
        self.frames.append({"items": walk.arrays})
        made = self.carried(carrying, partial(self.walked, carrying), walk.count)
        self.frames.pop()
        return made

    def needs_of(self, node: ast.stmt) -> Needs:
        return self.findings.loops.setdefault((*self.calls, node), Needs())  # type: ignore[no-any-return]

    def turn(self, node: ast.For, item: Any) -> list[Statement]:
        """One iteration, written out."""
        for name in assigned([node.target]):
            self.names.pop(name, None)
        outer, self.before = self.before, []
        self.before += self.assign(node.target, item)
        first, self.before = self.before, outer
        return [*first, *self.body(node.body)]

    def written_out(self, node: ast.For, walk: Walk) -> list[Statement]:
        count = self.whole(number_of(walk.count), "the length of a tuple")
        if jumps(node.body) or count > MAX_ITEMS:
            raise TypingError(
                f"a loop over a tuple has at most {MAX_ITEMS} items, and no `break` or "
                "`continue`; make it an array with np.array"
            )
        return [x for n in range(count) for x in self.turn(node, walk.item(Index.of(n)))]

    def walked(self, carrying: _Carrying) -> list[Statement]:
        node, walk = carrying.node, carrying.walk
        assert isinstance(node, ast.For) and walk is not None
        first = next(x.id for x in ast.walk(node.target) if isinstance(x, ast.Name))
        is_counted = self.library_name(getattr(node.iter, "func", node.iter)) == "enumerate"
        period = len(carrying.states)
        name = f"{first}_group" if period > 1 else first if is_counted else f"{first}_index"
        loop = ast.For(self.target_for(node, name), node.iter, node.body, [])
        counted = [[(walk.count + period - 1) // period]]
        self.names.pop(name, None)
        return self.nest(ast.copy_location(loop, node), counted, False, LoopKind.SERIAL, "", ())

    def repetition(self, node: ast.While) -> list[Statement]:
        carrying = _Carrying(node, self.needs_of(node), False)
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        return self.carried(
            carrying, partial(super().repetition, node), Index.of(1) if is_endless else None
        )

    def carried(
        self, loop: _Carrying, read: Callable[[], list[Statement]], turns: Index | None = None
    ) -> list[Statement]:
        """Have `read` read a loop. It runs unless `turns` is 0 or less, where that is known."""
        node, needs = loop.node, loop.needs
        if needs.is_skipped and turns is not None and self.always(-turns):
            return []
        own = assigned([node.target] if isinstance(node, ast.For) else [])
        changed, live = assigned(node.body) | own, self.live.between[node]
        cells: dict[str, Any] = {}
        for name in sorted(changed - live):
            self.names.pop(name, None)
        for name in sorted(changed & live):
            value, target = self.names.get(name), self.target_for(node, name)
            if (
                name in needs.outliving
                and value is None
                and turns is not None
                and self.always(turns - 1)
            ):
                value = scalars.number(False)
            if isinstance(value, Scalar):
                self.names[name] = self.new_local(target, name, value)
                self.before += self.set_local(node, self.names[name], value)
            elif name in needs.cells and isinstance(value, Array):
                self.names[name] = self.cell_for(loop, name, value)
            if name in self.names:
                loop.entry[name] = self.names[name]
            if name in needs.cells or isinstance(self.names.get(name), Variable):
                cells[name] = self.names.pop(name) if name in own else self.names.get(name)
        self.prepare_swaps(loop)
        outer, self.cells, loop.depth = self.cells, cells, len(self.loops)
        self.carrying.append(loop)
        try:
            made = read()
        except (ArgumentError, BoundsError):
            here = None if turns is None else self.assumed.here(turns)
            if here is not None and here <= 0 and not needs.is_skipped:
                needs.is_skipped, self.is_settled = True, False
            raise
        self.carrying.pop()
        self.cells = outer
        self.names |= {name: loop.entry[name] for name in cells if name in loop.entry}
        self.before += made if loop.states[1:] else []
        if loop.states[1:]:
            self.end_swaps(loop)
            return []
        return made

    def cell_for(self, loop: _Carrying, name: str, value: Array) -> Array:
        is_shared = self.is_shared(value.owner, name)
        is_whole = isinstance(value.owner, Memory) and value.tensor.buffer is not None
        cell = value if is_whole and not is_shared else self.stored(value, name)
        if not is_shared and name not in loop.needs.lent and not value.doubt:
            return cell
        sources = {*loop.needs.lent.get(name, ()), *(value.doubt.sources if value.doubt else ())}
        if is_shared and isinstance(value.owner, Memory):
            sources.add(value.owner.buffer.name)

        def settle() -> None:
            if not self.peel(loop):
                refuse_sharing()

        return self.doubted(cell, sources, settle)

    def peel(self, loop: _Carrying) -> bool:
        """Have the next reading write out the first iteration, if that can be done."""
        if loop.can_peel:
            loop.needs.is_peeled, self.is_settled = True, False
        return loop.can_peel

    def prepare_swaps(self, loop: _Carrying) -> None:
        swaps = loop.needs.swaps
        loop.states = [{name: self.names.get(name) for name in swaps}]
        while swaps:
            state = {name: loop.states[-1][source] for name, source in swaps.items()}
            if all(state[name] is loop.states[0][name] for name in swaps):
                break
            loop.states.append(state)
        is_counted = loop.walk and self.assumed.here(loop.walk.count) is not None
        is_read = swaps.keys() & self.live.after[loop.node]
        if loop.states[1:] and is_read and (not is_counted or jumps(loop.node.body)):
            loop.state = self.new_local((loop.node, "swaps"), "swaps", number_of(0))
            self.before += self.set_local(loop.node, loop.state, number_of(0))

    def end_swaps(self, loop: _Carrying) -> None:
        """Give the names that swap the arrays that they have after the loop."""
        names = [name for name in loop.needs.swaps if name in self.live.after[loop.node]]
        found = {name: loop.states[0][name] for name in names}
        for count, state in enumerate(loop.states[1:] if names else [], 1):
            if loop.state:
                turns = self.now(loop.state).expr
            else:
                assert loop.walk is not None
                turns = index_value(Index.of(extreme("max", loop.walk.count, 0)) % len(loop.states))
            is_it = self.assumed.decided(call("eq", turns, number_of(count).expr))
            for name in names:
                if isinstance(is_it, Const):
                    found[name] = state[name] if is_it == TRUE else found[name]
                else:
                    self.names = {x: it for x, it in self.names.items() if x not in state}
                    found[name] = self.either(is_it, state[name], found[name])
        self.names |= {x: self.lasting((loop.node, x), x, it) for x, it in found.items()}

    def iteration(self, node: ast.For | ast.While) -> list[Statement]:
        loop, made = self.carrying[-1], list[Statement]()
        group = self.names.get(node.target.id) if loop.walk and isinstance(node, ast.For) else None  # type: ignore[attr-defined]
        for count in range(len(loop.states)):
            outer, self.before = self.before, []
            condition: Expr = TRUE
            if loop.walk and group and isinstance(loop.node, ast.For):
                turn = group.expr.as_index() * len(loop.states) + count
                condition = holds(loop.walk.count - 1 - turn)
            elif count and isinstance(node, ast.While):
                test = Scalar(self.condition(node.test))
                self.before += self.set_local(node, self.flags[ast.Break], test)
            with self.under(condition if loop.states[1:] else TRUE):
                if loop.walk and group and isinstance(loop.node, ast.For):
                    for name in assigned([loop.node.target]):
                        self.names.pop(name, None)
                    self.before += self.assign(loop.node.target, loop.walk.item(turn))
                conditions = self.conditions
                self.before += super().iteration(node)
                self.close(loop, count + 1)
                self.conditions = conditions
            made, self.before = [*made, *self.before], outer
        return made

    def jump(self, node: ast.Break | ast.Continue) -> list[Statement]:
        if type(node) in self.flags:
            self.close(self.carrying[-1], None if isinstance(node, ast.Break) else -1)
        return super().jump(node)

    def learn(self, found: set[str], name: str) -> None:
        if name not in found:
            found.add(name)
            self.is_settled = False

    def close(self, loop: _Carrying, turns: int | None) -> None:
        """End an iteration: the last of some `turns`, or by `continue` (-1) or `break` (None)."""
        node, needs = loop.node, loop.needs
        live = self.live.after[node] if turns is None else self.live.between[node]
        if turns and turns > 0:
            self.find_outliving(loop)
        ends = {name: self.names.get(name) for name in loop.entry if name in live}
        self.close_swaps(loop, turns)
        moved = {
            name: it
            for name, it in ends.items()
            if it is not None and it is not loop.entry[name] and name not in needs.swaps
        }
        for name, value in list(moved.items()):
            if not self.can_keep(loop, name, value, ends, turns):
                del moved[name]
        # All are read before any is stored to.
        cells = [self.cells[name] for name in moved]
        for position, (name, value) in enumerate(moved.items()):
            earlier = [x.owner for x in cells[: position + 1] if isinstance(x, Array)]
            if isinstance(value, Array) and value.owner in earlier[:-1]:
                moved[name] = self.stored(value, f"{name}_next")
        for name, value in moved.items():
            cell = self.cells[name]
            if isinstance(cell, Variable):
                self.widen(cell, self.now(value))
                self.before += self.set_local(node, cell, self.now(value))
            else:
                self.unclaimed = None
                self.write(replace(cell, doubt=None), self.same_shape([cell, value])[1].tensor)
        self.names |= {name: self.cells[name] for name in moved}

    def can_keep(
        self, loop: _Carrying, name: str, value: Any, ends: dict[str, Any], turns: int | None
    ) -> bool:
        """Whether the last value that an iteration gives a name has to go to a cell, and can."""
        old, needs = loop.entry[name], loop.needs
        if isinstance(old, Variable) and isinstance(value, Scalar | Variable):
            return True
        if not self.is_alike(old, value):
            if self.peel(loop):
                return False
            raise TypingError(
                f"{name} gets another shape or type in this loop; give it its last one before the "
                "loop, as with np.zeros"
            )
        if name not in self.cells:
            sources = {x: y for x in ends for y in ends if ends[x] is loop.entry[y] and x != y}
            is_swap = name in sources and {*sources} == {*sources.values()} and not needs.swaps
            if is_swap and turns == 1 and len(sources) <= 4 and self.can_swap(loop):
                needs.swaps, self.is_settled = sources, False
            elif name not in needs.swaps:
                self.learn(needs.cells, name)
            return False
        self.check(value.doubt)
        is_outer = isinstance(value.owner, Memory) and value.owner.depth <= loop.depth
        is_cell = any(isinstance(x, Array) and x.owner is value.owner for x in self.cells.values())
        twins = [x for x, it in ends.items() if isinstance(it, Array) and it.owner is value.owner]
        if (is_outer and not is_cell) or twins[1:]:
            if name not in needs.lent:
                needs.lent[name], self.is_settled = set(), False
            if isinstance(value.owner, Memory) and is_outer and not is_cell:
                self.learn(needs.lent[name], value.owner.buffer.name)
        if value.doubt and value.doubt is not old.doubt:
            for source in ("", *value.doubt.sources):
                self.learn(needs.lent.setdefault(name, set()), source)
        return value.tensor.buffer is None or value.tensor.buffer != old.tensor.buffer

    def can_swap(self, loop: _Carrying) -> bool:
        over = loop.node.iter if isinstance(loop.node, ast.For) else None
        name = self.library_name(over.func) if isinstance(over, ast.Call) else None
        return ast.Continue not in jumps(loop.node.body) and name not in (
            "grid",
            "ndindex",
            *LoopKind,
        )

    def is_alike(self, old: Any, new: Any) -> bool:
        if not isinstance(old, Array) or not isinstance(new, Array):
            return False
        if (old.rank, old.dtype) != (new.rank, new.dtype):
            return False
        gaps = (Index.of(a) - b for a, b in zip(old.shape, new.shape, strict=True))
        return all(
            not gap.variables and gap.is_affine and self.assumed.equate(gap, 0) for gap in gaps
        )

    def close_swaps(self, loop: _Carrying, turns: int | None) -> None:
        swaps = loop.needs.swaps
        if not loop.states[1:]:
            return
        found = [all(self.names.get(x) is state[x] for x in swaps) for state in loop.states]
        is_right = any(found) if turns is None else found[turns % len(found)]
        if not is_right and (turns or swaps.keys() & self.live.after[loop.node]):
            loop.needs.cells |= swaps.keys()
            loop.needs.swaps, self.is_settled = {}, False
            raise TypingError("the arrays are not swapped alike in every iteration")
        if loop.state and is_right:
            self.before += self.set_local(loop.node, loop.state, number_of(found.index(True)))

    def find_outliving(self, loop: _Carrying) -> None:
        """Note the names that the loop is the first to set, and that are read after it."""
        node = loop.node
        plain = [x for x in node.body if isinstance(x, ast.Assign)]
        if ast.Break in jumps(node.body) or ast.Continue in jumps(node.body):
            first = next(x for x in node.body if jumps([x]))
            plain = [x for x in plain if x.lineno < first.lineno]
        sure = assigned([*plain, *([node.target] if isinstance(node, ast.For) else [])])
        for name in (sure & self.live.after[node]) - loop.entry.keys():
            if isinstance(self.names.get(name), Scalar | Variable):
                self.learn(loop.needs.outliving, name)
            else:
                self.peel(loop)
