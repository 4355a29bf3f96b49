"""From a scheduled kernel to a GPU program: one launch for each stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from workbench.analysis.intrinsics import intrinsics_in
from workbench.analysis.threads import BLOCK_AXES, is_hardware
from workbench.errors import BuildError
from workbench.ir.index import LONG, Index, Var
from workbench.ir.program import Kernel, Loop, Statement, blocks_in, statements
from workbench.ir.sizes import sizes_in
from workbench.lower.flatten import Flattener, hoist_inits
from workbench.lower.gpu.launches import LaunchBuilder
from workbench.lower.gpu.nodes import Launch, Program, Repeat
from workbench.lower.gpu.open_loops import end_of
from workbench.lower.gpu.stages import LaunchNest
from workbench.lower.pipeline import require_valid
from workbench.lower.storage import layout_of


def runs_on_host(statement: Statement) -> bool:
    """Whether it is a plain loop around grids of blocks, which then launches them in turn."""
    return (
        isinstance(statement, Loop)
        and not statement.thread
        and any(isinstance(x, Loop) and x.thread in BLOCK_AXES for x in statements(statement.body))
    )


def is_bound(statement: Statement) -> bool:
    """Whether some loop of a nest runs on blocks or threads."""
    return any(isinstance(x, Loop) and is_hardware(x) for x in statements([statement]))


def _unbound(kernel: Kernel, nest: Statement) -> BuildError:
    name = blocks_in([nest])[-1].name
    is_partial = any(map(is_bound, kernel.body))
    subject = f"no loop around its block {name}" if is_partial else "none of its loops"
    return BuildError(
        f"Cannot build {kernel.name} for a GPU: {subject} is bound to a block or thread axis. "
        'Use bind, or let wb.default_schedule(x, "cuda") bind what is left.'
    )


def lower_for_gpu(kernel: Kernel, arch: str, with_code: bool = True) -> Program:
    """Raises `BuildError` if a GPU cannot do what the loops say, or `LimitError`.

    Without `with_code`, a thread runs the plain loops of its intrinsics, as the emulator needs.
    """
    used = intrinsics_in(kernel)
    return _lowered(kernel, arch, with_code and any(x and x.codes for x in used), used)


@lru_cache(maxsize=32)
def _lowered(kernel: Kernel, arch: str, with_code: bool, _intrinsics: object) -> Program:
    require_valid(kernel)
    for nest in kernel.body:
        if not is_bound(nest):
            raise _unbound(kernel, nest)
    kernel = hoist_inits(kernel)
    layouts = {x: layout_of(x, is_param=x in kernel.params) for x in kernel.buffers}
    for param in kernel.params:
        if param.scope != "global":
            raise BuildError(
                f"Cannot build {kernel.name}: its argument {param.name} is not global."
            )
    shapes = {
        layout.flat: layout.flat.shape if buffer.alignments else buffer.shape
        for buffer, layout in layouts.items()
    }
    flattener = Flattener(layouts)

    def lowered(body: Sequence[Statement], counters: tuple[Var, ...]) -> Iterator[Launch | Repeat]:
        for each in body:
            if isinstance(each, Loop) and runs_on_host(each):
                stop = (
                    end_of(LaunchNest(kernel, each, counters), each)
                    if each.extent >= LONG
                    else Index.of(each.var.high + 1)
                )
                yield Repeat(each.var, stop, tuple(lowered(each.body, (*counters, each.var))))
                continue
            stage = LaunchNest(kernel, each, counters)
            yield LaunchBuilder(stage, arch, layouts, shapes, flattener, with_code).build()

    steps = tuple(lowered(kernel.body, ()))
    params = tuple(layouts[param].flat for param in kernel.params)
    scratch = tuple(x for each in kernel.temporaries if (x := layouts[each].flat).scope == "global")
    program = Program(kernel.name, arch, params, scratch, steps, tuple(flattener.checks), shapes)
    program = program._replace(
        sizes=sizes_in(kernel),
        pitches=tuple((x.flat, x.pitches) for x in layouts.values() if x.pitches),
        lengths=tuple((x.flat, x.elements) for x in layouts.values() if x.elements is not None),
    )
    has_groups = any(launch.swizzled for launch in program.launches)
    return program._replace(arch="sm_90a") if has_groups else program
