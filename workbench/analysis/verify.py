"""What must hold of every kernel: checked on input, after each step and before each build."""

from __future__ import annotations

from collections.abc import Iterator

from workbench.analysis import dot_products  # noqa: F401 (it declares them)
from workbench.analysis import tensor_cores as _registered  # noqa: F401
from workbench.analysis.bounds import overruns
from workbench.analysis.dependences import Violation
from workbench.analysis.intrinsics import tensorized_nests_still_match
from workbench.analysis.threads import (
    an_axis_means_one_loop,
    concurrent_conflict,
    threads_can_combine,
)
from workbench.analysis.unwritten import harmful_read
from workbench.ir.directory import directory
from workbench.ir.expr_text import index_text
from workbench.ir.index import MAX_SIZE, Index
from workbench.ir.node import per_node
from workbench.ir.program import Kernel, Loop, LoopKind, Statement, blocks_in
from workbench.ir.sizes import size_atoms
from workbench.ir.tree import all_loops, block_sites

#: The most copies of one statement that unrolled loops may make.
MAX_UNROLLED = 4096
#: The deepest nest. Python's parser reads the printed form of nothing much deeper.
MAX_DEPTH = 90


def _alone(kernel: Kernel, root: Statement) -> Kernel:
    """A top-level statement as a kernel, whose arguments are the buffers that outlive it."""
    used = dict.fromkeys(x for block in blocks_in([root]) for x in (*block.reads, block.buffer))
    holders = directory(kernel).holders
    shared = (x for x in used if len(holders(("buffer", x.name))) > 1 or x in kernel.params)
    return Kernel(kernel.name, tuple(shared), (root,))


@per_node
def verify(kernel: Kernel) -> Violation | None:
    """The first reason why the kernel cannot be built as it is scheduled, if there is one."""
    listed = directory(kernel)
    for position in listed.positions(listed.unverified):
        part = _alone(kernel, kernel.body[position]) if len(kernel.body) > 1 else kernel
        if violation := next((each for check in INVARIANTS for each in check(part)), None):
            return violation
    listed.unverified = ()
    return None


def verify_input(kernel: Kernel) -> Violation | None:
    """`verify`, and the faults that only an author can make: no step introduces them."""
    return next(_outside_buffers(kernel), None) or _unwritten(kernel) or verify(kernel)


def _nests_are_buildable(kernel: Kernel) -> Iterator[Violation]:
    for site in block_sites(kernel):
        if len(site.loops) > MAX_DEPTH:
            yield Violation(f"loops nest more than {MAX_DEPTH} deep", site.loops[MAX_DEPTH])
        copies = 1
        vector: Loop | None = None
        for loop in site.loops:
            if vector and loop.is_concurrent:
                yield Violation(
                    f"{loop.name} is {loop.kind} inside the vector loop {vector.name}, "
                    "whose lanes can hold only serial or unrolled loops",
                    loop,
                )
            vector = loop if loop.kind is LoopKind.VECTORIZED else vector
            copies *= loop.extent if loop.kind is LoopKind.UNROLLED else 1
            if loop is vector:
                # Lowering writes out a statement for each register, up to eight.
                copies *= min(max(loop.extent // 8, 1), 8)
            if copies > MAX_UNROLLED:
                count = "any number of" if loop.extent >= MAX_SIZE >> 1 else f"at least {copies:,}"
                yield Violation(
                    f"unrolling makes {count} copies of {site.node.name}, "
                    f"and the limit is {MAX_UNROLLED:,}",
                    loop,
                )


def _concurrent_loops_are_independent(kernel: Kernel) -> Iterator[Violation]:
    for loop in all_loops(kernel):
        if loop.is_concurrent and (conflict := concurrent_conflict(kernel, loop)):
            yield Violation(f"{loop.name} is {loop.kind}, but {conflict}", loop, conflict)


def _remedy(index: Index, size: Index) -> str:
    if index.terms:
        return "Shorten the loop, or guard the access with `if`"
    if -size.high <= index.constant < 0:
        last = index_text(size + index)
        return f"A negative index does not count from the end here; write {last}"
    return "Indices start at 0, and stay below the size"


def _outside_buffers(kernel: Kernel) -> Iterator[Violation]:
    for block in kernel.blocks:
        for buffer, axis, index, example in overruns(block):
            if example is not None:
                used = [f"{v.name}={n}" for v, n in example.items() if v in index.variables]
                is_number = index.terms and index.is_affine and not any(size_atoms(index))
                value = f" is {index.evaluate(example)}" if is_number else ""
                size = index_text(buffer.lengths[axis])
                yield Violation(
                    f"the index {index_text(index)}{value}{' at ' if used else ''}{', '.join(used)}"
                    f"{',' if value else ' is'} outside {buffer.name}, whose axis {axis} has size "
                    f"{size}. {_remedy(index, buffer.lengths[axis])}",
                    block,
                )


def _unwritten(kernel: Kernel) -> Violation | None:
    if (found := harmful_read(kernel)) is None:
        return None
    use, element = found
    return Violation(
        f"{use.access.buffer.name}[{', '.join(map(str, element)) or '()'}] is read before "
        "anything writes it. A temporary starts with no value, so store to it first",
        use.block,
    )


#: What must hold of each top-level statement.
INVARIANTS = (
    _nests_are_buildable,
    _concurrent_loops_are_independent,
    tensorized_nests_still_match,
    an_axis_means_one_loop,
    threads_can_combine,
)
