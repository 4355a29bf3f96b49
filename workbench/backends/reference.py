"""The reference interpreter: a kernel's meaning, one block at a time, on numpy scalars.

It shares nothing with lowering. Loop kinds are ignored, every index is checked, and temporaries
have their full size and start poisoned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.errors import BoundsError
from workbench.ir.expr import Buffer, Call, Const, Expr, Holds, IndexValue, Load
from workbench.ir.index import Index, Var
from workbench.ir.operators import STRICT
from workbench.ir.program import Block, Kernel, Statement


def poisoned(buffer: Buffer) -> NDArray[Any]:
    """An array for a buffer, filled with a value that shows if it is ever used."""
    fill = np.nan if buffer.dtype.is_float else min(buffer.dtype.limits[1], 0x5A5A5A5A)
    return np.full(buffer.shape, fill, buffer.dtype.numpy)


def interpret(kernel: Kernel, arrays: Sequence[NDArray[Any]]) -> None:
    """Run a kernel in place."""
    memory = {param.name: array for param, array in zip(kernel.params, arrays, strict=True)}
    memory |= {buffer.name: poisoned(buffer) for buffer in kernel.temporaries}
    with np.errstate(all="ignore"):
        _run(kernel.body, {}, memory)


def _run(body: Sequence[Statement], loops: dict[Var, int], memory: dict[str, NDArray[Any]]) -> None:
    for statement in body:
        if not isinstance(statement, Block):
            variable = statement.var
            for value in range(variable.start, variable.high + 1):
                loops[variable] = value
                _run(statement.body, loops, memory)
        elif all(guard.evaluate(loops) >= 0 for guard in statement.guards):
            point = {v: binding.evaluate(loops) for v, binding in statement.binding_of.items()}
            Instance(statement.name, point, memory).run(statement)


class Instance:
    """One run of a block."""

    def __init__(self, name: str, point: dict[Var, int], memory: dict[str, NDArray[Any]]) -> None:
        self.name = name
        self.point = point
        self.memory = memory

    def run(self, block: Block) -> None:
        if any(self.index(guard) < 0 for guard in block.domain):
            return
        array = self.memory[block.buffer.name]
        if block.init is not None and all(self.point[v] == v.start for v in block.reduced):
            array[self.element(block.target)] = self.value(block.init)
        if self.value(block.condition):
            array[self.element(block.target)] = self.value(block.value)

    def index(self, index: Index) -> int:
        return index.evaluate(self.point, self.value)

    def checked(self, position: int, size: int, buffer: str = "") -> int:
        if not 0 <= position < size:
            where = f" of {buffer}" if buffer else ""
            raise BoundsError(
                f"Block {self.name} used the index {position}, "
                f"outside an axis{where} of size {size}."
            )
        return position

    def element(self, load: Load) -> tuple[int, ...]:
        pairs = zip(load.indices, load.buffer.shape, strict=True)
        return tuple(
            self.checked(self.index(index), size, load.buffer.name) for index, size in pairs
        )

    def value(self, value: Expr) -> Any:
        if isinstance(value, Load):
            return self.memory[value.buffer.name][self.element(value)]
        if isinstance(value, Const):
            return value.dtype.numpy.type(value.value)
        if isinstance(value, IndexValue):
            return np.int64(self.index(value.index))
        if isinstance(value, Holds):
            return np.bool_(self.index(value.guard) >= 0)
        assert isinstance(value, Call)
        first, rest = self.value(value.args[0]), value.args[1:]
        match value.op:
            case "cast":
                return value.dtype(first)
            case "select":
                return self.value(rest[0] if first else rest[1])
            case "and":
                return first and self.value(rest[0])
            case "or":
                return first or self.value(rest[0])
            case "checked":
                return np.int64(self.checked(int(first), int(self.value(rest[0]))))
        return STRICT[value.op](first, *map(self.value, rest))
