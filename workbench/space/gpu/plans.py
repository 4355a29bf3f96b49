"""Plans: a part for each launch of a kernel. Also the rules that make them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import TypeVar

from workbench.analysis.accesses import readers
from workbench.errors import ArgumentError
from workbench.ir.plain import only_block
from workbench.ir.program import IteratorKind, Kernel, Statement, blocks_in
from workbench.runtime.cuda import architecture
from workbench.schedule.schedule import Schedule
from workbench.space.catalog import working_kernel
from workbench.space.cpu.prepare import inline, is_unscheduled, separate
from workbench.space.cpu.stage import attempt
from workbench.space.gpu.binding import AutoBind, bind_rest, unbound_nests
from workbench.space.gpu.matrices import as_product
from workbench.space.gpu.part import Part, fused
from workbench.space.gpu.rows import rows_from
from workbench.space.gpu.tensor_cores import ALL_GROUPS, IntrinsicGroup, TensorCores
from workbench.space.gpu.tiling import Tiling
from workbench.space.gpu.warpgroups import WarpGroups, suits_warp_groups
from workbench.space.sketch import Decisions, Sketch
from workbench.target import Target

T = TypeVar("T")

#: A reduction with this much work for each of so few results is shared among blocks.
MIN_FACTORED_LENGTH = 1 << 16
MAX_FACTORED_RESULTS = 32
#: Ways to schedule a nest that are guessed to be this many times slower than the best are dropped.
MAX_SLOWDOWN = 3.0


def _factor(sch: Schedule, name: str, count: int) -> None:
    whole = fused(sch, sch.get_loops(name)[-count:])
    sch.rfactor(sch.split(whole, [256, None])[0], -1)


def prepare(sch: Schedule, eagerly: bool) -> None:
    """One block in each nest, without those that are better inlined."""
    separate(sch)
    inline(sch, eagerly)
    for root in unbound_nests(sch):
        block = only_block(root)[1]
        if block is not None and is_unscheduled(root) and not as_product(root):
            reduced = block.iterators_of(IteratorKind.REDUCE)
            is_long = math.prod(v.extent for v in reduced) >= MIN_FACTORED_LENGTH
            if is_long and block.buffer.size <= MAX_FACTORED_RESULTS:
                attempt(sch, _factor, sch, block.name, len(reduced))


class Plan(Sketch):
    """The knobs of each part go by its first block, as in "C.depth"."""

    def __init__(self, parts: Sequence[Part], eagerly: bool) -> None:
        # Products go first, since they may take the maps around them in.
        self.parts = sorted(parts, key=lambda part: not isinstance(part, Tiling | TensorCores))
        self.eagerly = eagerly
        names = dict.fromkeys(part.name for part in self.parts)
        self.name = " + ".join([*names, *(["recomputed"] if eagerly else [])]) or "as it is"
        self.knobs = self._joined([part.knobs for part in self.parts])

    def _joined(self, each: Sequence[Mapping[str, T]]) -> dict[str, T]:
        pairs = zip(self.parts, each, strict=True)
        return {f"{part.blocks[0]}.{key}": x for part, own in pairs for key, x in own.items()}

    def _parted(self, decisions: Decisions) -> list[tuple[Part, Decisions]]:
        return [
            (x, {key: decisions[f"{x.blocks[0]}.{key}"] for key in x.knobs}) for x in self.parts
        ]

    def default(self) -> Decisions:
        return self._joined([part.default() for part in self.parts])

    def sample(self, rng: Random) -> Decisions:
        return self._joined([part.sample(rng) for part in self.parts])

    def cost(self, decisions: Decisions) -> float:
        return sum((part.cost(own) for part, own in self._parted(decisions)), 1.0)

    def features(self, decisions: Decisions) -> Mapping[str, float]:
        return self._joined([part.features(own) for part, own in self._parted(decisions)])

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        prepare(sch, self.eagerly)
        for part, own in self._parted(decisions):
            part.apply(sch, own)
        bind_rest(sch)


def _options(
    sch: Schedule, roots: Sequence[Statement], groups: Sequence[IntrinsicGroup], arch: str
) -> list[list[Part]]:
    """The ways to schedule the first of some nests and perhaps the next ones, the best first."""
    kernel, root = working_kernel(sch), roots[0]
    if not is_unscheduled(root):
        return [[AutoBind(kernel, root)]]
    options: list[list[Part]] = []
    if product := as_product(root):
        has_epilogue = bool(readers(kernel, product.block.buffer))
        matching = [group for group in groups if group.matches(product, arch)]
        options = [[TensorCores(product, group, arch, has_epilogue)] for group in matching]
        wide = [group for group in matching if suits_warp_groups(product, group, arch)]
        options += [[WarpGroups(product, group, arch, has_epilogue)] for group in wide]
        if options:
            return sorted(options, key=_least_cost)
        options = [[Tiling(product, arch)]]
        if min(product.size("m"), product.size("n")) >= 16:
            return options
        roots = roots[:1]
    else:
        ends = (n for n, each in enumerate(roots) if as_product(each) or not is_unscheduled(each))
        roots = roots[: next(ends, len(roots))]
    rows = rows_from(sch, roots)
    options += [[rows]] if rows else []
    options.append([AutoBind(kernel, each) for each in roots[: len(rows.firsts) if rows else 1]])
    options.sort(key=_least_cost)
    return [each for each in options if _least_cost(each) <= MAX_SLOWDOWN * _least_cost(options[0])]


def _least_cost(parts: Sequence[Part]) -> float:
    return sum(part.cost(part.default()) for part in parts)


@lru_cache(maxsize=64)
def _plans(kernel: Kernel, groups: tuple[IntrinsicGroup, ...], arch: str) -> tuple[Plan, ...]:
    plans: list[Plan] = []
    seen = set()
    for eagerly in (False, True):
        sch = Schedule(kernel, verify_steps=False)
        prepare(sch, eagerly)
        if sch.mod in seen:
            continue
        seen.add(sch.mod)
        choices = []
        roots = unbound_nests(sch)
        while roots:
            choices.append(_options(sch, roots, groups, arch))
            taken = {name for part in choices[-1][0] for name in part.blocks}
            roots = [root for root in roots if blocks_in([root])[0].name not in taken]
        # Every option is in some plan, without every combination being one.
        for rank in range(max(map(len, choices), default=1)):
            parts = [part for options in choices for part in options[rank % len(options)]]
            plans.append(Plan(parts, eagerly))
    return tuple(sorted(plans, key=lambda plan: plan.cost(plan.default())))


class TensorCoreRule:
    """The GPU design rule, for a list of intrinsic groups from `wmma_group`.

    A product gets a sketch for every group that matches it, so one list serves kernels of
    different types. What matches none gets ordinary tiling, cross-thread reduction or auto-bind.
    """

    def __init__(self, groups: Sequence[IntrinsicGroup] = ALL_GROUPS) -> None:
        self.groups = tuple(groups)
        if not all(isinstance(group, IntrinsicGroup) for group in self.groups):
            raise ArgumentError("TensorCoreRule takes a list of groups made by wb.wmma_group.")

    def __call__(self, kernel: Kernel, target: Target) -> Sequence[Sketch]:
        return _plans(kernel, self.groups, architecture(target)) if target.is_gpu else ()
