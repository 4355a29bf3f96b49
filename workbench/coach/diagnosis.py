"""The one reason why the costliest block takes as long as it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.analysis.footprints import capacities
from workbench.analysis.work import expression_operations, points
from workbench.coach import faults
from workbench.coach.assembly import AssemblyLine
from workbench.coach.caches import Misses
from workbench.coach.faults import Nest, format_bytes
from workbench.ir.program import LoopKind
from workbench.measure.stopwatch import format_seconds
from workbench.runtime.roofs import Roofs

#: From this share of the busiest stretch of instructions on, spills are the fault.
SPILLS = 0.1
#: From this share of a buffer's accesses that miss L1 on, its stride is.
MISSES = 0.2
#: This share of a measured roof is as good as at it.
NEAR_ROOF = 0.6
#: Less work is over before a second thread would join it.
WORTH_SHARING_SECONDS = 10e-6

_TITLES = {
    "strided": "Strided access",
    "cache": "A working set past a cache",
    "chain": "A chain of dependent operations",
    "scalar": "Scalar code",
    "spills": "Spilled registers",
    "idle": "Idle cores",
    "roof": "At the roof already",
    "unclear": "No single cause",
}


class Diagnosis(NamedTuple):
    #: "strided", "cache", "chain", "scalar", "spills", "idle", "roof" or "unclear".
    kind: str
    title: str
    reason: str
    #: The id of the block.
    place: int | None

    def __repr__(self) -> str:
        return f"{self.title}. {self.reason}"


class Evidence(NamedTuple):
    """What was measured and simulated of one block."""

    seconds: float
    #: The run of instructions with no label in it that has the most of the block's samples.
    busiest: Sequence[AssemblyLine]
    misses: Misses
    #: Measures the roofs for a number of threads. That takes a while.
    roofs: Callable[[int], Roofs]


def _spills(nest: Nest, evidence: Evidence) -> str:
    count, total = sum(line.is_spill for line in evidence.busiest), len(evidence.busiest)
    if count < max(SPILLS * total, 2):
        return ""
    return (
        f"The innermost loop of {nest.block.name} keeps more values than this CPU has registers "
        f"({nest.target.processor.vector_registers} for vectors), so {count} of its {total} "
        "instructions save one to the stack or load one back."
    )


def _strided(nest: Nest, evidence: Evidence) -> str:
    if (found := nest.leaping()) is None:
        return ""
    name, misses = found[1].buffer.name, evidence.misses
    missed = misses.misses.get(name, (0,))[0]
    if missed < MISSES * nest.cost.points:
        return faults.strided(nest) if nest.vector else ""
    rate = missed / misses.accesses[name]
    return f"{faults.strided(nest)} In the simulator, {rate:.0%} of its accesses miss L1."


def _past(levels: tuple[str, ...]) -> Callable[[Nest, Evidence], str]:
    def check(nest: Nest, evidence: Evidence) -> str:
        figures = nest.cost.figures
        for level in levels if figures["memory"] > 0.7 * figures["core"] else ():
            if found := nest.overflowing(level):
                buffer, number = found[1].buffer, int(level[1]) - 1
                missed = evidence.misses.misses.get(buffer.name, (0, 0, 0))[number]
                moved = missed * evidence.misses.caches[number].line
                if moved >= 2 * found[1].line_bytes:
                    return (
                        f"{faults.past_a_cache(nest, (level,))} In the simulator, "
                        f"{format_bytes(moved)} of {buffer.name} come from beyond {level}."
                    )
        return ""

    return check


def _idle(nest: Nest, evidence: Evidence) -> str:
    return faults.idle(nest) if evidence.seconds >= WORTH_SHARING_SECONDS else ""


def _nearest_roof(nest: Nest, evidence: Evidence) -> tuple[float, str]:
    """The greater of a block's shares of the arithmetic peak and of a bandwidth, in words too."""
    block, processor = nest.block, nest.target.processor
    threads = nest.target.threads if any(x.kind is LoopKind.PARALLEL for x in nest.loops) else 1
    roofs, cores = evidence.roofs(threads), f"{threads} cores" if threads > 1 else "one core"
    rate = points(block) * expression_operations(block.value) / evidence.seconds
    found = nest.footprints(nest.loops[0]) if nest.loops else []
    size = sum(each.line_bytes for each in found)
    room = capacities(processor)
    level = "L2" if size <= room["L2"] * threads else "L3" if size <= room["L3"] else "memory"
    # A line that is written is fetched, and later written back.
    moved = size + sum(each.line_bytes for each in found if each.buffer == block.buffer)
    speed, bandwidth = moved / evidence.seconds, roofs.bandwidths[level]
    return max(
        (
            rate / roofs.peak,
            f"{block.name} does {rate / 1e9:.3g} GFLOP/s, and the peak measured here on {cores} "
            f"is {roofs.peak / 1e9:.3g}.",
        ),
        (
            speed / bandwidth,
            f"{block.name} has to move {format_bytes(moved)}, which it does at {speed / 1e9:.3g} "
            f"GB/s, and reading from {level} on {cores} was measured at {bandwidth / 1e9:.3g}.",
        ),
    )


def _roof(nest: Nest, evidence: Evidence) -> str:
    share, sentence = _nearest_roof(nest, evidence)
    return sentence if share >= NEAR_ROOF else ""


def _unclear(nest: Nest, evidence: Evidence) -> str:
    return (
        f"In its {format_seconds(evidence.seconds)}, none of the usual faults stands out. "
        + _nearest_roof(nest, evidence)[1]
    )


#: The first that holds is the diagnosis. Each would hide the gain of curing those after it.
_CHECKS: tuple[tuple[str, Callable[[Nest, Evidence], str]], ...] = (
    ("spills", _spills),
    ("strided", _strided),
    ("chain", lambda nest, _: faults.chain(nest)),
    ("cache", _past(("L3", "L2"))),
    ("scalar", lambda nest, _: faults.scalar(nest)),
    ("idle", _idle),
    ("roof", _roof),
    ("cache", _past(("L1",))),
    ("unclear", _unclear),
)
NOTHING_RUNS = Diagnosis("unclear", _TITLES["unclear"], "No statement runs.", None)


def diagnose(nest: Nest, evidence: Evidence) -> Diagnosis:
    reasons = ((kind, check(nest, evidence)) for kind, check in _CHECKS)
    kind, reason = next(pair for pair in reasons if pair[1])
    return Diagnosis(kind, _TITLES[kind], reason, nest.block.id)
