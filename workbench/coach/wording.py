"""The words for a group of steps: what it does, why that helps, and a hint that gives no step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from workbench.analysis.footprints import capacities, footprints, working_set
from workbench.coach.faults import format_bytes
from workbench.coach.themes import COPIES, ENABLERS, Group, Step, Theme, register_tile
from workbench.ir.expr import Load
from workbench.ir.program import Block, Kernel, Loop, blocks_in
from workbench.ir.tree import find_site, named
from workbench.measure.stopwatch import BUSY_NOTE
from workbench.schedule.handles import unique_name
from workbench.schedule.primitive import PRIMITIVES
from workbench.target import Target

#: The most names that a title lists.
_MAX_NAMES = 4


class Words(NamedTuple):
    #: It begins in lower case, so that several can be joined.
    title: str
    reason: str
    hint: str


def listed(names: Iterable[str]) -> str:
    *first, last = [*dict.fromkeys(names)] or ["the kernel"]
    if len(first) >= _MAX_NAMES:
        first, last = first[: _MAX_NAMES - 1], f"{len(first) - _MAX_NAMES + 2} more"
    return f"{', '.join(first)} and {last}" if first else last


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def times(ratio: float) -> str:
    return f"{ratio:.3g}×" if ratio < 10 else f"{ratio:,.0f}×"


def labelled(text: str, is_estimate: bool, is_busy: bool) -> str:
    how = "a ratio of the emulator's estimates" if is_estimate else "measured"
    return f"{text}, {how}" + f" ({BUSY_NOTE})" * is_busy


class _Scene(NamedTuple):
    """A group, and the kernel after all steps, with its sizes fixed."""

    steps: Sequence[Step]
    kernel: Kernel
    target: Target

    def taking(self, *names: str) -> list[Step]:
        return [step for step in self.steps if step.name in names]

    def given(self, *names: str) -> list[str]:
        return [unique_name(x.before, each) for x in self.taking(*names) for each in x.places]

    def loops(self, *names: str) -> list[Loop]:
        """The loops that some steps were given, as they have ended up."""
        sites = (find_site(self.kernel, x.id) for step in self.taking(*names) for x in step.places)
        return [site.node for site in sites if site and isinstance(site.node, Loop)]

    @property
    def blocks(self) -> list[Block]:
        names = {name for step in self.steps for name in step.blocks}
        return [block for block in self.kernel.blocks if block.name in names]

    def lanes(self, blocks: Sequence[Block]) -> int:
        return self.target.lanes(max((x.buffer.dtype.bytes for x in blocks), default=4))


def _buffers(blocks: Iterable[Block]) -> str:
    return listed(block.buffer.name for block in blocks)


def _registers(scene: _Scene) -> Words:
    inside = blocks_in(scene.loops("unroll", "vectorize")) or scene.blocks
    block, tile = max(
        ((x, register_tile(scene.kernel, x)) for x in inside), key=lambda pair: len(pair[1])
    )
    lanes = scene.lanes([block])
    count = math.prod(-(-x.extent // (lanes if x.kind == "vectorized" else 1)) for x in tile)
    shape, name = "×".join(str(loop.extent) for loop in tile), block.buffer.name
    room = (
        "" if scene.target.is_gpu else f" of the {scene.target.processor.vector_registers} vector"
    )
    return Words(
        f"keep {'an' if tile[0].extent in (8, 11, 18) else 'a'} {shape} register tile of {name}",
        f"The tile stays in {count}{room} registers while the reduction runs. Its sums do not wait "
        "for each other, and each value that is loaded serves several of them.",
        f"Each value loaded for {name} is used once. Could it serve several sums in registers?",
    )


def _total_of(kernel: Kernel, block: Block) -> str:
    """The name of what a block adds up; or of what those sums are only the partial results of."""
    assert block.accumulation
    readers = [x for x in kernel.blocks if block.buffer in x.reads and x.buffer != block.buffer]
    if len(readers) == 1 and block.buffer not in kernel.params and readers[0].accumulation:
        combiner, operand = readers[0].accumulation
        is_joined = len(readers[0].buffer.shape) < len(block.buffer.shape)
        if is_joined and combiner == block.accumulation[0] and isinstance(operand, Load):
            return _total_of(kernel, readers[0])
    return block.buffer.name


def _lanes(scene: _Scene) -> Words:
    names, blocks = scene.given("vectorize", "tensorize"), blocks_in(scene.loops("vectorize"))
    count = f"{scene.lanes(blocks)} elements" if not scene.target.is_gpu else "neighbours"
    reason = f"One instruction then works on {count}."
    hint = "Which loop has independent iterations that touch neighbouring elements?"
    if factored := scene.taking("rfactor"):
        totals = [
            _total_of(step.before, block)
            for step in factored
            for block in blocks_in(step.places)
            if block.accumulation
        ]
        sums = listed(totals or scene.given("split")[:1] or scene.given("rfactor"))
        return Words(
            f"reduce {sums} in vector lanes",
            f"Each lane keeps a partial result, and they are joined at the end. {reason}",
            f"The updates of {sums} can go in any order. Could several run side by side?",
        )
    if tensorized := scene.taking("tensorize"):
        instruction = tensorized[0].named.arguments["tensor_intrin"]
        reason = "One instruction then does the work of a small nest of loops."
        return Words(f"use {instruction}", reason, "Has the hardware an instruction for this?")
    if scene.taking("reorder") and len(loops := scene.loops("vectorize")) == 1:
        found = footprints(scene.kernel)[loops[0].id]
        dense = [each.buffer.name for each in found if each.stride == 1]
        reason = f"It runs along the rows of {listed(dense)}. {reason}" if dense else reason
        if all(isinstance(each, Block) for each in loops[0].body) and not scene.taking("split"):
            return Words(f"make {names[0]} the innermost loop, and vectorize it", reason, hint)
    return Words(f"vectorize {listed(names or scene.given('split'))}", reason, hint)


def _threads(scene: _Scene) -> Words:
    names = listed(scene.given("parallel"))
    reason = f"The iterations are shared among {scene.target.threads} threads."
    if scene.taking("rfactor", "private_bins"):
        reason += " Each has partial results of its own, which are joined at the end."
    hint = "Which outer loop has iterations that could run on different cores?"
    return Words(f"run {names} in parallel", reason, hint)


def _bind(scene: _Scene) -> Words:
    axes = {x.named.arguments["thread_axis"]: x.places[0].name for x in scene.taking("bind")}
    hint = "Which loop should neighbouring threads run along, so that their accesses coalesce?"
    if "threadIdx.x" not in axes:
        return Words(f"bind {listed(axes.values())}", "More of the GPU then has work.", hint)
    along = listed(scene.given("fuse")[-1:] or scene.given("split")[:1] or [axes["threadIdx.x"]])
    reason = f"The 32 threads of a warp then take neighbouring values of {along}."
    return Words(f"run a warp's threads along {along}", reason, hint)


def _unroll(scene: _Scene) -> Words:
    loops = scene.loops("unroll")
    cut = scene.given("split")
    title = f"unroll {listed(cut)} by {loops[0].extent}" if len(loops) == len(cut) == 1 else ""
    return Words(
        title or f"unroll {listed(scene.given('unroll'))}",
        (f"{loops[0].extent} copies" if len(loops) == 1 else "Copies")
        + " of the body then share their loads and the cost of looping, and can overlap.",
        "The innermost loop does little in each turn. Could it do several iterations' work?",
    )


def _copy(scene: _Scene) -> Words:
    first = next(step for step in scene.steps if step.name in COPIES)
    copy = named(first.after, Block, first.made[0])[0]
    is_new = copy.buffer not in first.before.buffers
    source = (copy.reads or (copy.buffer,))[0] if is_new else copy.buffer
    name, scope = source.name, (copy.buffer if is_new else copy.reads[0]).scope
    if scope.startswith("shared"):
        return Words(
            f"stage {name} in shared memory",
            f"The threads of a block fetch a tile of {name} together, once, and all use it.",
            f"Several threads of a block read the same elements of {name}. Could they share them?",
        )
    if not is_new:
        return Words(
            f"build up {name} in a local copy",
            f"{name} is written once, when its values are final.",
            f"{name} is updated in memory again and again. Where else could the running value be?",
        )
    return Words(
        f"keep {name} in registers" if scene.target.is_gpu else f"pack {name}",
        f"The part of {name} that is read again and again is copied in the order of its use, so "
        "that those reads are one sweep over consecutive addresses.",
        f"{name} is read many times, and not in the order of its memory. Is a copy worth it?",
    )


def _cache(scene: _Scene) -> Words:
    cuts, processor = scene.taking("split", "tile"), scene.target.processor
    made = {each for step in cuts for each in step.results}
    names = listed(x.name for step in cuts for x in step.places if x.id not in made)
    hint = "Does the data that an outer loop comes back to still fit in a cache by then?"
    outer = [x for step in cuts for x in step.results[: len(step.places)]]
    sites = [site for each in outer if (site := find_site(scene.kernel, each))]
    deepest = max(sites, key=lambda site: len(site.loops), default=None)
    body = deepest.node.body if deepest and isinstance(deepest.node, Loop) else ()
    found = [footprints(scene.kernel)[x.id] for x in body if isinstance(x, Loop)]
    size, level = max((working_set(each, processor) for each in found), default=(0, "memory"))
    level = "L1" if level == "registers" else level
    if level == "memory" or scene.target.is_gpu:
        return Words(f"tile {names}", "The work is then done piece by piece.", hint)
    room = format_bytes(capacities(processor)[level])
    reason = f"One tile touches {format_bytes(size)}, which stays in the {room} of {level}."
    return Words(f"tile {names} for {level}", reason, hint)


def _fuse(scene: _Scene) -> Words:
    stages = [
        x for step in scene.steps if step.name not in ENABLERS for x in blocks_in(step.places)
    ]
    return Words(
        f"fuse {_buffers(stages)}",
        "The stages then share a loop, so that each uses its data while that is still in cache.",
        "One stage has passed over all of the data before the next begins. Must it?",
    )


def _inline(scene: _Scene) -> Words:
    names = listed(scene.given("compute_inline", "reverse_compute_inline"))
    return Words(
        f"inline {names}",
        "The values are then computed where they are used, and never stored.",
        "Is there a temporary that is stored only to be read back once?",
    )


def _skew(scene: _Scene) -> Words:
    names = listed(scene.given("skew", "wavefront", "affine_schedule"))
    hint = "The dependences forbid tiles and threads in this order. Is there another order?"
    if scene.taking("wavefront"):
        reason = "What lies on one diagonal is independent, so it can run at the same time."
        return Words(f"run {names} diagonal by diagonal", reason, hint)
    reason = "In the new order, the dependences allow tiles."
    return Words(f"{'skew' if scene.taking('skew') else 'reschedule'} {names}", reason, hint)


def _layout(scene: _Scene) -> Words:
    names = _buffers(x for step in scene.steps for x in blocks_in(step.places))
    if scene.taking("storage_align") and scene.target.is_gpu:
        return Words(
            f"pad the rows of {names}",
            "The elements of a column then lie in different banks of shared memory.",
            f"A warp has bank conflicts in {names}. In which banks does one of its columns lie?",
        )
    return Words(
        f"lay out {names} anew",
        "What is used together then lies together in memory.",
        "Do the temporaries lie in the order in which the innermost loop uses them?",
    )


def _order(scene: _Scene) -> Words:
    last = scene.taking("reorder")[-1].places[-1]
    site = find_site(scene.kernel, last.id)
    found = footprints(scene.kernel).get(last.id, ())
    dense = [each.buffer.name for each in found if each.stride == 1]
    is_innermost = site and all(isinstance(x, Block) for x in getattr(site.node, "body", ()))
    hint = "Would another order of the loops walk through memory more closely?"
    if is_innermost and dense:
        reason = f"{last.name} runs along the rows of {listed(dense)}."
        return Words(f"make {last.name} the innermost loop", reason, hint)
    title = f"reorder {', '.join(each.name for each in scene.taking('reorder')[-1].places)}"
    return Words(title, "That changes which data is used again soonest.", hint)


def _other(scene: _Scene) -> Words:
    first = scene.steps[0]
    summary = (PRIMITIVES[first.name].function.__doc__ or "").partition("\n")[0].replace("`", "")
    return Words(first.state.action, summary, f"Look at what the step {first.name} can do.")


def _rest(scene: _Scene) -> Words:
    reason = "These are the steps on the blocks that are estimated to take the least time."
    return Words(f"schedule {listed(x.name for x in scene.blocks)}", reason, "")


_WORDS: dict[Theme, Callable[[_Scene], Words]] = {
    Theme.SKEW: _skew,
    Theme.REGISTERS: _registers,
    Theme.COPY: _copy,
    Theme.CACHE: _cache,
    Theme.FUSE: _fuse,
    Theme.INLINE: _inline,
    Theme.BIND: _bind,
    Theme.LANES: _lanes,
    Theme.THREADS: _threads,
    Theme.LAYOUT: _layout,
    Theme.UNROLL: _unroll,
    Theme.ORDER: _order,
    Theme.OTHER: _other,
    Theme.REST: _rest,
}
_UNBLOCKING = {
    "serial": "makes {} plain again",
    "fission": "gives the statements in {} loops of their own",
    "hoist": "moves {} into loops of its own",
    "privatize": "gives each iteration of {} its own scratch array",
    "rfactor": "gives each iteration of {} a partial result of its own",
    "private_bins": "gives each run of {} bins of its own",
    "skew": "slants the loop inside {}, so that no dependence points backwards",
    "wavefront": "runs {} along diagonals, whose points are independent",
    "decompose_reduction": "moves the start of {} out of the loops",
}


def words_for(group: Group, kernel: Kernel, target: Target) -> Words:
    """`kernel` is the one after all steps, with its sizes fixed."""
    return _WORDS[group.theme](_Scene(group.steps, kernel, target))


def way_cleared(steps: Iterable[Step]) -> str:
    """A sentence on the step without which the others would be refused, if there is one."""
    for step in steps:
        if step.name in _UNBLOCKING:
            places = step.places if step.name == "serial" else step.places[:1]
            what = _UNBLOCKING[step.name].format(listed(each.name for each in places))
            return f"First {step.name} {what}, or the rest would be refused."
    return ""


def traffic_change(old: dict[str, Any] | None, new: dict[str, Any]) -> str:
    """What has become of a GPU's memory traffic, by the emulator's counts."""
    if old is None:
        return (
            f"Global accesses are {new['coalescing']:.0%} coalesced, with "
            f"{new['bank_conflicts']:,} bank conflicts."
        )
    parts = []
    if abs(new["coalescing"] - old["coalescing"]) >= 0.02:
        parts.append(f"coalescing goes from {old['coalescing']:.0%} to {new['coalescing']:.0%}")
    for key, noun in (("global_transactions",) * 2, ("bank_conflicts",) * 2):
        if new[key] != old[key]:
            parts.append(f"{noun.replace('_', ' ')} go from {old[key]:,} to {new[key]:,}")
    return f"By the emulator's counts, {listed(parts)}." if parts else ""
