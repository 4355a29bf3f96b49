"""What binding loops to a GPU's axes means for each block, and the bindings that mean nothing."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis.accesses import accesses
from workbench.analysis.dependences import Conflict, Violation, carried_conflict
from workbench.analysis.lifetimes import home
from workbench.ir.expr import Expr
from workbench.ir.index import Index, Var
from workbench.ir.plain import has_separate_reduction
from workbench.ir.program import Block, Kernel, Loop, blocks_in
from workbench.ir.solve import determined
from workbench.ir.tree import Site, block_sites

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


def is_hardware(loop: Loop) -> bool:
    """Whether a loop runs on blocks or on real threads."""
    return loop.thread in BLOCK_AXES or loop.thread in THREAD_AXES


def is_virtual(loop: Loop) -> bool:
    return loop.thread.startswith("vthread")


def concurrent_conflict(kernel: Kernel, loop: Loop) -> Conflict | None:
    """Why the iterations of a loop cannot run at once, in the way that its kind says.

    A GPU's threads can combine the parts of a reduction, and its blocks can update atomically.
    """
    return carried_conflict(kernel, loop, loop.thread in THREAD_AXES, is_hardware(loop))


def loops_used(block: Block) -> frozenset[Var]:
    """The loop variables that make a difference to what a block does."""
    parts: list[Index | Expr] = [*block.indices, *block.domain, block.value, block.condition]
    iterators = {v for part in parts for v in part.variables}
    if block.init is not None:
        iterators |= {*block.init.variables, *block.reduced}
    used = block.loops_of(iterators).union(*(guard.variables for guard in block.guards))
    return frozenset(v for v in used if v.extent > 1)


def owns(kernel: Kernel, loop: Loop, block: Block) -> bool:
    """Whether each iteration of a loop can have its own copy of what a block writes."""
    return any(each.id == loop.id for each in home(kernel, block.buffer))


def varying_blocks(kernel: Kernel, loop: Loop) -> frozenset[int]:
    """The ids of the blocks whose work differs from one iteration of a loop to the next.

    The others fill temporaries with the same values every time, so they can run once for all.
    """
    rest = blocks_in(loop.body)
    varying = [b for b in rest if loop.var in loops_used(b) or not owns(kernel, loop, b)]
    while True:
        buffers = {block.buffer for block in varying}
        wider = [b for b in rest if not buffers.isdisjoint((b.buffer, *b.reads))]
        if len(wider) == len(varying):
            return frozenset(block.id for block in varying)
        varying = wider


def combining_loops(kernel: Kernel, site: Site[Block]) -> list[Loop]:
    """The thread loops whose iterations all add to the same element."""
    block = site.node
    threads = [loop for loop in site.loops if loop.thread in THREAD_AXES and loop.extent > 1]
    if not threads or not block.accumulation:
        return []
    indices = accesses(block)[-1].indices
    if block.init is None and not all(index.is_affine for index in indices):
        return []
    used = {v for index in indices for v in index.variables}
    if block.init is not None:
        threads = [loop for loop in threads if loop.var in block.loops_of(block.reduced)]
    return [loop for loop in threads if loop.var not in used and not owns(kernel, loop, block)]


def _collisions(kernel: Kernel, site: Site[Block]) -> Iterator[tuple[Loop, Conflict]]:
    """The bound loops whose iterations may update one element, though they cannot combine."""
    block, target = site.node, accesses(site.node)[-1]
    combining = combining_loops(kernel, site)
    for depth, loop in enumerate(site.loops):
        if not is_hardware(loop) or any(loop is each for each in combining):
            continue
        if loop.var not in determined(target.indices, site.variables[:depth], target.guards):
            if not owns(kernel, loop, block) and (conflict := carried_conflict(kernel, loop)):
                yield loop, conflict


def is_atomic(kernel: Kernel, site: Site[Block]) -> bool:
    """Whether a block's updates have to be atomic."""
    is_update = site.node.accumulation is not None and site.node.init is None
    return is_update and any(_collisions(kernel, site))


def an_axis_means_one_loop(kernel: Kernel) -> Iterator[Violation]:
    for site in block_sites(kernel):
        outer: dict[str, Loop] = {}
        for loop in filter(is_hardware, site.loops):
            first = outer.get(loop.thread)
            if first is not None and first.extent > 1:
                if loop.thread in BLOCK_AXES or site.node.id in varying_blocks(kernel, first):
                    yield Violation(
                        f"{first.name} and {loop.name}, one inside the other, are both bound to "
                        f"{loop.thread}, and {site.node.name} needs every pair of their values. "
                        "An axis can be bound again only to fill a shared buffer that is the same "
                        "for all threads: bind the outer loop before compute_at, or use another "
                        "axis",
                        loop,
                    )
            outer[loop.thread] = loop


def threads_can_combine(kernel: Kernel) -> Iterator[Violation]:
    for site in block_sites(kernel):
        block = site.node
        is_bound = any(loop.thread in THREAD_AXES for loop in site.loops)
        if block.init is None or not is_bound or not block.accumulation:
            continue
        target = accesses(block)[-1]
        for loop, conflict in _collisions(kernel, site):
            if loop.thread in THREAD_AXES:
                yield Violation(
                    f"{loop.name} is bound to {loop.thread}, but {conflict}. Threads can combine "
                    "a reduction only if all of them update one element. After "
                    "decompose_reduction, they can update it atomically",
                    loop,
                    conflict,
                )
        for loop in combining_loops(kernel, site):
            if not all(index.is_affine for index in target.indices):
                yield Violation(
                    f"the threads of {loop.name} update an element of {block.buffer.name} that "
                    "depends on data, so they cannot combine their parts",
                    loop,
                )
            elif block.init is not None and not has_separate_reduction(block):
                yield Violation(
                    f"the threads of {loop.name} cannot combine {block.name}, since some loops "
                    "serve both its reduction and its other iterators",
                    loop,
                )
