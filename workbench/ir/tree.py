"""Finding loops and blocks in a kernel, and making changed copies of it."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from workbench.ir.guards import Guards
from workbench.ir.index import Index, Var
from workbench.ir.node import per_node
from workbench.ir.program import Annotations, Block, Kernel, Loop, Statement, new_id, statements

S = TypeVar("S", bound=Statement, covariant=True)


class Site(NamedTuple, Generic[S]):
    """A loop or block, and where it stands."""

    node: S
    #: The loops around it, outermost first.
    loops: tuple[Loop, ...]
    #: Its position in the kernel's body, then in each of those loops. Paths sort as text does.
    path: tuple[int, ...]

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(loop.var for loop in self.loops)

    def is_under(self, other: Site[Statement]) -> bool:
        """Whether it is `other`, or inside it."""
        return self.path[: len(other.path)] == other.path

    def shared_depth(self, other: Site[Statement]) -> int:
        """How many loops surround both."""
        depth = 0
        for mine, theirs in zip(self.loops, other.loops, strict=False):
            if mine is not theirs:
                break
            depth += 1
        return depth


@per_node
def sites(kernel: Kernel) -> dict[int, Site[Statement]]:
    """The site of every loop and block, by id, in textual order."""
    found: dict[int, Site[Statement]] = {}

    def visit(body: Sequence[Statement], loops: tuple[Loop, ...], path: tuple[int, ...]) -> None:
        for position, statement in enumerate(body):
            assert statement.id not in found, f"{statement.name} stands twice; use `copied`"
            found[statement.id] = Site(statement, loops, (*path, position))
            if isinstance(statement, Loop):
                visit(statement.body, (*loops, statement), (*path, position))

    visit(kernel.body, (), ())
    return found


def site_of(kernel: Kernel, statement: S) -> Site[S]:  # type: ignore[misc]
    """Where the loop or block with the id of `statement` stands in `kernel`."""
    return sites(kernel)[statement.id]  # type: ignore[return-value]


@per_node
def block_sites(kernel: Kernel) -> tuple[Site[Block], ...]:
    return tuple(site_of(kernel, block) for block in kernel.blocks)


@per_node
def all_loops(kernel: Kernel) -> tuple[Loop, ...]:
    return tuple(site.node for site in sites(kernel).values() if isinstance(site.node, Loop))


def splice(kernel: Kernel, old: Statement, new: Iterable[Statement]) -> Kernel:
    """Put statements in the place of one. A loop left with no body goes too."""
    site = site_of(kernel, old)
    body = tuple(new)
    for loop, position in zip(reversed(site.loops), reversed(site.path), strict=False):
        body = loop.body[:position] + body + loop.body[position + 1 :]
        body = (replace(loop, body=body),) if body else ()
    position = site.path[0]
    return replace(kernel, body=kernel.body[:position] + body + kernel.body[position + 1 :])


def map_blocks(
    body: Iterable[Statement], change: Callable[[Block], Block | None]
) -> tuple[Statement, ...]:
    """Change each block, or drop it by giving None. Loops left with no body go too."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Block):
            if (block := change(statement)) is not None:
                result.append(block)
        elif inner := map_blocks(statement.body, change):
            result.append(replace(statement, body=inner))
    return tuple(result)


def substitute_loops(
    body: Iterable[Statement], values: Mapping[Var, Index], guards: Guards = ()
) -> tuple[Statement, ...]:
    """Replace loop variables in every block, and add guards to each."""
    return map_blocks(body, lambda block: block.substitute_loops(values, guards))


def nest(variables: Sequence[Var], body: Iterable[Statement]) -> tuple[Statement, ...]:
    """Serial loops around a body, outermost first."""
    body = tuple(body)
    for variable in reversed(variables):
        body = (Loop(variable, body),)
    return body


def copied(body: Iterable[Statement], rename: Callable[[str], str]) -> tuple[Statement, ...]:
    """A copy that can stand beside the original: new ids, and blocks renamed."""
    return tuple(
        replace(each, id=new_id(), name=rename(each.name))
        if isinstance(each, Block)
        else replace(each, id=new_id(), body=copied(each.body, rename))
        for each in body
    )


def fresh_name(wanted: str, taken: Collection[str]) -> str:
    """`wanted`, or the first of `wanted_1`, `wanted_2`, ... that is free."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name


def identifier(text: str) -> str:
    """Any text as a name that the kernel language accepts for a buffer or a loop."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text) if not text.isidentifier() else text
    return f"_{name}" if not name.isidentifier() or keyword.iskeyword(name) else name


def fresh_loops(
    kernel: Kernel,
    outer: Sequence[Loop],
    inner: Iterable[Statement],
    wanted: Iterable[tuple[str, int]],
) -> list[Var]:
    """Variables, from names and extents, for new loops inside `outer` and around `inner`."""
    taken = {buffer.name for buffer in kernel.buffers} | {loop.name for loop in outer}
    taken |= {each.name for each in statements(inner) if isinstance(each, Loop)}
    variables = []
    for name, extent in wanted:
        variables.append(Var(fresh_name(name, taken), extent))
        taken.add(variables[-1].name)
    return variables


def fresh_block_name(kernel: Kernel, wanted: str) -> str:
    return fresh_name(wanted, {block.name for block in kernel.blocks})


def fresh_buffer_name(kernel: Kernel, wanted: str) -> str:
    taken = {buffer.name for buffer in kernel.buffers} | {loop.name for loop in all_loops(kernel)}
    taken |= {iterator.name for block in kernel.blocks for iterator in block.iterators}
    return fresh_name(identifier(wanted), taken)


def annotated(annotations: Annotations, key: str, value: Any) -> Annotations:
    """Annotations with one set, or removed if `value` is None."""
    kept = [pair for pair in annotations if pair[0] != key]
    return tuple(sorted(kept if value is None else [*kept, (key, value)], key=lambda p: p[0]))
