"""The passes from a scheduled kernel to code for a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import chain

from workbench.analysis.updates import reads_own_results
from workbench.analysis.verify import verify
from workbench.errors import BuildError
from workbench.ir.expr import Buffer
from workbench.ir.program import Kernel, LoopKind
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import all_loops
from workbench.lower.addresses import Spacing, stride_sizes
from workbench.lower.exits import bind_bounds, with_gates
from workbench.lower.flatten import Flattener, hoist_inits
from workbench.lower.hints import apply_hints
from workbench.lower.innermost import tighten_loops
from workbench.lower.invocations import Invoker
from workbench.lower.nodes import Allocation, For, Function, Instruction, Place
from workbench.lower.registers import Apart, keep_in_registers
from workbench.lower.sharing import collapsed
from workbench.lower.specialise import specialise
from workbench.lower.storage import Storage, plan_storage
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


def _apart_in(kernel: Kernel, storage: Storage) -> Apart:
    """Flat addresses hide the axes that keep operands apart, so the blocks are asked."""
    shaped = {layout.flat: buffer for buffer, layout in storage.layouts.items()}
    loops = {loop.id: loop for loop in all_loops(kernel)}

    @cache
    def is_apart(origin: int | None, flat: Buffer) -> bool:
        return origin is not None and not reads_own_results(kernel, shaped[flat], loops[origin])

    return lambda loop, flat: is_apart(loop.origin, flat)


def lower(
    kernel: Kernel,
    target: Target,
    check_all: bool = False,
    keep_loops: bool = False,
    spacings: Sequence[Spacing] = (),
) -> Function:
    """Lower a kernel. With `check_all`, every address is checked at run time.

    With `keep_loops`, nothing is vectorized, unrolled or put in registers: a C compiler will do it.
    `spacings` tell which arguments are strided.
    """
    require_valid(kernel)
    for loop in all_loops(kernel):
        if loop.thread:
            raise BuildError(
                f"Cannot build {kernel.name} for a CPU: its loop {loop.name} is bound to "
                f'{loop.thread}. Use the target "cuda", or "emulator" where there is no GPU.'
            )
    storage = plan_storage(kernel, spacings)
    flattener = Flattener(storage.layouts, check_all)
    invoker = Invoker(kernel, "c" if keep_loops else "llvm", target.processor.features)
    ready = hoist_inits(invoker.with_lanes(kernel))
    body = invoker.applied(flattener.body(ready.body), flattener)
    body = _scalar(body) if keep_loops else apply_hints(body)
    body = bind_bounds(collapsed(body), flattener.checked_bound)
    body = with_gates(specialise(body, target.processor.vector_bytes))
    registers: list[Buffer] = []
    if not keep_loops:
        is_apart = _apart_in(ready, storage)
        body, registers = keep_in_registers(body, is_apart)
        body = tighten_loops(body, registers, is_apart)
    return Function(
        kernel.name,
        tuple(storage.layouts[param].flat for param in kernel.params),
        body,
        (
            *storage.allocations,
            *(Allocation(each, Place.STACK) for each in invoker.operands),
            *(Allocation(each, Place.REGISTER) for each in registers),
        ),
        storage.shared_bytes,
        storage.private_bytes,
        tuple(flattener.checks),
        (*sizes_in(kernel), *chain(*map(stride_sizes, kernel.params, spacings))),
        tuple((each.flat, each.pitches) for each in storage.layouts.values() if each.pitches),
    )
