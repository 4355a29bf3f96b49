"""Auto-bind: one thread for each point of a nest's parallel loops. It suits every nest."""

from __future__ import annotations

import math
from collections.abc import Sequence

from workbench.analysis.dependences import carried_conflict
from workbench.analysis.work import points
from workbench.ir.plain import only_block
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import site_of
from workbench.lower.gpu.pipeline import is_bound
from workbench.lower.gpu.vectors import MAX_BYTES
from workbench.schedule.handles import Handle
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, blocks_by_name, fused, root_of, working_kernel
from workbench.space.composition import NestSketch
from workbench.space.gpu.launch_cost import memory_cycles
from workbench.space.sketch import Decisions, numbers, up_to
from workbench.target import Target

THREADS = 256
#: Under a sequential loop, this much parallel work is worth a launch for each iteration.
MIN_LAUNCHED_POINTS = 4096
#: A scatter whose independent loops are this long is left to those alone.
MIN_THREADS_WITHOUT_ATOMICS = 1 << 15


def plain_band(statement: Statement) -> list[Loop]:
    """The outer loops of a nest that can be reshaped together."""
    loops = only_block(statement)[0]
    marked = (n for n, x in enumerate(loops) if x.kind is not LoopKind.SERIAL or x.annotations)
    return loops[: next(marked, len(loops))]


def _scatters(block: Block) -> bool:
    """Whether a block updates elements that data chooses, as a histogram does."""
    is_update = block.accumulation is not None and block.init is None
    return is_update and not all(index.is_affine for index in block.indices)


def parallel_loops(kernel: Kernel, statement: Statement) -> list[Loop]:
    """The outer loops to give to threads. For a scatter, that includes those that need atomics."""
    band = plain_band(statement)
    loops = [loop for loop in band if loop.extent > 1]
    free = [loop for loop in loops if not carried_conflict(kernel, loop)]
    is_enough = math.prod(loop.extent for loop in free) >= MIN_THREADS_WITHOUT_ATOMICS
    if is_enough or not any(map(_scatters, blocks_in([statement]))):
        return free
    return [loop for loop in loops if not carried_conflict(kernel, loop, allow_updates=True)]


def handles(sch: Schedule, loops: Sequence[Loop]) -> list[Handle]:
    """Handles for loops of one band, by way of a block inside them."""
    inner = sch.get_loops(blocks_in(loops[0].body)[0].name)
    return [next(handle for handle in inner if handle.id == loop.id) for loop in loops]


def gathered(sch: Schedule, statement: Statement, loops: Sequence[Loop]) -> Handle:
    """Some loops of a nest's band, moved outermost and fused."""
    band = plain_band(statement)
    chosen = {loop.id for loop in loops}
    order = [*loops, *(loop for loop in band if loop.id not in chosen)]
    moved = handles(sch, order)
    if [loop.id for loop in order] != [loop.id for loop in band]:
        sch.reorder(*moved)
    whole: Handle = fused(sch, moved[: len(loops)])
    return whole


def _spread(sch: Schedule, loop: Handle, threads: int, lanes: int = 1) -> Handle:
    """Share a loop among blocks and threads, and give the thread loop."""
    threads = min(threads, -(-sch.get(loop).extent // lanes))
    block, thread, *lane = sch.split(loop, [None, threads, *([lanes] if lanes > 1 else [])])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    if lane:
        sch.vectorize(lane[0])
    return thread  # type: ignore[no-any-return]


def _keep_total_in_register(sch: Schedule, name: str, thread: Handle) -> None:
    sch.reverse_compute_at(sch.cache_write(name, 0, "local"), thread)


def _bind_outermost(
    sch: Schedule, root: Statement, loops: Sequence[Loop], threads: int, lanes: int
) -> None:
    thread = _spread(sch, gathered(sch, root, loops), threads, lanes)
    block = only_block(root)[1]
    if block is not None and block.init is not None:
        attempt(sch, _keep_total_in_register, sch, block.name, thread)


def _bind_inside(sch: Schedule, statement: Statement, threads: int, is_launched: bool) -> None:
    """Bind the first parallel loops under sequential ones: to grids, or to one block."""
    if not isinstance(statement, Loop):
        return
    kernel = working_kernel(sch)
    loop = site_of(kernel, statement).node
    parallel = {each.id for each in parallel_loops(kernel, loop)}
    if loop.id not in parallel:
        for child in loop.body:
            _bind_inside(sch, child, threads, is_launched)
        return
    band = plain_band(loop)
    count = next((n for n, each in enumerate(band) if each.id not in parallel), len(band))
    whole = fused(sch, handles(sch, band[:count]))
    if is_launched:
        _spread(sch, whole, threads)
    else:
        size = min(threads, sch.get(whole).extent)
        sch.bind(sch.split(whole, [None, size])[1], "threadIdx.x")


def bind_all(sch: Schedule, loops: Sequence[Handle], axes: Sequence[str]) -> None:
    """Bind each loop that runs more than once."""
    for loop, axis in zip(loops, axes, strict=True):
        if sch.get(loop).extent > 1:
            sch.bind(loop, axis)


def bind_to_one_thread(sch: Schedule, root: Statement) -> None:
    name = blocks_in([root])[0].name
    sch.bind(sch.add_unit_loop(next(iter(sch.get_loops(name)), name)), "threadIdx.x")


def bind_nest(sch: Schedule, root: Statement, threads: int = THREADS, lanes: int = 1) -> None:
    """Bind an unbound nest as widely as its dependences allow."""
    name = blocks_in([root])[0].name
    loops = parallel_loops(working_kernel(sch), root)
    # A later loop may be parallel only within one iteration of a sequential loop before it.
    for count in range(len(loops), 0, -1):
        if attempt(sch, _bind_outermost, sch, root, loops[:count], threads, lanes):
            return
    if isinstance(root, Loop):
        work = sum(map(points, blocks_in([root]))) // root.extent
        attempt(sch, _bind_inside, sch, root, threads, work >= MIN_LAUNCHED_POINTS)
    if not is_bound(root_of(sch, name)):
        bind_to_one_thread(sch, root_of(sch, name))


def unbound_nests(sch: Schedule) -> list[Statement]:
    return [root for root in working_kernel(sch).body if not is_bound(root)]


def bind_rest(sch: Schedule) -> None:
    for root in unbound_nests(sch):
        bind_nest(sch, root)


class AutoBind(NestSketch):
    name = "auto-bind"

    def __init__(self, kernel: Kernel, root: Statement, target: Target) -> None:
        self.target = target
        blocks = blocks_in([root])
        self.blocks = tuple(block.name for block in blocks)
        loops = parallel_loops(kernel, root)
        self.parallel = math.prod(loop.extent for loop in loops)
        self.work = sum(map(points, blocks))
        buffers = {buffer for block in blocks for buffer in (block.buffer, *block.reads)}
        self.moved = sum(min(x.size, self.work) * x.dtype.bytes for x in buffers)
        is_map = len(blocks) == 1 and self.parallel == self.work and bool(loops)
        is_map = is_map and not _scatters(blocks[0])
        widest = MAX_BYTES // blocks[0].buffer.dtype.bytes if is_map else 1
        lanes = tuple(
            n for n in (1, 2, 4, 8) if n == 1 or (n <= widest and loops[-1].extent % n == 0)
        )
        self.knobs = {
            "threads": up_to((32, 64, 128, 256, 512, 1024), self.parallel),
            "lanes": lanes,
        }

    def cost(self, decisions: Decisions) -> float:
        threads, lanes = numbers(decisions, "threads", "lanes")
        blocks = math.ceil(self.parallel / threads / lanes)
        latency = 30 * self.work / self.parallel * math.sqrt(lanes)
        issue = self.work * (1 + 2 / lanes) / 64 / min(blocks, self.target.gpu.processors)
        habit = 1 + abs(math.log2(threads / THREADS)) / 50
        return self.target.gpu.launch_cycles + habit * (
            latency + issue + memory_cycles(self.target.gpu, self.moved, self.parallel)
        )

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        # An earlier sketch may have taken the block into its own launch.
        is_left = self.blocks[0] in blocks_by_name(working_kernel(sch))
        if is_left and not is_bound(root := root_of(sch, self.blocks[0])):
            bind_nest(sch, root, *numbers(decisions, "threads", "lanes"))
