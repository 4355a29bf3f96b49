"""The top-level nests around a softmax's maximum, and the formula of the one result they have."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from workbench.analysis.accesses import Role, accesses, producers, readers, uses, writers
from workbench.analysis.formulas import Formulas, NoFormulaError
from workbench.analysis.regions import covers
from workbench.ir.expr import TRUE, Buffer, Call, Expr, Load, all_of, call, conjuncts, loads
from workbench.ir.guards import Guards, tidy
from workbench.ir.index import Index, Var
from workbench.ir.program import Block, Kernel, blocks_in
from workbench.ir.solve import determined
from workbench.ir.tree import site_of, with_blocks

#: A softmax and what surrounds it have no more nests than this.
MAX_NESTS = 24


class Result(NamedTuple):
    """All that some nests do: `target = value`, at each point of `loops` where `guards` hold."""

    #: The positions of the nests in the kernel's body.
    roots: tuple[int, ...]
    #: The last block that writes the target.
    block: Block
    #: Each has an "@" before the name of the loop that it stands for.
    loops: tuple[Var, ...]
    guards: Guards
    target: Load
    value: Expr


def as_maximum(block: Block) -> Block | None:
    """A float maximum with `max` in it, also where the block has `if x > top: top = x`.

    Unlike `max`, such a test passes over a NaN.
    """
    own, value, tests = block.target, block.value, conjuncts(block.condition)
    if not block.buffer.dtype.is_float:
        return None
    if block.accumulation:
        return block if block.accumulation[0] == "max" else None
    if isinstance(value, Call) and value.op == "select" and value.args[2] == own:
        tests, value = (*tests, value.args[0]), value.args[1]
    if tests and tests[-1] in (call("lt", own, value), call("le", own, value)):
        made = replace(block, value=call("max", own, value), condition=all_of(tests[:-1]))
        return made if made.accumulation else None
    return None


def _root(kernel: Kernel, block: Block) -> int:
    return site_of(kernel, block).path[0]


def _blocks(kernel: Kernel, roots: set[int]) -> list[Block]:
    return blocks_in(kernel.body[position] for position in sorted(roots))


def _written(kernel: Kernel, roots: set[int]) -> list[Buffer]:
    return list(dict.fromkeys(block.buffer for block in _blocks(kernel, roots)))


def _score_roots(kernel: Kernel, top: Block) -> set[int]:
    """The nests that make the scores. What is read many times, as queries are, is an input."""
    found, pending = {top}, [top]
    while pending and len(found) <= MAX_NESTS:
        block = pending.pop()
        moving = {v for v in site_of(kernel, block).variables if v.extent > 1}
        once = {
            x.buffer
            for x in accesses(block)
            if x.reads and Load(x.buffer, x.indices).variables >= moving
        }
        for each in producers(kernel, block):
            is_near = _root(kernel, each) == _root(kernel, block) or each.buffer == block.buffer
            if each not in found and (is_near or each.buffer in once.difference(kernel.params)):
                found.add(each)
                pending.append(each)
    return {_root(kernel, block) for block in found}


def candidate_nests(kernel: Kernel, top: Block) -> Iterator[set[int]]:
    """Ever larger sets of nests, from the scores on, each with all the writers of its buffers."""
    roots = _score_roots(kernel, top)
    while len(roots) <= MAX_NESTS:
        written = _written(kernel, roots)
        if more := {_root(kernel, x) for each in written for x in writers(kernel, each)} - roots:
            roots = roots | more
            continue
        yield roots
        later = {_root(kernel, x) for each in written for x in readers(kernel, each)} - roots
        if not later:
            return
        roots = roots | {min(later)}


def _only_output(kernel: Kernel, roots: set[int]) -> Buffer:
    kept = [
        buffer
        for buffer in _written(kernel, roots)
        if buffer in kernel.params or {_root(kernel, x) for x in readers(kernel, buffer)} - roots
    ]
    if len(kept) != 1:
        names = " and ".join(each.name for each in kept) or "nothing"
        raise NoFormulaError(
            f"the loops of the softmax have to leave one result, but they leave {names}",
            *(writers(kernel, each)[-1] for each in kept),
            hint="Keep scores, weights and totals in temporaries that nothing else reads.",
        )
    return kept[0]


def _require_undisturbed(kernel: Kernel, roots: set[int], output: Buffer) -> None:
    """All will be done where the last nest stands, so those in between must not mind."""
    for position in set(range(min(roots), max(roots))) - roots:
        earlier = _blocks(kernel, {each for each in roots if each < position})
        for block in _blocks(kernel, {position}):
            if output in block.reads or any(block.buffer in each.reads for each in earlier):
                raise NoFormulaError(
                    f"{block.name} stands between the loops of the softmax, and shares a buffer "
                    "with them",
                    block,
                )


def _elements(kernel: Kernel, output: Buffer) -> tuple[tuple[Var, ...], Guards, Load]:
    """Loops and guards that visit, once each, just the elements that are written."""
    stores = [use for use in uses(kernel)[output] if use.access.writes]
    latest_first = sorted(stores, key=lambda each: each.access.role is not Role.UPDATE)[::-1]
    for use in latest_first:
        access = use.access
        used = Load(output, access.indices).variables
        loops = [v for v in use.site.variables if v in used]
        first = {v: Index.of(v.start) for v in use.site.variables if v not in used}
        visit = access._replace(guards=tidy(x.substitute(first) for x in access.guards))
        visit = visit._replace(condition=TRUE)
        if not access.is_certain and not all(x.is_affine for x in access.indices):
            continue
        own = {v: v._replace(name=f"@{v.name}") for v in loops}
        values = {v: Index.of(new) for v, new in own.items()}
        visit = visit._replace(
            indices=tuple(x.substitute(values) for x in visit.indices),
            guards=tidy(x.substitute(values) for x in visit.guards),
        )
        variables = tuple(own.values())
        is_once = determined(visit.indices, facts=visit.guards) >= {*variables}
        if is_once and all(covers(visit, variables, each.access) for each in stores):
            return variables, visit.guards, Load(output, visit.indices)
    reason = f"no one nest visits all the elements of {output.name} that are written"
    raise NoFormulaError(reason, stores[-1].block)


def result_of(kernel: Kernel, roots: set[int], top: Block) -> Result:
    """What some nests do, with the maximum `top` read as `as_maximum` has it."""
    output = _only_output(kernel, roots)
    _require_undisturbed(kernel, roots, output)
    last = writers(kernel, output)[-1]
    if (plain := as_maximum(top)) and plain is not top:
        kernel = with_blocks(kernel, [top], lambda _: plain)
    inside = _written(kernel, roots)
    formulas = Formulas(kernel, inside)
    loops, guards, target = _elements(kernel, output)
    value = formulas.at_end(target, guards)
    for load in loads(value):
        if load.buffer in inside and (load != target or output not in kernel.params):
            reason = f"{last.name} depends on what {load.buffer.name} held before these loops"
            raise NoFormulaError(reason, last)
    return Result(tuple(sorted(roots)), last, loops, guards, target, value)
