"""The structures that a dependent nest can have, each with its knobs and a guess at its time."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property

from workbench.analysis.accesses import accesses
from workbench.ir.expr import Const, walk
from workbench.ir.program import Kernel, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import site_of
from workbench.schedule.errors import ScheduleError
from workbench.schedule.handles import Handle
from workbench.schedule.primitives.packing import made_from, operands
from workbench.schedule.schedule import Schedule
from workbench.space.common_steps import attempt, root_of, working_kernel
from workbench.space.composition import NestSketch
from workbench.space.cpu.dependent import panels, stencils
from workbench.space.cpu.dependent.facts import (
    between,
    footprint,
    is_independent,
    lanes_for,
    neighbours,
    only_loop,
    runs,
    traffic,
)
from workbench.space.cpu.dependent.inner_sums import schedule_inner_sums
from workbench.space.cpu.dependent.lanes import (
    LaneChoices,
    cycles_of,
    irregular_share,
    strip_width,
    vectorize_blocks,
)
from workbench.space.cpu.dependent.products import (
    TileChoices,
    as_product,
    product_cycles,
    schedule_product,
)
from workbench.space.cpu.dependent.threads import is_worth_sharing, share_out
from workbench.space.prepare import distribute
from workbench.space.sketch import Choice, Decisions
from workbench.target import Target

#: The guess for a knob moved from its default, and for lanes or threads given up.
OFF_DEFAULT, NO_LANES = 1.03, 3.0
UNHIDDEN = 0.2

_LANE_KNOBS: Mapping[str, tuple[Choice, ...]] = {
    "vectorize": ("by size", "inside", "in place", "no"),
    "vectors": (1, 2, 3, 4, 6, 8),
    "strip": (32, 64, 128, 256, 512, 1024),
}
_TILE_KNOBS: Mapping[str, tuple[Choice, ...]] = {
    "tile": ("best", "4x3", "6x2", "3x3", "4x2", "5x2", "2x4", "8x1", "8x3", "6x4", "12x2"),
    "columns": (24, 48, 72, 96, 144, 192),
    "depth": (64, 128, 192, 256, 384, 512, 1024),
    "pack_shared": ("if strided", "yes", "no"),
}
_PLAIN: Decisions = {"vectorize": "by size", "vectors": 4, "strip": 256}
_TILES: Decisions = {"tile": "best", "columns": 48, "depth": 256, "pack_shared": "if strided"}


def _lane_choices(decisions: Decisions) -> LaneChoices:
    given = {**_PLAIN, **decisions}
    return LaneChoices(str(given["vectorize"]), int(given["vectors"]), int(given["strip"]))


def _tile_choices(decisions: Decisions) -> TileChoices:
    given = {**_TILES, **decisions}
    shape = (0, 0) if given["tile"] == "best" else map(int, str(given["tile"]).split("x"))
    rows, vectors = shape
    sizes = int(given["columns"]), int(given["depth"])
    return TileChoices(rows, vectors, *sizes, str(given["pack_shared"]))


class _WholeNest(NestSketch):
    """What is legal shows only by trying, so the default is given, and not found by descent."""

    def __init__(
        self,
        kernel: Kernel,
        root: Statement,
        target: Target,
        knobs: Mapping[str, tuple[Choice, ...]],
        default: Decisions,
    ) -> None:
        self.kernel, self.root, self.target = kernel, root, target
        self.blocks = tuple(block.name for block in blocks_in([root]))
        self.knobs = {**knobs, "parallel": (1, 0) if target.threads > 1 else (0,)}
        if "tile" in knobs:
            room = target.processor.vector_registers
            shapes = [x for x in knobs["tile"][1:] if math.prod(map(int, str(x).split("x"))) < room]
            self.knobs = {**self.knobs, "tile": ("best", *shapes)}
        self._given = {**default, "parallel": self.knobs["parallel"][0]}

    def default(self) -> Decisions:
        return self._given

    @abstractmethod
    def cycles(self) -> float:
        """With the default decisions."""

    @cached_property
    def _cycles(self) -> float:
        return self.cycles()

    def cost(self, decisions: Decisions) -> float:
        moved = sum(value != decisions[knob] for knob, value in self._given.items())
        cycles = self._cycles * OFF_DEFAULT**moved
        cycles *= NO_LANES if decisions.get("vectorize") == "no" else 1
        return cycles * (1 if decisions["parallel"] else self.target.threads)

    def streaming(self, statement: Statement) -> float:
        """Cycles to bring what a statement touches from beyond the second level of cache."""
        processor, size = self.target.processor, footprint(statement)
        return size / processor.far_bytes if size > processor.caches[1] else 0.0

    def finish(
        self, sch: Schedule, piece: Statement, decisions: Decisions, may_share: bool
    ) -> None:
        """Schedule a nest whose order is settled."""
        if not isinstance(piece, Loop):
            return
        kernel, target = working_kernel(sch), self.target
        site = site_of(kernel, piece)
        may_share = may_share and bool(decisions["parallel"])
        product = as_product(kernel, site.node, target) if "tile" in decisions else None
        tiles = _tile_choices(decisions)
        if product and attempt(sch, schedule_product, sch, product, target, tiles, may_share):
            return
        before = neighbours(kernel, site.node)
        is_serial = may_share and not is_independent(kernel, site.node)
        made = schedule_inner_sums(sch, site.node, target, tiles, is_serial)
        if may_share and not made:
            _make_room_for_threads(sch, site.node, target)
        names = [x.name for x in blocks_in(between(working_kernel(sch), *before))]
        names = [name for name in names if name not in made]
        vectorize_blocks(sch, names, len(site.loops), target, _lane_choices(decisions))
        for each in between(working_kernel(sch), *before) if may_share else ():
            share_out(sch, each, target)


def _make_room_for_threads(sch: Schedule, loop: Loop, target: Target) -> None:
    """Bring independent iterations further out, or part them from one that they conflict with."""
    kernel = working_kernel(sch)
    if not is_worth_sharing(sch, loop, target) or is_independent(kernel, loop):
        return
    inner = only_loop(loop)

    def in_strips(inner: Loop) -> None:
        is_dense = irregular_share(inner) <= 0.5
        width = strip_width(inner.extent, target, 256) if is_dense else 4 * lanes_for(inner, target)
        strips = sch.split(inner, [None, width])[0]
        sch.reorder(strips, loop)
        if not is_independent(working_kernel(sch), sch.get(strips)):
            raise ScheduleError("the strips depend on each other")

    if inner and inner.extent >= 64 and is_independent(kernel, inner):
        if attempt(sch, in_strips, inner):
            return
    for each in loop.body:
        if isinstance(each, Loop) and is_worth_sharing(sch, each, target):
            if is_independent(working_kernel(sch), each) or not attempt(sch, sch.split_at, each):
                _make_room_for_threads(sch, sch.get(each), target)


class TriedNest(_WholeNest):
    """Its time is guessed from the loops that its default makes. Infinite if that is refused."""

    def cycles(self) -> float:
        sch, target = Schedule(self.kernel, verify_steps=False), self.target
        around = neighbours(self.kernel, self.root)
        if not attempt(sch, self.apply, sch, self.default()):
            return math.inf
        kernel, total, threads = working_kernel(sch), 0.0, 1
        for block in blocks_in(between(kernel, *around)):
            cycles, loops = cycles_of(kernel, block, target), site_of(kernel, block).loops
            if shared := next((x for x in loops if x.kind is LoopKind.PARALLEL), None):
                starts = math.prod(v.extent for v in site_of(kernel, shared).variables)
                threads = target.threads
                cycles /= threads
                cycles += target.processor.dispatch_cycles * starts / len(blocks_in(shared.body))
            total += cycles
        processor = target.processor
        moved = traffic(self.root, processor.caches[1] * target.threads) / processor.far_bytes
        # Arithmetic hides behind the stream from memory, but never wholly.
        least, most = sorted([total, moved / threads])
        return most + UNHIDDEN * least


class Dependent(TriedNest):
    """Keeps the order of a nest, and finds lanes and threads in it."""

    name = "dependent"

    def __init__(self, kernel: Kernel, root: Statement, target: Target) -> None:
        super().__init__(kernel, root, target, _LANE_KNOBS, _PLAIN)

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        self.finish(sch, root_of(sch, self.blocks[0]), decisions, True)


class GuardedProduct(_WholeNest):
    name = "product"

    def __init__(self, kernel: Kernel, root: Statement, target: Target) -> None:
        super().__init__(kernel, root, target, _TILE_KNOBS, _TILES)
        product = as_product(kernel, root, target)
        assert product is not None
        self.product = product

    def cycles(self) -> float:
        return (
            product_cycles(self.kernel, self.product, TileChoices(), self.target)
            / self.target.threads
        )

    def cost(self, decisions: Decisions) -> float:
        chosen = product_cycles(self.kernel, self.product, _tile_choices(decisions), self.target)
        return super().cost(decisions) * chosen / (self._cycles * self.target.threads)

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        product = as_product(working_kernel(sch), root_of(sch, self.blocks[0]), self.target)
        assert product is not None
        tiles, may_share = _tile_choices(decisions), bool(decisions["parallel"])
        schedule_product(sch, product, self.target, tiles, may_share)


class _Blocked(_WholeNest):
    def __init__(
        self,
        kernel: Kernel,
        root: Loop,
        target: Target,
        knobs: Mapping[str, tuple[Choice, ...]],
        default: Decisions,
    ) -> None:
        all_knobs = {**knobs, **_TILE_KNOBS, **_LANE_KNOBS}
        super().__init__(kernel, root, target, all_knobs, {**_PLAIN, **_TILES, **default})

    def cycles(self) -> float:
        # Nearly all terms end up in register tiles, which take two vectors of them in a cycle.
        terms = sum(runs(self.kernel, block) for block in blocks_in([self.root]))
        cycles = terms / lanes_for(self.root, self.target) * 0.7 + self.streaming(self.root)
        return cycles / self.target.threads + 20 * self.target.processor.dispatch_cycles

    def start(self, sch: Schedule) -> Loop:
        root = root_of(sch, self.blocks[0])
        assert isinstance(root, Loop)
        return panels.without_inits(sch, root)


class Panels(_Blocked):
    """A factorization, a solve or the like, a panel at a time."""

    name = "panels"

    def __init__(self, kernel: Kernel, root: Loop, target: Target) -> None:
        lanes = lanes_for(root, target)
        heavy = panels.heavy_updates(kernel, root)
        is_vector = all(len(site_of(kernel, block).loops) < 3 for block in heavy)
        is_ahead = not any(panels.bounding_loops(kernel, block, root) for block in heavy)
        width = 64 if is_vector else 32 if is_ahead else 12 if lanes <= 4 else 16
        knobs = {"panel": (8, 12, 16, 24, 32, 48, 64, 128), "panels_together": (1, 2, 4, 8, 16)}
        super().__init__(kernel, root, target, knobs, {"panel": width, "panels_together": 1})

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        pivot = panels.with_pivot_outermost(sch, self.start(sch))
        width, together = int(decisions["panel"]), int(decisions["panels_together"])
        widths = [width * together, width] if together > 1 else [width]
        for piece in panels.in_panels(sch, pivot, widths)[1]:
            self.finish(sch, piece, decisions, True)


class TiledRecurrence(_Blocked):
    """A table in which each entry sums over those between its row and its column."""

    name = "tiles"

    def __init__(self, kernel: Kernel, root: Loop, target: Target) -> None:
        width = 12 if lanes_for(root, target) <= 4 else 16
        super().__init__(kernel, root, target, {"size": (8, 12, 16, 24, 32, 48)}, {"size": width})

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        root, size = self.start(sch), int(decisions["size"])
        rows, columns, *inner = sch.tile([root, root.body[0]], [size, size])
        along = sch.wavefront(rows, columns, 1)[1] if decisions["parallel"] else None
        tile = [sch.get(each) for each in inner]
        sums = panels.sums_in(working_kernel(sch), tile[0], blocks_in(tile[0].body))
        panels.cut_at_edges(sch, tile, sums)
        for piece in distribute(sch, sch.get(inner[0])):
            self.finish(sch, piece, decisions, False)
        if along is not None:
            sch.parallel(along)


class TimeTiles(_WholeNest):
    """Sweeps over a grid, several steps at a time on a part that stays in the cache."""

    name = "time tiles"

    def __init__(
        self, kernel: Kernel, stencil: stencils.Stencil, root: Loop, target: Target
    ) -> None:
        self.stencil = stencil
        buffers = {x.buffer for block in blocks_in(root.body) for x in accesses(block)}
        point = stencils.inner_points(stencil) * sum(x.dtype.bytes for x in buffers if x.size > 64)
        points = max(target.processor.caches[1] // 2 // max(point, 1), 16)
        sizes = (4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)

        def near(wanted: float) -> int:
            return min(sizes, key=lambda size: abs(math.log(size / wanted)))

        knobs: dict[str, tuple[Choice, ...]] = {"width": sizes}
        default: dict[str, Choice] = {"width": near(points / 2)}
        if len(stencil.skews) > 1:
            is_last = stencils.inner_points(stencil) == 1
            width = near(256 if is_last else math.sqrt(points))
            knobs["height"] = sizes[:10]
            height = 16 if stencil.is_recurrent and is_last else near(min(points / width, 32))
            default = {"width": width, "height": height}
        if stencil.time:
            knobs["steps"] = (2, 4, 6, 8, 12, 16, 24, 32, 64)
            # With one axis, only tiles of different steps can run side by side.
            few = near(max(stencil.time.extent / (2 * target.threads), 2))
            default["steps"] = 32 if len(stencil.skews) > 1 else min(few, 32)
        if stencil.is_recurrent:
            knobs["diagonals"], default["diagonals"] = (1, 0), 1
        super().__init__(kernel, root, target, knobs, default)

    def cycles(self) -> float:
        kernel, target = self.kernel, self.target
        lanes = 3 if self.stencil.is_recurrent else lanes_for(self.root, target)
        cycles = sum(cycles_of(kernel, block, target) for block in blocks_in([self.root])) / lanes
        cycles += self.streaming(self.root)
        return cycles / target.threads + 50 * target.processor.dispatch_cycles

    def apply(self, sch: Schedule, decisions: Decisions) -> None:
        root = root_of(sch, self.blocks[0])
        assert isinstance(root, Loop)
        stencil = stencils.as_stencil(working_kernel(sch), root)
        assert stencil is not None
        loops = [*[root] * bool(stencil.time), *stencils.straightened(sch, stencil)]
        sizes = [int(decisions[knob]) for knob in ("steps", "height", "width") if knob in decisions]
        sizes = [min(size, sch.get(loop).extent) for loop, size in zip(loops, sizes, strict=True)]
        made: list[Handle] = sch.tile(loops, sizes)
        tiles, points = made[: len(loops)], made[len(loops) :]
        along = sch.wavefront(*tiles[-2:], 1)[1] if decisions["parallel"] else None
        if decisions.get("diagonals") and stencils.inner_points(stencil) == 1:
            # The entries on a diagonal do not wait for each other, so they overlap in time.
            if attempt(sch, sch.wavefront, *points[-2:]):
                points = []
        for piece in distribute(sch, sch.get(points[-1])) if points else ():
            self.finish(sch, piece, decisions, False)
        if along is not None:
            sch.parallel(along)


def dependent_options(kernel: Kernel, root: Statement, target: Target) -> list[NestSketch]:
    """The structures that change the order of a nest, as far as they suit it."""
    if not isinstance(root, Loop):
        return []
    found: list[NestSketch] = []
    if product := as_product(kernel, root, target):
        block = product.block
        is_cut = any(len(guard.variables) > 1 for guard in accesses(block)[-1].guards)
        parts = (x for load in operands(block) for x in made_from(block.value, load))
        has_factor = any(isinstance(each, Const) for part in parts for each in walk(part))
        # As in `A @ A`, where a cache of the buffer would serve both sides.
        is_square = len({x.buffer for x in operands(block)}) == 1 and product.operations == 1
        if is_cut or has_factor or is_square or block.accumulation is None:
            found.append(GuardedProduct(kernel, root, target))
        return found
    if is_independent(kernel, root):
        return found
    if panels.has_pivot(kernel, root):
        heavy = panels.heavy_updates(kernel, root)
        is_between = all(len(panels.bounding_loops(kernel, x, root)) > 1 for x in heavy)
        sketch = TiledRecurrence if is_between and only_loop(root) else Panels
        found.append(sketch(kernel, root, target))
    if stencil := stencils.as_stencil(kernel, root):
        found.append(TimeTiles(kernel, stencil, root, target))
    return found
