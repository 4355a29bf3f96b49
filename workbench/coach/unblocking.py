"""The step after which a refused one is accepted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from workbench.analysis.lifetimes import scratch_buffers
from workbench.coach.drafts import Draft, Option
from workbench.ir.program import Kernel, Loop, blocks_in, statements
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.primitive import PRIMITIVES
from workbench.schedule.schedule import Schedule

#: How far a loop is skewed, at most.
_MAX_SKEW = 3


def _loops_given(sch: Schedule, name: str, arguments: Mapping[str, Any]) -> dict[str, list[Loop]]:
    """By parameter, the loops among a step's arguments."""
    found: dict[str, list[Loop]] = {}
    for key, value in arguments.items():
        kinds = PRIMITIVES[name].types[key].names if key in PRIMITIVES[name].types else ()
        if Loop in kinds:
            given = [*map(sch.get, value if isinstance(value, list | tuple) else [value])]
            found |= {key: given} if all(isinstance(each, Loop) for each in given) else {}
    return found


def _remedies(kernel: Kernel, loops: Sequence[Loop]) -> Iterator[Option]:
    """Each may give the loops that the step is then to take, in place of its own."""
    outer, *_, inner = sorted([*loops, *loops], key=lambda x: len(site_of(kernel, x).loops))
    nest = [*site_of(kernel, outer).loops, *(x for x in statements([outer]) if isinstance(x, Loop))]
    yield lambda draft: draft.free(loops)
    yield lambda draft: draft.free(x for x in nest if x.kind == "vectorized")
    yield lambda draft: draft.free(nest)

    def factored(draft: Draft) -> list[Loop]:
        draft.name = draft.take("rfactor", loop=outer, factor_axis=-1).name
        return [next((x for x in draft.loops if x.name == outer.name), outer)]

    def privatized(draft: Draft) -> None:
        for buffer in scratch_buffers(kernel, outer):
            draft.take("privatize", loop=outer, buffer=buffer.name)

    def isolated(draft: Draft) -> list[Loop]:
        draft.name = blocks_in([inner])[-1].name
        depths = [*map(draft.depth_of, loops)]
        draft.isolate(min(depths))
        return [draft.loops[depth] for depth in depths]

    def skewed(draft: Draft, factor: int) -> list[Any]:
        new = draft.take("skew", outer=outer, inner=inner, factor=factor)
        return [new if each is inner else each for each in loops]

    def on_diagonals(draft: Draft, pair: tuple[Loop, Loop]) -> list[Any]:
        return [draft.take("wavefront", outer=pair[0], inner=pair[1])[1]]

    if len(loops) == 1:
        yield lambda draft: [draft.take("private_bins", loop=outer)]
        yield factored
        yield privatized
        yield lambda draft: [draft.take("fission", loop=outer)[0]]
        yield lambda draft: [draft.take("fission", loop=outer)[-1]]
        for pair in zip(nest, nest[1:], strict=False):
            if outer in pair:
                yield partial(on_diagonals, pair=pair)
    else:
        yield isolated
        for factor in range(1, _MAX_SKEW + 1):
            yield partial(skewed, factor=factor)
    for block in blocks_in([outer]):
        if block.init is not None:
            yield partial(_decomposed, block=block.name, loop=outer)


def _decomposed(draft: Draft, block: str, loop: Loop) -> None:
    draft.take("decompose_reduction", block=block, loop=loop)


def unblocked(start: Draft, sch: Schedule, name: str, arguments: Mapping[str, Any]) -> Draft | None:
    """A draft that ends with a step which `sch` refuses as it is. None if no remedy is known."""
    given: dict[str, list[Loop]] = {}
    with suppress(ScheduleError, KeyError):
        given = _loops_given(sch, name, arguments)
    loops = [loop for each in given.values() for loop in each]

    def option(draft: Draft, remedy: Option) -> None:
        new = remedy(draft)
        if not draft.state.steps:
            raise ScheduleError("there was nothing to remedy")
        left, changed = iter(new if isinstance(new, list) else loops), dict(arguments)
        for key, old in given.items():
            mine = [next(left) for _ in old]
            changed[key] = mine if isinstance(arguments[key], list | tuple) else mine[0]
        draft.take(name, **changed)
        draft.verify()

    remedies = _remedies(start.kernel, loops) if loops else ()
    return next(start.tried(partial(option, remedy=each) for each in remedies), None)
