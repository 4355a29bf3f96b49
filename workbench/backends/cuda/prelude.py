"""The few device functions that generated code calls, in PTX so that it needs no header."""

from __future__ import annotations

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
