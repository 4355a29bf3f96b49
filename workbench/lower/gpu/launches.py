"""The passes that turn one stage into one launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from workbench.analysis.accesses import accesses
from workbench.analysis.lifetimes import home
from workbench.analysis.tensor_cores import LEFT, least_capability
from workbench.ir.dtypes import DType
from workbench.ir.expr import Buffer, Load, call
from workbench.ir.guards import NEVER, tidy
from workbench.ir.index import LONG, ZERO, Index, Var
from workbench.ir.plain import only_block
from workbench.ir.program import Block, Loop, LoopKind, Statement, blocks_in
from workbench.ir.tree import fresh_name
from workbench.lower.flatten import Flattener
from workbench.lower.gpu.barriers import BarrierPlacer, gather_guards, touches
from workbench.lower.gpu.conflicts import may_cross
from workbench.lower.gpu.fragments import TileNest, orient_loads
from workbench.lower.gpu.limits import capability, check_geometry, check_memory
from workbench.lower.gpu.nodes import (
    Barrier,
    Body,
    FragmentMultiply,
    Launch,
    Serial,
    Step,
    is_private,
    leaves,
    reads,
    writes,
)
from workbench.lower.gpu.open_loops import grid_of, with_ends
from workbench.lower.gpu.prefetching import prefetch, slot_size
from workbench.lower.gpu.reductions import all_reduce, identity
from workbench.lower.gpu.stages import LaunchNest, is_group_product, uses_fragments
from workbench.lower.gpu.storage import LaunchStorage
from workbench.lower.gpu.vectors import substituted, vectorize
from workbench.lower.gpu.warpgroups import GroupNest, bracketed
from workbench.lower.invocations import called, invocation_of, matched
from workbench.lower.nodes import For, Instruction, Store, stores
from workbench.lower.storage import Layout, layout_of

#: Loops around no more statements than this are unrolled if they index registers.
MAX_AUTOMATIC_UNROLL = 256


def _slots(block: Block, loop: Loop) -> int:
    """How many slots the block's buffer should have. TVM's two annotations count too."""
    notes, stages = dict(block.annotations), dict(loop.annotations).get("software_pipeline_stage")
    if isinstance(asked := notes.get("buffer_stages"), int):
        return asked
    is_piped = isinstance(stages, tuple) and len(set(stages)) > 1
    return 2 if is_piped or "double_buffer_scope" in notes else 1


def _length(body: Iterable[Step]) -> int:
    """The number of instructions once all loops are unrolled."""
    return sum(x.var.extent * _length(x.body) if isinstance(x, Serial) else 1 for x in body)


class LaunchBuilder:
    """Lowers a stage. `layouts` and `shapes` gain its temporaries, and `flattener` its checks."""

    def __init__(
        self,
        stage: LaunchNest,
        arch: str,
        layouts: dict[Buffer, Layout],
        shapes: dict[Buffer, tuple[int, ...]],
        flattener: Flattener,
        with_code: bool,
    ) -> None:
        self.with_code = with_code
        self.grid = grid_of(stage)
        fixed = stage.geometry._replace(grid=(1, 1, 1)) if self.grid else stage.geometry
        check_geometry(stage.subject, fixed, arch)
        self.stage = stage
        self.arch = arch
        self.storage = LaunchStorage(stage)
        self.layouts = layouts
        self.shapes = shapes
        self.flattener = flattener
        layouts.update(self.storage.layouts)
        shapes.update({layout.flat: layout.shape for layout in self.storage.layouts.values()})
        self._names = {buffer.name for buffer in (*stage.kernel.buffers, *shapes)}
        self._originals = {block.id: block for block in stage.blocks}
        #: What goes before and after a statement, by its id, for a reduction across threads.
        self._before: dict[int, list[Step]] = {}
        self._after: dict[int, list[Step]] = {}
        self._prefetched: set[Buffer] = set()
        self._loops: dict[Var, list[Loop]] = {}

    def allocate(self, name: str, size: int, dtype: DType, scope: str) -> Buffer:
        buffer = Buffer(fresh_name(name, self._names), (size,), dtype, scope)
        self._names.add(buffer.name)
        self.shapes[buffer] = (size,)
        return buffer

    def build(self) -> Launch:
        stage = self.stage
        body = self._body(stage.thread_code(self.storage.placed), ())
        products = [leaf for leaf in leaves(body) if isinstance(leaf, FragmentMultiply)]
        body = orient_loads(stage, body, products)
        written = {load.buffer for leaf in leaves(body) for load in writes(leaf)}
        watched = {x for x in written if not is_private(x)} - self._prefetched
        if not stage.has_outermost_grid():
            self._check_blocks(body, {each for each in watched if each.scope == "global"})
        body = gather_guards(
            bracketed(BarrierPlacer(stage.geometry, watched, stage.counters)(body))
        )
        while body and isinstance(body[-1], Barrier):
            body = body[:-1]
        used = dict.fromkeys(
            x.buffer for leaf in leaves(body) for x in (*reads(leaf), *writes(leaf))
        )
        order = [layout.flat for layout in self.layouts.values()]
        launch = Launch(
            stage.name,
            stage.geometry,
            tuple(each for each in order if each in used and each.scope == "global"),
            stage.counters,
            tuple(each for each in used if each.scope != "global"),
            with_ends(stage, body, self._loops),
            self.grid,
            stage.tiles,
        )
        check_memory(stage.subject, launch, self.arch)
        return launch

    def _check_blocks(self, body: Body, watched: set[Buffer]) -> None:
        found = [touch for leaf in leaves(body) for touch in touches(leaf, watched)]
        grid = self.stage.geometry.block_variables
        for first in (touch for touch in found if touch.writes):
            for second in (touch for touch in found if touch.buffer == first.buffer):
                if first is second and first.is_atomic:
                    continue
                if may_cross(first, second, self.stage.counters, grid):
                    self.stage.refuse(
                        f"one block writes elements of {first.buffer.name} that another block of "
                        "the same launch uses, and no barrier spans blocks. Make the blockIdx "
                        "loops the outermost ones of their nest"
                    )

    def _body(self, body: Sequence[Statement], outer: tuple[Loop, ...]) -> Body:
        steps: list[Step] = []
        for each in body:
            inner = self._statement(each, outer)
            steps += [*self._before.get(each.id, ()), *inner, *self._after.get(each.id, ())]
        return tuple(steps)

    def _statement(self, statement: Statement, outer: tuple[Loop, ...]) -> Sequence[Step]:
        loops, block = only_block(statement)
        if block is not None and uses_fragments(block) and len(loops) <= self.stage.depth(block):
            return [self._for_warp(block, loops)]
        if block is not None and loops and len(loops) == self.stage.depth(block):
            if steps := self._called(loops[0], block):
                return steps
        if isinstance(statement, Block):
            original = self._originals[statement.id]
            is_atomic = self.stage.is_atomic(original)
            if is_atomic and is_private(self.layouts[statement.buffer].flat):
                self.stage.refuse(f"several threads update {statement.buffer.name}, which is local")
            if axes := self.stage.combining(original):
                return self._combined(statement, axes, outer, is_atomic)
            return self._atomic(statement) if is_atomic else self._stores(statement)
        self._loops.setdefault(statement.var, []).append(statement)
        if early := self._early_fills(statement):
            return self._prefetching(statement, early, outer)
        body = self._body(statement.body, (*outer, statement))
        is_vector = statement.kind is LoopKind.VECTORIZED and statement.extent < LONG
        if is_vector and all(isinstance(x, Store) and not x.combiner for x in body):
            # The lanes are independent, so each statement can take all of them in turn.
            stores = [each for each in body if isinstance(each, Store)]
            return [x for each in stores for x in vectorize(statement.var, each, self.allocate)]
        return [Serial(statement.var, body, self._is_unrolled(statement, body))] if body else []

    def _require_alone(self, block: Block) -> None:
        original = self._originals[block.id]
        if self.stage.combining(original) or self.stage.is_atomic(original):
            what = "fragments" if uses_fragments(block) else "tensorized parts"
            unit = "warps" if uses_fragments(block) else "threads"
            self.stage.refuse(f"{unit} cannot combine their {what} of {block.buffer.name}")

    def _for_warp(self, block: Block, loops: Sequence[Loop]) -> Step:
        self._require_alone(block)
        if is_group_product(block) and capability(self.arch) != 90:
            self.stage.refuse(f"{block.name} multiplies from shared memory, which needs sm_90")
        for buffer in () if self.stage.tiles.modelled else (block.buffer, *block.reads):
            needed = least_capability(buffer.dtype)
            if buffer.scope == LEFT and capability(self.arch) < needed:
                self.stage.refuse(f"tensor cores take {buffer.dtype} only from sm_{needed} on")
        kind = GroupNest if is_group_product(block) else TileNest
        return kind(self.stage, block, [x.var for x in loops], self.layouts).step()

    def _called(self, nest: Loop, block: Block) -> list[Step]:
        """A tensorized nest of one thread as a call, if its intrinsic has code."""
        intrinsic = self.stage.tensorized[block.id][0]
        if not self.with_code or (code := intrinsic.code_for("cuda")) is None:
            return []
        self._require_alone(block)
        invocation = invocation_of(intrinsic, code, "local")
        self.shapes.update({each: each.shape for each in invocation.operands})
        match, (plain,) = (
            matched(self.stage.kernel, nest, intrinsic.name),
            self.flattener.loop(nest),
        )
        assert isinstance(plain, For)
        return self._steps(called(plain, match, invocation, self.flattener))

    def _steps(self, body: Iterable[Instruction]) -> list[Step]:
        steps: list[Step] = []
        for each in body:
            if isinstance(each, For) and each.kind is LoopKind.VECTORIZED:
                steps += vectorize(each.var, stores(each.body)[0], self.allocate)
            elif isinstance(each, For):
                steps.append(Serial(each.var, tuple(self._steps(each.body)), True))
            elif isinstance(each, Store):
                steps.append(each)
        return steps

    def _atomic(self, block: Block) -> list[Store]:
        assert block.accumulation is not None
        op, operand = block.accumulation
        return [x._replace(combiner=op) for x in self._stores(replace(block, value=operand))]

    def _stores(self, block: Block) -> list[Store]:
        found = self.flattener.block(block)
        return [each for each in found if isinstance(each, Store) and each.guards != NEVER]

    def _is_unrolled(self, loop: Loop, body: Body) -> bool:
        if loop.kind is LoopKind.UNROLLED:
            return True
        # Registers have no addresses, so a buffer stays in them only if its indices are constants.
        return loop.extent * _length(body) <= MAX_AUTOMATIC_UNROLL and any(
            is_private(load.buffer) and loop.var in load.variables
            for leaf in leaves(body)
            for load in (*reads(leaf), *writes(leaf))
        )

    def _combined(
        self, block: Block, axes: list[Var], outer: tuple[Loop, ...], is_atomic: bool
    ) -> list[Store]:
        """Have each thread reduce into a register, and combine those after the reduction loops."""
        assert block.accumulation is not None
        op, operand = block.accumulation
        *init, update = (x for x in self.flattener.block(block) if isinstance(x, Store))
        inner = set(axes)
        top: Statement = block
        for loop in reversed(outer):
            users = [x for x in blocks_in(loop.body) if block.buffer in (x.buffer, *x.reads)]
            repeats = block.init is not None and loop.var not in block.loops_of(block.reduced)
            if loop.var in update.index.variables or len(users) > 1 or repeats or loop.thread:
                break
            inner.add(loop.var)
            top = loop

        dtype = block.buffer.dtype
        flat = self.allocate(f"{block.buffer.name}_part", 1, dtype, "local")
        self.layouts[flat] = layout_of(flat)._replace(flat=flat)
        part = Load(flat, (ZERO,))
        own = self.stage.own_axes(block.buffer, update.buffer.scope)
        elected = [-Index.of(axis) for axis in axes if axis not in own]
        target = accesses(block)[-1]
        places = [*zip(target.indices, block.buffer.lengths, strict=True)]
        guards = [guard for guard in update.guards if guard.variables.isdisjoint(inner)]
        if len(guards) < len(update.guards) and self.layouts[block.buffer].elements is None:
            places.append((update.index, Index.of(update.buffer.size)))
        guards += [g for index, size in places for g in (index, size - 1 - index)]
        final = [Store(update.buffer, update.index, call(op, update.target, part), tidy(guards))]
        if is_atomic:
            final = [final[0]._replace(value=part, combiner=op)]
        if init:
            first = substituted(init[0], {v: Index.of(v.start) for v in inner})
            is_same = first.guards == final[0].guards
            final = (
                [first._replace(value=call(op, first.value, part))] if is_same else [first, *final]
            )
        self._before.setdefault(top.id, []).append(Store(flat, ZERO, identity(op, dtype)))
        self._after.setdefault(top.id, []).extend(
            [
                *all_reduce(op, part, axes, self.stage.geometry, self.allocate),
                *(each._replace(guards=tidy([*each.guards, *elected])) for each in final),
            ]
        )
        value = call(op, part, operand)
        return self._stores(
            replace(block, buffer=flat, indices=(ZERO,), value=value, init=None, reduced=())
        )

    def _early_fills(self, loop: Loop) -> dict[int, Block]:
        """The nests in a loop that are to run ahead of it: the block of each, by the nest's id.

        Fetching early is only a matter of speed, so what does not qualify runs in place.
        """
        blocks, kernel = self.stage.blocks, self.stage.kernel
        written = [block.buffer for block in blocks]
        return {
            child.id: block
            for child in loop.body
            if (block := only_block(child)[1]) is not None
            and _slots(block, loop) > 1
            and self.storage.scopes.get(block.buffer) == "shared"
            and any(each.id == loop.id for each in home(kernel, block.buffer))
            and written.count(block.buffer) == 1
            and not any(load.buffer in written for load in block.loads)
        }

    def _prefetching(
        self, loop: Loop, early: dict[int, Block], outer: tuple[Loop, ...]
    ) -> list[Step]:
        fills = self._body([each for each in loop.body if each.id in early], (*outer, loop))
        work = self._body([each for each in loop.body if each.id not in early], (*outer, loop))
        count = max(_slots(block, loop) for block in early.values())
        steps, wider = prefetch(
            Serial(loop.var, work, loop.kind is LoopKind.UNROLLED),
            fills,
            [self.layouts[block.buffer].flat for block in early.values()],
            count,
            capability(self.arch) >= 80,
            self.allocate,
        )
        for old, new in wider.items():
            is_whole = slot_size(old) == old.size
            self.shapes[new] = (count, *(self.shapes[old] if is_whole else (slot_size(old),)))
        self._prefetched.update(wider.values())
        return [*steps, Barrier("every slot has been read")] if outer else steps
