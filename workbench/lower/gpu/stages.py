"""One stage of a kernel, as the code that each of its threads runs.

Bound loops dissolve into the block and thread indices. That keeps the meaning of the sequential
loops, since their iterations are independent once each has its own temporaries:

- A block that does the same in every iteration of a thread loop runs once for all of them. An
  inner loop bound to the same axis then shares out that work: a cooperative fetch.
- A block outside the loops of some axis runs in every thread along it if each has its own copy of
  the target, and else in the first.
- A virtual thread loop moves in to each statement that depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from workbench.analysis.exits import data_loops
from workbench.analysis.intrinsics import INTRINSICS, Intrinsic, Match, tensorized_as
from workbench.analysis.tensor_cores import TYPE_PAIRS, USUAL_SIZE
from workbench.analysis.threads import (
    BLOCK_AXES,
    THREAD_AXES,
    combining_loops,
    is_atomic,
    is_hardware,
    is_virtual,
    varying_blocks,
)
from workbench.errors import BuildError
from workbench.ir.expr import Buffer
from workbench.ir.index import Index, Var
from workbench.ir.plain import only_block
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement, blocks_in, statements
from workbench.ir.tree import site_of
from workbench.lower.gpu.nodes import WARP, Geometry, TileSet, is_fragment
from workbench.lower.invocations import matched

MAX_UNROLLED_VIRTUAL = 16


def uses_fragments(block: Block) -> bool:
    return any(map(is_fragment, (block.buffer, *block.reads)))


def is_group_product(block: Block) -> bool:
    """Whether a block adds to fragments straight from shared memory."""
    scopes = {each.scope.removesuffix(".dyn") for each in block.reads if each != block.buffer}
    return is_fragment(block.buffer) and block.accumulation is not None and scopes == {"shared"}


class LaunchNest:
    """A statement that becomes one launch. `counters` are the loops on the host around it."""

    def __init__(self, kernel: Kernel, root: Statement, counters: Sequence[Var]) -> None:
        self.kernel = kernel
        self.root = root
        self.counters = tuple(counters)
        self.blocks = blocks_in([root])
        self.name = self.blocks[-1].name
        loops = [each for each in statements([root]) if isinstance(each, Loop)]
        self.bound = [loop for loop in loops if is_hardware(loop)]
        self.ended_by_data = {loop.id for loop in data_loops(root)}
        sizes = dict.fromkeys((*BLOCK_AXES, *THREAD_AXES), 1)
        for loop in self.bound:
            sizes[loop.thread] = max(sizes[loop.thread], loop.extent)
        if any(map(uses_fragments, self.blocks)):
            if sizes["threadIdx.x"] > WARP:
                self.refuse(
                    f"tensor cores need threadIdx.x for the {WARP} lanes of a warp, but a loop of "
                    f"{sizes['threadIdx.x']} is bound to it. Bind warps to threadIdx.y"
                )
            sizes["threadIdx.x"] = WARP
        self.geometry = Geometry(
            *(tuple(map(sizes.__getitem__, x)) for x in (BLOCK_AXES, THREAD_AXES))
        )
        self.axes = self.geometry.variables
        #: By the id of each tensorized block, its intrinsic and how it matches that.
        self.tensorized: dict[int, tuple[Intrinsic, Match]] = {}
        for loop in loops:
            if name := tensorized_as(loop):
                match = matched(kernel, loop, name)
                self.tensorized[match.block.id] = INTRINSICS[name], match
        self.tiles = self._tile_set()
        self._varying = {
            loop.id: varying_blocks(kernel, loop)
            for loop in loops
            if loop.extent > 1 and (loop.thread in THREAD_AXES or is_virtual(loop))
        }

    def _tile_set(self) -> TileSet:
        """Tiles are as the intrinsic that multiplies them has them."""
        kinds, shapes = set(), {}
        for intrinsic, match in self.tensorized.values():
            block, tiles = match.block, match.operands.values()
            if (
                not all(is_fragment(x.buffer) and len(x.axes) == 2 for x in tiles)
                or len(tiles) != 3
            ):
                continue
            for param in intrinsic.description.params:
                tile = match.operands[param.name]
                shapes[tile.buffer.name] = param.shape[:: 1 if tile.axes[0] < tile.axes[1] else -1]
            m, n = shapes[block.buffer.name]
            size = m, n, math.prod(loop.extent for loop in match.loops) // (m * n)
            pairs = {(x.dtype, block.buffer.dtype) for x in block.reads if x != block.buffer}
            is_real = intrinsic.is_built_in or (size == USUAL_SIZE and pairs <= set(TYPE_PAIRS))
            kinds.add((size, bool(intrinsic.rounds_as), "" if is_real else intrinsic.name))
        if len(kinds) > 1:
            self.refuse(f"the launch that computes {self.name} multiplies two kinds of tiles")
        size, is_tf32, modelled = kinds.pop() if kinds else (USUAL_SIZE, False, "")
        return TileSet(size, tuple(shapes.items()), is_tf32, modelled)

    def depth(self, block: Block) -> int:
        """How many loops around a block make one instruction."""
        if uses_fragments(block):
            return 3 if block.accumulation else 2
        return len(self.tensorized[block.id][1].loops) if block.id in self.tensorized else 0

    def is_atomic(self, block: Block) -> bool:
        return is_atomic(self.kernel, site_of(self.kernel, block))

    @property
    def subject(self) -> str:
        return f"{self.kernel.name} (the launch that computes {self.name})"

    def refuse(self, reason: str) -> NoReturn:
        raise BuildError(f"Cannot build {self.kernel.name} for a GPU: {reason}.")

    def varies(self, block: Block, loop: Loop) -> bool:
        """Whether each iteration of a bound loop needs its own run of a block."""
        return loop.extent > 1 and (loop.thread in BLOCK_AXES or block.id in self._varying[loop.id])

    def has_outermost_grid(self) -> bool:
        """Whether the block loops surround everything, which makes blocks independent."""
        grid = sum(loop.thread in BLOCK_AXES for loop in self.bound)
        outer = only_block(self.root)[0][:grid]
        return sum(loop.thread in BLOCK_AXES for loop in outer) == grid

    def running(self, block: Block) -> dict[str, Loop]:
        """For each axis along which a block's work differs, the loop that it stands for."""
        inner = {x.thread: x for x in site_of(self.kernel, block).loops if is_hardware(x)}
        return {axis: loop for axis, loop in inner.items() if self.varies(block, loop)}

    def combining(self, block: Block) -> list[Var]:
        """The thread indices across which a block is a reduction."""
        loops = combining_loops(self.kernel, site_of(self.kernel, block))
        return [self.axes[loop.thread] for loop in loops]

    def own_axes(self, buffer: Buffer, scope: str) -> list[Var]:
        """The indices along which the hardware gives a buffer separate copies."""
        names = {"global": (), "shared": BLOCK_AXES}.get(scope, tuple(self.axes))
        return [self.axes[x] for x in names if not (is_fragment(buffer) and x == "threadIdx.x")]

    def placed(self, block: Block, scope: str) -> Block:
        """A block over the block and thread indices. `scope` is where its target is kept."""
        running = self.running(block)
        values = {
            loop.var: Index.of(loop.var.start)
            for loop in site_of(self.kernel, block).loops
            if loop.extent == 1
            or (loop.thread and not (is_virtual(loop) and self.varies(block, loop)))
        }
        if uses_fragments(block) and "threadIdx.x" in running:
            self.refuse(
                f"a whole warp must run {block.name}, which uses tensor cores, but "
                f"{running['threadIdx.x'].name} is bound to threadIdx.x. Bind it to threadIdx.y"
            )
        own = self.own_axes(block.buffer, scope)
        guards = []
        for name, axis in self.axes.items():
            if loop := running.get(name):
                values[loop.var] = Index.of(axis) + loop.var.start
                guards.append(loop.extent - 1 - Index.of(axis))
            elif axis not in own and not (uses_fragments(block) and name == "threadIdx.x"):
                guards.append(-Index.of(axis))
        return block.substitute_loops(values, tuple(guards))

    def thread_code(self, placed: dict[int, Block]) -> tuple[Statement, ...]:
        """The stage with no bound loop and no loop of one iteration."""

        def visit(statement: Statement, virtual: tuple[Loop, ...]) -> tuple[Statement, ...]:
            loops, block = only_block(statement)
            if block is not None:
                virtual += tuple(filter(is_virtual, loops))
                return (self._nest(loops, virtual, block, placed[block.id]),)
            assert isinstance(statement, Loop)
            inside = (*virtual, statement) if is_virtual(statement) else virtual
            body = tuple(each for child in statement.body for each in visit(child, inside))
            is_kept = statement.extent > 1 and not statement.thread
            return (replace(statement, body=body),) if is_kept else body

        return visit(self.root, ())

    def _nest(
        self, loops: Sequence[Loop], virtual: Sequence[Loop], block: Block, placed: Block
    ) -> Statement:
        kept = [loop for loop in loops if loop.extent > 1 and not loop.thread]
        # Virtual threads take turns as far in as they can without parting a vector or a tile.
        cut = max(len(kept) - self.depth(block), 0)
        while cut and kept[cut - 1].kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED):
            cut -= 1
        # One that stands further in stays there: its iterations may need the loops around it.
        ids = [loop.id for loop in loops]
        plain = {loop.id for loop in kept}
        for loop in reversed([each for each in virtual if self.varies(block, each)]):
            own = len(plain.intersection(ids[: ids.index(loop.id)])) if loop.id in ids else 0
            kind = LoopKind.UNROLLED if loop.extent <= MAX_UNROLLED_VIRTUAL else LoopKind.SERIAL
            kept.insert(max(cut, own), Loop(loop.var, (), kind, loop.thread))
        result: Statement = placed
        for loop in reversed(kept):
            result = replace(loop, body=(result,))
        return result
