"""What records are filed under: the machine that timed them, and the family of their kernel."""

from __future__ import annotations

import hashlib
import re

from workbench.ir.node import per_node
from workbench.ir.printer import anonymous
from workbench.ir.program import Kernel
from workbench.target import Target


def _device_name() -> str:
    from workbench.runtime.cuda import device_name  # Only a GPU target loads the CUDA back end.

    return device_name()


def can_run(target: Target) -> bool:
    """Whether this machine has the hardware."""
    return bool(_device_name()) if target.kind == "cuda" else target.runs_here


def target_key(target: Target) -> str:
    """Equal for two machines just when a time measured on one holds for the other."""
    if target.kind == "cpu":
        cpu = target.processor
        bits = cpu.vector_bytes * 8
        return f"cpu {cpu.triple.split('-')[0]} {cpu.name} {bits}-bit threads={target.threads}"
    if target.kind == "cuda":
        return f"cuda {_device_name() or target.arch or 'unknown'}"
    return f"{target.kind} {target.arch}"


@per_node
def family_key(kernel: Kernel) -> str:
    """Equal for kernels that differ only in names and numbers, such as their sizes."""
    text = re.sub(r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?", "#", anonymous(kernel).script())
    return hashlib.sha256(text.encode()).hexdigest()
