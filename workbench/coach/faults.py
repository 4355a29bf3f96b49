"""What can be wrong with the loops around a block, read from the IR and this machine's numbers.

Each function gives a sentence, or "" if the block is free of that fault.
"""

from __future__ import annotations

from collections.abc import Callable

from workbench.analysis.footprints import Footprint, capacities, footprints, working_set
from workbench.ir.program import Block, IteratorKind, Kernel, Loop, LoopKind
from workbench.ir.tree import site_of
from workbench.target import Target
from workbench.tuner.estimate import BlockCost, estimate


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return (
                f"{size / scale:.3g} {unit}" if size < 999 * scale else f"{size / scale:.0f} {unit}"
            )
    return f"{size:.0f} bytes"


class Nest:
    """A block of a kernel whose sizes are fixed, with the loops around it."""

    def __init__(self, kernel: Kernel, block: Block, target: Target) -> None:
        self.kernel, self.block, self.target = kernel, block, target
        self.loops = [loop for loop in site_of(kernel, block).loops if loop.extent > 1]
        costs = estimate(kernel, target).blocks
        self.cost: BlockCost = next(each for each in costs if each.block.name == block.name)
        self.vector = next((x for x in self.loops if x.kind is LoopKind.VECTORIZED), None)
        rolled = [x for x in self.loops if x.kind not in (LoopKind.UNROLLED, LoopKind.VECTORIZED)]
        #: The innermost loop that stays a loop, vector loops aside.
        self.inner = rolled[-1] if rolled else None

    def footprints(self, loop: Loop) -> list[Footprint]:
        own = {self.block.buffer, *self.block.reads}
        return [each for each in footprints(self.kernel)[loop.id] if each.buffer in own]

    def is_reduced(self, loop: Loop) -> bool:
        return loop.var in self.block.loops_of(self.block.iterators_of(IteratorKind.REDUCE))

    def leaping(self) -> tuple[Loop, Footprint] | None:
        """The loop of consecutive accesses, and the buffer in which it skips most of a line."""
        if (loop := self.vector or self.inner) is None:
            return None
        least = 3 if self.vector else self.target.processor.line_bytes // 2
        # Unrolled copies that read neighbours use whole lines, and are transposed in registers.
        unrolled = (x for x in self.loops if x.kind is LoopKind.UNROLLED and x.extent >= 4)
        turned = {x.buffer for each in unrolled for x in self.footprints(each) if x.stride == 1}
        found = [
            each
            for each in self.footprints(loop)
            if abs(each.stride or 0) * (1 if self.vector else each.buffer.dtype.bytes) >= least
            and each.buffer not in turned
        ]
        return (loop, max(found, key=lambda x: abs(x.stride or 0))) if found else None

    def overflowing(self, level: str) -> tuple[Loop, Footprint, int] | None:
        """A loop that comes back to a buffer after more than a cache holds, and those bytes."""
        room = capacities(self.target.processor)[level]
        for loop, inside in reversed([*zip(self.loops, self.loops[1:], strict=False)]):
            found = footprints(self.kernel)[inside.id]
            size = working_set(found, self.target.processor)[0]
            reused = {each.buffer for each in self.footprints(loop) if each.stride == 0}
            again = [each for each in found if each.buffer in reused and each.line_bytes > room / 4]
            if size > room and again and loop.kind is not LoopKind.VECTORIZED:
                return loop, max(again, key=lambda each: each.line_bytes), size
        return None


def strided(nest: Nest) -> str:
    if (found := nest.leaping()) is None:
        return ""
    loop, footprint = found
    name, element = footprint.buffer.name, footprint.buffer.dtype.bytes
    step, line = abs(footprint.stride or 0) * element, nest.target.processor.line_bytes
    if nest.vector:
        return (
            f"The lanes of {loop.name} lie {format_bytes(step)} apart in {name}, so each vector is "
            "put together from single elements."
        )
    return (
        f"Each step of {loop.name} moves {format_bytes(step)} in {name}, so it uses "
        f"{max(line // step, 1) * element} bytes of each {line}-byte cache line before it moves on."
    )


def past_a_cache(nest: Nest, levels: tuple[str, ...] = ("L3", "L2", "L1")) -> str:
    for level in levels:
        if found := nest.overflowing(level):
            loop, footprint, size = found
            room = capacities(nest.target.processor)[level]
            return (
                f"Each iteration of {loop.name} comes back to {footprint.buffer.name}, but touches "
                f"{format_bytes(size)} on the way, and {level} holds {format_bytes(room)}."
            )
    return ""


def chain(nest: Nest) -> str:
    figures = nest.cost.figures
    if nest.inner is None or figures["chain"] < 0.75 * figures["core"]:
        return ""
    what = "addition" if (nest.block.accumulation or ("",))[0] == "add" else "update"
    return (
        f"Along {nest.inner.name}, each {what} to {nest.block.buffer.name} waits for the one "
        "before it, which takes several cycles, while the core could start one in each."
    )


def scalar(nest: Nest) -> str:
    if nest.vector or not nest.loops:
        return ""
    bits = nest.target.processor.vector_bytes * 8
    return (
        f"{nest.block.name} computes one element at a time, and a {bits}-bit register of this "
        f"CPU holds {nest.cost.lanes}."
    )


def idle(nest: Nest) -> str:
    threads = nest.target.threads
    shared = next((x for x in nest.loops if x.kind is LoopKind.PARALLEL), None)
    if threads == 1 or (shared and nest.cost.figures["speed"] > 0.76):
        return ""
    if shared:
        return f"The {shared.extent} iterations of {shared.name} cannot keep {threads} cores busy."
    return f"{nest.block.name} runs on one core, though there are {threads}."


#: By the name of their kind, in the order in which they are worth mentioning.
FAULTS: dict[str, Callable[[Nest], str]] = {
    "strided": strided,
    "chain": chain,
    "scalar": scalar,
    "cache": past_a_cache,
    "idle": idle,
}
