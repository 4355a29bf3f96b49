"""Products that four warps take together, straight from shared memory. Only sm_90 has them.

To a schedule, each warp adds the product of 16 rows and a wide tile to its own fragments. The
hardware needs the four to have neighbouring rows and the same wide tile, and both operands to lie
in panels, 128 bytes wide, whose rows are swizzled over the banks.
"""

from __future__ import annotations

from collections.abc import Sequence

from workbench.analysis.tensor_cores import ACCUMULATOR, GROUP_WIDTHS, TILE
from workbench.ir.dtypes import f32
from workbench.ir.expr import TRUE, Call, Load
from workbench.ir.index import ZERO, Index
from workbench.lower.gpu.fragments import TileNest, uncast
from workbench.lower.gpu.nodes import (
    GROUP_WARPS,
    PANEL,
    Body,
    GroupMultiply,
    GroupPhase,
    Serial,
    Step,
    are_group_products,
)
from workbench.lower.gpu.vectors import is_multiple


class GroupNest(TileNest):
    def _operand(self, load: Load) -> tuple[Load, Index, Index]:
        """The first element of an operand's tile, and how the nest moves down and across it."""
        layout, indices = self.layouts[load.buffer], self.indices(load)
        first = [index.substitute(self.origin) for index in indices]
        row, column = (a - b for a, b in zip(first[-2:], layout.starts[-2:], strict=True))
        *others, down, across = (a - b for a, b in zip(indices, first, strict=True))
        is_aligned = is_multiple(row, TILE) and is_multiple(column, min(across.high + 1, PANEL))
        if not is_aligned or any(each.terms for each in others):
            self.refuse(f"its tile of {load.buffer.name} does not start at a multiple of its size")
        return Load(layout.flat, (layout.address(first),)), down, across

    def step(self) -> Step:
        block, warp = self.block, self.stage.axes["threadIdx.y"]
        assert block.accumulation is not None
        op, product = block.accumulation
        factors = product.args if isinstance(product, Call) and product.op == "mul" else ()
        operands = [x for x in map(uncast, factors) if isinstance(x, Load) and x.dtype.is_half]
        kind = op, len(operands), product.dtype, block.buffer.scope
        if kind != ("add", 2, f32, ACCUMULATOR) or operands[0].dtype is not operands[1].dtype:
            self.refuse("from shared memory, only a product of two f16 or bf16 tiles adds to f32")
        total, row, column = self.fragment(block.target)
        others = [v for v in self.loops if v not in (row, column)]
        if [v.extent for v in (row, *others)] != [TILE, TILE] or column.extent not in GROUP_WIDTHS:
            self.refuse(f"its nest is not {TILE} × one of {GROUP_WIDTHS} × {TILE}")
        i, j, k = (Index.of(v) - v.start for v in (row, column, others[0]))
        found = {(down, across): first for first, down, across in map(self._operand, operands)}
        left, right = found.get((i, k)), found.get((k, j)) or found.get((j, k))
        if left is None or right is None:
            self.refuse("its indices are not those of a matrix product")
        guards = block.guards + tuple(g.substitute(block.binding_of) for g in block.domain)
        uneven = any(not guard.variables.isdisjoint((*self.loops, warp)) for guard in guards)
        if uneven or block.condition != TRUE or block.init is not None:
            self.refuse("it has an init, or a guard cuts through its tile")
        if (
            warp.extent != GROUP_WARPS
            or left.indices[0].stride(warp) != TILE * PANEL
            or warp in right.variables
        ):
            self.refuse(
                f"threadIdx.y must be {GROUP_WARPS} warps that take neighbouring rows of "
                f"{left.buffer.name} and share their tile of {right.buffer.name}"
            )
        first = Load(left.buffer, (left.indices[0].substitute({warp: ZERO}),))
        stride = next(x for x in self.layouts.values() if x.flat == right.buffer).strides[-1]
        return GroupMultiply(total, first, right, column.extent, stride, (j, k) in found, guards)


def bracketed(body: Sequence[Step]) -> Body:
    """Have each run of products start, and be waited for, as one, unless prefetching did."""
    if any(isinstance(step, GroupPhase) and step.phase == "begin" for step in body):
        return tuple(body)
    result: list[Step] = []
    for step in body:
        if are_group_products([step]):
            result += [GroupPhase("begin"), step, GroupPhase("await")]
        elif isinstance(step, Serial):
            result.append(step._replace(body=bracketed(step.body)))
        else:
            result.append(step)
    return tuple(result)
