"""The generated code of a kernel, for the explorer's tabs."""

from __future__ import annotations

import re
from functools import lru_cache

from workbench.analysis.intrinsics import intrinsics_in
from workbench.api import build
from workbench.coach.assembly import Assembly
from workbench.ir.program import Kernel
from workbench.ir.tree import all_loops, sites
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


def hot_loop(assembly: list[str]) -> slice:
    """Of the innermost loops, the one with the most arithmetic. Empty if there is no loop."""
    labels: dict[str, int] = {}
    loops = []
    for number, line in enumerate(assembly):
        if label := _LABEL.match(line):
            labels[label[1]] = number
        elif (jump := _JUMP.match(line)) and jump[1] in labels:
            loops.append((labels[jump[1]], number))
    innermost = [
        slice(start, end + 1)
        for start, end in loops
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops)
    ]

    def weight(span: slice) -> tuple[int, int, int]:
        body = assembly[span]
        counts = (sum(bool(x.match(line)) for line in body) for x in (_MULTIPLY_ADD, _ARITHMETIC))
        return next(counts), next(counts), len(body)

    return max(innermost, key=weight, default=slice(0))


def _section(title: str, text: str, language: str) -> Json:
    lines = text.expandtabs().splitlines()
    if len(lines) > MAX_LINES:
        title += f" (the first {MAX_LINES:,} of {len(lines):,} lines)"
    return {"title": title, "lines": token_lines("\n".join(lines[:MAX_LINES]), language)}


def assembly_sections(found: Assembly) -> Json:
    """The hot loop and the whole, each line with its place, whether it spills, and its share."""
    texts = [line.text if line.is_label else f"  {line.text}" for line in found.lines]

    def section(title: str, span: slice) -> Json:
        notes = [[x.place, x.is_spill, x.share] for x in found.lines[span][:MAX_LINES]]
        return _section(title, "\n".join(texts[span]), "asm") | {"notes": notes}

    sections = [section("The whole function", slice(None))]
    if body := texts[hot := hot_loop(texts)]:
        count = sum(not line.is_label for line in found.lines[hot])
        fused = sum(bool(_MULTIPLY_ADD.match(line)) for line in body)
        title = f"Hot loop: {count} instructions, {fused} of them fused multiply-adds"
        sections.insert(0, section(title, hot))
    return {"sections": sections, "summaries": summaries(found)}


def summaries(found: Assembly) -> dict[str, str]:
    return {str(place): found.at(place).summary for place in sites(found.kernel)}


def cpu_for(target: Target, arch: str) -> Target:
    own = Target() if target.is_gpu else target
    return Target("cpu", own.threads, arch or own.arch)


def for_gpu(kernel: Kernel, original: Kernel, target: Target, sizes: Sizes) -> tuple[Kernel, str]:
    """What to build for a GPU, and a note if that is not the kernel as it is scheduled."""
    if any(loop.thread for loop in all_loops(kernel)):
        return kernel, ""
    note = "No loop is bound to a GPU thread yet, so this shows the default GPU schedule."
    return default_schedule(original, target, dict(sizes)).mod.kernels[0], note


def source(
    kernel: Kernel, original: Kernel, target: Target, sizes: Sizes, form: str, arch: str
) -> Json:
    """`form` is "lowered", "llvm", "asm" or "cuda". `arch` names the CPU for "asm".

    The sections of that come from `assembly_sections`: they have ids, which no cache may share.
    """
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
        chosen = cpu_for(target, arch if form == "asm" else "")
    text = build(program, chosen).source(form)
    sections = [] if form == "asm" else [_section("", text, form)]
    return {"note": note, "sections": sections, "text": text}
