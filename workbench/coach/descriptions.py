"""The title, reason and hint of a suggestion: the fault that it cures, and its steps' themes."""

from __future__ import annotations

from workbench.coach.drafts import Draft
from workbench.coach.faults import FAULTS, Nest
from workbench.coach.themes import Group, Theme, groups_of, steps_of
from workbench.coach.wording import Words, capitalised, way_cleared, words_for
from workbench.ir.program import Block, Loop, LoopKind
from workbench.ir.tree import named
from workbench.schedule.history import State

#: The most themes that are put in words.
_MAX_THEMES = 2
#: The words for these speak of one group only. Several groups of another theme are told as one.
_APART = (Theme.COPY, Theme.REGISTERS, Theme.CACHE, Theme.OTHER)
_THEME_OF = {LoopKind.PARALLEL: Theme.THREADS, LoopKind.VECTORIZED: Theme.LANES}


def _cured(start: Draft, block: Block, draft: Draft) -> str:
    """The first fault of a block that the busiest block in its place is free of."""
    others = {each.name for each in start.sized.blocks} - {block.name}
    heirs = [each for each in draft.estimate.blocks if each.block.name not in others]
    if not heirs or start.target.is_gpu:
        return ""
    (heir,) = named(draft.sized, Block, max(heirs, key=lambda each: each.points).block.name)
    old, new = Nest(start.sized, block, start.target), Nest(draft.sized, heir, start.target)
    return next((fault(old) for fault in FAULTS.values() if fault(old) and not fault(new)), "")


def described(start: Draft, draft: Draft, arrival: State) -> tuple[Words, int | None]:
    """The words for a draft, and the id of the costliest block that it changes.

    `arrival` is the state after any steps that are to follow, for which these may only prepare.
    """
    count, merged = draft.state.steps, dict[tuple[bool, int], Group]()
    for group in groups_of(arrival):
        if group.steps[0].state.steps <= count:
            key = group.steps[-1].state.steps > count, [*Theme].index(group.theme)
            if key not in merged or group.theme not in _APART:
                merged.setdefault(key, Group(group.theme, [])).steps.extend(group.steps)
    steps = steps_of(draft.state)
    # A kind that is taken back and then given again is no news.
    freed = [x for step in steps if step.name == "serial" for x in step.places]
    restored = {_THEME_OF.get(each.kind) for each in freed if isinstance(each, Loop)}
    keys = [key for key in sorted(merged) if merged[key].theme not in restored] or sorted(merged)
    final, keys = start.subject.sized(arrival.mod.kernels[0]), keys[:_MAX_THEMES]
    words = [words_for(merged[key], final, start.target) for key in keys]
    titles = ["prepare to " * key[0] + each.title for key, each in zip(keys, words, strict=True)]

    touched = {name for step in steps for name in step.blocks}
    block = next((named(start.sized, Block, x)[0] for x in start.shares if x in touched), None)
    fault = _cured(start, block, draft) if block else ""
    reasons = [fault, *(each.reason for each in words), way_cleared(steps)]
    title, reason = capitalised(", and ".join(titles)), " ".join(filter(None, reasons))
    return Words(title, reason, f"{fault} {words[0].hint}".strip()), block.id if block else None
