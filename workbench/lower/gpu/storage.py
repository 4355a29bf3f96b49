"""Where each temporary of a stage is kept, and how much of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis.accesses import Access, accesses, readers, uses, writers
from workbench.analysis.dependences import decided_loops
from workbench.analysis.lifetimes import home
from workbench.analysis.regions import Span, bounding_box
from workbench.analysis.tensor_cores import TILE
from workbench.analysis.threads import is_hardware, is_virtual
from workbench.ir.expr import Buffer
from workbench.ir.guards import proves, within
from workbench.ir.index import LONG, ZERO, Index, Var
from workbench.ir.program import Block, Loop
from workbench.lower.gpu.conflicts import ThreadAccess, may_cross
from workbench.lower.gpu.nodes import PANEL, is_fragment
from workbench.lower.gpu.stages import LaunchNest, is_group_product, uses_fragments
from workbench.lower.storage import Layout, layout_of, widest_home

#: A temporary of no chosen scope is kept close to its threads if it is no larger than these.
MAX_AUTOMATIC_LOCAL = 1 << 10
MAX_AUTOMATIC_SHARED = 4 << 10
_AUTOMATIC_SHARED_TOTAL = 16 << 10


class Copies(Layout):
    """A layout that is repeated for each iteration of some concurrent loops."""

    #: The start of the present iteration's copy, and the shape of the whole.
    offset: Index
    shape: tuple[int, ...]

    def address(self, indices: Sequence[Index]) -> Index:
        return super().address(indices) + self.offset


class TileLayout(Copies):
    """Its last two axes count tiles. Addresses are those of a tile's first element."""

    tile: tuple[int, ...]

    def address(self, indices: Sequence[Index]) -> Index:
        offsets = [index - start for index, start in zip(indices, self.starts, strict=True)]
        offsets[-2:] = [x // size for x, size in zip(offsets[-2:], self.tile, strict=True)]
        return Index.sum(zip(offsets, self.strides, strict=True)) + self.offset


class PanelLayout(Copies):
    """Its last axis is cut into panels, and the last stride is the one between those."""

    def address(self, indices: Sequence[Index]) -> Index:
        *offsets, column = (a - b for a, b in zip(indices, self.starts, strict=True))
        parts = zip([*offsets, column // PANEL], self.strides, strict=True)
        return Index.sum(parts) + column % PANEL + self.offset


def _in_panels(buffer: Buffer, box: Sequence[Span]) -> Layout:
    *outer, rows, columns = (span.extent for span in box)
    shape = (*outer, -(-columns // PANEL), -(-rows // TILE) * TILE, PANEL)
    plain = layout_of(Buffer(buffer.name, shape, buffer.dtype))
    *strides, panel, row, _ = plain.strides
    return Layout(plain.flat, tuple(span.start for span in box), (*strides, row, panel))


def is_own(stage: LaunchNest, buffer: Buffer) -> bool:
    """Whether a buffer's values live and die within one launch of a stage."""
    ids = {block.id for block in stage.blocks}
    return (
        buffer not in stage.kernel.params
        and all(use.block.id in ids for use in uses(stage.kernel)[buffer])
        and len(home(stage.kernel, buffer)) >= len(stage.counters)
    )


class LaunchStorage:
    """The scopes and layouts of the temporaries that one stage owns, and its blocks in place."""

    def __init__(self, stage: LaunchNest) -> None:
        self.stage = stage
        self.kernel = stage.kernel
        used = dict.fromkeys(x for block in stage.blocks for x in (*block.reads, block.buffer))
        self.own = [buffer for buffer in used if is_own(stage, buffer)]
        for buffer in used:
            if buffer not in self.own and buffer not in self.kernel.params:
                if buffer.scope != "global":
                    stage.refuse(
                        f"{buffer.name} has the scope {buffer.scope}, which lasts for one launch, "
                        "but another launch uses its values. Bring its writers and readers under "
                        "the same blockIdx loops with compute_at or reverse_compute_at"
                    )
        self._shared_bytes = 0
        self.scopes = {buffer: self._scope(buffer) for buffer in self.own}
        self.placed = {
            block.id: stage.placed(block, self.scopes.get(block.buffer, "global"))
            for block in stage.blocks
        }
        self.layouts = {buffer: self._layout(buffer) for buffer in self.own}
        for buffer in self.own:
            self._check_visible(buffer)

    def _home(self, buffer: Buffer) -> list[Loop]:
        """The loops of which each iteration needs a copy of its own."""
        block = next(iter(writers(self.kernel, buffer)), None)
        is_long = max(buffer.shape, default=0) >= LONG
        return [
            loop
            for loop in (widest_home if is_long else home)(self.kernel, buffer)
            if not loop.thread or (block is not None and self.stage.varies(block, loop))
        ]

    def _scope(self, buffer: Buffer) -> str:
        if buffer.scope != "global":
            return buffer.scope.removesuffix(".dyn")
        stage, loops = self.stage, self._home(buffer)
        all_uses = uses(self.kernel)[buffer]
        box = bounding_box([use.access for use in all_uses], [loop.var for loop in loops])
        size = math.prod(span.extent for span in box) * buffer.dtype.bytes
        size = max(layout_of(buffer, box).flat.size * buffer.dtype.bytes, size)
        owned = {loop.thread for loop in loops}
        others = [
            name for name, axis in stage.axes.items() if axis.extent > 1 and name not in owned
        ]
        if not others and size <= MAX_AUTOMATIC_LOCAL:
            return "local"
        if any(name.startswith("blockIdx") for name in others):
            return "global"
        for loop in loops:
            size *= loop.extent if loop.thread.startswith(("threadIdx", "vthread")) else 1
        if size > MAX_AUTOMATIC_SHARED or self._shared_bytes + size > _AUTOMATIC_SHARED_TOTAL:
            return "global"
        self._shared_bytes += size
        return "shared"

    def _variable(self, loop: Loop) -> Var:
        return self.stage.axes[loop.thread] if is_hardware(loop) else loop.var

    def _accesses(self, buffer: Buffer) -> list[tuple[Block, Access]]:
        return [
            (block, access)
            for block in self.stage.blocks
            for access in accesses(self.placed[block.id])
            if access.buffer == buffer
        ]

    def _layout(self, buffer: Buffer) -> Copies:
        scope, loops = self.scopes[buffer], self._home(buffer)
        separate = self.stage.own_axes(buffer, scope)
        touched = [access for _, access in self._accesses(buffer)]
        standing = [*map(self._variable, loops), *separate]
        box = (
            list(bounding_box(touched, standing))
            if touched
            else [Span(ZERO, 1)] * len(buffer.shape)
        )
        read = [access for access in touched if access.reads]
        is_certain = all(access.is_certain for access in touched)
        if scope == "shared" and read and is_certain:
            needed = list(bounding_box(read, standing))
            if needed != box and not any(map(uses_fragments, writers(self.kernel, buffer))):
                box = needed
                self._clip_writes(buffer, box)
        kind = Copies
        if is_fragment(buffer):
            if len(box) < 2:
                self.stage.refuse(f"the fragment {buffer.name} must have at least two axes")
            spans = zip(box[-2:], self.stage.tiles.shape(buffer), strict=True)
            box[-2:] = [Span(span.start, -(-span.extent // size)) for span, size in spans]
            kind = TileLayout
        plain = layout_of(replace(buffer, alignments=()) if is_fragment(buffer) else buffer, box)
        sizes = (plain.flat.size, *(max(each, 1) for each in plain.strides))
        shape = tuple(-(-outer // inner) for outer, inner in zip(sizes, sizes[1:], strict=False))
        if scope == "shared" and any(map(is_group_product, readers(self.kernel, buffer))):
            if len(box) < 2 or any(
                uses_fragments(x) and not is_group_product(x) for x, _ in self._accesses(buffer)
            ):
                self.stage.refuse(f"{buffer.name} must be a matrix that only warp groups multiply")
            plain, kind = _in_panels(buffer, box), PanelLayout
            shape = (plain.flat.size // PANEL, PANEL)
        offset, size = ZERO, plain.flat.size
        copied = (x for x in loops if is_hardware(x) and self._variable(x) not in separate)
        if plain.elements is not None or any(x.extent >= LONG for x in copied if buffer.dims):
            return self._whole(buffer, loops)
        for loop in reversed(loops):
            variable = self._variable(loop)
            if is_virtual(loop) or (is_hardware(loop) and variable not in separate):
                offset += (Index.of(variable) - variable.start) * size
                size *= loop.extent
                shape = (loop.extent, *shape)
        layout = kind(
            Buffer(buffer.name, (size,), buffer.dtype, scope), plain.starts, plain.strides
        )
        layout.offset, layout.shape = offset, shape
        if isinstance(layout, TileLayout):
            layout.tile = self.stage.tiles.shape(buffer)
        return layout

    def _whole(self, buffer: Buffer, home: Sequence[Loop]) -> Copies:
        """A temporary of open size is kept whole, which needs its threads to share no element."""
        group = uses(self.kernel)[buffer]
        depth = group[0].site.shared_depth(group[-1].site)
        own = decided_loops(group, 0, depth)
        if self.scopes[buffer] != "global" or any(x.thread and x.var not in own for x in home):
            self.stage.refuse(
                f"the part of {buffer.name} that is in use at once has an open size. Use "
                "compute_at or reverse_compute_at, so that it holds one tile"
            )
        layout = Copies(*layout_of(buffer))
        layout.offset, layout.shape = ZERO, buffer.shape
        return layout

    def _clip_writes(self, buffer: Buffer, box: Sequence[Span]) -> None:
        """Skip writes that nothing reads. The last round of a fetch seems to have some."""
        for key, block in self.placed.items():
            if block.buffer == buffer and not (write := accesses(block)[-1]).reads:
                guards = [
                    guard
                    for index, (start, extent) in zip(write.indices, box, strict=True)
                    for guard in within(index - start, Var("", extent))
                    if not proves(write.guards, guard)
                ]
                self.placed[key] = block.bound(block.bindings, [*block.guards, *guards])

    def _check_visible(self, buffer: Buffer) -> None:
        """Refuse a buffer that is written in one thread's or block's copy and read in another's."""
        stage, scope = self.stage, self.scopes[buffer]
        fixed = {self._variable(loop) for loop in self._home(buffer)}
        separate = set(stage.own_axes(buffer, scope)) - fixed
        found = self._accesses(buffer)
        for writer, write in found:
            axes = {stage.axes[name] for name in stage.running(writer)} & separate
            if not write.writes or not (axes := axes - set(stage.combining(writer))):
                continue
            for reader, read in found:
                everywhere = stage.combining(reader) if read.writes else []
                guards = tuple(g for g in read.guards if g.variables.isdisjoint(everywhere))
                first = ThreadAccess(buffer, write.indices, write.guards, True)
                if read.reads and may_cross(
                    first, ThreadAccess(buffer, read.indices, guards, False), fixed, axes
                ):
                    unit, wider = ("block", "global") if scope == "shared" else ("thread", "shared")
                    stage.refuse(
                        f"{buffer.name} is {scope}, so each {unit} has its own, but {reader.name} "
                        f"reads elements that another {unit} writes in {writer.name}. Give it the "
                        f"scope {wider}, or bind the loops of both in the same way"
                    )
