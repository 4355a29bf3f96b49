"""The tensor-core intrinsics. Those for one warp are named like TVM's names."""

from __future__ import annotations

from workbench.analysis.intrinsics import Intrinsic, register
from workbench.ir.dtypes import DType, bf16, f16, f32, i8, i32
from workbench.ir.expr import Buffer, Expr, Load, call, cast, const
from workbench.ir.index import Index, Var
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import nest

#: The rows, columns and depth of a product of tiles.
Size = tuple[int, int, int]
TILE = 16
USUAL_SIZE = (TILE, TILE, TILE)
#: The types of the operands and of the total that tensor cores take.
TYPE_PAIRS = ((f16, f16), (f16, f32), (bf16, f32), (i8, i32))
#: They also take f32 at half the depth, but keep only the digits of an f16. That is called tf32.
TF32_SIZE = (TILE, TILE, TILE // 2)
#: The columns that four warps can multiply at once, from shared memory, on sm_90.
GROUP_WIDTHS = (64, 128, 256)
ACCUMULATOR, LEFT, RIGHT = "wmma.accumulator", "wmma.matrix_a", "wmma.matrix_b"

_TOTALS = {f16: "f16", f32: "f32", i32: "s32"}
_OPERANDS = {f16: "f16", bf16: "bf16", f32: "tf32", i8: "s8"}


def least_capability(operand: DType) -> int:
    """Of the architectures whose tensor cores take a type."""
    return 80 if operand in (bf16, f32) else 75


def _name(verb: str, size: Size, *parts: str) -> str:
    return "_".join(["wmma", verb, "x".join(map(str, size)), *filter(None, parts)]).replace(
        ".", "_"
    )


def fill_name(total: DType, size: Size) -> str:
    return _name("fill", size, _TOTALS[total])


def load_name(operand: DType, side: str, is_transposed: bool, scope: str, size: Size) -> str:
    return _name("load", size, _OPERANDS[operand], side, "trans" * is_transposed, scope)


def multiply_name(operand: DType, total: DType, is_transposed: bool, size: Size) -> str:
    return _name("sync", size, _OPERANDS[operand] * 2 + _TOTALS[total], "trans" * is_transposed)


def group_multiply_name(operand: DType, width: int, is_transposed: bool) -> str:
    return f"wgmma_16x{width}x16_{operand}{operand}f32{'_trans' * is_transposed}"


def store_name(total: DType, scope: str, size: Size) -> str:
    return _name("store", size, _TOTALS[total], scope)


def _tile(name: str, dtype: DType, row: Var, column: Var) -> Load:
    return Load(Buffer(name, (row.extent, column.extent), dtype), (Index.of(row), Index.of(column)))


def _register(name: str, loops: tuple[Var, ...], value: Expr, **scopes: str) -> None:
    target = _tile("C", value.dtype, *loops[:2])
    block = Block("C", loops, tuple(map(Index.of, loops)), target.buffer, target.indices, value)
    params = tuple(dict.fromkeys((*block.reads, block.buffer)))
    description = Kernel(name, params, nest(loops, [block]))
    rounds_as = f16 if any(x.dtype is f32 and scopes[x.name] == LEFT for x in params) else None
    register(Intrinsic(name, description, tuple(scopes.items()), (), True, rounds_as))


def _register_product(
    name: str, operand: DType, total: DType, size: Size, is_transposed: bool, **scopes: str
) -> None:
    i, j, k = map(Var, "ijk", size)
    right = _tile("B", operand, *((j, k) if is_transposed else (k, j)))
    product = call("mul", cast(_tile("A", operand, i, k), total), cast(right, total))
    _register(name, (i, j, k), call("add", _tile("C", total, i, j), product), **scopes)


def _register_copy(name: str, dtype: DType, shape: tuple[int, ...], **scopes: str) -> None:
    loops = tuple(map(Var, "ij", shape))
    _register(name, loops, _tile("A", dtype, *loops), **scopes)


def _register_all(operand: DType, total: DType, size: Size) -> None:
    m, n, k = size
    _register(fill_name(total, size), (Var("i", m), Var("j", n)), const(0, total), C=ACCUMULATOR)
    for scope in ("shared", "shared.dyn", "global"):
        _register_copy(store_name(total, scope, size), total, (m, n), A=ACCUMULATOR, C=scope)
        for side, fragment, shape in (("a", LEFT, (m, k)), ("b", RIGHT, (k, n))):
            for is_turned in (False, True):
                name = load_name(operand, side, is_turned, scope, size)
                _register_copy(name, operand, shape[:: -1 if is_turned else 1], A=scope, C=fragment)
    for is_turned in (False, True):
        name = multiply_name(operand, total, is_turned, size)
        _register_product(name, operand, total, size, is_turned, A=LEFT, B=RIGHT, C=ACCUMULATOR)


def _register_groups(operand: DType, width: int) -> None:
    scopes = {"A": "shared", "B": "shared", "C": ACCUMULATOR}
    for is_turned in (False, True):
        name = group_multiply_name(operand, width, is_turned)
        _register_product(name, operand, f32, (TILE, width, TILE), is_turned, **scopes)


for _pair in TYPE_PAIRS:
    _register_all(*_pair, USUAL_SIZE)
_register_all(f32, f32, TF32_SIZE)
for _width in GROUP_WIDTHS:
    _register_groups(f16, _width)
    _register_groups(bf16, _width)
