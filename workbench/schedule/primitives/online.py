"""Computing a softmax and the sums that it weighs in one pass over the keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.analysis.accesses import accesses
from workbench.analysis.attention import Attention, attention_at, maxima_of
from workbench.analysis.bounds import overruns
from workbench.analysis.formulas import NoFormulaError
from workbench.ir.expr import TRUE, Buffer
from workbench.ir.program import Block, Kernel, Loop, Statement, blocks_in, statements
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.online_pass import OnlinePass
from workbench.schedule.primitive import Rewrite, primitive
from workbench.schedule.requirements import require_plain

#: The most keys, or queries, in a block.
MAX_BLOCK = 1 << 16


def _found(kernel: Kernel, place: Statement) -> tuple[Block, Attention]:
    """The softmax that a block or loop belongs to, and the block of its maximum."""
    root, causes = site_of(kernel, place).path[0], []
    for top in sorted(maxima_of(kernel), key=lambda x: abs(site_of(kernel, x).path[0] - root)):
        try:
            if root in (found := attention_at(kernel, top)).result.roots:
                return top, found
        except NoFormulaError as error:
            causes.append(error)
    if causes:
        raise ScheduleError(causes[0].reason, *causes[0].blocks, hint=causes[0].hint)
    raise ScheduleError(
        f"{place.name} is no part of a softmax that subtracts the maximum of its scores",
        place,
        hint="It needs a max over the keys, exp(score - max), and a sum of those weights.",
    )


def _read_outside(old: Sequence[Statement], new: Sequence[Statement]) -> Buffer | None:
    """A buffer that the new nest may overrun where the old ones did not."""
    # An index from data is checked as it runs, which must not happen where a test forbade it.
    always = [x for x in blocks_in(old) if all(each.condition == TRUE for each in accesses(x))]
    checked = {x.buffer for block in always for x in overruns(block)}
    for overrun in (x for block in blocks_in(new) for x in overruns(block)):
        if overrun.index.is_affine or overrun.buffer not in checked:
            return overrun.buffer
    return None


def _suggest_blocks(kernel: Kernel, place: Statement) -> dict[str, Any]:
    found = _found(kernel, place)[1]
    rows = 1 if found.query is None else min(found.query.extent, 64)
    return {"keys": min(-(-found.key.extent // 2), 64), "rows": rows}


@primitive("compute the softmax of {block_or_loop} online", _suggest_blocks)
def online_softmax(
    kernel: Kernel, block_or_loop: Statement, keys: int = 64, rows: int = 1
) -> Rewrite:
    """Do a softmax and the sums that it weighs in one pass over blocks of keys: flash attention.

    Name any block or loop of it. Each block of `rows` queries keeps its greatest scores so far, and
    scales its sums down when they rise, so only `keys` by `rows` scores exist at a time. Blocks
    that a test of the indices masks wholly are skipped. Gives the loop over the blocks of keys.
    Legal when the loops leave one result, which takes the weights `exp(score - max)` only through
    sums over the keys. It changes rounding.
    """
    for name, size in (("keys", keys), ("rows", rows)):
        if not 0 < size <= MAX_BLOCK:
            raise ScheduleError(f"{name} must be from 1 to {MAX_BLOCK:,}, not {size}")
    top, found = _found(kernel, block_or_loop)
    roots = found.result.roots
    old = [kernel.body[position] for position in roots]
    require_plain(*(each for each in statements(old) if isinstance(each, Loop)))
    for in_tiles in (True, False):
        made, loop = OnlinePass(kernel, found, top, keys, rows, in_tiles).made()
        if (outside := _read_outside(old, made)) is None:
            break
    if outside is not None:
        raise ScheduleError(f"one pass might read outside {outside.name}", top, is_certain=False)
    body: list[Statement] = []
    for position, root in enumerate(kernel.body):
        body += made if position == roots[-1] else () if position in roots else (root,)
    return Rewrite(replace(kernel, body=tuple(body)), loop)
