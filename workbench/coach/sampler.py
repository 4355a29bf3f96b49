"""Counting where a kernel's program counter stands, at the ticks of a timer.

The code has no probes. It is the kernel's own assembly, assembled with a table of the addresses of
its instructions. This takes over the alarm signal, so it runs in a worker process.
"""

from __future__ import annotations

import ctypes
import platform
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from workbench.backends.llvm import jit
from workbench.backends.llvm.emit import ENTRY
from workbench.coach.assembly import AssemblyLine, Compiled, compiled
from workbench.coach.runner import warmed
from workbench.coach.subject import Sizes
from workbench.ir.program import Kernel
from workbench.measure.stopwatch import Contention, Measurement, Stopwatch
from workbench.runtime.arguments import Array
from workbench.runtime.cpu import CpuExecutable, ObjectCode
from workbench.target import Processor, Target

#: The seconds between ticks, each of which can cost a virtual machine 50 µs. A round number might
#: keep step with the kernel.
INTERVAL = 997e-6
#: Sampling goes on for the first of these seconds, or until the second if it has too few samples.
SECONDS, MOST_SECONDS, ENOUGH = 0.4, 1.5, 400
#: The seconds of a turn with the timer. Each is followed by a shorter one without.
_TURN = 0.02
_TABLE = "wb_offsets"
_CALLS = ("call", "callq", "bl", "blr")
#: By system and whether it is ARM: the words of the program counter and stack pointer in what a
#: handler is given. On macOS they lie behind the pointer in its word 6.
_REGISTERS = {
    ("Linux", False): (21, 20),
    ("Linux", True): (55, 54),
    ("Darwin", False): (18, 9),
    ("Darwin", True): (34, 33),
}

# Outside the kernel, as in the pool or the C library, the tick goes to the call that left it: the
# first word on the stack that is one of the kernel's return addresses.
_HANDLER = """
; The start and size of the code, the counts for its bytes, and whether a call returns to each.
@wb_sampled = global [4 x i64] zeroinitializer

define void @wb_tick(i32 %signal, ptr %info, ptr %context) nounwind {
entry:
  %start = load i64, ptr @wb_sampled
  %size = load i64, ptr getelementptr (i64, ptr @wb_sampled, i64 1)
  %counts = load ptr, ptr getelementptr (i64, ptr @wb_sampled, i64 2)
  %returns = load ptr, ptr getelementptr (i64, ptr @wb_sampled, i64 3)
  %behind = getelementptr i64, ptr %context, i64 6
  %registers = REGISTERS
  %counterslot = getelementptr i64, ptr %registers, i64 COUNTER
  %counter = load i64, ptr %counterslot
  %stackslot = getelementptr i64, ptr %registers, i64 STACK
  %stack = load ptr, ptr %stackslot
  %here = sub i64 %counter, %start
  %inside = icmp ult i64 %here, %size
  br i1 %inside, label %count, label %scan
scan:
  %depth = phi i64 [0, %entry], [%deeper, %next]
  %slot = getelementptr i64, ptr %stack, i64 %depth
  %word = load i64, ptr %slot
  %there = sub i64 %word, %start
  %near = icmp ult i64 %there, %size
  br i1 %near, label %check, label %next
check:
  %flagslot = getelementptr i8, ptr %returns, i64 %there
  %flag = load i8, ptr %flagslot
  %called = icmp ne i8 %flag, 0
  br i1 %called, label %count, label %next
next:
  %deeper = add i64 %depth, 1
  %more = icmp ult i64 %deeper, 96
  br i1 %more, label %scan, label %done
count:
  %offset = phi i64 [%here, %entry], [%there, %check]
  %cell = getelementptr i64, ptr %counts, i64 %offset
  atomicrmw add ptr %cell, i64 1 monotonic
  br label %done
done:
  ret void
}
"""


class Samples(NamedTuple):
    #: With their shares. `place` counts statements, as `assembly.placed` takes them.
    lines: list[AssemblyLine]
    ticks: int
    #: The time of a call with the timer off, and by how much of that the timer slowed it.
    measured: Measurement
    overhead: float


def _handler_module(processor: Processor) -> str:
    system = platform.system()
    counter, stack = _REGISTERS[system, processor.is_arm]
    found = (
        "load ptr, ptr %behind" if system == "Darwin" else "getelementptr i8, ptr %context, i64 0"
    )
    text = _HANDLER.replace("REGISTERS", found).replace("COUNTER", str(counter))
    return f'target triple = "{processor.triple}"\n{text.replace("STACK", str(stack))}'


def _install_handler() -> ctypes.Array[ctypes.c_int64]:
    """Give the words that tell the handler what to count."""
    code = jit.resident(_handler_module)
    # `struct sigaction`, with the flags SA_SIGINFO and SA_RESTART.
    action = (ctypes.c_int64 * 19)(code.address("wb_tick"))
    if platform.system() == "Darwin":
        action[1] = 0x42 << 32
    else:
        action[17] = 0x10000004
    if ctypes.CDLL(None).sigaction(signal.SIGALRM, action, None):
        raise OSError("the system refused a handler for the alarm signal")
    return (ctypes.c_int64 * 4).from_address(code.address("wb_sampled"))


def assembled(made: Compiled, processor: Processor) -> bytes:
    """Object code, with a table of where each instruction stands from the entry, and the end."""
    local, prefix = ("L", "_") if "apple" in processor.triple else (".L", "")
    lines, count = [], 0
    for text, shown in made.rows:
        if shown and not shown.is_label:
            lines.append(f"{local}wb{count}:")
            count += 1
        lines.append(text)
    lines += [".text", f"{local}wb{count}:", ".p2align 2", f".globl {prefix}{_TABLE}"]
    lines += [
        f"{prefix}{_TABLE}:",
        *(f".long {local}wb{n}-{prefix}{ENTRY}" for n in range(count + 1)),
    ]
    quoted = (line.replace("\\", "\\5C").replace('"', "\\22") for line in lines)
    module = "".join(f'module asm "{line}"\n' for line in quoted)
    return jit.compile_object(f'target triple = "{processor.triple}"\n{module}', processor)


def offsets_in(code: ObjectCode, count: int) -> Array:
    loaded = jit.LoadedCode(code.code, code.symbols)
    return np.array((ctypes.c_int32 * (count + 1)).from_address(loaded.address(_TABLE)), np.int64)


@contextmanager
def _ticking() -> Iterator[None]:
    signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _with_shares(lines: list[AssemblyLine], ticks: Array) -> list[AssemblyLine]:
    """A tick finds the counter behind the instruction that took the time, except after a jump."""
    counts, positions = [0] * len(lines), (n for n, x in enumerate(lines) if not x.is_label)
    for position, count in zip(positions, ticks.tolist(), strict=True):
        counts[position - (not lines[position - 1].is_label)] += count
    total = sum(counts) or 1
    return [line._replace(share=count / total) for line, count in zip(lines, counts, strict=True)]


def sample(kernel: Kernel, target: Target, sizes: Sizes) -> Samples:
    made = compiled(kernel, target)
    function, lines = made.function, [line for _, line in made.rows if line]
    code = ObjectCode(
        assembled(made, target.processor),
        jit.external_symbols(made.llvm),
        function.shared_bytes,
        function.private_bytes,
        function.checks,
        open_bytes=function.open_bytes,
    )
    built = CpuExecutable(kernel, target, compiled=code)
    instructions = [line for line in lines if not line.is_label]
    offsets = offsets_in(code, len(instructions))
    start, offsets = built.address + int(offsets[0]), offsets - offsets[0]
    counts, returns = np.zeros(offsets[-1] + 1, np.int64), np.zeros(offsets[-1] + 1, np.uint8)
    returns[offsets[1:][[x.text.split()[0] in _CALLS for x in instructions]]] = 1
    words = _install_handler()
    words[:] = [start, 0, counts.ctypes.data, returns.ctypes.data]

    watch, (arrays, restore) = warmed(built, sizes)
    timed = built.timer(built.checked(arrays))

    def counted(repeats: int) -> float:
        words[1] = int(offsets[-1])  # Only meanwhile, since Python's stack holds stale addresses.
        try:
            return timed(repeats)
        finally:
            words[1] = 0

    sampling, with_ticks, without = Stopwatch(counted, restore), [], []
    contention, begun = Contention(), time.perf_counter()
    while time.perf_counter() - begun < (SECONDS if counts.sum() >= ENOUGH else MOST_SECONDS):
        with _ticking():
            with_ticks.append(sampling.sample(_TURN))
        without.append(watch.sample(_TURN / 2))
    overhead = statistics.median(a / b for a, b in zip(with_ticks, without, strict=True)) - 1
    measured = Measurement(tuple(without), 0, contention.share())
    ticks = np.add.reduceat(counts, offsets[:-1])
    return Samples(_with_shares(lines, ticks), int(ticks.sum()), measured, overhead)
