"""A library as portable C99. Vectors are left to the C compiler, and threads to OpenMP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from workbench.backends.c import interface
from workbench.backends.c.expressions import ExpressionPrinter, counter_type
from workbench.backends.c.interface import indented
from workbench.backends.c.names import Names, comment_text
from workbench.backends.library import Library, PublicFunction, bytes_of, scratch_bytes
from workbench.ir.expr import Buffer, index_value, loads
from workbench.ir.index import ZERO, Index
from workbench.ir.program import LoopKind
from workbench.lower.nodes import For, Function, If, Instruction, Place, Store, instructions, stores
from workbench.target import MAX_THREADS

_INCLUDES = "".join(f"#include <{name}.h>\n" for name in ("math", "stdint", "stdlib", "string"))

_PARALLEL = """\
#ifdef _OPENMP
#include <omp.h>
#define WB_PARALLEL _Pragma("omp parallel for num_threads(wb_threads)")
#define wb_thread omp_get_thread_num()
#else
#define WB_PARALLEL (void)wb_threads;
#define wb_thread 0
#endif
"""

_HALF = """\
typedef uint16_t wb_half;

static inline float wb_from_half(wb_half h) {
  union { uint32_t bits; float value; } r;
  uint32_t size = h & 0x7fffu;
  if (size < 0x400u) r.value = (float)size * 0x1p-24f;
  else r.bits = (size << 13) + (size < 0x7c00u ? 112u << 23 : 224u << 23);
  return h & 0x8000u ? -r.value : r.value;
}

static inline wb_half wb_to_half(float f) {
  union { float value; uint32_t bits; } r = {f};
  uint32_t sign = r.bits >> 16 & 0x8000u, size = r.bits & 0x7fffffffu;
  if (size > 0x7f800000u) size = 0x7e00u;
  else if (size >= 143u << 23) size = 0x7c00u;
  else if (size < 113u << 23) size = (uint32_t)rintf(fabsf(f) * 0x1p24f);
  else size = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13; /* Ties go to even. */
  return (wb_half)(sign | size);
}
"""

_CHECKED = """\
/* An index read from data. If it is out of range, the call fails and element 0 stands in. */
static inline long long wb_checked(long long index, long long extent, int number, int* status) {
  (void)number;
  if (index >= 0 && index < extent) return index;
#ifdef _OPENMP
#pragma omp atomic write
#endif
  *status = WB_BAD_INDEX;
  return 0;
}
"""

_SET_THREADS = """\
static int wb_wanted_threads = {threads};

void {name}_set_threads(int count) {{
  wb_wanted_threads = count < 1 ? 1 : count > {most} ? {most} : count;
}}
"""


def _is_parallel(each: Instruction) -> bool:
    """OpenMP has no way out of a loop, so one that data may end runs on one thread."""
    return isinstance(each, For) and each.kind is LoopKind.PARALLEL and not each.gates


def _touched(body: Sequence[Instruction], outside_parallel_loops: bool = False) -> set[Buffer]:
    found = stores(body)
    if outside_parallel_loops:
        inside = {id(each) for each in stores(filter(_is_parallel, instructions(body)))}
        found = [each for each in found if id(each) not in inside]
    bindings = (x for x in instructions(body) if isinstance(x, For) and x.is_binding)
    bounds = {load.buffer for each in bindings for load in loads(index_value(each.start))}
    return bounds | {load.buffer for store in found for load in (store.target, *store.loads)}


def _has_threads(function: Function) -> bool:
    return any(map(_is_parallel, instructions(function.body)))


def _extras(function: Function) -> dict[str, str]:
    """What a kernel takes after its arrays: each declaration, and the caller's argument."""
    extras = {}
    if scratch_bytes([function]) != (ZERO, ZERO):
        extras["char* wb_scratch"] = "wb_scratch"
    if _has_threads(function):
        extras["int wb_threads"] = "wb_threads"
    if function.checks:
        extras["int* wb_status"] = "&wb_status"
    return extras


class _KernelPrinter:
    def __init__(self, function: Function, printer: ExpressionPrinter) -> None:
        self.function = function
        self.printer = printer
        printer.names, printer.pitches = Names(interface.LIBRARY_NAMES), dict(function.pitches)

    def text(self, name: str) -> str:
        function, printer = self.function, self.printer
        written = {store.buffer for store in stores(function.body)}
        params = [
            f"{'' if each in written else 'const '}{printer.storage_type(each.dtype)}* restrict "
            f"{printer.buffer(each)}"
            for each in function.params
        ]
        used = _touched(function.body)
        lines = [f"(void){printer.buffer(each)};" for each in function.params if each not in used]
        params += [f"long long {printer.size(each)}" for each in function.sizes]
        lines += [f"(void){printer.size(each)};" for each in function.sizes]
        lines += self.declarations(used, Place.SHARED)
        lines += self.declarations(_touched(function.body, True), Place.STACK, Place.PRIVATE)
        lines += self.body(function.body)
        head = f"static void {name}({', '.join([*params, *_extras(function)]) or 'void'}) {{"
        return "\n".join([f"/* {comment_text(function.name)} */", head, *indented(lines), "}", ""])

    def declarations(self, used: set[Buffer], *places: Place, thread: str = "0") -> list[str]:
        function, lines = self.function, []
        shared, private = map(self.printer.index, scratch_bytes([function]))
        ends = {
            Place.SHARED: Index.of(function.shared_bytes),
            Place.PRIVATE: Index.of(function.private_bytes),
        }
        for buffer, place, offset, room in function.allocations:
            start = self.printer.index(ends[place]) if room else str(offset)
            if room:
                ends[place] += room
            if place not in places or buffer not in used:
                continue
            own, name = self.printer.storage_type(buffer.dtype), self.printer.buffer(buffer)
            if place is Place.STACK:
                lines.append(f"{own} {name}[{max(buffer.size, 1)}];")
                continue
            if place is Place.PRIVATE:
                start = f"{shared} + {start} + {thread} * (long long)({private})"
            lines.append(f"{own}* restrict {name} = ({own}*)(wb_scratch + {start});")
        return lines

    def body(self, body: Sequence[Instruction]) -> list[str]:
        printer, lines = self.printer, []
        for each in body:
            if isinstance(each, For):
                lines += self.loop(each)
            elif isinstance(each, If):
                lines += [f"if ({printer.test(each.guards)}) {{", *indented(self.body(each.then))]
                if each.otherwise:
                    lines += ["} else {", *indented(self.body(each.otherwise))]
                lines.append("}")
            elif isinstance(each, Store):
                test = printer.test(each.guards, each.condition)
                lines.append(
                    f"{test and f'if ({test}) '}{printer.assignment(each.target, each.value)}"
                )
        return lines

    def loop(self, loop: For) -> list[str]:
        name = self.printer.variable(loop.var)
        start, stop = map(self.printer.index, (loop.start, loop.stop))
        if loop.is_binding:
            lines = [f"const long long {name} = {start};", f"(void){name};", *self.body(loop.body)]
            return ["{", *indented(lines), "}"]
        head = [f"for ({counter_type(loop.var)} {name} = {start}; {name} < {stop}; ++{name}) {{"]
        own = self.printer.leaving(loop.gates, "*wb_status" if self.function.checks else "")
        if _is_parallel(loop):
            head.insert(0, "WB_PARALLEL")
            used = _touched(loop.body)
            own = self.declarations(used, Place.STACK, Place.PRIVATE, thread="wb_thread")
        return [*head, *indented([*own, *self.body(loop.body)]), "}"]


def _entry_text(
    library: Library,
    entry: PublicFunction,
    functions: Mapping[str, Function],
    names: Mapping[str, str],
    printer: ExpressionPrinter,
) -> str:
    called = [functions[call.kernel] for call in entry.calls]
    shared, private = scratch_bytes(called)
    printer.names = Names()
    lines = [*interface.size_checks(entry, printer), "int wb_status = WB_OK;"]
    has_scratch = (shared, private) != (ZERO, ZERO)
    if library.signature:
        test = f"!wb_weights || memcmp(wb_weights, {interface.signature_text(library)}) != 0"
        lines += [f"if ({test})", "  return WB_BAD_WEIGHTS;"]
    if private != ZERO or any(map(_has_threads, called)):
        lines.append("const int wb_threads = wb_wanted_threads;")
    needs_memory = bool(entry.arena_bytes or has_scratch or library.signature)
    if needs_memory:
        size = f"(size_t)({printer.index(shared + entry.arena_bytes + 64)})"
        size += f" + (size_t)wb_threads * ({printer.index(private)})" if private != ZERO else ""
        lines += [
            f"char* const wb_block = malloc({size});",
            "if (!wb_block) return WB_NO_MEMORY;",
            "char* const wb_arena = wb_block + 64 - (uintptr_t)wb_block % 64;",
        ]
        lines.append(
            f"char* const wb_scratch = wb_arena + {entry.arena_bytes};"
            if has_scratch
            else "(void)wb_arena;"
        )
    test = ""
    for call, function in zip(entry.calls, called, strict=True):
        arguments = [interface.pointer_text(entry, each) for each in call.arguments]
        arguments += [*map(printer.size, function.sizes)]
        arguments += _extras(function).values()
        lines.append(f"{test}{names[call.kernel]}({', '.join(arguments)});")
        test = "if (!wb_status) " if function.checks else test
    for position, source in entry.results:
        ends = interface.parameter_names(entry)[position], interface.pointer_text(entry, source)
        lines.append(f"{test}memcpy({', '.join(ends)}, {bytes_of(entry.params[position])}u);")
    lines += ["free(wb_block);"] * needs_memory + ["return wb_status;"]
    return "\n".join([f"{interface.prototype(library, entry)} {{", *indented(lines), "}", ""])


def emit_library(library: Library, functions: Mapping[str, Function], threads: int) -> str:
    """One file that needs only the C library. `functions` are lowered with `keep_loops`."""
    printer, labels = ExpressionPrinter(), Names()
    names = {key: f"wb_run_{labels(key, key)}" for key in functions}
    kernels = [_KernelPrinter(each, printer).text(names[key]) for key, each in functions.items()]
    entries = [_entry_text(library, x, functions, names, printer) for x in library.entries]
    parts = [
        interface.banner(library, "C99; compile with -O3, and -fopenmp for threads") + _INCLUDES,
        "".join(printer.includes),
        interface.STATUSES,
        _PARALLEL if any(map(_has_threads, functions.values())) else "",
        _HALF if printer.uses_half else "",
        _CHECKED if any(each.checks for each in functions.values()) else "",
        printer.helpers(),
        *kernels,
        _SET_THREADS.format(name=library.name, threads=threads, most=MAX_THREADS),
        *entries,
    ]
    return "\n".join(filter(None, parts))
