"""The way from a kernel to its default schedule, a few steps at a time.

Some kernels gain only after many steps, as when a stencil is tiled in time. No single move finds
those, but the rules of `space` know them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from workbench.coach.drafts import MAX_STEPS, Draft
from workbench.coach.subject import Sizes, Subject
from workbench.ir.printer import structural_key
from workbench.ir.program import Kernel, Loop, LoopKind, blocks_in, statements
from workbench.ir.sizes import sizes_in
from workbench.schedule.errors import ScheduleError
from workbench.schedule.history import State
from workbench.schedule.schedule import Schedule
from workbench.space.default import default_schedule
from workbench.space.prepare import is_unscheduled
from workbench.target import Target
from workbench.tuner.named_steps import NamedStep, NodeName, Revision, taken_steps

#: The steps that only give a loop its kind, by how much that usually gains.
MARKS = ("vectorize", "parallel", "unroll")
#: A nest with this share of the time is worth taking its marks back for.
_HOT_SHARE = 0.25


class Leg(NamedTuple):
    step: NamedStep
    #: The blocks that it names or holds, and those that it makes.
    blocks: frozenset[str]
    made: frozenset[str]


class Route(NamedTuple):
    legs: tuple[Leg, ...]
    end: Kernel


class Stretch(NamedTuple):
    """The first steps of a route."""

    draft: Draft
    rest: Route
    #: The state after the rest too, which tells what those steps are for.
    arrival: State


def _legs(state: State) -> tuple[Leg, ...]:
    legs = []
    for after, step in taken_steps(state):
        assert after.parent is not None
        old, new = ({x.name for x in each.mod.kernels[0].blocks} for each in (after.parent, after))
        named = frozenset(name for address in step.addresses for name in address.blocks)
        legs.append(Leg(step, named or frozenset(old), frozenset(new - old)))
    return tuple(legs)


@lru_cache(maxsize=32)
def _by_default(kernel: Kernel, target: Target, sizes: Sizes) -> Route:
    known = {size.name for size in sizes_in(kernel)}
    sch = default_schedule(kernel, target, {name: n for name, n in sizes if name in known})
    return Route(_legs(sch.state), sch.mod.kernels[0])


def _arrival(state: State, legs: Sequence[Leg], end: Kernel) -> State | None:
    """The state after some steps, if they lead to the end."""
    revision = Revision(state)
    with suppress(ScheduleError):
        for leg in legs:
            revision.take(leg.step.name, **leg.step.arguments)
        if structural_key(revision.kernel) == structural_key(end):
            return revision.sch.state
    return None


def _resumed(subject: Subject) -> Route | None:
    """The rest of the default schedule, if the user has taken none but its steps."""
    *_, first = subject.state.lineage()
    if len(first.mod) > 1 or not subject.state.steps:
        return None
    own = [step for _, step in taken_steps(subject.state)]
    legs, end = _by_default(first.mod.kernels[0], subject.target, subject.sizes)
    if not all(any(step == leg.step for leg in legs) for step in own):
        return None
    rest = []
    for leg in legs:
        own.remove(leg.step) if leg.step in own else rest.append(leg)
    is_open = _arrival(Schedule(subject.kernel).state, rest, end)
    return Route(tuple(rest), end) if is_open else None


def route_from(subject: Subject) -> Route:
    """The way to the default schedule of all that the user has left alone, or has only marked."""
    if route := _resumed(subject):
        return route
    start = Draft.of(subject, subject.kernel)
    shares, revision = start.shares, start.revision
    for position, root in enumerate(subject.kernel.body):
        marked = [
            x for x in statements([root]) if isinstance(x, Loop) and x.kind != LoopKind.SERIAL
        ]
        if marked and sum(shares.get(x.name, 0) for x in blocks_in([root])) >= _HOT_SHARE:
            state = revision.sch.state
            revision.take("serial", loops=marked)
            if not is_unscheduled(revision.kernel.body[position]):
                revision.sch.restore(state)
    legs, end = _by_default(revision.kernel, subject.target, subject.sizes)
    return Route((*_legs(revision.sch.state), *legs), end)


def _by_urgency(legs: Sequence[Leg], shares: dict[str, float]) -> list[Leg]:
    """The steps on the costliest blocks first, each still behind those that it builds on."""
    shares, urgency = dict(shares), []
    for leg in legs:
        urgency.append(max(shares.get(name, 0.0) for name in leg.blocks))
        shares |= dict.fromkeys(leg.made, urgency[-1])
    for late, leg in reversed([*enumerate(legs)]):
        for early, other in enumerate(legs[:late]):
            if other.step.name not in MARKS and (other.blocks | other.made) & leg.blocks:
                urgency[early] = max(urgency[early], urgency[late])
    return [legs[n] for n in sorted(range(len(legs)), key=lambda n: -urgency[n])]


def _is_ready(mark: Leg, kernel: Kernel, ahead: Sequence[Leg]) -> bool:
    """Whether a mark's loop exists already, and no step that is left ahead of it replaces it."""
    (address,) = mark.step.addresses
    with suppress(ScheduleError):
        return NodeName.of(address.within(kernel)) == address and not any(
            other.name == address.name and leg.blocks & mark.blocks
            for leg in ahead
            if leg.step.name != "reorder"
            for other in leg.step.addresses
        )
    return False


def _stretch(start: Draft, legs: Sequence[Leg], count: int) -> tuple[Draft, list[Leg]]:
    """The first `count` steps that shape loops, then the marks that are ready; and the rest."""
    draft, rest = start.around(""), [*legs]
    for leg in [x for x in legs if x.step.name not in MARKS][:count]:
        draft.take(leg.step.name, **leg.step.arguments)
        rest.remove(leg)
    shares = draft.shares
    marks = [leg for leg in rest if leg.step.name in MARKS]
    marks.sort(
        key=lambda x: -sum(shares.get(y, 0) for y in x.blocks) / (1 + MARKS.index(x.step.name))
    )
    for leg in marks:
        if _is_ready(leg, draft.kernel, rest[: rest.index(leg)]):
            if draft.attempt(lambda x, step=leg.step: x.take(step.name, **step.arguments)):  # type: ignore[misc]
                rest.remove(leg)
    return draft, rest


def stretches(start: Draft, route: Route) -> Iterator[Stretch]:
    """Ways to begin a route, the likely fastest first."""
    legs, options = _by_urgency(route.legs, start.shares), {}
    for count in range(MAX_STEPS + 1):
        start.subject.checkpoint()
        with suppress(ScheduleError):
            draft, rest = _stretch(start, legs, count)
            # Short stretches would make a long route longer than anyone follows it.
            if draft.state.steps >= min(len(legs), len(legs) // MAX_STEPS + 2, MAX_STEPS):
                options[draft.kernel] = draft, rest
    for draft, rest in sorted(options.values(), key=lambda x: (x[0].estimate.cycles, len(x[1]))):
        rest = [leg for leg in route.legs if any(leg is each for each in rest)]
        if arrival := _arrival(draft.state, rest, route.end):
            yield Stretch(draft, Route(tuple(rest), route.end), arrival)
    draft = start.around("")
    with suppress(ScheduleError):
        for leg in route.legs[:MAX_STEPS]:
            draft.take(leg.step.name, **leg.step.arguments)
        if arrival := _arrival(draft.state, route.legs[MAX_STEPS:], route.end):
            yield Stretch(draft, Route(route.legs[MAX_STEPS:], route.end), arrival)
