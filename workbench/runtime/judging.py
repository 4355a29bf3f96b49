"""The judge and the stopwatch of `measure`, for kernels that this package builds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

from workbench.analysis.intrinsics import intrinsics_in
from workbench.errors import RunError
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in
from workbench.measure.judge import Judge, Run
from workbench.measure.stopwatch import Stopwatch
from workbench.runtime.arguments import Array, at_sizes, example_arrays
from workbench.runtime.build import build_kernel
from workbench.runtime.executable import Executable
from workbench.target import Target


class WrongResultError(RunError):
    """A kernel does not give what the unscheduled one does."""


def _built(target: Target, kernel: Kernel) -> Run:
    return build_kernel(kernel, target).run


def judge_of(
    kernel: Kernel,
    target: Target,
    given: Sequence[Array | None] = (),
    sizes: Mapping[str, Any] | None = None,
) -> Judge:
    """The judge for an unscheduled kernel. Its references run on this CPU, whatever the target.

    It judges an open kernel at `sizes`, against the loops with those sizes fixed.
    """
    host = Target("cpu", target.threads if target.kind == "cpu" else None)
    examples = example_arrays(kernel, sizes=sizes)
    # A scalar that is a size must not be tamed as the random arrays are.
    settled = {*(sizes or ()), *(size.name for size in sizes_in(kernel))}
    given = [
        example if own is None and not param.shape and param.name in settled else own
        for param, example, own in zip_longest(kernel.params, examples, given)
    ]
    return Judge(at_sizes(kernel, sizes), partial(_built, host), examples, given)


def check(built: Executable, judge: Judge) -> None:
    if built.target.is_gpu:
        coarse = [each.rounds_as for each in intrinsics_in(built.kernel) if each and each.rounds_as]
        judge = judge.coarsened(coarse[0]) if coarse else judge
    if fault := judge.mismatch(lambda arrays: built.run(built.checked(arrays))):
        raise WrongResultError(fault)


def checked_stopwatch(
    built: Executable,
    judge: Judge,
    around: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Stopwatch:
    """A stopwatch for a kernel that has passed the judge.

    On a CPU, that run is the stopwatch's first call, and happens within the context `around`.
    """

    def first_call(_: object) -> None:
        with around():
            watch.first_call()

    if built.target.kind != "cpu":  # A device's timer leaves the results on the device.
        check(built, judge)
    timed = built.timer(built.checked(judge.arrays))
    watch = Stopwatch(timed, judge.restore if judge.is_in_place else None)
    if built.target.kind == "cpu" and (fault := judge.mismatch(first_call)):
        raise WrongResultError(fault)
    return watch
