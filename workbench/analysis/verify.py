"""What must hold of every kernel: checked on input, after each step and before each build."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from workbench.analysis.accesses import uses
from workbench.analysis.bounds import overruns
from workbench.analysis.dependences import Conflict, carried_conflict
from workbench.analysis.lifetimes import unwritten_element
from workbench.analysis.presburger import Point, UndecidedError
from workbench.ir.expr import Buffer, Call, Const, Expr
from workbench.ir.expr_text import index_text
from workbench.ir.node import per_node
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement
from workbench.ir.tree import all_loops, block_sites, site_of

#: The most copies of one statement that unrolled loops may make.
MAX_UNROLLED = 4096
#: The deepest nest. Python's parser reads the printed form of nothing much deeper.
MAX_DEPTH = 90


@dataclass(frozen=True)
class Violation:
    reason: str
    place: Statement
    conflict: Conflict | None = None


Invariant = Callable[[Kernel], Iterator[Violation]]
_invariants: list[Invariant] = []


def invariant(check: Invariant) -> Invariant:
    """Add a check to those that `verify` makes."""
    _invariants.append(check)
    return check


@per_node
def _verdicts(_kernel: Kernel) -> dict[Invariant, Violation | None]:
    return {}


def verify(kernel: Kernel) -> Violation | None:
    """The first reason why the kernel cannot be built as it is scheduled, if there is one."""
    # A kernel may be verified before the module that adds some check is imported.
    known = _verdicts(kernel)
    for check in _invariants:
        if check not in known:
            known[check] = next(check(kernel), None)
        if known[check]:
            return known[check]
    return None


def verify_input(kernel: Kernel) -> Violation | None:
    """`verify`, and the faults that only an author can make: no step introduces them."""
    return next(_outside_buffers(kernel), None) or next(_unwritten(kernel), None) or verify(kernel)


@invariant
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
                yield Violation(
                    f"unrolling makes at least {copies:,} copies of {site.node.name}, "
                    f"and the limit is {MAX_UNROLLED:,}",
                    loop,
                )


@invariant
def _concurrent_loops_are_independent(kernel: Kernel) -> Iterator[Violation]:
    for loop in all_loops(kernel):
        if loop.is_concurrent:
            # GPU threads can combine the parts of a reduction among themselves.
            combines = loop.thread.startswith("threadIdx")
            if conflict := carried_conflict(kernel, loop, allow_reduction=combines):
                yield Violation(f"{loop.name} is {loop.kind}, but {conflict}", loop, conflict)


def _outside_buffers(kernel: Kernel) -> Iterator[Violation]:
    for block in kernel.blocks:
        for buffer, axis, index, example in overruns(block):
            if example is not None:
                used = [f"{v.name}={n}" for v, n in example.items() if v in index.variables]
                value = f" is {index.evaluate(example)}" if index.terms and index.is_affine else ""
                yield Violation(
                    f"the index {index_text(index)}{value}{' at ' if used else ''}{', '.join(used)}"
                    f"{',' if value else ' is'} outside {buffer.name}, whose axis {axis} has size "
                    f"{buffer.shape[axis]}. Shorten the loop, or guard the access with `if`",
                    block,
                )


def _is_as_written(kernel: Kernel, block: Block) -> bool:
    return all(binding.as_var for binding in block.bindings) and len(block.bindings) == len(
        site_of(kernel, block).loops
    )


def _stem(buffer: Buffer) -> str:
    """The name from which those of its copies were made, whatever `set_scope` has added since."""
    return re.split("_(?:global|local|shared|wmma)", buffer.name)[0]


def _copied(value: Expr) -> Expr:
    """What a value passes on, without the casts and the constant padding around it."""
    match value:
        case Call(op="cast", args=(inner,)) | Call(op="select", args=(_, inner, Const())):
            return _copied(inner)
    return value


def _fills_a_cache(block: Block, buffer: Buffer) -> bool:
    is_copy = block.init is None and block.loads == (_copied(block.value),)
    return is_copy and block.buffer.name.startswith(f"{_stem(buffer)}_")


def _joins_partial_results(block: Block, buffer: Buffer) -> bool:
    """Whether it is the second step that `rfactor` makes, which runs over a whole box."""
    is_partial = (x.name.startswith(_stem(buffer)) and "_rf" in x.name for x in block.reads)
    return block.buffer == buffer and any(is_partial)


def _unwritten(kernel: Kernel) -> Iterator[Violation]:
    for buffer in kernel.temporaries:
        all_uses = uses(kernel)[buffer]
        is_written = any(use.access.writes for use in all_uses)
        for use in all_uses:
            if not use.access.reads:
                continue
            if is_written and (
                not Point("", use.site.variables).is_exact(use.access)
                # Placed stages and caches round their regions up, and may carry unused elements.
                or not _is_as_written(kernel, use.block)
                or _fills_a_cache(use.block, buffer)
                or _joins_partial_results(use.block, buffer)
            ):
                continue
            try:
                element = unwritten_element(use, all_uses, 0, may=True)
            except UndecidedError:
                continue
            if element is not None:
                yield Violation(
                    f"{buffer.name}[{', '.join(map(str, element)) or '()'}] is read before "
                    "anything writes it. A temporary starts with no value, so store to it first",
                    use.block,
                )
