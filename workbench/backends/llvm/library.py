"""A library as one LLVM module: its kernels, the thread pool, and the public C functions."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

from workbench.backends.library import (
    Address,
    Library,
    PublicFunction,
    Status,
    bytes_of,
    scratch_bytes,
)
from workbench.backends.llvm import arithmetic
from workbench.backends.llvm.builder import Builder, LlvmValue
from workbench.backends.llvm.emit import CONTEXT_WORDS, emit_module
from workbench.backends.llvm.pool import pool_module
from workbench.backends.llvm.values import ValueEmitter, stored_type
from workbench.ir.dtypes import i16, i64
from workbench.ir.expr import TRUE
from workbench.ir.index import ZERO, Size
from workbench.lower.nodes import Function
from workbench.target import MAX_THREADS, Processor

# One block of memory is kept between calls, since fresh pages cost more than many kernels do.
# Its first word holds its size, and what the caller gets starts a cache line later.
_SUPPORT = """
@wb.threads = internal global i64 {threads}
@wb.spare = internal global ptr null

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @{name}_set_threads(i32 %count) nounwind {{
  %wide = sext i32 %count to i64
  %few = icmp slt i64 %wide, 1
  %many = icmp sgt i64 %wide, {most}
  %some = select i1 %few, i64 1, i64 %wide
  %threads = select i1 %many, i64 {most}, i64 %some
  store atomic i64 %threads, ptr @wb.threads monotonic, align 8
  ret void
}}

define internal ptr @wb.take(i64 %size) nounwind {{
entry:
  %place = alloca ptr
  %spare = atomicrmw xchg ptr @wb.spare, ptr null acq_rel
  %none = icmp eq ptr %spare, null
  br i1 %none, label %allocate, label %measure
measure:
  %room = load i64, ptr %spare
  %fits = icmp uge i64 %room, %size
  br i1 %fits, label %reuse, label %allocate
reuse:
  ret ptr %spare
allocate:
  call void @free(ptr %spare)
  %whole = add i64 %size, 64
  %error = call i32 @posix_memalign(ptr %place, i64 64, i64 %whole)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %fresh
refuse:
  ret ptr null
fresh:
  %block = load ptr, ptr %place
  store i64 %size, ptr %block
  ret ptr %block
}}
"""


def _own_names(text: str, prefix: str) -> str:
    """A module with all that it defines made private, and named apart from anything else."""
    names = re.findall(r"^(?:define [^@]*)?@([\w.]+)", text, re.MULTILINE)
    text = re.sub(r"@([\w.]+)", lambda x: f"@{prefix}.{x[1]}" if x[1] in names else x[0], text)
    return re.sub(r"^define (?!internal)", "define internal ", text, flags=re.MULTILINE)


def _leave_if(code: Builder, test: str, status: Status, block: str | None = None) -> None:
    leave, proceed = code.fresh("leave"), code.fresh("proceed")
    code.do(f"br i1 {code.let(test)}, label %{leave}, label %{proceed}")
    code.start(leave)
    _leave(code, status, block)
    code.start(proceed)


def _leave(code: Builder, status: Status, block: str | None) -> None:
    if block:
        other = code.let(f"atomicrmw xchg ptr @wb.spare, ptr {block} acq_rel")
        code.do(f"call void @free(ptr {other})")
    code.do(f"ret i32 {status.value}")


def _scalars(code: Builder, entry: PublicFunction) -> tuple[list[str], dict[Size, str]]:
    """The parameters' declarations, and each size. A scalar gets a place in memory."""
    params, numbers = [], {}
    for position, param in enumerate(entry.params):
        if not param.is_scalar:
            params.append(f"ptr %p{position}")
            continue
        # A float of 16 bits comes as those bits.
        given = LlvmValue(f"%v{position}", i16 if param.dtype.is_half else stored_type(param.dtype))
        params.append(str(given))
        code.do(f"%p{position} = alloca i64")
        code.do(f"store {given}, ptr %p{position}")
        if param.dtype.is_integer:
            numbers[param.name] = arithmetic.cast(code, given, i64).name
    named = {size: f"%n{position}" for position, size in enumerate(entry.named_sizes)}
    sizes = {size: named.get(size) or numbers[size.name] for size in entry.sizes}
    return [*params, *(f"i64 {name}" for name in named.values())], sizes


def _entry_text(
    library: Library, entry: PublicFunction, functions: Mapping[str, Function], processor: Processor
) -> str:
    declarations: set[str] = set()
    code, called = Builder(declarations), [functions[call.kernel] for call in entry.calls]
    shared, private = scratch_bytes(called)
    values = ValueEmitter(code, processor)
    params, values.sizes = _scalars(code, entry)

    def at(base: str, offset: int) -> str:
        return code.let(f"getelementptr i8, ptr {base}, i64 {offset}")

    def pointer(address: Address) -> str:
        base, offset = address
        return at(f"%p{base}" if isinstance(base, int) else f"%{base}", offset)

    words = max((len(x.params) + len(x.sizes) for x in called), default=0)
    code.do(f"%arguments = alloca [{words} x ptr]")
    code.do(f"%context = alloca [{CONTEXT_WORDS} x i64]")
    code.do(f"store [{CONTEXT_WORDS} x i64] zeroinitializer, ptr %context")
    for each, name in values.sizes.items():
        above = code.let(f"sub i64 {name}, {each.low}")
        _leave_if(code, f"icmp ugt i64 {above}, {each.high - each.low}", Status.BAD_SIZES)
    if entry.requires != TRUE:
        _leave_if(code, f"xor {values.expr(entry.requires)}, true", Status.BAD_SIZES)
    if library.signature:
        _leave_if(code, "icmp eq ptr %weights, null", Status.BAD_WEIGHTS)
        compared = f"ptr %weights, ptr @wb.signature, i64 {len(library.signature)}"
        order = code.let(f"call i32 @memcmp({compared})")
        _leave_if(code, f"icmp ne i32 {order}, 0", Status.BAD_WEIGHTS)
    code.do("%threads = load atomic i64, ptr @wb.threads monotonic, align 8")
    code.do(f"store i64 %threads, ptr {at('%context', 8)}")
    block = None
    if entry.arena_bytes or (shared, private) != (ZERO, ZERO) or library.signature:
        size = code.let(f"mul i64 %threads, {values.index(private).name}")
        size = code.let(f"add i64 {size}, {values.index(shared + entry.arena_bytes).name}")
        block = code.let(f"call ptr @wb.take(i64 {size})")
        _leave_if(code, f"icmp eq ptr {block}, null", Status.NO_MEMORY)
        code.do(f"%arena = getelementptr i8, ptr {block}, i64 64")
        code.do(f"store ptr {at('%arena', entry.arena_bytes)}, ptr %context")
    numbers = {key: number for number, key in enumerate(functions)}
    for call, function in zip(entry.calls, called, strict=True):
        for position, address in enumerate(call.arguments):
            code.do(f"store ptr {pointer(address)}, ptr {at('%arguments', 8 * position)}")
        for position, each in enumerate(function.sizes, len(call.arguments)):
            code.do(f"store i64 {values.sizes[each]}, ptr {at('%arguments', 8 * position)}")
        code.do(f"call void @wb.{numbers[call.kernel]}.entry(ptr %arguments, ptr %context)")
        if function.checks:
            failure = code.let(f"load i64, ptr {at('%context', 16)}")
            _leave_if(code, f"icmp ne i64 {failure}, 0", Status.BAD_INDEX, block)
    for position, source in entry.results:
        ends = f"ptr %p{position}, ptr {pointer(source)}, i64 {bytes_of(entry.params[position])}"
        code.do(f"call void @llvm.memcpy.p0.p0.i64({ends}, i1 false)")
    _leave(code, Status.OK, block)
    params = ["ptr %weights", *params] if library.signature else params
    head = f"define i32 @{entry.name}({', '.join(params)}) nounwind {{"
    return "\n".join([head, "entry:", *code.lines, "}\n", *sorted(declarations)])


def emit_library(
    library: Library, functions: Mapping[str, Function], processor: Processor, threads: int
) -> str:
    parts = [
        _own_names(emit_module(function, processor, polls=False), f"wb.{number}")
        for number, function in enumerate(functions.values())
    ]
    pool = _own_names(pool_module(processor, polls=False), "wb")
    # Each object has the pool, and the linker keeps one of those that are alike. Two pools in a
    # program would spin against each other.
    shared_name = f"@wb_parallel_{hashlib.sha256(pool.encode()).hexdigest()[:12]}"
    if any("@wb_parallel(" in part for part in parts):
        parts = [part.replace("@wb_parallel(", f"{shared_name}(") for part in parts]
        parts.append(
            pool.replace("internal void @wb.wb_parallel(", f"weak_odr hidden void {shared_name}(")
        )
    parts.append(_SUPPORT.format(name=library.name, threads=threads, most=MAX_THREADS))
    signature = "".join(f"\\{byte:02X}" for byte in library.signature)
    parts.append(f'@wb.signature = private constant [{len(library.signature)} x i8] c"{signature}"')
    parts += [_entry_text(library, entry, functions, processor) for entry in library.entries]
    once: dict[str, None] = {f'target triple = "{processor.triple}"': None}
    lines = []
    for line in "\n".join(parts).splitlines():
        if not line.startswith(("target triple", "declare ", "attributes ")):
            lines.append(line)
        elif shared_name not in line:
            once[line] = None
    return "\n".join([*once, *lines, ""])
