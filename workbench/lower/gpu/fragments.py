"""Nests over fragment buffers become tensor-core instructions, recognised by their shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

from workbench.analysis.tensor_cores import ACCUMULATOR, LEFT, RIGHT, TYPE_PAIRS
from workbench.ir.dtypes import DType
from workbench.ir.expr import TRUE, Buffer, Call, Expr, Load
from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.program import Block
from workbench.lower.gpu.nodes import (
    FragmentFill,
    FragmentMove,
    FragmentMultiply,
    Step,
    is_fragment,
    is_private,
    map_leaves,
)
from workbench.lower.gpu.stages import LaunchNest
from workbench.lower.gpu.vectors import is_multiple, uniform_guards
from workbench.lower.nodes import Invocation
from workbench.lower.storage import Layout

ROW_ALIGNMENT = 16


def row_piece(columns: int, dtype: DType) -> int:
    """How many elements of a tile's row a lane moves at once."""
    return math.gcd(columns, ROW_ALIGNMENT // dtype.bytes)


def uncast(value: Expr) -> Expr:
    return value.args[0] if isinstance(value, Call) and value.op == "cast" else value


class TileNest:
    """A block, and the innermost loops that make it one instruction."""

    def __init__(
        self,
        stage: LaunchNest,
        block: Block,
        loops: Sequence[Var],
        layouts: Mapping[Buffer, Layout],
    ) -> None:
        self.stage = stage
        self.block = block
        self.loops = loops
        self.layouts = layouts
        self.tiles = stage.tiles
        #: Whether the intrinsic that multiplies has decided the types.
        self.is_typed = stage.tiles.is_tf32 or bool(stage.tiles.modelled)
        self.origin = {v: Index.of(v.start) for v in loops}

    def refuse(self, reason: str) -> NoReturn:
        rows, columns, _ = self.tiles.size
        self.stage.refuse(
            f"{self.block.name} uses a tensor-core fragment, but {reason}. Fragments can only be "
            f"filled, loaded, multiplied and stored, in whole tiles of {rows} × {columns}"
        )

    def indices(self, load: Load) -> list[Index]:
        return [index.substitute(self.block.binding_of) for index in load.indices]

    def fragment(self, load: Load) -> tuple[Load, Var, Var]:
        """The tile that a load stands for, and the loops along its rows and columns."""
        layout, indices = self.layouts[load.buffer], self.indices(load)
        first = [index.substitute(self.origin) for index in indices]
        moves = [index - start for index, start in zip(indices, first, strict=True)]
        row, column = ((move - move.constant).as_var for move in moves[-2:])
        if row is None or column is None or row == column or any(x.terms for x in moves[:-2]):
            self.refuse(f"its innermost loops do not run along the last axes of {load.buffer.name}")
        offsets = [index - start for index, start in zip(first, layout.starts, strict=True)]
        for offset, size in zip(offsets[-2:], self.tiles.shape(load.buffer), strict=True):
            if not is_multiple(offset, size):
                self.refuse(
                    f"its tile of {load.buffer.name} does not start at a multiple of {size}"
                )
        return Load(layout.flat, (layout.address(first),)), row, column

    def _whole(self, load: Load) -> tuple[Load, Var, Var]:
        """`fragment`, for a nest that covers just one tile."""
        tile, row, column = self.fragment(load)
        for loop, size in zip((row, column), self.tiles.shape(load.buffer), strict=True):
            if loop.extent != size:
                self.refuse(f"its innermost loops are not {size} long")
        return tile, row, column

    def _call(self) -> Invocation | None:
        """The user's code for the nest, if it was written for these very fragments."""
        intrinsic, match = self.stage.tensorized.get(self.block.id, (None, None))
        if not (intrinsic and match and intrinsic.fragments):
            return None
        if (code := intrinsic.code_for("cuda")) is None:
            return None
        tiles = [match.operands[param.name] for param in intrinsic.description.params]
        for param, (buffer, _, axes) in zip(intrinsic.description.params, tiles, strict=True):
            if is_fragment(buffer) != (param.name in intrinsic.fragments) or axes[0] >= axes[1]:
                self.refuse(f"the code of {intrinsic.name} does not take {buffer.name} as it lies")
        operands = tuple(self.layouts[tile.buffer].flat for tile in tiles)
        return Invocation(intrinsic, code, operands, self.block.buffer.dtype)

    def step(self) -> Step:
        block = self.block
        if len(self.loops) != (3 if block.accumulation else 2):
            self.refuse(f"its innermost loops are not {self.tiles.size[0]} long")
        if block.init is not None:
            self.refuse("its init is still inside it: use decompose_reduction")
        domain = tuple(guard.substitute(block.binding_of) for guard in block.domain)
        guards: Guards | None = block.guards + domain
        for loop in self.loops:
            guards = guards and uniform_guards(guards, [loop], loop.extent)
        if guards is None or block.condition != TRUE:
            self.refuse("a guard cuts through its tile: pad the operands with pad_einsum")
        if block.accumulation:
            return self._multiply()._replace(guards=guards, call=self._call())
        if isinstance(block.value, Load):
            return self._move(block.value)._replace(guards=guards, call=self._call())
        if block.buffer.scope != ACCUMULATOR or block.value.variables or block.loads:
            self.refuse("it computes with single elements")
        return FragmentFill(self._whole(block.target)[0], block.value, guards, self._call())

    def _move(self, source: Load) -> FragmentMove:
        is_store = is_fragment(source.buffer)
        held, kept = (source, self.block.target) if is_store else (self.block.target, source)
        layout = self.layouts[kept.buffer]
        if is_private(layout.flat) or (is_store and held.buffer.scope != ACCUMULATOR):
            self.refuse("only shared and global memory can be loaded, and only totals stored")
        usual = [pair[held.buffer.scope == ACCUMULATOR] for pair in TYPE_PAIRS]
        if held.dtype not in usual and not self.is_typed:
            self.refuse(f"{held.buffer.scope} cannot hold {held.dtype}")
        fragment, row, column = self._whole(held)
        address = layout.address(self.indices(kept))
        stride, first = address.stride(row), address.substitute(self.origin)
        if (
            not address.is_affine
            or address.stride(column) != 1
            or not stride
            or stride < column.extent
        ):
            self.refuse(f"the rows of its tile are not rows of {kept.buffer.name}")
        elements = row_piece(column.extent, kept.dtype)
        if not all(is_multiple(x, elements) for x in (Index.of(stride), first)):
            size = elements * kept.dtype.bytes
            self.refuse(f"the rows of {kept.buffer.name} are not aligned to {size} bytes")
        memory, shape = Load(layout.flat, (first,)), (row.extent, column.extent)
        return FragmentMove(fragment, memory, stride, is_store, shape=shape)

    def _multiply(self) -> FragmentMultiply:
        assert self.block.accumulation is not None
        op, product = self.block.accumulation
        factors = product.args if isinstance(product, Call) and product.op == "mul" else ()
        operands = {x.buffer.scope: x for x in map(uncast, factors) if isinstance(x, Load)}
        if op != "add" or set(operands) != {LEFT, RIGHT} or self.block.buffer.scope != ACCUMULATOR:
            self.refuse(f"it does not add the product of a {LEFT} and a {RIGHT} to a total")
        types = {(operand.dtype, product.dtype) for operand in operands.values()}
        is_named = self.is_typed and self.block.id in self.stage.tensorized
        if self.is_typed != is_named or not (is_named or types in ({x} for x in TYPE_PAIRS)):
            self.refuse(
                "tensor cores multiply only f16 into f16 or f32, bf16 into f32, and i8 into i32, "
                "unless tensorize names another kind for each product of the launch"
            )
        total, row, column = self._whole(self.block.target)
        left, *left_loops = self._whole(operands[LEFT])
        right, *right_loops = self._whole(operands[RIGHT])
        (depth,) = set(self.loops) - {row, column}
        if set(left_loops) != {row, depth} or set(right_loops) != {depth, column}:
            self.refuse("its indices are not those of a matrix product")
        return FragmentMultiply(
            total, left, right, left_loops[0] == depth, right_loops[0] == column
        )


def orient_loads(
    stage: LaunchNest, body: Sequence[Step], products: Sequence[FragmentMultiply]
) -> tuple[Step, ...]:
    """Have each operand loaded by rows or by columns, as the products that use it need."""
    by_column: dict[Buffer, bool] = {}
    for each in products:
        for load, flag in (
            (each.left, each.left_is_column_major),
            (each.right, each.right_is_column_major),
        ):
            if by_column.setdefault(load.buffer, flag) != flag:
                stage.refuse(f"the fragment {load.buffer.name} is used both plain and transposed")
    return map_leaves(
        body,
        lambda leaf: [
            leaf._replace(is_column_major=by_column.get(leaf.fragment.buffer, False))
            if isinstance(leaf, FragmentMove)
            else leaf
        ],
    )
