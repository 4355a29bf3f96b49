"""A block's own loops, and how its operands move along them: what the rules look at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from workbench.analysis.accesses import Access, Role, accesses
from workbench.ir.expr import Buffer, Call, Holds, walk
from workbench.ir.index import Index, Var, flatten
from workbench.ir.operators import MATH
from workbench.ir.program import Block, IteratorKind, Kernel, Loop, LoopKind
from workbench.ir.tree import site_of
from workbench.space.common_steps import blocks_by_name, is_typical
from workbench.target import Target

#: Rough cycles for one vector operation, where that is more than half a cycle.
_SLOW = {"div": 4.0, "sqrt": 5.0, "floordiv": 20.0, "mod": 20.0} | dict.fromkeys(MATH, 10.0)
#: Tests of the loop variables are made once for a whole tile, away from the borders.
_FREE = ("select", "and", "or")


class StridedAccess(NamedTuple):
    access: Access
    #: The loops that move it.
    moves_with: frozenset[Var]
    #: For each loop, the elements between neighbouring lanes; None if that is irregular.
    strides: dict[Var, int | None]

    @property
    def buffer(self) -> Buffer:
        return self.access.buffer


@dataclass(frozen=True)
class Nest:
    """The serial loops that hold one block and nothing else."""

    block: Block
    loops: tuple[Var, ...]
    reductions: tuple[Var, ...]
    output: StridedAccess
    inputs: tuple[StridedAccess, ...]
    lanes: int
    #: Rough cycles of arithmetic for one vector of points.
    cycles: float
    #: Whether no loop of another block, or of a shared tile, is around it.
    is_outermost: bool
    #: Whether its lengths are only typical, so that a tile is compiled for each edge it may have.
    is_typical: bool

    @property
    def spatial(self) -> tuple[Var, ...]:
        return tuple(v for v in self.loops if v not in self.reductions and v.extent > 1)

    @property
    def points(self) -> int:
        return volume(self.loops)

    @cached_property
    def has_borders(self) -> bool:
        """Whether its statement tests the loop variables, as padding does."""
        parts = (*walk(self.block.value), *walk(self.block.condition))
        return any(isinstance(part, Holds) for part in parts)

    @property
    def bytes_touched(self) -> int:
        operands = {each.buffer: each for each in (*self.inputs, self.output)}
        return sum(
            min(volume(list(each.moves_with)), buffer.size) * buffer.dtype.bytes
            for buffer, each in operands.items()
        )

    @property
    def has_reuse(self) -> bool:
        """Whether it is a reduction that reads some large input again for other outputs."""
        return any(
            any(v not in each.moves_with for v in self.spatial)
            and any(v in each.moves_with for v in self.reductions)
            for each in self.inputs
        )


def volume(variables: Sequence[Var]) -> int:
    return math.prod(variable.extent for variable in variables)


def own_loops(kernel: Kernel, block: Block) -> tuple[Loop, ...]:
    loops = site_of(kernel, block).loops
    first = len(loops)
    while first and len(loops[first - 1].body) == 1 and loops[first - 1].kind is LoopKind.SERIAL:
        first -= 1
    return loops[first:]


def _lane_stride(address: Index, variable: Var, lanes: int) -> int | None:
    stride = address.stride(variable)
    if stride is None and variable.extent > lanes:
        # A packed panel, `[j // 16, k, j % 16]`, is still dense within one register.
        lane = Var("#lane", lanes)
        register = Index.of(Var("#register", -(-variable.extent // lanes)))
        return address.substitute({variable: register * lanes + Index.of(lane)}).stride(lane)
    return stride


def arithmetic(block: Block) -> float:
    """Rough cycles of a block's operators, for one vector of points."""
    calls = {part for part in walk(block.value) if isinstance(part, Call)}
    return max(sum(_SLOW.get(each.op, 0.25) for each in calls if each.op not in _FREE), 0.5)


def nest_of(kernel: Kernel, name: str, target: Target) -> Nest:
    block = blocks_by_name(kernel)[name]
    around = site_of(kernel, block).loops
    loops = tuple(loop.var for loop in own_loops(kernel, block))
    found = accesses(block)
    lanes = target.lanes(max(access.buffer.dtype.bytes for access in found))

    def operand(access: Access) -> StridedAccess:
        address = flatten(access.indices, access.buffer.shape)
        strides = {variable: _lane_stride(address, variable, lanes) for variable in loops}
        return StridedAccess(access, address.variables.intersection(loops), strides)

    reducing = block.loops_of(block.iterators_of(IteratorKind.REDUCE))
    return Nest(
        block,
        loops,
        tuple(variable for variable in loops if variable in reducing and variable.extent > 1),
        operand(found[-1]),
        tuple(operand(each) for each in found if each.role is Role.READ and each.step > 1),
        lanes,
        arithmetic(block),
        len(loops) == len(around),
        is_typical(kernel),
    )


def load_cycles(operand: StridedAccess, vector: Var, lanes: int) -> float:
    """Rough cycles to fetch one vector of an operand."""
    stride = operand.strides[vector]
    if stride in (0, 1):
        return 0.5
    return 1.0 * abs(stride) if stride and abs(stride) <= 4 else 1.0 * lanes
