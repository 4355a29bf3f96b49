"""What some nests leave in an element, as one expression over their inputs.

Locals, scratch arrays, updates in place and branches all vanish from it, so that a pattern can be
looked for in what the nests compute, however they are written. A reduction is a `Call` of its own
kind, which only this module's functions make and take apart. No kernel may hold one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count, product
from typing import NamedTuple

from workbench.analysis.accesses import Role, loop_values, uses, without_unit_loops, writers
from workbench.analysis.dependences import decided_loops
from workbench.analysis.lifetimes import home
from workbench.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Call,
    Const,
    Expr,
    Holds,
    Load,
    all_of,
    call,
    cast,
    conjuncts,
    holds,
    index_value,
    map_loads,
    rebuild,
    replaced,
    select,
    split_condition,
    walk,
)
from workbench.ir.guards import Guards, equal, proves, tidy, within
from workbench.ir.index import Index, Var
from workbench.ir.node import per_node
from workbench.ir.plain import has_separate_reduction
from workbench.ir.program import Block, Kernel
from workbench.ir.solve import invert
from workbench.ir.tree import Site, site_of

#: A formula follows at most this many stores. Each use of a value counts again.
MAX_STORES = 600
_REDUCE = "reduce "

Point = Mapping[Var, Index]


class NoFormulaError(Exception):
    """Nests that do something else than was looked for. It has the cause, and the blocks."""

    def __init__(self, reason: str, *blocks: Block, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.blocks, self.hint = reason, blocks, hint


class Reduction(NamedTuple):
    """`start`, combined with `term` at each value of `variable` where `condition` holds."""

    combiner: str
    variable: Var
    condition: Expr
    start: Expr
    term: Expr

    def over(self, variable: Var) -> Reduction:
        """The same in terms of another variable, whose range holds that of its own."""
        value = {self.variable: Index.of(variable)}
        inside = all_of(map(holds, within(Index.of(variable), self.variable)))
        condition = call("and", inside, self.condition.substitute(value))
        return Reduction(
            self.combiner, variable, condition, self.start, self.term.substitute(value)
        )

    def as_expr(self) -> Expr:
        # The variable is named by the depth of what it encloses, so equal sums are equal nodes.
        depth = 1 + max(map(_depth, (self.condition, self.start, self.term)))
        own, dtype = self.over(self.variable._replace(name=f"#{depth}")), self.start.dtype
        marks = cast(index_value(Index.of(own.variable)), dtype), cast(own.condition, dtype)
        return Call(_REDUCE + self.combiner, (*marks, own.start, own.term), dtype)


def as_reduction(value: Expr) -> Reduction | None:
    if not (isinstance(value, Call) and value.op.startswith(_REDUCE)):
        return None
    mark, test, start, term = value.args
    (variable,) = mark.variables
    if isinstance(test, Const):
        condition: Expr = TRUE if test.value else FALSE
    else:
        condition = test.args[0] if isinstance(test, Call) else test
    return Reduction(value.op.removeprefix(_REDUCE), variable, condition, start, term)


def reductions_in(value: Expr) -> list[Expr]:
    """The distinct reductions in an expression, outermost first."""
    return list(dict.fromkeys(part for part in walk(value) if as_reduction(part)))


@per_node
def _depth(value: Expr) -> int:
    if not isinstance(value, Call):
        return 0
    found = as_reduction(value)
    return int(found.variable.name[1:]) if found else max(map(_depth, value.args))


@per_node
def free_variables(value: Expr) -> frozenset[Var]:
    if not isinstance(value, Call):
        return value.variables
    found = as_reduction(value)
    every = frozenset().union(*map(free_variables, value.args))
    return every - {found.variable} if found else every


def given(value: Expr, facts: Guards) -> Expr:
    """An expression without the affine tests that some guards decide."""
    if isinstance(value, Holds):
        is_false = proves(facts, -value.guard - 1)
        return TRUE if proves(facts, value.guard) else FALSE if is_false else value
    return rebuild(value, lambda part: given(part, facts), lambda index: index)


def _assuming(value: Expr, condition: Expr) -> Expr:
    for test in conjuncts(split_condition(condition)[1]):
        value = replaced(value, test, TRUE)
    return value


def _chosen(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`select`, without an inner test that the outer one has decided, as in `if` and `else`."""
    while isinstance(otherwise, Call) and otherwise.op == "select":
        if call("not", condition) not in conjuncts(otherwise.args[0]):
            break
        rest = (x for x in conjuncts(otherwise.args[0]) if x != call("not", condition))
        otherwise = select(all_of(rest), *otherwise.args[1:])
    return select(condition, then, otherwise)


class Formulas:
    """Follows reads of the buffers `inside` back to the stores that they see."""

    def __init__(self, kernel: Kernel, inside: Collection[Buffer]) -> None:
        self.kernel, self.inside = kernel, inside
        self._stores, self._variables = count(), count()
        for buffer in inside:
            self._require_textual_order(buffer)

    def _require_textual_order(self, buffer: Buffer) -> None:
        """The uses of one element must come in the order of the text, in any loop they share."""
        fixed, group = len(home(self.kernel, buffer)), uses(self.kernel)[buffer]
        for write, other in product((use for use in group if use.access.writes), group):
            if write.block is other.block and other.access.role is not Role.READ:
                continue
            depth = write.site.shared_depth(other.site)
            decided = decided_loops([write, other], fixed, depth) if depth > fixed else ()
            for variable in write.site.variables[fixed:depth]:
                if variable.extent > 1 and variable not in decided:
                    raise NoFormulaError(
                        f"{other.block.name} may use an element of {buffer.name} that another "
                        f"iteration of {variable.name} writes",
                        other.block,
                    )

    def at_end(self, element: Load, facts: Guards) -> Expr:
        """The value that an element ends with, wherever `facts` hold."""
        stores = [site_of(self.kernel, x) for x in writers(self.kernel, element.buffer)]
        return self._after([(site, {}) for site in stores], element, facts)

    def _read(self, reader: Site[Block], point: Point, value: Expr, facts: Guards) -> Expr:
        """An expression of a block, at a point of its loops."""

        def seen(element: Load) -> Expr:
            if any(reductions_in(Load(element.buffer, (x,))) for x in element.indices):
                reason = f"{reader.node.name} takes an index from a reduction"
                raise NoFormulaError(reason, reader.node)
            if element.buffer not in self.inside:
                return element
            stores = (site_of(self.kernel, x) for x in writers(self.kernel, element.buffer))
            earlier = [
                (site, {v: point[v] for v in site.variables[: site.shared_depth(reader)]})
                for site in stores
                if site.path < reader.path
            ]
            return self._after(earlier, element, facts)

        values = {v: x.substitute(point) for v, x in loop_values(reader.node).items()}
        return map_loads(given(value.substitute(values), facts), seen)

    def _after(
        self, stores: Sequence[tuple[Site[Block], Point]], element: Load, facts: Guards
    ) -> Expr:
        """An element after some stores, each of which is at a known point of its outer loops."""
        if not stores:
            return element
        *earlier, (site, known) = stores
        block = site.node
        if next(self._stores) > MAX_STORES:
            raise NoFormulaError(f"more than {MAX_STORES} stores lead to one result", block)
        point, summed, guards = self._solved(site, known, element)
        outer = tidy(x for x in guards if x.variables.isdisjoint(summed) and not proves(facts, x))
        if any(proves(facts, -guard - 1) for guard in outer):
            return self._after(earlier, element, facts)
        inner = tidy(x for x in guards if not x.variables.isdisjoint(summed))
        inside, when = tidy([*facts, *outer]), all_of(map(holds, outer))
        test = self._read(site, point, block.condition, inside)
        deepest = tidy([*inside, *inner, *split_condition(test)[0]])

        if not summed and block.init is None:
            value = _assuming(self._read(site, point, block.value, deepest), test)
            when = call("and", when, test)
        else:
            if block.accumulation is None or not (
                block.init is None or has_separate_reduction(block)
            ):
                raise NoFormulaError(f"{block.name} stores to one element many times", block)
            combiner, operand = block.accumulation
            if block.buffer.dtype.kind == "bool":
                raise NoFormulaError(f"{block.name} is a reduction of booleans", block)
            if block.init is None:
                value = self._after(earlier, element, inside)
            else:
                value = self._read(site, point, block.init, inside)
            term = _assuming(self._read(site, point, operand, deepest), test)
            test = call("and", all_of(map(holds, inner)), test)
            value = _reduced(block, combiner, summed, test, value, term)
        # What a temporary holds before its first store is never used.
        if when == TRUE or not (earlier or element.buffer in self.kernel.params):
            return value
        return _chosen(when, value, self._after(earlier, element, facts))

    def _solved(
        self, site: Site[Block], known: Point, element: Load
    ) -> tuple[Point, list[Var], list[Index]]:
        """Where a block stores to an element: its loops, the variables left free, and guards."""
        block, values = site.node, loop_values(site.node)
        point = {**known, **{v: Index.of(v.start) for v in site.variables if v.extent == 1}}
        forms = [index.substitute(values).substitute(point) for index in block.indices]
        own = [
            *map(without_unit_loops, block.guards),
            *(x.substitute(values) for x in block.domain),
        ]
        own = [guard.substitute(point) for guard in own]
        unknown = [v for v in site.variables if v not in point]
        used = [v for v in unknown if any(v in form.variables for form in forms)]
        found = invert(forms, element.indices, used, tidy(own))
        if len(found) < len(used) or not all(x.is_affine for x in (*forms, *found.values())):
            reason = f"cannot tell which iteration of {block.name} stores to a given element"
            raise NoFormulaError(reason, block)
        guards = [guard for v, value in found.items() for guard in within(value, v)]
        summed = {
            v: v._replace(name=f"#s{next(self._variables)}") for v in unknown if v not in used
        }
        found |= {v: Index.of(new) for v, new in summed.items()}
        for form, index in zip(forms, element.indices, strict=True):
            guards += equal(form.substitute(found), index)
        return point | found, [*summed.values()], [*guards, *(x.substitute(found) for x in own)]


def _reduced(
    block: Block, combiner: str, variables: Iterable[Var], test: Expr, start: Expr, term: Expr
) -> Expr:
    match list(variables):
        case []:
            return select(test, call(combiner, start, term), start)
        case [variable]:
            return Reduction(combiner, variable, test, start, term).as_expr()
    raise NoFormulaError(
        f"{block.name} reduces over several loops",
        block,
        hint="Take the step before splitting the loops of a reduction.",
    )
