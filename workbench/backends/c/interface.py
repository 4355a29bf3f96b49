"""The C interface of exported code: its header, and pieces that the sources share with it."""

from __future__ import annotations

from collections.abc import Iterable

from workbench.backends.c.expressions import ExpressionPrinter
from workbench.backends.c.names import Names, comment_text
from workbench.backends.library import CUDA_SUFFIXES, Address, Library, PublicFunction, Status
from workbench.ir.dtypes import ALL, bf16, boolean, f16, f32, f64
from workbench.ir.expr import TRUE, Buffer
from workbench.ir.expr_text import index_text
from workbench.ir.index import MAX_SIZE, Size
from workbench.version import __version__

_TYPES = {f16: "uint16_t", bf16: "uint16_t", f32: "float", f64: "double", boolean: "uint8_t"}
_TYPES |= {dtype: f"{dtype.numpy_name}_t" for dtype in ALL if dtype.is_integer}
_MEANINGS = {
    Status.OK: "Done.",
    Status.NO_MEMORY: "There was no room for the temporaries.",
    Status.BAD_INDEX: "An index read from data was out of range. Discard the outputs.",
    Status.BAD_WEIGHTS: "The weights are not those that this code was exported with.",
    Status.DEVICE_ERROR: "A CUDA call failed: see cudaGetLastError.",
    Status.BAD_SIZES: "A size is out of range, or the sizes do not suit each other.",
}
STATUSES = "".join(
    [
        "#ifndef WB_OK\n",
        *(f"#define WB_{each.name} {each.value} /* {_MEANINGS[each]} */\n" for each in Status),
        "#endif\n",
    ]
)
#: What the bodies of functions mention, and a parameter must therefore not hide.
LIBRARY_NAMES = ("malloc", "free", "memcmp", "memcpy", "omp_get_thread_num")

_LOADER = """\
/* Reads {name}.weights. Gives NULL if the file is missing, cut short or of another export. */
static inline const void* {name}_load_weights(const char* path) {{
  const size_t size = {size};
  FILE* file = fopen(path, "rb");
  unsigned char* block = file ? (unsigned char*)malloc(size + 64) : NULL;
  unsigned char* start = block ? block + 64 - (uintptr_t)block % 64 : NULL;
  int is_whole = start && fread(start, 1, size, file) == size;
  if (file) fclose(file);
  if (!is_whole || memcmp(start, {signature}) != 0) {{
    free(block);
    return NULL;
  }}
  start[-1] = (unsigned char)(start - block);
  return start;
}}

static inline void {name}_free_weights(const void* weights) {{
  const unsigned char* start = (const unsigned char*)weights;
  if (start) free((void*)(start - start[-1]));
}}
"""


def banner(library: Library, what: str) -> str:
    return f"/* {library.name}: {what}. Written by Loop Workbench {__version__}. */\n"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def parameter_names(entry: PublicFunction) -> list[str]:
    names = Names([*LIBRARY_NAMES, *(entry.name + suffix for suffix in CUDA_SUFFIXES)])
    given: list[Buffer | Size] = [*entry.params, *entry.named_sizes]
    return [names(position, each.name) for position, each in enumerate(given)]


def size_names(entry: PublicFunction) -> dict[Size, str]:
    """The parameter that holds each size."""
    names = parameter_names(entry)
    own = {param.name: name for param, name in zip(entry.params, names, strict=False)}
    named = dict(zip(entry.named_sizes, names[len(entry.params) :], strict=True))
    return {size: named.get(size) or own[size.name] for size in entry.sizes}


def size_checks(entry: PublicFunction, printer: ExpressionPrinter) -> list[str]:
    """The first lines of a function that has `prototype`. The printer then knows its sizes."""
    tests = []
    for size, name in size_names(entry).items():
        printer.names.fix(size, f"(long long){name}")
        if size.high == MAX_SIZE:  # A narrower scalar cannot be out of range.
            tests.append(f"{name} < {size.low}LL || {name} > {size.high}LL")
    tests += [f"!{printer.operand(entry.requires)}"] if entry.requires != TRUE else []
    return [f"if ({test}) return WB_BAD_SIZES;" for test in tests]


def prototype(
    library: Library, entry: PublicFunction, suffix: str = "", more: Iterable[str] = ()
) -> str:
    params = ["const void* wb_weights"] if library.signature else []
    names = parameter_names(entry)
    for param, name, is_written in zip(entry.params, names, entry.is_written, strict=False):
        pointer = f"{'' if is_written else 'const '}{_TYPES[param.dtype]}*"
        params.append(f"{_TYPES[param.dtype] if param.is_scalar else pointer} {name}")
    params += [f"int64_t {name}" for name in names[len(entry.params) :]]
    return f"int {entry.name}{suffix}({', '.join([*params, *more]) or 'void'})"


def pointer_text(entry: PublicFunction, address: Address) -> str:
    """An untyped pointer, in a function that has `prototype` and a local `char* wb_arena`."""
    base, offset = address
    name = parameter_names(entry)[base] if isinstance(base, int) else f"wb_{base}"
    name = f"&{name}" if isinstance(base, int) and entry.params[base].is_scalar else name
    return f"(void*)((char*){name} + {offset})" if offset else f"(void*){name}"


def signature_text(library: Library) -> str:
    """The last two arguments of a `memcmp` that recognises the weights."""
    text = "".join(chr(byte) if byte >= 32 else f"\\{byte:03o}" for byte in library.signature)
    return f'"{text}", {len(library.signature)}'


def _described(library: Library, entry: PublicFunction) -> str:
    lines = [
        f"{name}: {param.dtype}[{', '.join(map(index_text, param.lengths))}], "
        f"{'written' if is_written else 'read'}"
        for param, name, is_written in zip(
            entry.params, parameter_names(entry), entry.is_written, strict=False
        )
        if not param.is_scalar
    ]
    comment = "\n   ".join(comment_text(x.replace("//", "div").replace("*", "x")) for x in lines)
    return f"/* {comment} */\n{prototype(library, entry)};\n"


def header(library: Library, what: str, declarations: str) -> str:
    """The header, with the declarations that only one kind of target has."""
    guard = f"WB_INCLUDED_{library.name}"
    includes = ["stddef", "stdint", *(["stdio", "stdlib", "string"] if library.signature else [])]
    loader = _LOADER.format(
        name=library.name, size=library.weight_bytes, signature=signature_text(library)
    )
    parts = [
        banner(library, what) + f"#ifndef {guard}\n#define {guard}\n",
        "".join(f"#include <{name}.h>\n" for name in includes),
        STATUSES,
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        "/* Arrays are dense and row-major, and one that is written must overlap no other.\n"
        "   An f16 or a bf16 is passed as its bits. Several threads may call at once. */\n",
        *(_described(library, entry) for entry in library.entries),
        declarations,
        loader if library.signature else "",
        "#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ]
    return "\n".join(filter(None, parts))


def cpu_header(library: Library, processor: str, threads: int) -> str:
    declaration = (
        f"/* How many threads later calls may use. At first it is {threads}. */\n"
        f"void {library.name}_set_threads(int count);\n"
    )
    return header(library, f"link {library.name}.o ({processor}) or {library.name}.c", declaration)
