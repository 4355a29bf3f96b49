"""The tensor-core intrinsics, under TVM's names. Each works on tiles of 16 × 16."""

from __future__ import annotations

from workbench.analysis.intrinsics import register_intrinsic
from workbench.ir.dtypes import DType, f16, f32, i8, i32
from workbench.ir.expr import Buffer, Expr, Load, call, cast, const
from workbench.ir.index import Index, Var
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import nest

#: The rows, columns and depth of a tile.
TILE = 16
#: The types of the operands and of the total that tensor cores take.
TYPE_PAIRS = ((f16, f16), (f16, f32), (i8, i32))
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


def store_name(dtype: DType, scope: str) -> str:
    return f"wmma_store_16x16x16_{_SPELLING[dtype]}_{scope.replace('.', '_')}"


def _tile(name: str, dtype: DType, row: Var = _I, column: Var = _J) -> Load:
    return Load(Buffer(name, (TILE, TILE), dtype), (Index.of(row), Index.of(column)))


def _register(name: str, dtype: DType, value: Expr, **scopes: str) -> None:
    loops = (_I, _J, _K) if _K in value.variables else (_I, _J)
    target = _tile("C", dtype)
    block = Block("C", loops, tuple(map(Index.of, loops)), target.buffer, target.indices, value)
    params = tuple(dict.fromkeys((*block.reads, block.buffer)))
    register_intrinsic(name, Kernel(name, params, nest(loops, [block])), scopes)


def _register_all(operand: DType, total: DType) -> None:
    _register(fill_name(total), total, const(0, total), C=ACCUMULATOR)
    for scope in ("shared", "shared.dyn", "global"):
        _register(store_name(total, scope), total, _tile("A", total), A=ACCUMULATOR, C=scope)
        for side, fragment in (("a", LEFT), ("b", RIGHT)):
            for is_transposed in (False, True):
                name = load_name(operand, side, is_transposed, scope)
                _register(name, operand, _tile("A", operand), A=scope, C=fragment)
    for is_transposed in (False, True):
        right = _tile("B", operand, *((_J, _K) if is_transposed else (_K, _J)))
        product = call("mul", cast(_tile("A", operand, _I, _K), total), cast(right, total))
        value = call("add", _tile("C", total), product)
        name = multiply_name(operand, total, is_transposed)
        _register(name, total, value, A=LEFT, B=RIGHT, C=ACCUMULATOR)


for _pair in TYPE_PAIRS:
    _register_all(*_pair)
