"""Instructions that draw a choice. The trace keeps each decision, and the tuner can change it."""

from __future__ import annotations

import math
from random import Random

from workbench.analysis.accesses import consumers
from workbench.ir.program import Block, Kernel, Loop
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Elsewhere, Location, Sampled
from workbench.schedule.primitive import Rewrite, is_accepted, primitive
from workbench.schedule.primitives.inlining import compute_inline
from workbench.schedule.primitives.placement import compute_locations

MAX_PARTS = 32


def divisors(number: int) -> list[int]:
    """The divisors of a number in order. Past 2**40, only those with a small cofactor."""
    small = [n for n in range(1, min(math.isqrt(number), 1 << 20) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _perfect_factors(rng: Random, extent: int, count: int, innermost: int = -1) -> list[int]:
    if count == 1:
        return [extent]
    factors = [rng.choice([n for n in divisors(extent) if innermost < 1 or n <= innermost])]
    for _ in range(count - 2):
        factors.append(rng.choice(divisors(extent // math.prod(factors))))
    outer = [extent // math.prod(factors), *factors[1:]]
    rng.shuffle(outer)
    return [*outer, factors[0]]


def _tile(kernel: Kernel, loop: Loop, count: int, decision: list[int]) -> Rewrite:
    if len(decision) != count or min(decision) < 1:
        raise ScheduleError(f"the decision must be {count} positive factors, not {decision}", loop)
    # A decision made for another extent still tiles this loop: its outermost factor adapts.
    factors = [-(-loop.extent // math.prod(decision[1:])), *decision[1:]]
    return Rewrite(kernel, [Sampled(factor) for factor in factors], factors)


def _require_parts(loop: Loop, count: int) -> None:
    if not 1 <= count <= MAX_PARTS:
        raise ScheduleError(f"n must be from 1 to {MAX_PARTS}, not {count}", loop)


@primitive()
def sample_categorical(
    kernel: Kernel,
    candidates: list[int],
    probs: list[float] | None = None,
    decision: int | None = None,
    *,
    rng: Random,
) -> Rewrite:
    """Draw one of some numbers, with the given probabilities. The decision is its position."""
    weights = [1.0] * len(candidates) if probs is None else probs
    if len(weights) != len(candidates) or not 0 < sum(weights) < math.inf or min(weights) < 0:
        raise ScheduleError("it needs candidates, and a probability for each that is not negative")
    if decision is None:
        (decision,) = rng.choices(range(len(candidates)), weights)
    if not 0 <= decision < len(candidates):
        raise ScheduleError(f"the decision {decision} is no position among {candidates}")
    return Rewrite(kernel, Sampled(candidates[decision]), decision)


@primitive()
def sample_perfect_tile(
    kernel: Kernel,
    loop: Loop,
    n: int,
    max_innermost_factor: int = 16,
    decision: list[int] | None = None,
    *,
    rng: Random,
) -> Rewrite:
    """Draw `n` factors whose product is the loop's extent, for `split`.

    A given decision need not divide the extent; its first factor is then rounded up.
    """
    _require_parts(loop, n)
    return _tile(
        kernel, loop, n, decision or _perfect_factors(rng, loop.extent, n, max_innermost_factor)
    )


@primitive()
def sample_partitioned_tile(
    kernel: Kernel,
    loop: Loop,
    n: int,
    partition_pos: int = 0,
    innerpart_factor: int = 1,
    decision: list[int] | None = None,
    *,
    rng: Random,
) -> Rewrite:
    """Draw `n` factors, of which those from `partition_pos` on give a multiple of a number."""
    _require_parts(loop, n)
    if not 0 <= partition_pos < n or innerpart_factor < 1:
        raise ScheduleError("partition_pos must be below n, and innerpart_factor positive", loop)
    if decision is None:
        units = -(-loop.extent // innerpart_factor)
        inner = rng.choice(divisors(units)) if partition_pos else units
        decision = _perfect_factors(rng, units // inner, partition_pos) if partition_pos else []
        decision += _perfect_factors(rng, inner * innerpart_factor, n - partition_pos)
    return _tile(kernel, loop, n, decision)


@primitive()
def sample_compute_location(
    kernel: Kernel, block: Block, decision: int | None = None, *, rng: Random
) -> Rewrite:
    """Draw a place for `compute_at` among those that are legal.

    The decision is -2 to inline the block, -1 to leave it, or the depth of a loop around its
    first consumer. One that is not legal here gives way to the nearest place further out.
    """
    places: dict[int, Location] = {-1: Elsewhere("root")}
    if is_accepted(compute_inline, kernel, block):
        places[-2] = Elsewhere("inline")
    if users := consumers(kernel, block):
        legal = {loop.id for loop in compute_locations(kernel, block)}
        places |= {n: x for n, x in enumerate(site_of(kernel, users[0]).loops) if x.id in legal}
    if decision is None:
        decision = rng.choice(sorted(places))
    decision = max((depth for depth in places if depth <= decision), default=-1)
    return Rewrite(kernel, places[decision], decision)


@primitive()
def enter_postproc(kernel: Kernel) -> Rewrite:
    """Mark where a sampled trace ends and the steps of postprocessors begin."""
    return Rewrite(kernel)
