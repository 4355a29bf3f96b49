"""The passes from a scheduled kernel to code for a CPU."""

from __future__ import annotations

from workbench.analysis.verify import verify
from workbench.errors import BuildError
from workbench.ir.program import Kernel
from workbench.ir.tree import all_loops
from workbench.lower.flatten import Flattener, hoist_inits
from workbench.lower.hints import apply_hints
from workbench.lower.nodes import Allocation, Function, Place
from workbench.lower.registers import keep_in_registers
from workbench.lower.specialise import specialise
from workbench.lower.storage import plan_storage
from workbench.target import Target


def require_valid(kernel: Kernel) -> None:
    if violation := verify(kernel):
        raise BuildError(f"Cannot build {kernel.name}: {violation.reason}.")


def lower(kernel: Kernel, target: Target, check_all: bool = False) -> Function:
    """Lower a kernel. With `check_all`, every address is checked at run time."""
    require_valid(kernel)
    for loop in all_loops(kernel):
        if loop.thread:
            raise BuildError(
                f"Cannot build {kernel.name} for a CPU: its loop {loop.name} is bound to "
                f'{loop.thread}. Use the target "cuda", or "emulator" where there is no GPU.'
            )
    storage = plan_storage(kernel)
    flattener = Flattener(storage.layouts, check_all)
    body = apply_hints(flattener.body(hoist_inits(kernel).body))
    body = specialise(body, target.processor.vector_bytes)
    body, registers = keep_in_registers(body)
    return Function(
        kernel.name,
        tuple(storage.layouts[param].flat for param in kernel.params),
        body,
        (*storage.allocations, *(Allocation(each, Place.REGISTER) for each in registers)),
        storage.shared_bytes,
        storage.private_bytes,
        tuple(flattener.checks),
    )
