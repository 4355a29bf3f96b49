"""Unrolling, vector statements, and tails.

Guards become loop bounds where they can. A guard that cuts through a tile of unrolled and vector
loops is tested once, as far out as possible, to choose between a whole tile with no tests and an
edge tile. Where the edge can have only one size, it too is compiled for that constant size.
Where an open size decides it, it is compiled for each count of registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from math import gcd
from typing import NamedTuple

from workbench.ir.expr import FALSE, Call, Expr, Holds, call, holds, index_value, rebuild
from workbench.ir.guards import Guards, reduced, tidy
from workbench.ir.index import Index, Var
from workbench.ir.program import LoopKind
from workbench.ir.sizes import size_atoms
from workbench.lower.clamps import idle_guards, unclamped
from workbench.lower.facts import Facts, without_quotient
from workbench.lower.nodes import For, If, Instruction, Prefetch, Store, instructions, stores
from workbench.lower.tiles import Edge, Summaries, Summary, merged

#: Tiles are no longer given edge versions once that would pass either limit.
MAX_VERSIONS = 16
MAX_STORES = 2048
#: An edge that an open size cuts is compiled for each count of registers, up to these limits.
MAX_GRADES = 14
MAX_GRADED_STORES = 512
#: Code that a smaller share of the tiles reach is not parted again for an edge of varying size.
RARE = 1 / 32
#: A loop with edges at both ends becomes three only if an edge has no more stores than this.
MAX_REPEATED = 8

Body = tuple[Instruction, ...]


class _Context(NamedTuple):
    values: dict[Var, Index]
    facts: Facts
    #: Inside a vector loop, its variable and the lanes of one register.
    vector: tuple[Var, int] | None = None
    versions: int = 1
    is_parallel: bool = False
    #: About what share of the tiles reach this version of the code.
    share: float = 1.0

    def given(self, guards: Sequence[Index], versions: int = 1, share: float = 1.0) -> _Context:
        facts, share = self.facts.given(guards), self.share * share
        return self._replace(facts=facts, versions=self.versions * versions, share=share)


def specialise(body: Body, vector_bytes: int) -> Body:
    """Code with only serial and parallel loops, whose stores may be vectors of one register."""
    return _Specialiser(vector_bytes).body(_rewritten(body, {}, ()), _Context({}, Facts()))


def _extreme(op: str, first: Index, second: Index) -> Index:
    return call(op, index_value(first), index_value(second)).as_index()


def _limit(guard: Index, variable: Var) -> tuple[bool, Index] | None:
    """A guard as a bound of a variable: whether it is a start, and its value."""
    stride = guard.stride(variable)
    if not stride:
        return None
    rest = guard - Index.of(variable) * stride
    return (True, -(rest // stride)) if stride > 0 else (False, rest // -stride + 1)


def _guarded(guards: Guards, body: Body) -> Body:
    return (If(tuple(map(reduced, guards)), body),) if guards and body else body


class _Specialiser:
    def __init__(self, vector_bytes: int) -> None:
        self.summaries = Summaries(vector_bytes)

    def body(self, body: Sequence[Instruction], context: _Context) -> Body:
        result: list[Instruction] = []
        for each in body:
            made: Body
            if isinstance(each, For):
                made = self.loop(each, context)
            elif isinstance(each, Prefetch):
                first = {} if context.vector is None else {context.vector[0]: Index()}
                made = (each._replace(index=each.index.substitute(context.values | first)),)
            else:
                assert isinstance(each, Store)
                made = self.store(each, context)
            for new in made:
                last = result[-1] if result else None
                if isinstance(new, If) and isinstance(last, If) and new.guards == last.guards:
                    result[-1] = If(
                        new.guards, last.then + new.then, last.otherwise + new.otherwise
                    )
                else:
                    result.append(new)
        return tuple(result)

    def loop(self, loop: For, context: _Context) -> Body:
        variable = loop.var
        if loop.kind is LoopKind.PARALLEL and not context.is_parallel:
            return self.bounded(loop, context._replace(is_parallel=True))
        if loop.kind is LoopKind.UNROLLED or variable.extent == 1:
            return tuple(
                instruction
                for value in range(variable.start, variable.high + 1)
                for instruction in self.body(
                    loop.body,
                    context._replace(values={**context.values, variable: Index.of(value)}),
                )
            )
        if loop.kind is LoopKind.VECTORIZED:
            return self.vector_loop(loop, context)
        return self.bounded(loop._replace(kind=LoopKind.SERIAL), context, loop)

    def vector_loop(self, loop: For, context: _Context) -> Body:
        variable, inside, lanes = loop.var, stores(loop.body), self.summaries.lanes(loop)
        if not self.summaries.is_long(loop):
            return self.body(loop.body, context._replace(vector=(variable, lanes)))
        # Several registers at once hide the latency of an accumulation in the loops inside.
        has_loops = any(isinstance(each, For) for each in instructions(loop.body))
        step = lanes * (4 if has_loops else 2 if len(inside) < 4 else 1)
        outer = Var(f"{variable.name}.step", -(-variable.extent // step))
        inner = Var(f"{variable.name}.part", step)
        position = Index.of(outer) * step + Index.of(inner)
        is_whole = variable.extent % step == 0 or loop.stop.terms
        tail = () if is_whole else (variable.extent - 1 - position,)
        body = _rewritten(loop.body, {variable: position + variable.start}, tail)
        vector = For(inner, Index(), Index.of(step), body, LoopKind.VECTORIZED)
        count = (loop.stop - variable.start + step - 1) // step
        steps = For(outer, Index(), count, (vector,), origin=loop.origin)
        return self.loop(steps, context)

    def open_guards(self, guards: Guards, context: _Context) -> Guards | None:
        """The guards still undecided, with a vector loop around them at its most lenient."""
        result = []
        for guard in guards:
            guard = guard.substitute(context.values)
            if context.vector is not None:
                own, guard = guard.partition(lambda atom: context.vector[0] in atom.variables)  # type: ignore[index]
                guard += own.high
            guard = context.facts.simplify(guard)
            if guard.high < 0:
                return None
            if guard.low < 0:
                result.append(guard)
        return tuple(result)

    def bounded(self, loop: For, context: _Context, original: For | None = None) -> Body:
        """A real loop, shortened to the iterations that do something."""
        summary = self.summaries.inside(original or loop)
        needs = self.open_guards(summary.needs or (), context)
        if needs is None:
            return ()
        start, stop = (bound.substitute(context.values) for bound in (loop.start, loop.stop))
        variable, is_binding = loop.var, loop.is_binding
        outside, inside = [], []
        for guard in tidy(needs):
            if variable not in guard.variables:
                outside.append(guard)
            elif not is_binding and (limit := _limit(guard, variable)):
                is_start, bound = limit
                start = _extreme("max", start, bound) if is_start else start
                stop = stop if is_start else _extreme("min", stop, bound)
            else:
                inside.append(guard)
        context = context.given(needs)
        body = self.iteration(loop, summary, context)
        if not body or start.low >= stop.high:
            return ()
        made = loop._replace(start=start, stop=stop, body=_guarded(tuple(inside), body))
        return _guarded(tuple(outside), (made,) if is_binding else _peeled(made))

    def iteration(self, loop: For, summary: Summary, context: _Context) -> Body:
        """A loop's body, with versions for the edges that its variable decides."""

        def edges_of(part: Summary) -> Sequence[Edge]:
            edges = (x._replace(whole=x.whole.substitute(context.values)) for x in part.edges)
            edges = (x if context.vector is None else x.over(*context.vector) for x in edges)
            return merged(
                x for x in edges if x.depth and not x.is_cheap and loop.var in x.whole.variables
            )

        def is_apart(each: Instruction) -> bool:
            return isinstance(each, For) and not edges_of(self.summaries.of(each))

        runs = [(loop.body, summary)]
        if len(loop.body) > 1 and any(any(size_atoms(x.whole)) for x in edges_of(summary)):
            # An open edge has many versions, so the nests that it does not cut stay out of them.
            parts = (tuple(run) for _, run in groupby(loop.body, is_apart))
            runs = [(part, self.summaries.of_body(part)) for part in parts]
        return tuple(
            made
            for part, own in runs
            for made in self.versioned(edges_of(own), own.size, context, partial(self.body, part))
        )

    def versioned(
        self, edges: Sequence[Edge], size: int, context: _Context, make: Callable[[_Context], Body]
    ) -> Body:
        bounds = {edge: context.facts.bounds(edge.whole) for edge in edges}
        edges = [edge for edge, (low, high) in bounds.items() if low < 0 <= high]
        if not edges or context.versions * 2 > min(MAX_VERSIONS, MAX_STORES // size):
            return make(context)
        shares = {x: x.depth / (bounds[x][1] + x.depth) for x in edges}
        for edge in edges:
            whole = edge.whole
            period = gcd(*(factor for _, factor in whole.terms))
            short = whole.constant % period - period
            if short - period < bounds[edge][0]:
                others = [each for each in edges if each is not edge]
                then = self.versioned(others, size, context.given([whole], 2), make)
                exact = context.given([whole - short, short - whole], 2, shares[edge])
                return _branch((whole,), then, self.versioned(others, size, exact, make))
        for edge in edges:
            if self.is_graded(edge, size * context.versions):
                others = [each for each in edges if each is not edge]
                return self.graded(edge, context, partial(self.versioned, others, size, make=make))
        guards = tuple(edge.whole for edge in edges)
        if any(low > high for low, high in map(context.given(guards).facts.bounds, guards)):
            return make(context)  # They are the two sides of `!=`, and never hold together.
        if context.share < RARE:
            return make(context)
        failed = [-guards[0] - 1] if len(guards) == 1 else []
        share = min(sum(shares.values()), 1.0)
        # What is rare and runs under masks anyway gets no further versions.
        masked = context.given(failed, MAX_VERSIONS if share < RARE else 2, share)
        return _branch(guards, make(context.given(guards, 2)), make(masked))

    def is_graded(self, edge: Edge, size: int) -> bool:
        """Whether an edge that an open size cuts is worth a version for each count of registers."""
        count = edge.depth // edge.grain + 1
        is_worth = (edge.is_repeated or edge.grain > 1) and any(size_atoms(edge.whole))
        return is_worth and 1 < count <= MAX_GRADES and size * count <= MAX_GRADED_STORES

    def graded(self, edge: Edge, context: _Context, make: Callable[[_Context], Body]) -> Body:
        """The whole tile, and edge tiles of which only the last register may be partly outside."""
        room, above = edge.whole + edge.depth, edge.depth
        arms = [(edge.whole, make(context.given([edge.whole], 2)))]
        for least in reversed(range(0, edge.depth, edge.grain)):
            known = [above - 1 - room, *[room - least] * (least > 0)]
            arms.append((room - least, make(context.given(known, 2))))
            above = least
        body = arms.pop()[1]
        for guard, then in reversed(arms):
            body = _branch((guard,), then, body)
        return body

    def store(self, store: Store, context: _Context) -> Body:
        if context.vector is None:
            return self.one_store(store, context.values, context.facts, None)
        variable, lanes = context.vector
        result: list[Instruction] = []
        for offset in range(0, variable.extent, lanes):
            lane = Var(f"{variable.name}.lane", min(lanes, variable.extent - offset))
            # Guards that cut off the last lanes at a known place just make the vector shorter.
            values = {**context.values, variable: Index.of(lane) + variable.start + offset}
            count = lane.extent
            for guard in store.guards:
                guard = context.facts.simplify(guard.substitute(values), lane)
                if guard.high < 0:
                    count = 0
                elif len(guard.terms) == 1 and (limit := _limit(guard, lane)) and not limit[0]:
                    count = min(count, limit[1].constant)
            if count > 0:
                lane = lane._replace(extent=count)
                values[variable] = Index.of(lane if count > 1 else 0) + variable.start + offset
                result += self.one_store(store, values, context.facts, lane if count > 1 else None)
        return tuple(result)

    def one_store(
        self, store: Store, values: dict[Var, Index], facts: Facts, lane: Var | None
    ) -> Body:
        guards = [facts.simplify(guard.substitute(values), lane) for guard in store.guards]
        if any(guard.high < 0 for guard in guards):
            return ()

        def index(form: Index) -> Index:
            return form.substitute(values)

        def expr(value: Expr) -> Expr:
            if isinstance(value, Holds):
                return holds(facts.simplify(index(value.guard), lane))
            return (
                rebuild(value, expr, index) if isinstance(value, Call) else value.substitute(values)
            )

        condition = expr(store.condition)
        if condition == FALSE:
            return ()
        masks = tuple(guard for guard in guards if guard.low < 0 and lane in guard.variables)
        tests = tuple(guard for guard in guards if guard.low < 0 and lane not in guard.variables)
        place, value = index(store.index), expr(store.value)
        if idle_guards(store.value):
            # Later passes know a store's reads of its own element by their equal index.
            place = unclamped(index_value(place), facts, lane).as_index()
            value, condition = (unclamped(each, facts, lane) for each in (value, condition))
        first = {lane: Index()} if lane else {}
        is_led = all(facts.simplify(mask.substitute(first)).low >= 0 for mask in masks)
        made = Store(store.buffer, place, value, masks, condition, lane, is_led, store.origin)
        return _guarded(tests, (made,))


def _branch(guards: Guards, then: Body, otherwise: Body) -> Body:
    return (If(tuple(map(reduced, guards)), then, otherwise),) if then or otherwise else ()


def _peeled(loop: For) -> Body:
    """A loop that only chooses between whole and edge tiles becomes one loop for each."""
    branch = loop.body[0]
    if loop.kind is not LoopKind.SERIAL or len(loop.body) > 1 or not isinstance(branch, If):
        return (loop,)
    limits = [limit for guard in branch.guards if (limit := _limit(guard, loop.var))]
    sides = {is_start for is_start, _ in limits}
    if len(limits) < len(branch.guards) or (
        len(sides) > 1 and len(stores(branch.otherwise)) > MAX_REPEATED
    ):
        return (loop,)
    first, last = loop.start, loop.stop
    for is_start, bound in limits:
        first = _extreme("max", first, bound) if is_start else first
        last = last if is_start else _extreme("min", last, bound)
    first = _extreme("min", first, loop.stop) if True in sides else first
    last = _extreme("max", last, first) if False in sides else last
    parts = (
        loop._replace(stop=first, body=branch.otherwise * (True in sides)),
        loop._replace(start=first, stop=last, body=branch.then),
        loop._replace(start=last, body=branch.otherwise * (False in sides)),
    )
    return tuple(part for part in parts if part.body and part.start.low < part.stop.high)


def _rewritten(body: Sequence[Instruction], values: dict[Var, Index], guards: Guards) -> Body:
    """Flattened code with variables replaced, and with further guards on each store."""
    result: list[Instruction] = []
    for each in body:
        if isinstance(each, For):
            start, stop = each.start.substitute(values), each.stop.substitute(values)
            inner = _rewritten(each.body, values, guards)
            result.append(each._replace(start=start, stop=stop, body=inner))
        elif isinstance(each, Store):
            all_guards = (*(without_quotient(x.substitute(values)) for x in each.guards), *guards)
            parts = each.index.substitute(values), each.value.substitute(values)
            condition = each.condition.substitute(values)
            result.append(Store(each.buffer, *parts, all_guards, condition, origin=each.origin))
        elif isinstance(each, Prefetch):
            result.append(each._replace(index=each.index.substitute(values)))
    return tuple(result)
