"""The generated code of a kernel, for the explorer's tabs."""

from __future__ import annotations

import re
from functools import lru_cache

from workbench.analysis.intrinsics import intrinsics_in
from workbench.api import build
from workbench.ir.program import Kernel
from workbench.ir.tree import all_loops
from workbench.space.default import default_schedule
from workbench.target import Target
from workbench.ui.explorer.code import Json
from workbench.ui.explorer.sizes import Sizes
from workbench.ui.highlight import token_lines

MAX_LINES = 1500
DEFAULT_GPU = "sm_80"

_LABEL = re.compile(r"([\w.$]+):")
_JUMP = re.compile(r"\s+(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*?([\w.$]+)\s*$")
_MULTIPLY_ADD = re.compile(r"\s+(?:vfn?m(?:add|sub)|fml[as]|fmadd|vpdp|[su]dot)")
_ARITHMETIC = re.compile(
    r"\s+(?:v?p?(?:add|sub|mul|div|max|min)\w*[ps][sd]|f(?:add|sub|mul|div|m))"
)
_DIRECTIVE = re.compile(r"\s+\.(?:cfi|p2align|file|type|size|section|globl|text)")


def hot_loop(assembly: list[str]) -> list[str]:
    """Of the innermost loops, the one with the most arithmetic. Empty if there is no loop."""
    labels: dict[str, int] = {}
    loops = []
    for number, line in enumerate(assembly):
        if label := _LABEL.match(line):
            labels[label[1]] = number
        elif (jump := _JUMP.match(line)) and jump[1] in labels:
            loops.append((labels[jump[1]], number))
    innermost = [
        assembly[start : end + 1]
        for start, end in loops
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]

    def weight(body: list[str]) -> tuple[int, int, int]:
        counts = (sum(bool(x.match(line)) for line in body) for x in (_MULTIPLY_ADD, _ARITHMETIC))
        return next(counts), next(counts), len(body)

    return max(innermost, key=weight, default=[])


def _section(title: str, text: str, language: str) -> Json:
    lines = text.expandtabs().splitlines()
    if len(lines) > MAX_LINES:
        title += f" (the first {MAX_LINES:,} of {len(lines):,} lines)"
    return {"title": title, "lines": token_lines("\n".join(lines[:MAX_LINES]), language)}


def _assembly(text: str) -> list[Json]:
    lines = [line for line in text.splitlines() if line.strip() and not _DIRECTIVE.match(line)]
    whole = _section("The whole function", "\n".join(lines), "asm")
    if not (hot := hot_loop(lines)):
        return [whole]
    count = sum(not _LABEL.match(line) for line in hot)
    fused = sum(bool(_MULTIPLY_ADD.match(line)) for line in hot)
    title = f"Hot loop: {count} instructions, {fused} of them fused multiply-adds"
    return [_section(title, "\n".join(hot), "asm"), whole]


def for_gpu(kernel: Kernel, original: Kernel, target: Target, sizes: Sizes) -> tuple[Kernel, str]:
    """What to build for a GPU, and a note if that is not the kernel as it is scheduled."""
    if any(loop.thread for loop in all_loops(kernel)):
        return kernel, ""
    note = "No loop is bound to a GPU thread yet, so this shows the default GPU schedule."
    return default_schedule(original, target, dict(sizes)).mod.kernels[0], note


def source(
    kernel: Kernel, original: Kernel, target: Target, sizes: Sizes, form: str, arch: str
) -> Json:
    """`form` is "lowered", "llvm", "asm" or "cuda". `arch` names the CPU for "asm"."""
    return _source(kernel, original, target, sizes, form, arch, intrinsics_in(kernel))


@lru_cache(maxsize=16)
def _source(
    kernel: Kernel, original: Kernel, target: Target, sizes: Sizes, form: str, arch: str, _: object
) -> Json:
    program, note = kernel, ""
    if form == "cuda" or (form == "lowered" and target.is_gpu):
        # The emulator has the same source as a device, and needs no compiler.
        chosen = Target("emulator", arch=target.is_gpu and target.arch or DEFAULT_GPU)
        program, note = for_gpu(kernel, original, chosen, sizes)
    else:
        own = Target() if target.is_gpu else target
        chosen = Target("cpu", own.threads, arch if form == "asm" and arch else own.arch)
    text = build(program, chosen).source(form)
    sections = _assembly(text) if form == "asm" else [_section("", text, form)]
    return {"note": note, "sections": sections, "text": text}
