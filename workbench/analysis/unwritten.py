"""Reads of a temporary's elements that nothing has written, and whether they do harm.

Caches and placed stages round their regions up to a box, so they may carry such elements along.
That is harmless until one reaches an argument, an address or the test of a store.
"""

from __future__ import annotations

from typing import Any

from workbench.analysis import presburger
from workbench.analysis.accesses import Role, Use, accesses, loop_values, uses
from workbench.analysis.lifetimes import unwritten_element
from workbench.analysis.presburger import Point, UndecidedError, element_names, make_map
from workbench.analysis.work import expression_operations
from workbench.ir.expr import Load, loads, split_condition
from workbench.ir.guards import tidy
from workbench.ir.index import MAX_SIZE, Index
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in

#: How often a value is followed round a cycle of blocks.
_ROUNDS = 3


def _is_exact(use: Use) -> bool:
    return Point("", use.site.variables).is_exact(use.access)


def _point(prefix: str, use: Use) -> str:
    return f"[{', '.join(Point(prefix, use.site.variables).names)}]"


def _earlier(first: Use, second: Use) -> Any:
    """The map from each run of `first` to the later runs of `second` on the same element."""
    one, other = Point("a", first.site.variables), Point("b", second.site.variables)
    depth, element = first.site.shared_depth(second.site), element_names(first.access)
    constraints = [*one.touches(first.access, element), *other.touches(second.access, element)]
    constraints += [
        presburger.precedes(one.names[:depth], other.names[:depth], first.order < second.order)
    ]
    text = presburger.conjunction(constraints)
    text = f"exists ({', '.join(element)} : {text})" if element else text
    return make_map(_point("a", first), _point("b", second), [text])


def _is_address(read: Use) -> bool:
    block, access = read.block, read.access
    inner = (each for load in (block.target, *block.loads) for each in loads(load)[1:])
    return Load(access.buffer, access.indices) in (x.substitute(loop_values(block)) for x in inner)


def _harm(kernel: Kernel, seed: Use) -> tuple[int, ...] | None:
    """An unwritten element that `seed` reads and that does harm. Raises if its trail is lost."""
    element = element_names(seed.access)
    touches = Point("a", seed.site.variables).touches(seed.access, element)
    # Each set of runs goes with the elements that spoiled it, as a map from those.
    spoiled = make_map(f"[{', '.join(element)}]", _point("a", seed), touches)
    for use in uses(kernel)[seed.access.buffer]:
        if use.access.role in (Role.WRITE, Role.INIT):
            spoiled = spoiled.subtract_range(_earlier(use, seed).range())
    pending, seen, is_lost = [(seed, spoiled, 0)], {}, False  # type: ignore[var-annotated]
    for read, spoiled, depth in pending:
        step = read.access.step | 1
        write = Use(read.site, next(x for x in accesses(read.block) if x.step == step))
        if not _is_exact(read) or depth > _ROUNDS * len(kernel.blocks):
            is_lost = True
        elif write.access.buffer in kernel.params or _is_address(read):
            return tuple(presburger.first_point(spoiled.domain().as_set()) or ())
        elif not _is_exact(write):
            is_lost = True
        elif (key := write.order) not in seen or not spoiled.is_subset(seen[key]):
            seen[key] = spoiled.union(seen.get(key, spoiled))
            group = uses(kernel)[write.access.buffer]
            # An update keeps what is spoiled, so only a plain store ends the trail.
            stores = [use for use in group if use.access.role in (Role.WRITE, Role.INIT)]
            for later in (use for use in group if use.access.reads and use.order != key):
                flow = _earlier(write, later)
                for store in stores:
                    flow = flow.subtract(_earlier(write, store).apply_range(_earlier(store, later)))
                if not (reached := spoiled.apply_range(flow)).is_empty():
                    pending.append((later, reached.coalesce(), depth + 1))
    if is_lost:
        raise UndecidedError("the value cannot be followed")
    return None


def _may_round_up(use: Use) -> bool:
    """Whether a step may have made the block: it is placed, or only passes values on."""
    block = use.block
    is_placed = [binding.as_var for binding in block.bindings] != list(use.site.variables)
    value = block.accumulation[1] if block.accumulation else block.value
    is_copy = not expression_operations(value) and accesses(block)[-1].is_certain
    return is_placed or (is_copy and all(x.buffer != block.buffer for x in loads(value)))


def harmful_read(kernel: Kernel) -> tuple[Use, tuple[int, ...]] | None:
    """A read that takes an unwritten element and lets it do harm, and that element."""
    # No call has other sizes than these. Near the greatest, a loop may end before its axis does.
    allowed = [guard for each in kernel.requires for guard in split_condition(each)[0]]
    allowed += [MAX_SIZE // 16 - Index.of(size) for size in sizes_in(kernel)]
    for buffer in kernel.temporaries:
        group = uses(kernel)[buffer]
        is_written = any(use.access.writes for use in group)
        for use in group:
            if not use.access.reads or (is_written and not _is_exact(use)):
                continue
            element, guards = None, tidy([*use.access.guards, *allowed])
            use = use._replace(access=use.access._replace(guards=guards)) if allowed else use
            try:
                if (element := unwritten_element(use, group, 0, may=True)) is not None:
                    if is_written:
                        element = presburger.decide(lambda: _harm(kernel, use))  # noqa: B023
            except UndecidedError:
                element = None if _may_round_up(use) else element
            if element is not None:
                return use, element
    return None
