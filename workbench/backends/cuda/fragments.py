"""The device functions that fill, move and multiply the tiles of a warp, in PTX."""

from __future__ import annotations

from workbench.analysis.intrinsics import Intrinsic
from workbench.analysis.tensor_cores import ACCUMULATOR, LEFT, RIGHT, TILE
from workbench.backends.c.expressions import STORAGE_TYPES
from workbench.backends.cuda.prelude import QUALIFIER
from workbench.ir.dtypes import DType, bf16, f16, f32, i8, i32
from workbench.ir.expr import Buffer
from workbench.lower.gpu.nodes import WARP, TileSet

_PTX_TYPES = {f16: "f16", bf16: "bf16", f32: "f32", i8: "s8", i32: "s32"}
_ROLES = {LEFT: "a", RIGHT: "b", ACCUMULATOR: "c"}

# Here a `tile` is a buffer with the scope and type of a fragment and the shape of one tile.


def tile_type(tile: Buffer) -> str:
    size = "" if tile.shape == (TILE, TILE) else f"_{tile.shape[0]}x{tile.shape[1]}"
    return f"wb_tile_{_ROLES[tile.scope]}_{tile.dtype}{size}"


def _registers(tile: Buffer) -> int:
    """How many registers of each lane a tile takes. `wmma` holds an f16 operand twice."""
    is_doubled = tile.dtype is f16 and tile.scope != ACCUMULATOR and tile.shape == (TILE, TILE)
    return -(-tile.size * tile.dtype.bytes // (4 * WARP)) * (1 + is_doubled)


def _has_floats(tile: Buffer) -> bool:
    return tile.dtype is f32 and tile.scope == ACCUMULATOR


def _operands(name: str, tile: Buffer, mode: str) -> str:
    letter = "f" if _has_floats(tile) else "r"
    return ", ".join(f'"{mode}{letter}"({name}.r[{n}])' for n in range(_registers(tile)))


def _group(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _order(is_column_major: bool) -> str:
    return "col" if is_column_major else "row"


def _geometry(tiles: TileSet) -> str:
    return "m{}n{}k{}".format(*tiles.size)


def tile_definition(tile: Buffer) -> str:
    own = "float" if _has_floats(tile) else "unsigned"
    return f"struct {tile_type(tile)} {{ {own} r[{_registers(tile)}]; }};\n"


def fill_function(tile: Buffer) -> str:
    own, value = "int", "value"
    if tile.dtype.is_float:
        own = "float"
        value = "wb_to_half(value).bits * 0x10001u" if tile.dtype is f16 else value
    return (
        f"{QUALIFIER} void wb_fill_tile({tile_type(tile)}& t, {own} value) {{\n"
        f"  for (int n = 0; n < {_registers(tile)}; ++n) t.r[n] = {value};\n}}\n"
    )


def move_function(
    tile: Buffer, tiles: TileSet, space: str, is_store: bool, is_column_major: bool
) -> tuple[str, str]:
    """The name and definition of the function that loads or stores a tile."""
    verb, order, count = "store" if is_store else "load", _order(is_column_major), _registers(tile)
    name = f"wb_{verb}_tile_{space}_{order}{'_tf32' * tiles.is_tf32}"
    role = "d" if is_store else _ROLES[tile.scope]
    is_rounded = tiles.is_tf32 and tile.scope != ACCUMULATOR
    kind = "tf32" if is_rounded else _PTX_TYPES[tile.dtype]
    code = f"wmma.{verb}.{role}.sync.aligned.{order}.{_geometry(tiles)}.{space}.{kind}"
    address = '"r"((unsigned)__cvta_generic_to_shared(p))' if space == "shared" else '"l"(p)'
    registers, place = _group(0, count), f"[%{count}]"
    inputs = f'{address}, "r"(stride)'
    if is_store:
        text = f'"{code} {place}, {registers}, %{count + 1};"\n'
        text += f"    :: {_operands('t', tile, '')},\n    {inputs}"
    else:
        text = f'"{code} {registers}, {place}, %{count + 1};"\n'
        text += f"    : {_operands('t', tile, '=')}\n    : {inputs}"
    # The product would only drop the low bits, which errs twice as far, and always towards zero.
    rounding = (
        f"  for (int n = 0; n < {count}; ++n)\n"
        '    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(t.r[n]) : "f"(__uint_as_float(t.r[n])));\n'
    )
    return name, (
        f"{QUALIFIER} void {name}({tile_type(tile)}& t, const void* p, int stride) {{\n"
        f'  asm volatile({text} : "memory");\n{rounding * is_rounded}}}\n'
    )


def _product_types(operand: DType, total: DType) -> str:
    inner = {f16: "", f32: "tf32.tf32."}.get(operand, f"{_PTX_TYPES[operand]}." * 2)
    return f"{_PTX_TYPES[total]}.{inner}{_PTX_TYPES[total]}"


def multiply_function(
    total: Buffer, left: Buffer, right: Buffer, tiles: TileSet, by_column: tuple[bool, bool]
) -> tuple[str, str]:
    first, second = map(_order, by_column)
    name = f"wb_multiply_tiles_{first}_{second}"
    outputs, inputs = _registers(total), _registers(left)
    own = _group(0, outputs)
    types = _product_types(left.dtype, total.dtype)
    code = f"wmma.mma.sync.aligned.{first}.{second}.{_geometry(tiles)}.{types}"
    return name, (
        f"{QUALIFIER} void {name}(\n"
        f"    {tile_type(total)}& c, const {tile_type(left)}& a, const {tile_type(right)}& b) {{\n"
        f'  asm volatile("{code} {own}, "\n'
        f'    "{_group(outputs, inputs)}, {_group(outputs + inputs, inputs)}, {own};"\n'
        f"    : {_operands('c', total, '+')}\n"
        f"    : {_operands('a', left, '')},\n      {_operands('b', right, '')});\n}}\n"
    )


def fragment_parameters(intrinsic: Intrinsic) -> str:
    """What the code of an intrinsic for a warp gets: fragments, and tiles in memory as they lie."""
    tiles, params = intrinsic.fragments, []
    for param in intrinsic.description.params:
        name, const = param.name, "" if param == intrinsic.output else "const "
        params.append(
            f"{const}{tile_type(tiles[name])}& {name}"
            if name in tiles
            else f"{const}{STORAGE_TYPES[param.dtype]}* {name}, int {name}_stride"
        )
    return ", ".join(params)
