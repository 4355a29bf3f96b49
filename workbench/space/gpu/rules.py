"""Which sketches each nest can have on a GPU, and the sketches of whole kernels made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import takewhile

from workbench.analysis.accesses import readers
from workbench.errors import ArgumentError
from workbench.ir.plain import only_block
from workbench.ir.program import IteratorKind, Kernel, Statement
from workbench.ir.tree import fresh_name
from workbench.runtime.cuda import architecture
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, fused, working_kernel
from workbench.space.composition import AllOf, NestSketch, combinations
from workbench.space.gpu.attention import fused_attention
from workbench.space.gpu.binding import AutoBind, bind_rest, unbound_nests
from workbench.space.gpu.groups import ALL_GROUPS, IntrinsicGroup
from workbench.space.gpu.matrices import as_product
from workbench.space.gpu.rows import rows_from
from workbench.space.gpu.tensor_cores import TensorCores
from workbench.space.gpu.tiling import ThreadTiles
from workbench.space.gpu.warpgroups import WarpGroups, suits_warp_groups
from workbench.space.online import with_rest
from workbench.space.prepare import is_unscheduled, prepare
from workbench.space.sketch import Sketch
from workbench.target import Target

#: A reduction with this much work for each of so few results is shared among blocks.
MIN_FACTORED_LENGTH = 1 << 16
MAX_FACTORED_RESULTS = 32


def _factor(sch: Schedule, name: str, count: int) -> None:
    whole = fused(sch, sch.get_loops(name)[-count:])
    sch.rfactor(sch.split(whole, [256, None])[0], -1)


def _prepare(sch: Schedule, eagerly: bool) -> None:
    """One block in each nest, without those that are better inlined."""
    prepare(sch, True, eagerly)
    for root in unbound_nests(sch):
        block = only_block(root)[1]
        if block is not None and is_unscheduled(root) and not as_product(root):
            reduced = block.iterators_of(IteratorKind.REDUCE)
            is_long = math.prod(v.extent for v in reduced) >= MIN_FACTORED_LENGTH
            if is_long and block.buffer.size <= MAX_FACTORED_RESULTS:
                attempt(sch, _factor, sch, block.name, len(reduced))


def _options(
    sch: Schedule, groups: Sequence[IntrinsicGroup], target: Target, root: Statement
) -> Sequence[NestSketch]:
    """The ways to schedule a nest, and perhaps the next ones with it."""
    kernel, arch = working_kernel(sch), str(target.arch)
    if not is_unscheduled(root):
        return []
    options: list[NestSketch] = []
    roots = [root]
    if product := as_product(root):
        has_epilogue = bool(readers(kernel, product.block.buffer))
        matching = [group for group in groups if group.matches(product, arch)]
        options = [TensorCores(product, group, target, has_epilogue) for group in matching]
        wide = [group for group in matching if suits_warp_groups(product, group, arch)]
        options += [WarpGroups(product, group, target, has_epilogue) for group in wide]
        if options:
            return options
        options = [ThreadTiles(product, target)]
        if min(product.size("m"), product.size("n")) >= 16:
            return options
    else:
        later = unbound_nests(sch)
        later = later[later.index(root) + 1 :]
        roots += takewhile(lambda each: is_unscheduled(each) and not as_product(each), later)
    options += filter(None, [rows_from(sch, roots, target), AutoBind(kernel, root, target)])
    return options


@lru_cache(maxsize=64)
def _sketches(
    kernel: Kernel, groups: tuple[IntrinsicGroup, ...], target: Target
) -> tuple[Sketch, ...]:
    found: dict[str, Sketch] = {}
    seen = set()
    for eagerly in (False, True):
        sch = Schedule(kernel, verify_steps=False)
        _prepare(sch, eagerly)
        if sch.mod in seen:
            continue
        seen.add(sch.mod)
        options = partial(_options, sch, groups, target)
        alone = partial(AutoBind, working_kernel(sch), target=target)
        for parts in combinations(unbound_nests(sch), options, alone):
            # Products go first, since they may take the maps around them in.
            parts.sort(key=lambda part: not isinstance(part.likely, ThreadTiles | TensorCores))
            names = [*dict.fromkeys(part.name for part in parts), *["recomputed"] * eagerly]
            name = fresh_name(" + ".join(names) or "as it is", found)
            labelled = [(f"{part.blocks[0]}.", part) for part in parts]
            found[name] = AllOf(name, labelled, partial(_prepare, eagerly=eagerly), bind_rest)
    return tuple(sorted(found.values(), key=lambda sketch: sketch.cost(sketch.default())))


class TensorCoreRule:
    """The GPU design rule, for a list of intrinsic groups from `wmma_group` or `intrinsic_group`.

    A product gets a sketch for every group that matches it, so one list serves kernels of
    different types. What matches none gets ordinary tiling, cross-thread reduction or auto-bind.
    Given to a search, it takes the place of the built-in rule, so no other groups are tried.
    """

    def __init__(self, groups: Sequence[IntrinsicGroup] = ALL_GROUPS) -> None:
        self.groups = tuple(groups)
        if not all(isinstance(group, IntrinsicGroup) for group in self.groups):
            raise ArgumentError(
                "TensorCoreRule takes a list of groups made by wb.wmma_group or wb.intrinsic_group."
            )

    def __call__(self, kernel: Kernel, target: Target) -> Sequence[Sketch]:
        if not target.is_gpu:
            return ()
        target = replace(target, threads=1, arch=architecture(target))
        found = [
            *_sketches(kernel, self.groups, target),
            *with_rest(fused_attention(kernel, target), kernel, target, self),
        ]
        return sorted(found, key=lambda sketch: sketch.cost(sketch.default()))
