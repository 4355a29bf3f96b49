"""What the rules for attention share on CPUs and GPUs: finding it, and the stages of its pass."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from workbench.analysis.attention import Attention, attention_at, maxima_of
from workbench.analysis.formulas import NoFormulaError, as_reduction, reductions_in
from workbench.ir.expr import Call, Expr, walk
from workbench.ir.index import Var
from workbench.ir.operators import MATH
from workbench.ir.program import Kernel, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, block_of, working_kernel
from workbench.space.composition import AllOf, NestSketch
from workbench.space.prepare import is_unscheduled
from workbench.space.sketch import Rule, Sketch
from workbench.target import Target


def attentions(kernel: Kernel, target: Target) -> Iterator[Attention]:
    """The softmaxes that many queries take over the same keys, where no step has been yet."""
    for top in maxima_of(kernel) if target.online_softmax else ():
        with suppress(NoFormulaError):
            found = attention_at(kernel, top)
            nests = [kernel.body[position] for position in found.result.roots]
            if (
                all(map(is_unscheduled, nests))
                and found.query is not None
                and found.query.extent > 1
            ):
                yield found


class Pass(NamedTuple):
    """What `online_softmax` has made. The stages have the same variables for keys and for rows."""

    #: The loops down to the one over blocks of queries.
    outer: list[Handle]
    key_blocks: Handle
    key_block: Var
    key: Var
    lane: Var
    #: The names of the blocks, and of the one that stores the result.
    stages: list[str]
    last: str

    def own_loops(self, sch: Schedule, name: str) -> dict[Var, Handle]:
        """The loops that hold only a block, before any step has changed them."""
        loops = list(zip(block_of(sch, name).iterators, sch.get_loops(name), strict=True))
        return {v: loop for v, loop in loops[len(self.outer) :] if v != self.key_block}


class OnlineSketch(NestSketch):
    """Begins with `online_softmax`. It counts the work for one query and one key."""

    name = "online-softmax"

    def __init__(self, kernel: Kernel, found: Attention, target: Target) -> None:
        assert found.query is not None
        self.found, self.target = found, target
        self.blocks = tuple(x.name for x in blocks_in(kernel.body[n] for n in found.result.roots))
        self.queries, self.keys = found.query.extent, found.key.extent
        self.batch = math.prod(v.extent for v in found.rows) // self.queries
        #: The terms of a score's products, and the values that a weight multiplies.
        self.depth = _terms(found.score)
        widths = (math.prod(v.extent for v in x.axes) for x in found.sums.values() if x.axes)
        self.width = sum(widths)
        self.functions = 1 + sum(isinstance(x, Call) and x.op in MATH for x in walk(found.score))

    def live_share(self, rows: int) -> float:
        """About what share of the keys some query of a block sees."""
        query, key, grid = self.found.query, self.found.key, range(16)
        assert query is not None
        guards = [x for x in self.found.live if x.variables <= {query, key}]
        slack = {x: abs(x.stride(query) or 0) * rows // 2 for x in guards}
        points = [
            {
                query: query.start + (2 * row + 1) * self.queries // 32,
                key: key.start + (2 * column + 1) * self.keys // 32,
            }
            for row in grid
            for column in grid
        ]
        live = sum(all(x.evaluate(point) + slack[x] > 0 for x in guards) for point in points)
        return max(live, 1) / len(points)

    def begin(self, sch: Schedule, keys: int, rows: int) -> Pass:
        keys, rows = min(keys, self.keys), min(rows, self.queries)
        loop: Handle = sch.online_softmax(self.found.result.block.name, keys, rows)
        kernel = working_kernel(sch)
        site = site_of(kernel, sch.get(loop))
        *stages, last = blocks_in(site.loops[-1].body)
        lane = last.iterators[len(site.loops)]
        key = blocks_in(site.node.body)[-1].iterators[-1]
        outer = sch.get_loops(last.name)[: len(site.loops)]
        return Pass(outer, loop, site.node.var, key, lane, [x.name for x in stages], last.name)


def _terms(value: Expr) -> int:
    found = filter(None, map(as_reduction, reductions_in(value)))
    return sum(each.variable.extent * max(_terms(each.term), 1) for each in found)


def with_rest(
    firsts: Sequence[OnlineSketch], kernel: Kernel, target: Target, rule: Rule
) -> list[Sketch]:
    """Sketches of a whole kernel: each of some, and then the best of a rule for the other nests."""
    made: list[Sketch] = []
    for first in firsts:
        parts: list[tuple[str, NestSketch]] = [("attention.", first)]
        if len(first.found.result.roots) < len(kernel.body):
            sch = Schedule(kernel, verify_steps=False)
            if not attempt(sch, first.apply, sch, first.default()):
                continue
            rest = rule(working_kernel(sch), target)
            parts += [("rest.", each) for each in rest if isinstance(each, NestSketch)][:1]
        made.append(AllOf(first.name, parts))
    return made
