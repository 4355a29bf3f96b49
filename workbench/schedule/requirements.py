"""What several families of primitives require of their arguments."""

from __future__ import annotations

from workbench.ir.expr import Buffer
from workbench.ir.program import READ_ORDER, Block, Loop, LoopKind
from workbench.schedule.arguments import BufferChoice, BufferIndex
from workbench.schedule.errors import ScheduleError

SCOPES = (
    "global",
    "local",
    "shared",
    "shared.dyn",
    "wmma.matrix_a",
    "wmma.matrix_b",
    "wmma.accumulator",
)


def require_plain(*loops: Loop) -> None:
    """Refuse to replace a loop whose kind or annotations would be lost."""
    for loop in loops:
        if loop.kind is not LoopKind.SERIAL or loop.annotations:
            state = "annotated" if loop.kind is LoopKind.SERIAL else loop.thread or loop.kind
            undoing = "unannotate" if loop.kind is LoopKind.SERIAL else "serial"
            raise ScheduleError(
                f"{loop.name} is already {state}",
                loop,
                hint="Shape the loops first, and choose their kinds and annotations last. "
                f"The step {undoing} makes it plain again.",
            )


def require_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise ScheduleError(f"{scope!r} is not a storage scope", alternatives=SCOPES)


def numbered_reads(block: Block) -> dict[int, Buffer]:
    """The buffers that a block reads, by the positions that steps know them by."""
    order = dict(block.annotations).get(READ_ORDER)
    others = dict(enumerate(each for each in block.reads if each != block.buffer))
    # A step that changes what the block reads ends its declared order, as in TVM.
    if not isinstance(order, tuple) or {x for x in order if isinstance(x, int)} != {*others}:
        return dict(enumerate(block.reads))
    known: dict[object, Buffer] = {"own": block.buffer, **others}  # type: ignore[dict-item]
    return {position: known[each] for position, each in enumerate(order) if each in known}


def chosen_buffer(block: Block, choice: BufferChoice | BufferIndex, side: str = "read") -> Buffer:
    """The buffer of a block that a name, a position, or a side and position stands for."""
    sides = {"read": numbered_reads(block), "write": {0: block.buffer}}
    sides["any"] = {**sides["read"], max(sides["read"], default=-1) + 1: block.buffer}
    if isinstance(choice, tuple):
        side, choice = choice
    options = sides[side]
    for position, buffer in options.items():
        if choice in (position, buffer.name):
            return buffer
    raise ScheduleError(
        f"{block.name} has no {'' if side == 'any' else side + ' '}buffer {choice!r}",
        block,
        alternatives=[f"{n} ({buffer.name})" for n, buffer in options.items()],
        alternatives_are="It has",
    )
