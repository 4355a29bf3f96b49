"""The passes from a scheduled kernel to code for a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from workbench.analysis.verify import verify
from workbench.errors import BuildError
from workbench.ir.program import Kernel, LoopKind
from workbench.ir.tree import all_loops
from workbench.lower.flatten import Flattener, hoist_inits
from workbench.lower.hints import apply_hints, with_lanes_vectorized
from workbench.lower.nodes import Allocation, For, Function, Instruction, Place
from workbench.lower.registers import keep_in_registers
from workbench.lower.specialise import specialise
from workbench.lower.storage import plan_storage
from workbench.target import Target


def require_valid(kernel: Kernel) -> None:
    if violation := verify(kernel):
        raise BuildError(f"Cannot build {kernel.name}: {violation.reason}.")


def _scalar(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """Flattened code with its vectorized and unrolled loops made serial."""
    return tuple(
        each._replace(
            body=_scalar(each.body),
            kind=each.kind if each.kind is LoopKind.PARALLEL else LoopKind.SERIAL,
        )
        if isinstance(each, For)
        else each
        for each in body
    )


def lower(
    kernel: Kernel, target: Target, check_all: bool = False, keep_loops: bool = False
) -> Function:
    """Lower a kernel. With `check_all`, every address is checked at run time.

    With `keep_loops`, nothing is vectorized, unrolled or put in registers: a C compiler will do it.
    """
    require_valid(kernel)
    for loop in all_loops(kernel):
        if loop.thread:
            raise BuildError(
                f"Cannot build {kernel.name} for a CPU: its loop {loop.name} is bound to "
                f'{loop.thread}. Use the target "cuda", or "emulator" where there is no GPU.'
            )
    storage = plan_storage(kernel)
    flattener = Flattener(storage.layouts, check_all)
    body = flattener.body(hoist_inits(with_lanes_vectorized(kernel)).body)
    body = _scalar(body) if keep_loops else apply_hints(body)
    body = specialise(body, target.processor.vector_bytes)
    body, registers = (body, []) if keep_loops else keep_in_registers(body)
    return Function(
        kernel.name,
        tuple(storage.layouts[param].flat for param in kernel.params),
        body,
        (*storage.allocations, *(Allocation(each, Place.REGISTER) for each in registers)),
        storage.shared_bytes,
        storage.private_bytes,
        tuple(flattener.checks),
    )
