"""The shape of a register-tiled reduction: the roles of its loops, and the sizes of its tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from workbench.ir.dtypes import DType, bf16, f32, f64, i8, i16, i32, u8
from workbench.ir.expr import Call, Load, cast, loads
from workbench.ir.index import Index, Var
from workbench.space.cpu.nests import Nest, StridedAccess, volume
from workbench.space.sketch import Decisions
from workbench.target import Processor

#: A reduction loop this short is unrolled whole, and so are all the loops of a short reduction.
SHORT, SHORT_REDUCTION = 4, 9
#: For fewer rows, pairing up a bf16 panel costs more than its dot products save.
MIN_PAIRED_ROWS = 16


class DotProduct(NamedTuple):
    intrinsic: str
    steps: int
    #: The type that both operands must be copied to, if the intrinsic does not take their own.
    widened: DType | None


@dataclass(frozen=True)
class Roles:
    """The loops of a reduction, named as in a matrix product `C[rows, columns]`."""

    nest: Nest
    #: The axis in the vector lanes.
    columns: Var
    #: The axes along which `panel` stands still, so that one load of it serves several rows.
    rows: tuple[Var, ...]
    batch: tuple[Var, ...]
    #: The reduction loop that is cut into blocks.
    depth: Var
    #: The operand that moves with the columns, and the axis of its buffer that they index.
    panel: StridedAccess | None
    panel_axis: int | None
    processor: Processor

    @cached_property
    def shared(self) -> StridedAccess | None:
        """The one operand beside the panel, if all the lanes share each of its values."""
        others = [each for each in self.nest.inputs if each is not self.panel]
        if self.panel is None or len(others) != 1 or others[0].strides[self.columns] != 0:
            return None
        is_apart = others[0].buffer not in (self.panel.buffer, self.nest.output.buffer)
        return others[0] if is_apart else None

    @property
    def is_dense(self) -> bool:
        """Whether the panel lies along the columns."""
        return self.panel is not None and self.panel.strides[self.columns] == 1

    @cached_property
    def is_grouped(self) -> bool:
        """Whether the panel lies as a dot product takes it: four bytes or two bf16 to a lane."""
        panel, step = self.panel, Index.of(self.nest.reductions[-1])
        if panel is None or panel.buffer.dtype not in (i8, bf16):
            return False
        count = 4 // panel.buffer.dtype.bytes
        return panel.strides[self.columns] == count and panel.access.indices[-1] == step % count

    @cached_property
    def is_streamed(self) -> bool:
        """Whether one row meets weights that lie in panels, as in a step of a decoder."""
        if self.panel is None or self.panel_axis is not None or volume(self.rows) > 1:
            return False
        return self.panel.access.indices[-1] == Index.of(self.columns) % self.panel.buffer.shape[-1]

    @cached_property
    def dot_product(self) -> DotProduct | None:
        """How to do several steps of the innermost reduction at once, if an intrinsic fits."""
        nest, panel, shared, step = self.nest, self.panel, self.shared, self.nest.reductions[-1]
        if panel is None or shared is None or (self.panel_axis is None and not self.is_grouped):
            return None
        first, second = shared.buffer.dtype, panel.buffer.dtype
        features = self.processor.features
        has_vnni = not features.isdisjoint({"avx512vnni", "avxvnni"})
        unwidened = (u8, i8) if self.processor.is_arm or self.is_grouped else (u8,) * has_vnni
        if first is second is bf16 and "avx512bf16" in features and self._widens_to(f32):
            if not self.is_grouped and volume(self.rows) < MIN_PAIRED_ROWS:
                return None
            found = DotProduct(f"dot_{nest.lanes}x2_bf16bf16f32", 2, None)
        elif not self._widens_to(i32):
            return None
        elif second is i8 and first in unwidened:
            found = DotProduct(f"dot_{nest.lanes}x4_{first}i8i32", 4, None)
        elif not self.processor.is_arm and i16.holds(first) and i16.holds(second):
            found = DotProduct(f"dot_{nest.lanes}x2_i16i16i32", 2, i16)
        else:
            return None
        fits = (
            shared.strides[step] == 1
            and (self.is_grouped or any(index.as_var == step for index in panel.access.indices))
            and step.start == step.extent % found.steps == self.columns.extent % nest.lanes == 0
        )
        return found if fits else None

    def _widens_to(self, dtype: DType) -> bool:
        """Whether it adds up `dtype(a) * dtype(b)`, for two narrower elements."""
        op, product = self.nest.block.accumulation or ("", None)
        return (
            op == "add"
            and isinstance(product, Call)
            and (product.op, product.dtype) == ("mul", dtype)
            and all(
                isinstance(x, Call)
                and x.op == "cast"
                and isinstance(x.args[0], Load)
                and dtype.holds(x.args[0].dtype)
                for x in product.args
            )
        )

    def _has_half_weights(self) -> bool:
        """Whether it adds up `a * f32(b)`, for an f32 and a float of 16 bits."""
        op, product = self.nest.block.accumulation or ("", None)
        elements = [each for each in loads(product) if each.dtype.is_half] if product else []
        if (
            op != "add"
            or not isinstance(product, Call)
            or (product.op, len(elements)) != ("mul", 1)
        ):
            return False
        others = [each for each in product.args if each != cast(elements[0], f32)]
        return len(others) == 1 and isinstance(others[0], Load)

    @cached_property
    def packed_type(self) -> DType | None:
        """The wider type that copies of the operands get, so that no step has to convert them."""
        if self.dot_product:
            return self.dot_product.widened
        if self._has_half_weights():
            return f32
        return next((each for each in (f32, f64, i32) if self._widens_to(each)), None)

    def widens(self, operand: StridedAccess | None) -> bool:
        return operand is not None and self.packed_type not in (None, operand.buffer.dtype)

    @property
    def group(self) -> int:
        """The steps of the innermost reduction that one instruction does."""
        return self.dot_product.steps if self.dot_product else 1

    @cached_property
    def window(self) -> tuple[Var, ...]:
        """The short innermost reduction loops, which are unrolled."""
        steps = self.nest.reductions
        if volume(steps) <= SHORT_REDUCTION:
            return steps
        return steps[-1:] if steps[-1].extent <= SHORT else ()

    def slides(self, operand: StridedAccess) -> int:
        """The distance between the windows of neighbouring rows, where they overlap. Else 0."""
        if not self.rows or not self.window:
            return 0
        for index in operand.access.indices:
            along, tap = index.stride(self.rows[-1]), index.stride(self.window[-1])
            if along and tap == 1 and 0 < along < self.window[-1].extent:
                return along
        return 0


def roles_for(nest: Nest, columns: Var, processor: Processor) -> Roles:
    others = [axis for axis in nest.spatial if axis != columns]
    moving = [each for each in nest.inputs if each.strides[columns] != 0]
    panel = min(
        moving, key=lambda x: volume([v for v in others if v in x.moves_with]), default=None
    )
    rows = tuple(axis for axis in others if panel is None or axis not in panel.moves_with)
    if not rows and others and nest.output.strides[columns] == 1:
        # Nothing is shared, as in pooling, but several rows still hide the latency.
        rows, panel = tuple(others), None
    indices = panel.access.indices if panel else ()
    axes = [n for n, index in enumerate(indices) if columns in index.variables]
    is_packable = (
        panel is not None
        and len(axes) == 1
        and indices[axes[0]].as_var == columns
        and columns.start == 0
        and all(index.is_affine for index in indices)
        and sum(load.buffer == panel.buffer for load in nest.block.loads) == 1
    )
    batch = tuple(axis for axis in others if axis not in rows)
    # One image after another: a leading axis is no row if the others give enough of them.
    while len(rows) > 2:
        batch, rows = (*batch, rows[0]), rows[1:]
    depth = max(nest.reductions, key=lambda axis: axis.extent)
    panel_axis = axes[0] if is_packable else None
    roles = Roles(nest, columns, rows, batch, depth, panel, panel_axis, processor)
    if any(roles.slides(each) and each.strides[columns] == 0 for each in nest.inputs):
        # Unrolling the window would hold each broadcast value for several steps, and so spill.
        steps = (*(axis for axis in nest.reductions if axis != depth), depth)
        return replace(roles, nest=replace(nest, reductions=steps))
    return roles


class TileSizes(NamedTuple):
    """Decisions as sizes, each cut down to what the nest has."""

    tile_rows: int
    tile_columns: int
    #: Of the outermost row axis, and of all row axes together.
    block_outer: int
    block_rows: int
    block_columns: int
    block_depth: int
    #: The rows that the register tiles run over without a break.
    run: int


def _even(extent: int, size: int, unit: int) -> int:
    """A multiple of `unit` near `size` that cuts an extent into blocks of nearly equal size."""
    count = math.ceil(extent / max(size, unit))
    return math.ceil(extent / count / unit) * unit


def tile_sizes(roles: Roles, decisions: Decisions) -> TileSizes:
    rows, columns = roles.rows, roles.columns.extent
    tile_columns = int(decisions["vectors"]) * roles.nest.lanes
    block_columns = _even(columns, int(decisions["columns"]), tile_columns)
    is_innermost = roles.depth == roles.nest.reductions[-1]
    unit = int(decisions["unroll"]) * (roles.group if is_innermost else 1)
    depth = _even(roles.depth.extent, int(decisions["depth"]), unit)
    tile_rows, wanted = int(decisions["tile_rows"]), int(decisions["rows"])
    if len(rows) <= 1:
        outer = block = run = min(_even(volume(rows), wanted, tile_rows), volume(rows))
    else:
        inner, extent = volume(rows[1:]), rows[0].extent
        outer = _even(extent, max(wanted // inner, 1), 1)
        while decisions["fuse_rows"] and extent % outer:
            outer -= 1  # A short last block would put a test on each row of a tile.
        block = outer * inner
        run = block if decisions["fuse_rows"] else rows[-1].extent
    return TileSizes(min(tile_rows, run), tile_columns, outer, block, block_columns, depth, run)
