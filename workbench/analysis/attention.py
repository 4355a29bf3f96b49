"""Finding sums that a softmax weighs, in the formula of what some nests compute.

With `top` the greatest score, each is a sum over the keys of `exp(score - top) * factor`. Such
sums can be kept for the greatest score so far, and scaled down whenever that rises.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.analysis.formulas import (
    NoFormulaError,
    Reduction,
    as_reduction,
    free_variables,
    given,
    reductions_in,
)
from workbench.analysis.softmax_nests import Result, as_maximum, candidate_nests, result_of
from workbench.ir.dtypes import DType, f32, f64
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
    argument_conditions,
    call,
    cast,
    conjuncts,
    const,
    holds,
    loads,
    rebuild,
    replaced,
    select,
    split_condition,
    walk,
)
from workbench.ir.guards import Guards, proves, tidy, within
from workbench.ir.index import LONG, Index, Var
from workbench.ir.node import per_node
from workbench.ir.operators import COMPARISONS, STRICT
from workbench.ir.program import Block, Kernel
from workbench.ir.projection import project
from workbench.ir.tree import site_of

_PATTERN = (
    "It takes top = the max of the scores, weights exp(score - top), and sums of those weights, "
    "alone or times values."
)


class WeightedSum(NamedTuple):
    """The sum over the keys of `term`, for each row and each point of `axes` within `guards`."""

    axes: tuple[Var, ...]
    guards: Guards
    #: It holds `Attention.weight`.
    term: Expr
    #: The loops evaluated its factors only where this holds. Elsewhere they may be anything.
    tested: Expr


@dataclass(frozen=True)
class Attention:
    """`result.value` reads `top` and the `sums`, which stand for the values of its own row."""

    result: Result
    #: The loops of the result that the scores depend on.
    rows: tuple[Var, ...]
    #: Of those, the one that goes through the queries, which share their keys and values.
    query: Var | None
    key: Var
    #: The keys that count. The others have the weight 0.
    live: Guards
    score: Expr
    #: The maximum of no scores.
    floor: Expr
    #: The weight of a score that lies `gap` above the greatest.
    decay: Expr
    sums: dict[Load, WeightedSum]
    top: Load
    gap: Load
    weight: Load


def _stand_in(name: str, dtype: DType, axes: Iterable[Var] = ()) -> Load:
    axes = tuple(axes)
    shape = tuple(axis.high + 1 for axis in axes)
    return Load(Buffer(f"#{name}", shape, dtype), tuple(map(Index.of, axes)))


def _is(value: Expr, *ops: str) -> Call | None:
    return value if isinstance(value, Call) and value.op in ops else None


def is_number(value: Expr, number: float) -> bool:
    return isinstance(value, Const) and value.value == number


def _is_positive(value: Expr) -> bool:
    return isinstance(value, Const) and 0 < value.value < math.inf


def _unwidened(value: Expr) -> Expr:
    while (outer := _is(value, "cast")) and outer.args[0].dtype.is_float:
        if not outer.dtype.holds(outer.args[0].dtype):
            break
        value = outer.args[0]
    return value


def _widest(parts: Iterable[Expr]) -> DType:
    return f64 if any(part.dtype is f64 for part in parts) else f32


def _scaled(value: Expr) -> tuple[Expr, Callable[[Expr], Expr]] | None:
    """What a positive constant multiplies or divides, and how to do the same to another value."""
    if found := _is(value, "mul", "div"):
        first, second = found.args
        if found.op == "mul" and _is_positive(first):
            first, second = second, first
        if _is_positive(second):
            return first, lambda other: call(found.op, other, cast(second, other.dtype))
    return None


def _outcome(test: Expr) -> bool | None:
    if found := _is(test, *COMPARISONS):
        numbers = [each.value for each in found.args if isinstance(each, Const)]
        return bool(STRICT[found.op](*numbers)) if len(numbers) == 2 else None
    return bool(test.value) if isinstance(test, Const) else None


def _direct(test: Expr) -> Expr:
    """A test of a choice between two constants, as of `np.tril(ones) == 0`, without the choice."""
    for choice in filter(None, (_is(part, "select") for part in walk(test))):
        condition, *arms = choice.args
        outcomes = [_outcome(replaced(test, choice, arm)) for arm in arms]
        if {*outcomes} == {True, False}:
            return condition if outcomes[0] else call("not", condition)
    return test


def _masked(value: Expr, fill: float) -> tuple[Expr, Expr] | None:
    """The test and the other arm of a choice that has the number `fill` as one arm."""
    if found := _is(value, "select"):
        test, then, otherwise = _direct(found.args[0]), *found.args[1:]
        if is_number(otherwise, fill):
            return test, then
        if is_number(then, fill):
            return call("not", test), otherwise
    return None


def _unmasked(score: Expr, with_data: bool = True) -> tuple[list[Expr], Expr]:
    """Tests without which a score is -inf, and the score where they hold."""
    if mask := _masked(score, -math.inf):
        tests = [x for x in conjuncts(mask[0]) if with_data or isinstance(x, Holds)]
        rest = all_of(x for x in conjuncts(mask[0]) if x not in tests)
        more, core = _unmasked(mask[1], with_data and rest == TRUE)
        if rest != TRUE:
            core = select(rest, core, const(-math.inf, core.dtype))
        return [*tests, *more], core
    if scaled := _scaled(score):
        tests, core = _unmasked(scaled[0], with_data)
        return tests, scaled[1](core)
    if (outer := _is(score, "cast")) and outer.dtype.is_float and outer.args[0].dtype.is_float:
        tests, core = _unmasked(outer.args[0], with_data)
        return tests, cast(core, outer.dtype)
    if both := _is(score, "add"):
        (tests, first), (more, second) = (_unmasked(each, False) for each in both.args)
        parts = [x for x in (first, second) if not is_number(x, 0)] or [first]
        return [*tests, *more], call("add", *parts) if len(parts) > 1 else parts[0]
    return [], score


class _Scores(NamedTuple):
    guards: Guards
    #: The tests of data, in the order in which they are made.
    tests: tuple[Expr, ...]
    core: Expr


def _scores(condition: Expr, score: Expr, facts: Guards) -> _Scores:
    tests, core = _unmasked(given(score, tidy([*facts, *split_condition(condition)[0]])))
    guards, rest = split_condition(all_of([condition, *tests]))
    core = _unwidened(given(core, tidy([*facts, *guards])))
    return _Scores(guards, tuple(dict.fromkeys(conjuncts(rest))), core)


class _Weight(NamedTuple):
    """`decay(score - shift)`, where `shift` is the maximum, or a number where that is -inf."""

    score: Expr
    shift: Expr
    decay: Callable[[Expr], Expr]


def _as_weight(value: Expr) -> _Weight | None:
    if (power := _is(value, "exp", "exp2")) is None:
        return None
    steps, inner = [], _unwidened(power.args[0])
    while scaled := _scaled(inner):
        steps.append(scaled[1])
        inner = _unwidened(scaled[0])
    if (gap := _is(inner, "sub")) is None:
        return None

    def decay(other: Expr) -> Expr:
        for step in reversed(steps):
            other = step(other)
        return call(power.op, other)

    return _Weight(gap.args[0], _unwidened(gap.args[1]), decay)


def _maximum_in(shift: Expr) -> Expr | None:
    if choice := _is(shift, "select"):
        test, then, otherwise = choice.args
        if _is(test, "ne"):
            test, then, otherwise = call("eq", *test.args), otherwise, then  # type: ignore[attr-defined]
        lowest = const(-math.inf, shift.dtype)
        is_test = test in (call("eq", otherwise, lowest), call("eq", lowest, otherwise))
        if not (is_test and isinstance(then, Const) and math.isfinite(then.value)):
            return None
        shift = otherwise
    found = as_reduction(shift)
    return shift if found and found.combiner == "max" else None


def _with_first_key(top: Reduction, facts: Guards) -> Reduction:
    """`top = S[0]` and a maximum over the others, as one over all."""
    old = top.variable
    new = old._replace(start=old.start - 1, extent=old.extent + 1)
    for variable in (new, old):
        first = {old: Index.of(variable.start)}
        if given(top.term.substitute(first), facts) == given(top.start, facts):
            is_met = given(top.condition.substitute(first), facts) == TRUE
            start = const(-math.inf, top.start.dtype) if is_met else top.start
            value = {old: Index.of(variable)}
            parts = top.condition.substitute(value), start, top.term.substitute(value)
            return Reduction("max", variable, *parts)
    return top


def _when_all_are(value: Expr, sums: Collection[Expr], number: float) -> float | None:
    """The value of an expression if each of some sums is 0, or NaN, where that decides it."""
    if value in sums or isinstance(value, Const):
        return float(value.value) if isinstance(value, Const) else number
    if (found := _is(value, "cast", "add", "sub", "mul", "div")) is None:
        return None
    known = [_when_all_are(each, sums, number) for each in found.args]
    if found.op == "cast" or any(x is not None and math.isnan(x) for x in known):
        return None if not value.dtype.is_float else known[0] if found.op == "cast" else math.nan
    first, second = known
    if first is None or second is None or found.op not in ("mul", "div"):
        return None
    return first * (second if found.op == "mul" else 1 / second if second else math.inf)


class _Matcher:
    def __init__(self, result: Result, block: Block) -> None:
        self.result, self.block = result, block
        weights = filter(None, map(_as_weight, walk(result.value)))
        maxima = list(dict.fromkeys(filter(None, (_maximum_in(x.shift) for x in weights))))
        if len(maxima) != 1:
            raise self.refusal(
                f"{result.block.name} depends on {len(maxima)} different softmaxes"
                if maxima
                else f"{result.block.name} is not computed from exp(score - {block.buffer.name}), "
                "with at most a positive constant as a factor inside the exp"
            )
        (maximum,) = maxima
        self.rows = tuple(v for v in result.loops if v in free_variables(maximum))
        if len(self.rows) < len(free_variables(maximum)):
            raise self.refusal(f"each element of {result.block.name} sums over many softmaxes")
        self.facts = tuple(x for x in result.guards if x.variables <= {*self.rows})
        self.maximum = _stand_in("top", maximum.dtype)
        self.value = replaced(result.value, maximum, self.maximum)
        top = as_reduction(maximum)
        assert top is not None
        top = _with_first_key(top, self.facts)
        sums = filter(None, map(as_reduction, reductions_in(self.value)))
        ranges = [top.variable, *(x.variable for x in sums if self.has_weight(x.term, x.variable))]
        low, high = min(v.low for v in ranges), max(v.high for v in ranges)
        self.key = Var("#key", high + 1 - low, low)
        top = top.over(self.key)
        self.floor, self.scores = top.start, _scores(top.condition, top.term, self.facts)
        self.dtype = _widest([maximum, *(x for x in walk(self.value) if self.is_weight(x))])
        self.gap, self.weight = _stand_in("gap", self.dtype), _stand_in("weight", self.dtype)
        self.decay: Expr | None = None
        self.sums: dict[WeightedSum, Load] = {}
        #: Whether a row whose scores are all -inf is made NaN in so many words.
        self.marks_undefined = True

    def refusal(self, reason: str) -> NoFormulaError:
        return NoFormulaError(reason, self.block, hint=_PATTERN)

    def is_late(self, value: Expr) -> bool:
        """Whether it is known only after the last key."""
        return any(load.buffer.name.startswith("#") for load in loads(value))

    def is_weight(self, value: Expr) -> bool:
        return bool(_is(value, "exp", "exp2")) and self.maximum in loads(value)

    def has_weight(self, value: Expr, key: Var) -> bool:
        return any(self.is_weight(x) and key in free_variables(x) for x in walk(value))

    def separated(self, value: Expr, guards: Guards) -> Expr:
        """An expression with each weighted sum in it taken out, and listed in `sums`."""
        if not isinstance(value, Call) or not self.is_late(value):
            return value
        if (found := as_reduction(value)) is None:
            arms = zip(value.args, argument_conditions(value), strict=True)
            known = {x: tidy([*guards, *split_condition(when)[0]]) for x, when in arms}
            is_plain = len(known) < len(value.args)
            return rebuild(
                value, lambda x: self.separated(x, guards if is_plain else known[x]), lambda x: x
            )
        inside = tidy([*guards, *split_condition(found.condition)[0]])
        start, term = self.separated(found.start, guards), self.separated(found.term, inside)
        found = found._replace(start=start, term=term)
        if not self.has_weight(term, found.variable):
            return found.as_expr()
        if found.combiner != "add" or self.is_late(found.condition):
            raise self.refusal("the weights are combined by something other than a plain sum")
        found = found.over(self.key)
        total = cast(self.summed(found, guards), value.dtype)
        return total if is_number(start, 0) else call("add", start, total)

    def summed(self, whole: Reduction, guards: Guards) -> Expr:
        """Go down a term to its weight. A factor that is known late leaves the sum."""
        term, condition = whole.term, whole.condition
        tested: Expr = TRUE
        inner: list[tuple[str, Expr]] = []
        outer: list[tuple[str, Expr, Expr]] = []
        types = [term, self.weight]
        while not self.is_weight(term):
            types.append(term)
            if mask := _masked(term, 0):
                if self.key not in free_variables(mask[0]):
                    outer.append(("select", mask[0], condition))
                elif self.is_late(mask[0]):
                    raise self.refusal("which keys count depends on the finished softmax")
                else:
                    condition = call("and", condition, mask[0])
                term = mask[1]
            elif (found := _is(term, "cast")) and found.args[0].dtype.is_float:
                term = found.args[0]
            elif found := _is(term, "mul", "div"):
                term, factor = found.args
                if found.op == "mul" and not self.has_weight(term, self.key):
                    term, factor = factor, term
                if not self.is_late(factor):
                    inner.append((found.op, factor))
                    tested = condition
                elif self.key in free_variables(factor):
                    raise self.refusal("a term has a second factor that depends on the softmax")
                else:
                    outer.append((found.op, factor, condition))
            else:
                op = term.op if isinstance(term, Call) else "load"
                raise self.refusal(f"the weights go through {op} before they are summed")

        (weight, further), dtype = self.checked_weight(term, condition), _widest(types)
        term = cast(self.weight, dtype)
        for op, factor in reversed(inner):
            term = call(op, term, cast(given(factor, self.scores.guards), dtype))
        term = select(further, term, const(0, dtype))
        axes = tuple(sorted(free_variables(term) - {*self.rows, self.key}))
        mine = (x for x in guards if x.variables & {*axes} and x.variables <= {*axes, *self.rows})
        listed = WeightedSum(axes, tuple(mine), term, tested)
        total: Expr = self.sums.setdefault(listed, _stand_in(f"sum{len(self.sums)}", dtype, axes))

        may_be_lowest = not (isinstance(self.floor, Const) and math.isfinite(self.floor.value))
        if weight.shift == self.maximum and may_be_lowest and self.marks_undefined:
            is_lowest = call("eq", self.maximum, const(-math.inf, self.maximum.dtype))
            is_undefined = call("and", is_lowest, self.has_keys(condition))
            total = select(is_undefined, const(math.nan, dtype), total)
        for op, factor, met in reversed(outer):
            if op != "select":
                total, factor = call(op, total, cast(factor, dtype)), self.has_keys(met)
            total = select(factor, total, const(0, dtype))
        return total

    def checked_weight(self, term: Expr, condition: Expr) -> tuple[_Weight, Expr]:
        """A weight, and what its sum asks of a key beyond what the maximum does, as dropout."""
        weight, name = _as_weight(term), self.block.buffer.name
        if weight is None or self.is_late(weight.score):
            raise self.refusal(f"an exp that is summed is not of a score less {name}")
        top = Reduction("max", self.key, TRUE, self.maximum, self.maximum).as_expr()
        if _maximum_in(replaced(weight.shift, self.maximum, top)) != top:
            raise self.refusal(f"an exp that is summed is not of a score less {name}")
        ours, theirs = _scores(condition, weight.score, self.facts), self.scores
        is_within = all(proves((*self.facts, *ours.guards), each) for each in theirs.guards)
        if not is_within or not {*theirs.tests} <= {*ours.tests}:
            raise self.refusal(f"a sum takes keys that {name} leaves out")
        if ours.core != given(theirs.core, ours.guards):
            raise self.refusal(f"{name} is not the maximum of the scores that exp takes")
        if self.decay not in (None, weight.decay(self.gap)):
            raise self.refusal("the sums scale their scores differently")
        self.decay = weight.decay(self.gap)
        guards = (x for x in ours.guards if not proves((*self.facts, *theirs.guards), x))
        return weight, all_of(
            [*map(holds, guards), *(x for x in ours.tests if x not in theirs.tests)]
        )

    def has_keys(self, condition: Expr) -> Expr:
        """Whether some key meets a condition. A sum over none is 0, whatever its factors."""
        guards, rest = split_condition(condition)
        if rest == TRUE and all(guard.stride(self.key) in (-1, 0, 1) for guard in guards):
            bounds = [*guards, *within(Index.of(self.key), self.key)]
            found = project(bounds, lambda atom: self.key not in atom.variables)
            # No size is above the greatest, whatever a guard may seem to allow.
            real = (x for x in found if x.constant < LONG or not proves(self.facts, x))
            return given(all_of(map(holds, real)), self.facts)
        if condition == FALSE:
            return FALSE
        met = Reduction("max", self.key, condition, const(0, f32), const(1, f32)).as_expr()
        return call("lt", const(0, f32), met)

    def attention(self) -> Attention:
        value = self.separated(self.value, self.result.guards)
        self.marks_undefined = False
        unmarked = self.separated(self.value, self.result.guards)
        ends = [_when_all_are(unmarked, self.sums.values(), each) for each in (0.0, math.nan)]
        if all(each is not None and math.isnan(each) for each in ends):
            value = unmarked  # Such a row divides 0 by 0, and so is NaN without being told.
        if self.decay is None or any(
            self.is_weight(part) and not free_variables(part) <= {*self.rows}
            for part in walk(value)
        ):
            raise self.refusal(
                f"{self.result.block.name} needs each weight, and none is known before the last key"
            )
        _, tests, core = self.scores
        if as_maximum(self.block) is not self.block:
            self.require_nan_spreads(unmarked)
        top = _stand_in("top", self.dtype)
        sums = {load: each for each, load in self.sums.items()}
        values = [y for x in sums.values() for y in loads(x.term) if y.variables & {*x.axes}]
        shared = [v for v in self.rows if all(v not in each.variables for each in values)]
        return Attention(
            self.result._replace(
                value=replaced(value, self.maximum, cast(top, self.maximum.dtype))
            ),
            self.rows,
            max(reversed(shared), key=lambda v: v.extent, default=None),
            self.key,
            tuple(x for x in self.scores.guards if not proves(self.facts, x)),
            select(all_of(tests), cast(core, self.dtype), const(-math.inf, self.dtype)),
            cast(self.floor, self.dtype),
            self.decay,
            sums,
            top,
            self.gap,
            self.weight,
        )

    def require_nan_spreads(self, value: Expr) -> None:
        """A maximum that passes over NaN may become one that does not, if only weights use it."""
        maxima = filter(None, map(as_reduction, reductions_in(self.result.value)))
        if self.maximum in loads(value) or sum(x.combiner == "max" for x in maxima) > 1:
            raise NoFormulaError(
                f"{self.block.name} passes over a NaN, and the result could show that",
                self.block,
                hint="Write the maximum with max().",
            )


@per_node
def _known(_kernel: Kernel) -> dict[int, Attention | NoFormulaError]:
    return {}


def attention_at(kernel: Kernel, top: Block) -> Attention:
    """The fewest nests around a maximum that compute sums weighed by its softmax.

    Raises `NoFormulaError`.
    """
    if top.id not in (known := _known(kernel)):
        known[top.id] = NoFormulaError(f"too many nests share buffers with {top.name}", top)
        for roots in candidate_nests(kernel, top):
            try:
                known[top.id] = _Matcher(result_of(kernel, roots, top), top).attention()
                break
            except NoFormulaError as error:
                known[top.id] = error
    if isinstance(found := known[top.id], NoFormulaError):
        raise found.with_traceback(None)
    return found


def maxima_of(kernel: Kernel) -> list[Block]:
    """The blocks that may be the maximum of a softmax."""
    if not any(_is(part, "exp", "exp2") for block in kernel.blocks for part in walk(block.value)):
        return []
    return [
        block
        for block in kernel.blocks
        if as_maximum(block)
        and any(
            v.extent > 1 and v not in block.target.substitute(block.binding_of).variables
            for v in site_of(kernel, block).variables
        )
    ]
