"""The few device functions that generated code calls, in PTX so that it needs no header."""

from __future__ import annotations

from workbench.ir.dtypes import DType, f16, f32, i8, i32
from workbench.ir.expr import Buffer

QUALIFIER = "static __device__ __forceinline__"

HALF = f"""\
struct wb_half {{ unsigned short bits; }};
{QUALIFIER} float wb_from_half(wb_half h) {{
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits)); return f;
}}
{QUALIFIER} wb_half wb_to_half(float f) {{
  wb_half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f)); return h;
}}
"""

CHECKED = f"""\
// An index read from data. If it is out of range, the host learns of it and element 0 stands in.
{QUALIFIER} long long wb_checked(
    long long index, long long extent, long long number, unsigned long long* status) {{
  if (index >= 0 && index < extent) return index;
  if (atomicCAS(status, 0ULL, (unsigned long long)number + 1) == 0) status[1] = index;
  return 0;
}}
"""

ASYNC_COPIES = f"""\
// Starts a copy from global to shared memory, or of zeros if the source is not present.
template <int bytes>
{QUALIFIER} void wb_copy_async(void* to, const void* from, bool present = true) {{
  unsigned address = (unsigned)__cvta_generic_to_shared(to);
  if (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(present ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(address), "l"(from), "n"(bytes), "r"(present ? bytes : 0) : "memory");
}}
{QUALIFIER} void wb_commit_copies() {{
  asm volatile("cp.async.commit_group;" ::: "memory");
}}
template <int pending> {QUALIFIER} void wb_await_copies() {{
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}}
"""

_PTX_TYPES = {f16: "f16", f32: "f32", i8: "s8", i32: "s32"}
_ROLES = {"wmma.matrix_a": "a", "wmma.matrix_b": "b", "wmma.accumulator": "c"}


def tile_type(fragment: Buffer) -> str:
    return f"wb_tile_{_ROLES[fragment.scope]}_{fragment.dtype}"


def _registers(fragment: Buffer) -> int:
    """How many registers of each lane a tile takes."""
    if fragment.scope == "wmma.accumulator":
        return 4 if fragment.dtype is f16 else 8
    return 8 if fragment.dtype is f16 else 2


def _operands(name: str, fragment: Buffer, mode: str) -> str:
    letter = "f" if fragment.dtype is f32 else "r"
    return ", ".join(f'"{mode}{letter}"({name}.r[{n}])' for n in range(_registers(fragment)))


def _group(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"


def _order(is_column_major: bool) -> str:
    return "col" if is_column_major else "row"


def tile_definition(fragment: Buffer) -> str:
    own = "float" if fragment.dtype is f32 else "unsigned"
    return f"struct {tile_type(fragment)} {{ {own} r[{_registers(fragment)}]; }};\n"


def fill_function(fragment: Buffer) -> str:
    own, value = "int", "value"
    if fragment.dtype.is_float:
        own = "float"
        value = "wb_to_half(value).bits * 0x10001u" if fragment.dtype is f16 else value
    return (
        f"{QUALIFIER} void wb_fill_tile({tile_type(fragment)}& t, {own} value) {{\n"
        f"  for (int n = 0; n < {_registers(fragment)}; ++n) t.r[n] = {value};\n}}\n"
    )


def move_function(
    fragment: Buffer, space: str, is_store: bool, is_column_major: bool
) -> tuple[str, str]:
    """The name and definition of the function that loads or stores a tile."""
    verb, order, count = (
        "store" if is_store else "load",
        _order(is_column_major),
        _registers(fragment),
    )
    name = f"wb_{verb}_tile_{space}_{order}"
    role = "d" if is_store else _ROLES[fragment.scope]
    code = f"wmma.{verb}.{role}.sync.aligned.{order}.m16n16k16.{space}.{_PTX_TYPES[fragment.dtype]}"
    address = '"r"((unsigned)__cvta_generic_to_shared(p))' if space == "shared" else '"l"(p)'
    tile, place = _group(0, count), f"[%{count}]"
    inputs = f'{address}, "r"(stride)'
    if is_store:
        text = f'"{code} {place}, {tile}, %{count + 1};"\n'
        text += f"    :: {_operands('t', fragment, '')},\n    {inputs}"
    else:
        text = f'"{code} {tile}, {place}, %{count + 1};"\n'
        text += f"    : {_operands('t', fragment, '=')}\n    : {inputs}"
    return name, (
        f"{QUALIFIER} void {name}({tile_type(fragment)}& t, const void* p, int stride) {{\n"
        f'  asm volatile({text} : "memory");\n}}\n'
    )


def _product_types(operand: DType, total: DType) -> str:
    return "s32.s8.s8.s32" if operand is i8 else f"{_PTX_TYPES[total]}.{_PTX_TYPES[total]}"


def multiply_function(
    total: Buffer, left: Buffer, right: Buffer, by_column: tuple[bool, bool]
) -> tuple[str, str]:
    first, second = map(_order, by_column)
    name = f"wb_multiply_tiles_{first}_{second}"
    outputs, inputs = _registers(total), _registers(left)
    own = _group(0, outputs)
    types = _product_types(left.dtype, total.dtype)
    code = f"wmma.mma.sync.aligned.{first}.{second}.m16n16k16.{types}"
    return name, (
        f"{QUALIFIER} void {name}(\n"
        f"    {tile_type(total)}& c, const {tile_type(left)}& a, const {tile_type(right)}& b) {{\n"
        f'  asm volatile("{code} {own}, "\n'
        f'    "{_group(outputs, inputs)}, {_group(outputs + inputs, inputs)}, {own};"\n'
        f"    : {_operands('c', total, '+')}\n"
        f"    : {_operands('a', left, '')},\n      {_operands('b', right, '')});\n}}\n"
    )
