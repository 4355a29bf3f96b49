"""The tensor-core intrinsics. Those for one warp, on tiles of 16 × 16, have TVM's names."""

from __future__ import annotations

from workbench.analysis.intrinsics import Intrinsic, register
from workbench.ir.dtypes import DType, f16, f32, i8, i32
from workbench.ir.expr import Buffer, Expr, Load, call, cast, const
from workbench.ir.index import Index, Var
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import nest

#: The rows, columns and depth of a tile.
TILE = 16
#: The types of the operands and of the total that tensor cores take.
TYPE_PAIRS = ((f16, f16), (f16, f32), (i8, i32))
#: The columns that four warps can multiply at once, from shared memory, on sm_90.
GROUP_WIDTHS = (64, 128, 256)
ACCUMULATOR, LEFT, RIGHT = "wmma.accumulator", "wmma.matrix_a", "wmma.matrix_b"

_SPELLING = {f16: "f16", f32: "f32", i8: "s8", i32: "s32"}
_I, _J, _K = (Var(name, TILE) for name in "ijk")


def fill_name(dtype: DType) -> str:
    return f"wmma_fill_16x16x16_{_SPELLING[dtype]}"


def load_name(dtype: DType, side: str, is_transposed: bool, scope: str) -> str:
    side += "_trans" * is_transposed
    return f"wmma_load_16x16x16_{_SPELLING[dtype]}_{side}_{scope.replace('.', '_')}"


def multiply_name(operand: DType, total: DType, is_transposed: bool) -> str:
    return (
        f"wmma_sync_16x16x16_{_SPELLING[operand] * 2}{_SPELLING[total]}{'_trans' * is_transposed}"
    )


def group_multiply_name(width: int, is_transposed: bool) -> str:
    return f"wgmma_16x{width}x16_f16f16f32{'_trans' * is_transposed}"


def store_name(dtype: DType, scope: str) -> str:
    return f"wmma_store_16x16x16_{_SPELLING[dtype]}_{scope.replace('.', '_')}"


def _tile(name: str, dtype: DType, row: Var = _I, column: Var = _J) -> Load:
    return Load(Buffer(name, (row.extent, column.extent), dtype), (Index.of(row), Index.of(column)))


def _register(name: str, dtype: DType, value: Expr, j: Var = _J, **scopes: str) -> None:
    loops = (_I, j, _K) if _K in value.variables else (_I, j)
    target = _tile("C", dtype, _I, j)
    block = Block("C", loops, tuple(map(Index.of, loops)), target.buffer, target.indices, value)
    params = tuple(dict.fromkeys((*block.reads, block.buffer)))
    description = Kernel(name, params, nest(loops, [block]))
    register(Intrinsic(name, description, tuple(scopes.items()), is_built_in=True))


def _product(operand: DType, total: DType, j: Var, is_transposed: bool) -> Expr:
    right = _tile("B", operand, *((j, _K) if is_transposed else (_K, j)))
    product = call("mul", cast(_tile("A", operand, _I, _K), total), cast(right, total))
    return call("add", _tile("C", total, _I, j), product)


def _register_groups(j: Var) -> None:
    for is_transposed in (False, True):
        name, value = (
            group_multiply_name(j.extent, is_transposed),
            _product(f16, f32, j, is_transposed),
        )
        _register(name, f32, value, j, A="shared", B="shared", C=ACCUMULATOR)


def _register_all(operand: DType, total: DType) -> None:
    _register(fill_name(total), total, const(0, total), C=ACCUMULATOR)
    for scope in ("shared", "shared.dyn", "global"):
        _register(store_name(total, scope), total, _tile("A", total), A=ACCUMULATOR, C=scope)
        for side, fragment in (("a", LEFT), ("b", RIGHT)):
            for is_transposed in (False, True):
                name = load_name(operand, side, is_transposed, scope)
                _register(name, operand, _tile("A", operand), A=scope, C=fragment)
    for is_transposed in (False, True):
        value = _product(operand, total, _J, is_transposed)
        name = multiply_name(operand, total, is_transposed)
        _register(name, total, value, A=LEFT, B=RIGHT, C=ACCUMULATOR)


for _pair in TYPE_PAIRS:
    _register_all(*_pair)
for _width in GROUP_WIDTHS:
    _register_groups(Var("j", _width))
