"""Kernels built for the GPU emulator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from workbench.backends.cuda.emit import emit_program
from workbench.backends.cuda.nvrtc import compile_cuda
from workbench.backends.emulator.counts import LaunchCounts, summarise
from workbench.backends.emulator.machine import emulate
from workbench.errors import BoundsError, RunError
from workbench.ir.expr import Buffer
from workbench.ir.program import Kernel
from workbench.ir.sizes import specialized
from workbench.lower.gpu.limits import DEFAULT_ARCH
from workbench.lower.gpu.nodes import Program
from workbench.lower.gpu.pipeline import lower_for_gpu
from workbench.lower.gpu.printer import program_text
from workbench.runtime.arguments import Array
from workbench.runtime.executable import Executable
from workbench.runtime.sizes import sizes_of_call
from workbench.target import Target

#: How many blocks of each launch an estimate runs.
SAMPLED_BLOCKS = 2


class EmulatedExecutable(Executable):
    """Runs as a GPU would, and raises on a race or any other hazard. It counts, and never times."""

    is_estimate = True

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.program = lower_for_gpu(kernel, target.arch or DEFAULT_ARCH, with_code=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return EmulatedExecutable, (self.kernel, self.target), {"original": self.original}

    def _program_for(self, arrays: Sequence[Array]) -> Program:
        """The same launches, with the lengths that a call's sizes give them."""
        sizes = sizes_of_call(self.kernel, arrays)
        arch = self.target.arch or DEFAULT_ARCH
        if not sizes:
            return self.program
        return lower_for_gpu(specialized(self.kernel, sizes), arch, with_code=False)

    def run(self, arrays: Sequence[Array]) -> None:
        with self.dense(arrays) as copies:
            emulate(self._program_for(arrays), copies)

    def sources(self) -> Mapping[str, Callable[[], str]]:
        program = lower_for_gpu(self.kernel, self.target.arch or DEFAULT_ARCH)
        return {
            "cuda": lambda: emit_program(program),
            "lowered": lambda: program_text(program),
            "ptx": lambda: compile_cuda(emit_program(program), program.arch).ptx,
        }

    def timer(self, arrays: Sequence[Array]) -> NoReturn:
        raise RunError(
            "The emulator cannot tell how long a GPU would take. Use counts() for its memory "
            'traffic, estimate() to rank schedules, or the target "cuda" on a device.'
        )

    def _counted(
        self, arrays: Sequence[Array], sample: int | None, keeps_touches: bool = False
    ) -> list[LaunchCounts]:
        kernel, program = self.kernel, self._program_for(arrays)
        pairs = zip(kernel.params, arrays, strict=True)
        copies = [
            np.array(x, order="C", copy=param in kernel.outputs or None) for param, x in pairs
        ]
        counts = [LaunchCounts(launch, keeps_touches) for launch in program.launches]
        try:
            emulate(program, copies, counts, sample)
        except BoundsError:
            if sample is None:
                raise
            return self._counted(arrays, None, keeps_touches)  # A skipped block computes an index.
        return counts

    def counts(
        self, *arrays: Any, blocks: int | None = None, sizes: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Transactions, coalescing, bank conflicts and barriers, in all and for each launch.

        It runs on the given arrays, which stay as they are, or else on random ones of `sizes`.
        With `blocks`, only that many blocks of each launch run, and their counts are scaled up.
        """
        given = self.arrays_to_try(arrays, sizes)
        return summarise(self._counted(given, blocks and max(blocks, 1) or None), self.program.arch)

    def estimate(self, arrays: Sequence[Array] | None = None) -> float:
        """A score for ranking schedules of one kernel: lower is better. It is not a time."""
        return float(self.counts(*(arrays or ()), blocks=SAMPLED_BLOCKS)["estimate"])

    def first_block(
        self, arrays: Sequence[Array]
    ) -> tuple[list[LaunchCounts], Mapping[Buffer, tuple[int, ...]]]:
        """What the first block of each launch does, for pictures; and the buffers' shapes."""
        return self._counted(arrays, 1, keeps_touches=True), self._program_for(arrays).shapes

    def thread_map(
        self, *arrays: Any, sizes: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Which thread of the first block touches which element, for each launch and buffer.

        Each of `touches` is a thread, an element's position in the row-major `shape`, and the
        number of the access, from 0. Only the first few thousand are kept.
        """
        launches, shapes = self.first_block(self.arrays_to_try(arrays, sizes))
        return [
            {
                "launch": each.launch.name,
                "buffer": buffer.name,
                "space": buffer.scope,
                "kind": kind,
                "shape": list(shapes[buffer]),
                "threads": each.launch.geometry.threads,
                "touches": traffic.touches,
            }
            for each in launches
            for (buffer, kind), traffic in each.traffic.items()
        ]
