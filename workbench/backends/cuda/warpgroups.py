"""The device functions for products by a group of four warps, on sm_90a."""

from __future__ import annotations

from workbench.analysis.tensor_cores import TILE
from workbench.backends.cuda.prelude import QUALIFIER
from workbench.ir.dtypes import DType

SWIZZLE = f"""\
// Rows of 64 halves trade their 16-byte pieces, so that a column lies in all of the banks.
{QUALIFIER} int wb_swizzle(int element) {{ return element ^ (element >> 3 & 56); }}
"""

GROUPS = f"""\
// A tile in shared memory: its address, the bytes between panels, and between groups of 8 rows.
{QUALIFIER} unsigned long long wb_describe(const void* tile, int panel) {{
  unsigned long long address = (unsigned)__cvta_generic_to_shared(tile) & 0x3ffff;
  return address >> 4 | (unsigned long long)(panel >> 3) << 16 | 64ULL << 32 | 1ULL << 62;
}}
{QUALIFIER} void wb_publish_tiles() {{
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}}
{QUALIFIER} void wb_begin_products() {{
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}}
template <int pending> {QUALIFIER} void wb_await_products() {{
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;"
               :: "n"(pending) : "memory");
}}
"""


def multiply_function(operand: DType, width: int) -> tuple[str, str]:
    """The name and definition. A warp's totals have the layout of a row of ordinary fragments."""
    name, tiles = f"wb_multiply_group_{operand}_{width}", range(width // TILE)
    count = 8 * len(tiles)
    totals = ', "\n    "'.join(", ".join(f"%{8 * t + n}" for n in range(8)) for t in tiles)
    outputs = ",\n      ".join(", ".join(f'"+f"(c[{t}].r[{n}])' for n in range(8)) for t in tiles)
    return name, (
        f"template <int b_is_row_major> {QUALIFIER} void {name}(\n"
        "    wb_tile_c_f32* c, const void* a, const void* b, int panel) {\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{operand}.{operand} {{"\n'
        f'    "{totals}}}, %{count}, %{count + 1}, 1, 1, 1, 0, %{count + 2};"\n'
        f"    : {outputs}\n"
        '    : "l"(wb_describe(a, 8)), "l"(wb_describe(b, b_is_row_major ? panel : 8)),\n'
        '      "n"(b_is_row_major) : "memory");\n}\n'
    )
