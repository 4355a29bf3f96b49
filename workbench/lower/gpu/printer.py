"""A GPU program as text for people. It looks like Python, but nothing reads it back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from workbench.ir.expr import TRUE
from workbench.ir.expr_text import expr_text, guard_text
from workbench.ir.tree import identifier
from workbench.lower.gpu import nodes
from workbench.lower.nodes import Store
from workbench.lower.printer import instruction_lines


def program_text(program: nodes.Program) -> str:
    params = ", ".join(f"{each.name}: {each.dtype}[{each.size}]" for each in program.params)
    lines = [f"{each.name}: {each.dtype}[{each.size}]  # global" for each in program.scratch]
    lines += _host_lines(program.steps)
    return "\n".join([f"def {identifier(program.name)}({params}):", *_indented(lines), ""])


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


def _host_lines(steps: Iterable[nodes.Launch | nodes.Repeat]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, nodes.Repeat):
            yield f"for {step.var.name} in range({step.var.start}, {step.var.high + 1}):"
            yield from _indented(_host_lines(step.steps))
        else:
            yield f"with launch(grid={step.geometry.grid}, block={step.geometry.block}):"
            declared = [f"{x.name}: {x.dtype}[{x.size}]  # {x.scope}" for x in step.allocations]
            yield from _indented([*declared, *_lines(step.body)])


def _lines(body: Iterable[nodes.Step]) -> Iterator[str]:
    for step in body:
        if isinstance(step, nodes.Serial):
            kind = "unrolled" if step.is_unrolled else "range"
            yield f"for {step.var.name} in {kind}({step.var.start}, {step.var.high + 1}):"
            yield from _indented(_lines(step.body))
        elif isinstance(step, nodes.When):
            yield f"if {' and '.join(map(guard_text, step.guards))}:"
            yield from _indented(_lines(step.body))
        elif isinstance(step, Store):
            yield from instruction_lines([step])
        else:
            yield _line(step)


def _line(step: nodes.Leaf) -> str:
    operands = ", ".join(map(expr_text, dict.fromkeys((*nodes.writes(step), *nodes.reads(step)))))
    match step:
        case nodes.Barrier():
            return f"barrier()  # {step.reason}"
        case nodes.Copy():
            test = "" if step.present == TRUE else f", zero_unless={expr_text(step.present)}"
            return f"copy{'_async' if step.is_async else ''}({operands}, count={step.count}{test})"
        case nodes.Await():
            return f"await_copies(pending={step.pending})"
        case nodes.Shuffle():
            return f"shuffle_xor({operands}, {step.distance})"
        case nodes.FragmentFill():
            return f"fill_tile({operands}, {expr_text(step.value)})"
        case nodes.FragmentMove():
            return f"{'store' if step.is_store else 'load'}_tile({operands}, stride={step.stride})"
        case nodes.GroupPhase():
            return f"{step.phase}_products({step.pending or ''})"
        case nodes.GroupMultiply():
            return f"multiply_as_group({operands}, width={step.width})"
        case nodes.FragmentMultiply():
            return f"multiply_tiles({operands})"
    return "commit_copies()"
