"""Keeping the blocks of a kernel with open sizes inside its buffers.

Steps see an open axis at its greatest length, so the copies and temporaries that they make span
all of that. What lies beyond the sizes of a call is never used, so here it is cut off again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from workbench.analysis.accesses import Access, Role, accesses_under
from workbench.analysis.bounds import overruns
from workbench.analysis.lifetimes import home
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Load,
    all_of,
    call,
    holds,
    split_condition,
)
from workbench.ir.guards import NEVER, tidy
from workbench.ir.index import LONG, Index
from workbench.ir.limits import least_of_each, loop_stop
from workbench.ir.program import Block, Kernel, Loop, blocks_in
from workbench.ir.projection import project, upper_bounds
from workbench.ir.tree import blocks_using, map_blocks, site_of, with_blocks


def _own_accesses(block: Block) -> tuple[Access, ...]:
    return accesses_under(block, {v: Index.of(v) for v in block.iterators}, ())


def _missing_guards(block: Block, is_source: bool = False) -> Iterator[tuple[Access, Index]]:
    """What would keep in range the accesses that a block makes whenever it stores."""
    own = _own_accesses(block)
    implied = split_condition(block.condition)[0]
    always = {own[-1].guards, tidy([*block.domain, *implied])}
    for buffer, axis, index, example in overruns(block):
        for access in own if example is not None and (buffer.dims or is_source) else ():
            is_it = access.buffer == buffer and access.indices[axis] == index
            if is_it and access.guards in always and access.condition == TRUE:
                for guard in (index, buffer.lengths[axis] - 1 - index):
                    yield access, guard


def _clamped(block: Block, is_source: bool = False) -> Block:
    guards = tidy(guard for _, guard in _missing_guards(block, is_source))
    if not guards:
        return block
    # The init runs even if the sum is empty.
    late = [guard for guard in guards if not guard.variables.isdisjoint(block.reduced)]
    implied, rest = split_condition(block.condition)
    condition = all_of([*map(holds, tidy([*implied, *late])), rest]) if late else block.condition
    domain = tidy([*block.domain, *(guard for guard in guards if guard not in late)])
    return replace(block, domain=domain, condition=condition).bound(block.bindings, block.guards)


def with_requirements(kernel: Kernel) -> Kernel:
    """A kernel as its author wrote it, with what its accesses ask of the sizes as `requires`.

    `B[i]` under `range(N)` asks that B is as long. An access that no size saves stays as it is.
    """
    found: list[Expr] = []

    def change(block: Block) -> Block:
        asked = []
        for access, guard in _missing_guards(block, True):
            factors = [c for x in (guard, *access.guards) for atom, c in x.terms if atom.variables]
            failing = project([*access.guards, -guard - 1], lambda atom: not atom.variables)
            if failing == NEVER:
                continue
            # The projection is exact only for unit factors. Other accesses are checked as they run.
            if any(abs(factor) > 1 for factor in factors) and len(access.guards) > 1:
                return block
            real = [x for x in failing if abs(x.constant) < LONG]
            if all(factor > 0 and atom.low >= 0 for x in real for atom, factor in x.terms):
                return block  # All large sizes fail.
            asked.append(call("not", all_of(map(holds, real))))
        found.extend(asked)
        return _clamped(block, True) if asked else block

    body = map_blocks(kernel.body, change)
    return replace(kernel, body=body, requires=tuple(dict.fromkeys([*kernel.requires, *found])))


def _needed_lengths(
    kernel: Kernel, buffer: Buffer, of_reads: bool, in_part: bool
) -> list[Index] | None:
    """How much of each axis of a temporary is read, or written, if guards tell that.

    With `in_part`, an axis along a loop that only data ends keeps its greatest length.
    """
    group = [
        access
        for block in blocks_using(kernel, buffer)
        for access in _own_accesses(block)
        if access.buffer == buffer
        and (access.role is Role.READ and block.buffer != buffer if of_reads else access.writes)
    ]
    lengths = []
    for axis, size in enumerate(buffer.shape):
        last = Index.of(size - 1)
        if size >= LONG:
            found = least_of_each([upper_bounds(x.indices[axis], x.guards) for x in group])
            if found is None and not in_part:
                return None
            last = found or last
        lengths.append(last + 1)
    return lengths


def _with_buffer(kernel: Kernel, old: Buffer, new: Buffer) -> Kernel:
    def moved(load: Load) -> Load:
        return Load(new, load.indices) if load.buffer == old else load

    return with_blocks(kernel, blocks_using(kernel, old), lambda x: x.map_accesses(moved))


def with_ends(kernel: Kernel, loop: Loop) -> Kernel:
    """A kernel in which what an open loop prepares for itself stops where its results do."""
    outer = site_of(kernel, loop).variables
    inside = blocks_in(loop.body)
    own = [x for x in inside if len(home(kernel, x.buffer)) > len(outer)]
    others = tuple(x for x in inside if x not in own)
    for known in ((), outer) if others else ():
        stop = loop_stop(replace(loop, body=others), known)
        if stop is not None and stop.is_affine:
            end = partial(
                Block.substitute_loops, values={}, guards=(stop - 1 - Index.of(loop.var),)
            )
            endless = [x for x in own if loop_stop(replace(loop, body=(x,)), outer) is None]
            return with_blocks(kernel, endless, end)
    return kernel


def _has_lengths(buffer: Buffer) -> bool:
    return bool(buffer.dims) and all(x.terms or x.constant < LONG for x in buffer.dims)


def fitted(kernel: Kernel, before: Kernel | None = None) -> Kernel:
    """A kernel with lengths for its new temporaries, and its new blocks kept inside them all.

    New is what `before` did not have; with none, the temporaries that have no lengths yet.
    """
    kept = set(before.buffers) if before else set(filter(_has_lengths, kernel.buffers))
    pending = []
    for buffer in kernel.temporaries:
        if buffer not in kept and (buffer.dims or max(buffer.shape, default=0) >= LONG):
            pending.append(replace(buffer, dims=()))
            kernel = _with_buffer(kernel, buffer, pending[-1])
    settled = set(before.blocks if before else kernel.blocks)
    while True:
        fresh = [block for block in kernel.blocks if block not in settled]
        kernel = with_blocks(kernel, [x for x in fresh if _clamped(x) != x], _clamped)
        settled |= set(kernel.blocks)
        options = (
            (buffer, lengths)
            for of_reads, in_part in ((True, False), (False, False), (False, True))
            for buffer in reversed(pending)
            if (lengths := _needed_lengths(kernel, buffer, of_reads, in_part))
        )
        if (found := next(options, None)) is None:
            return (
                replace(kernel, requires=before.requires)
                if before and kernel.requires != before.requires
                else kernel
            )
        pending.remove(found[0])
        kernel = _with_buffer(kernel, found[0], found[0].resized(found[1]))
