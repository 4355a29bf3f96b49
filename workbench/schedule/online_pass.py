"""The loops of a softmax and its sums, as one pass over blocks of keys.

for rows, in blocks:
    top, total and mixed start at -inf, 0 and 0
    for keys, in blocks that are not wholly masked:
        before = top; score; top = the greatest of itself and the scores
        shrink = exp(before - top)
        weight = exp(score - top)
        total = total * shrink + the sum of the weights; mixed likewise, with the values
    the result, from total and mixed
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from workbench.analysis.attention import Attention, WeightedSum, is_number
from workbench.analysis.bounds import overruns
from workbench.analysis.formulas import as_reduction, free_variables
from workbench.ir.dtypes import DType
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    all_of,
    argument_conditions,
    call,
    cast,
    const,
    holds,
    map_loads,
    replaced,
    select,
    split_condition,
)
from workbench.ir.guards import Guards, essential, proves, tidy, within
from workbench.ir.index import LONG, Index, Var
from workbench.ir.program import Block, Kernel, Loop, Statement, blocks_in
from workbench.ir.projection import project
from workbench.ir.tree import FreshNames, nest, site_of
from workbench.schedule.errors import ScheduleError


class OnlinePass:
    """Makes the nest for some `Attention`. Each stage has its own loop over a block's rows.

    `in_tiles` has all rows of a block compute the products of a key that any of them sees, and then
    masks the scores. Tests inside a register tile would cost more than they save.
    """

    def __init__(
        self, kernel: Kernel, found: Attention, top: Block, keys: int, rows: int, in_tiles: bool
    ) -> None:
        self.found, result = found, found.result
        others = blocks_in(x for n, x in enumerate(kernel.body) if n not in result.roots)
        buffers = [*kernel.params, *(x for block in others for x in (block.buffer, *block.reads))]
        self.names = FreshNames({*kernel.sizes, *(each.name for each in buffers)})
        self.names.taken.update(each.name for each in (result.block, *others))
        self.names.taken.update(v.name for x in others for v in site_of(kernel, x).variables)
        self.loop_names = FreshNames({*kernel.sizes, *(each.name for each in buffers)})
        #: For each variable of the formula, its value over the new loops.
        self.values: dict[Var, Index] = {}

        self.outer = [self.loop_for(v) for v in found.rows if v != found.query]
        self.lanes: list[Var] = []
        limits = [x for x in result.guards if x.variables <= {*found.rows}]
        if found.query is not None and rows > 1:
            blocks, lane = self.split(found.query, found.query.name[1:], rows)
            self.outer.append(blocks)
            self.lanes.append(lane)
        elif found.query is not None:
            self.outer.append(self.loop_for(found.query))
        self.inner = [self.loop_for(v) for v in result.loops if v not in found.rows]
        reducing = [v for v in site_of(kernel, top).variables if v.extent > 1][-1]
        self.key_block, self.key = self.split(found.key, reducing.name, keys)

        #: What holds of a row, of a key in it, and of a block of keys that has such a key.
        self.row_guards = self.guards(limits, filter(None, [found.query]))
        live = self.guards(found.live, [found.key])
        #: The tests that part the rows of a block, as a causal mask does on the diagonal.
        self.diagonal = tuple(x for x in live if x.variables.intersection(self.lanes) and in_tiles)
        seen = project([*live, *self.row_guards], lambda x: x.variables.isdisjoint(self.lanes))
        relaxed = (x for x in seen if self.key in x.variables and abs(x.constant) < LONG)
        self.key_guards = tidy([*(x for x in live if x not in self.diagonal), *relaxed])
        local = {self.key, *self.lanes}
        parts = (x.partition(lambda atom: bool(atom.variables & local)) for x in live)
        self.block_guards = tidy(rest + own.high for own, rest in parts)
        #: The temporary for each stand-in of the formula, and for each reduction with its domain.
        self.held: dict[Load, Load] = {}
        self.computed: dict[tuple[Expr, Guards], Load] = {}
        self.sums: list[tuple[Load, WeightedSum]] = []
        self.block_names = FreshNames({result.block.name, *(each.name for each in others)})

    def new_loop(self, name: str, extent: int, start: int = 0) -> Var:
        variable = Var(self.loop_names.take(name), extent, start)
        self.names.taken.add(variable.name)
        return variable

    def loop_for(self, variable: Var, name: str = "") -> Var:
        if variable not in self.values:
            name = name or variable.name[1:]
            self.values[variable] = Index.of(self.new_loop(name, variable.extent, variable.start))
        (loop,) = self.values[variable].variables
        return loop

    def split(self, variable: Var, name: str, size: int) -> tuple[Var, Var]:
        size = min(size, variable.extent)
        outer = self.new_loop(f"{name}_0", -(-variable.extent // size))
        inner = self.new_loop(f"{name}_1", size)
        self.values[variable] = Index.of(outer) * size + Index.of(inner) + variable.start
        return outer, inner

    def guards(self, given: Iterable[Index], split: Iterable[Var] = ()) -> Guards:
        """Guards over the new loops. An open length ends its loop before the greatest does."""
        ends = (x for v in split if v.extent < LONG for x in within(self.values[v], v))
        return tidy([*(guard.substitute(self.values) for guard in given), *ends])

    def scratch(self, name: str, dtype: DType, axes: Sequence[Var] = ()) -> Load:
        """An element of a new temporary, whose last axis is the row."""
        return self.exactly(name, dtype, [*axes, *self.lanes])

    def exactly(self, name: str, dtype: DType, axes: Sequence[Var]) -> Load:
        buffer = Buffer(self.names.take(name), tuple(v.extent for v in axes), dtype)
        self.loop_names.taken.add(buffer.name)
        return Load(buffer, tuple(Index.of(v) - v.start for v in axes))

    def stage(
        self,
        around: Sequence[Var],
        target: Load,
        value: Expr,
        guards: Iterable[Index],
        *,
        over: Var | None = None,
        condition: Expr = TRUE,
        init: Expr | None = None,
        name: str = "",
    ) -> tuple[Statement, ...]:
        """A nest that stores to each element of a target, and reduces `over` a further loop."""
        order = [*self.lanes, *self.inner] if name else _axes(target)
        loops = [*(v for v in order if v not in around), *filter(None, [over])]
        guards = tidy(guards)
        late = [x for x in guards if init is not None and over in x.variables]
        iterators = (*around, *loops)
        block = Block(
            name or self.block_names.take(target.buffer.name),
            iterators,
            tuple(map(Index.of, iterators)),
            target.buffer,
            target.indices,
            value,
            domain=tuple(x for x in guards if x not in late),
            condition=all_of([*map(holds, late), condition]),
            init=init,
            reduced=() if init is None or over is None else (over,),
        )
        return nest(loops, [block])

    def stored(
        self,
        value: Expr,
        around: Sequence[Var],
        guards: Guards,
        body: list[Statement],
        when: Expr = TRUE,
    ) -> Expr:
        """An expression whose reductions are read from temporaries, which `body` now fills."""
        if not isinstance(value, Call):
            return value
        if (found := as_reduction(value)) is None:
            args = []
            for arg, condition in zip(value.args, argument_conditions(value), strict=True):
                more, rest = split_condition(self.stored(condition, around, guards, body, when))
                inside, test = tidy([*guards, *more]), call("and", when, rest)
                args.append(self.stored(arg, around, inside, body, test))
            return replace(value, args=tuple(args))
        for (other, known), load in self.computed.items():
            if other == value and {*known} <= {*guards}:
                return load

        found = found.over(self.new_loop("k", found.variable.extent, found.variable.start))
        axes = sorted(free_variables(value) - {*around}, key=lambda v: (v in self.lanes, v))
        kept = {*around, *axes}
        domain = tidy(
            [
                *(x for x in guards if x.variables <= kept),
                *project([x for x in guards if x.variables - kept], lambda x: x.variables <= kept),
            ]
        )
        condition = self.stored(found.condition, around, domain, body, when)
        more, rest = split_condition(condition)
        start = self.stored(found.start, around, domain, body, when)
        term = self.stored(
            found.term, around, tidy([*domain, *more]), body, call("and", when, rest)
        )
        target = self.exactly("dot" if found.combiner == "add" else "found", value.dtype, axes)
        update = call(found.combiner, target, term)
        (made,) = self.stage(
            around, target, update, domain, over=found.variable, condition=condition, init=start
        )
        # Computing it for every key keeps tests of data out of the innermost loop.
        if when != TRUE and overruns(block := blocks_in([made])[0]):
            reason = f"whether {block.name} reads inside its buffers depends on a test of data"
            raise ScheduleError(reason, is_certain=False)
        body.append(made)
        self.computed[value, domain] = target
        return target

    def formula(self, value: Expr) -> Expr:
        """A part of the formula, over the new loops and temporaries."""
        return map_loads(value.substitute(self.values), self.temporary_for)

    def temporary_for(self, load: Load) -> Load:
        for stand_in, held in self.held.items():
            if stand_in.buffer == load.buffer:
                pairs = zip(load.indices, _axes(held), strict=False)
                own = [index - axis.start for index, axis in pairs]
                return Load(held.buffer, (*own, *held.indices[len(own) :]))
        return load

    def made(self) -> tuple[tuple[Statement, ...], Loop]:
        """The whole nest, and its loop over the blocks of keys."""
        found, outer, rows = self.found, self.outer, self.row_guards
        body: list[Statement] = []
        top = self.held[found.top] = self.scratch("top", found.top.dtype)
        body += self.stage(
            outer, top, self.stored(self.formula(found.floor), outer, rows, body), rows
        )
        for stand_in, each in sorted(found.sums.items(), key=lambda pair: len(pair[1].axes)):
            axes = [
                self.loop_for(axis, "" if axis in found.result.loops else "d") for axis in each.axes
            ]
            name = "total" if each.term.variables.isdisjoint([found.key]) else "mixed"
            total = self.held[stand_in] = self.scratch(name, stand_in.dtype, axes)
            self.sums.append((total, each))
            own = self.guards(each.guards)
            body += self.stage(outer, total, const(0, total.dtype), [*rows, *own])
        before = dict(self.computed)
        loop = Loop(self.key_block, self.one_block(top))
        body.append(loop)
        self.computed = before

        result = found.result
        self.values = {v: self.values[v] for v in result.loops}
        guards = tidy([*rows, *self.guards(result.guards)])
        value = self.stored(self.formula(result.value), outer, guards, body)
        target = result.target.substitute(self.values)
        assert isinstance(target, Load)
        body += self.stage(outer, target, value, guards, name=result.block.name)
        return nest(outer, body), loop

    def one_block(self, top: Load) -> tuple[Statement, ...]:
        found, around, dtype = self.found, [*self.outer, self.key_block], top.dtype
        rows = tidy([*self.row_guards, *self.block_guards])
        keys = essential(tidy([*rows, *self.key_guards]))
        body: list[Statement] = []

        def defined(name: str, value: Expr, axes: Sequence[Var] = ()) -> Load:
            target = self.scratch(name, dtype, axes)
            body.extend(self.stage(around, target, value, keys if axes else rows))
            return target

        lowest = const(-math.inf, dtype)
        before = defined("before", top)
        score = self.stored(self.formula(found.score), around, keys, body)
        score = select(all_of(map(holds, self.diagonal)), score, lowest)
        if score not in self.computed.values():
            score = defined("score", score, [self.key])
        body += self.stage(around, top, call("max", top, score), keys, over=self.key)
        shift = top
        if not isinstance(found.floor, Const) or is_number(found.floor, -math.inf):
            # Until a row has met a key that counts, -inf less -inf would make it NaN for good.
            shift = defined("shift", select(call("eq", top, lowest), const(0, dtype), top))

        def decayed(value: Expr) -> Expr:
            return replaced(found.decay, found.gap, call("sub", value, shift))

        shrink = defined("shrink", decayed(before))

        def scale_down(total: Load, each: WeightedSum) -> None:
            scaled = call("mul", total, cast(shrink, total.dtype))
            body.extend(self.stage(around, total, scaled, [*rows, *self.guards(each.guards)]))

        # Stages with the same outer loop stand together, where they can be merged.
        for total, each in self.sums:
            if not each.axes:
                scale_down(total, each)
        self.held[found.weight] = defined("weight", decayed(score), [self.key])
        for total, each in self.sums:
            own = self.guards(each.guards)
            guards, tests = split_condition(each.tested.substitute(self.values))
            when = TRUE if tests == TRUE else call("ne", score, lowest)
            seen = all_of(holds(x) for x in guards if self.diagonal and not proves(keys, x))
            term = self.stored(self.formula(each.term), around, tidy([*keys, *own]), body, when)
            # 0 times a value that the loops never read could be NaN.
            term = select(seen, term, const(0, term.dtype))
            added = call("add", total, term)
            if each.axes:
                scale_down(total, each)
            body += self.stage(around, total, added, [*keys, *own], over=self.key, condition=when)
        return tuple(body)


def _axes(element: Load) -> list[Var]:
    return [variable for index in element.indices for variable in index.variables]
