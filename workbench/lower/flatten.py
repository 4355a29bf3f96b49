"""Blocks become guarded stores to flat buffers, over the loop variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from workbench.analysis.bounds import overruns
from workbench.analysis.intrinsics import tensorized_as
from workbench.analysis.lifetimes import home
from workbench.analysis.reductions import detach_init, init_obstacle
from workbench.ir.dtypes import i64
from workbench.ir.expr import (
    TRUE,
    Buffer,
    Call,
    Expr,
    Load,
    const,
    index_value,
    rebuild,
    split_condition,
)
from workbench.ir.expr_text import index_text
from workbench.ir.guards import Guards, equal, essential, tidy
from workbench.ir.index import Index, Opaque, Var, combined
from workbench.ir.limits import loop_stop
from workbench.ir.program import Block, Kernel, Loop, LoopKind, Statement
from workbench.ir.tree import site_of
from workbench.lower.nodes import Check, For, Instruction, Store
from workbench.lower.sharing import is_worth_sharing
from workbench.lower.storage import Layout


def hoist_inits(kernel: Kernel) -> Kernel:
    """Take each init out of its reduction loops, where that is legal."""
    planned = kernel
    for block in planned.blocks:
        if block.init is not None:
            reducing = block.loops_of(block.reduced)
            loops = [x for x in site_of(kernel, block).loops if x.var in reducing and x.extent > 1]
            # Storage is planned first, and an init must not leave the loops that own its buffer.
            if not loops or any(x.id == loops[0].id for x in home(planned, block.buffer)):
                continue
            # Nor does it leave a loop in the middle of an intrinsic, which must stay one nest.
            if any(map(tensorized_as, site_of(kernel, loops[0]).loops)):
                continue
            if not loops[0].thread and not init_obstacle(kernel, block, loops[0]):
                kernel = detach_init(kernel, block, loops[0])[0]
    return kernel


class Flattener:
    """Turns statements into instructions, and collects the run-time checks that they need.

    With `check_all`, every flat address is checked too: a test of the compiler, not of the data.
    """

    def __init__(self, layouts: Mapping[Buffer, Layout], check_all: bool = False) -> None:
        self.layouts = layouts
        self.check_all = check_all
        self.checks: list[Check] = []
        #: The loops around that stay loops, so that a bound can use their variables.
        self._around: list[Var] = []

    def body(self, body: Sequence[Statement]) -> tuple[Instruction, ...]:
        return tuple(
            instruction
            for each in body
            for instruction in (self.loop(each) if isinstance(each, Loop) else self.block(each))
        )

    def loop(self, loop: Loop) -> list[Instruction]:
        start = Index.of(loop.var.start)
        stop = loop_stop(loop, self._around) or Index.of(loop.var.high + 1)
        is_real = loop.extent > 1 and loop.kind not in (LoopKind.UNROLLED, LoopKind.VECTORIZED)
        self._around += [loop.var] * is_real
        body = self.body(loop.body)
        del self._around[len(self._around) - is_real :]
        made = For(loop.var, start, stop, body, loop.kind, loop.thread, loop.annotations, loop.id)
        if loop.kind is LoopKind.PARALLEL:
            made = made._replace(is_worth_sharing=is_worth_sharing(loop))
        return [made]

    def checked(self, index: Expr, length: Index, block: str, buffer: str = "") -> Expr:
        check = Check(block, buffer, index_text(length) if length.terms else length.constant)
        if check not in self.checks:
            self.checks.append(check)
        number = const(self.checks.index(check), i64)
        limit = index_value(combined("max", length, Index()))
        return Call("checked", (index, limit, number), i64)

    def checked_bound(self, bound: Expr, limit: int) -> Expr:
        return self.checked(bound, Index.of(limit), "")

    def block(self, block: Block) -> list[Instruction]:
        values = block.binding_of
        risky = {(each.buffer, each.axis, each.index) for each in overruns(block)}
        name = block.name.removesuffix("_update")

        def index(form: Index) -> Index:
            def leaf(atom: Var | Opaque) -> Index:
                return values[atom] if isinstance(atom, Var) else expr(atom.expr).as_index()

            return form.map_leaves(leaf)

        def expr(value: Expr) -> Expr:
            if isinstance(value, Load):
                return element(value)
            if isinstance(value, Call) and value.op == "checked":
                return self.checked(expr(value.args[0]), value.args[1].as_index(), name)
            return rebuild(value, expr, index)

        def element(load: Load) -> Load:
            buffer, layout = load.buffer, self.layouts[load.buffer]
            indices = [
                self.checked(index_value(index(form)), size, name, buffer.name).as_index()
                if (buffer, axis, form) in risky or (self.check_all and layout.pitches)
                else index(form)
                for axis, (form, size) in enumerate(zip(load.indices, buffer.lengths, strict=True))
            ]
            address = layout.address(indices)
            if self.check_all and not layout.pitches:
                size, what = (
                    layout.elements or Index.of(layout.flat.size),
                    f"the storage of {buffer.name}",
                )
                address = self.checked(index_value(address), size, name, what).as_index()
            return Load(layout.flat, (address,))

        target = element(block.target)
        common = (*block.guards, *map(index, block.domain))

        def store(value: Expr, extra: Guards, condition: Expr) -> Store:
            implied, rest = split_condition(expr(condition))
            guards = essential(tidy([*common, *extra, *implied]))
            place = target.buffer, target.indices[0]
            return Store(*place, expr(value), guards, rest, origin=block.id)

        result: list[Instruction] = [store(block.value, (), block.condition)]
        if block.init is not None:
            first = tuple(guard for v in block.reduced for guard in equal(values[v], v.start))
            result.insert(0, store(block.init, first, TRUE))
        return result
