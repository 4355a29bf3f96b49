"""The reads and writes of each block, over the loop variables."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from workbench.ir.expr import TRUE, Buffer, Expr, Load, guarded_loads, loads, split_condition
from workbench.ir.guards import Guards, equal, tidy
from workbench.ir.index import Index, Var
from workbench.ir.node import per_node
from workbench.ir.program import Block, Kernel
from workbench.ir.tree import Site, block_sites


class Role(StrEnum):
    READ = "reads"
    WRITE = "writes"
    INIT = "initialises"
    #: A read and a write by a combiner. Updates by one block commute with each other.
    UPDATE = "updates"


class Access(NamedTuple):
    buffer: Buffer
    indices: tuple[Index, ...]
    #: It happens where `guards` and `condition` hold.
    guards: Guards
    condition: Expr
    role: Role
    #: Its order within one run of the block: the init's reads and write, then the update's.
    step: int

    @property
    def writes(self) -> bool:
        return self.role is not Role.READ

    @property
    def reads(self) -> bool:
        return self.role in (Role.READ, Role.UPDATE)

    @property
    def is_certain(self) -> bool:
        """Whether the elements touched are known without looking at data."""
        return not loads(self.condition) and all(index.is_affine for index in self.indices)


class Use(NamedTuple):
    """An access, and the place of its block."""

    site: Site[Block]
    access: Access

    @property
    def block(self) -> Block:
        return self.site.node

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.site.path, self.access.step)


def without_unit_loops(index: Index) -> Index:
    return index.substitute({v: Index.of(v.start) for v in index.variables if v.extent == 1})


@per_node
def accesses(block: Block) -> tuple[Access, ...]:
    """The accesses of a block, in the order in which they happen."""
    values = {v: without_unit_loops(binding) for v, binding in block.binding_of.items()}
    return accesses_under(block, values, tuple(map(without_unit_loops, block.guards)))


def accesses_under(block: Block, values: dict[Var, Index], guards: Guards) -> tuple[Access, ...]:
    """The accesses of a block whose iterators have the given values."""
    guards += tuple(guard.substitute(values) for guard in block.domain)
    found: list[Access] = []

    def add(load: Load, when: Expr, extra: list[Index], role: Role, step: int) -> None:
        implied, condition = split_condition(when.substitute(values))
        indices = tuple(index.substitute(values) for index in load.indices)
        all_guards = tidy([*guards, *extra, *implied])
        found.append(Access(load.buffer, indices, all_guards, condition, role, step))

    def add_store(value: Expr, when: Expr, extra: list[Index], role: Role, step: int) -> None:
        inside_target = list(guarded_loads(block.target, when))[1:]
        for load, condition in (*guarded_loads(when), *guarded_loads(value, when), *inside_target):
            if not (role is Role.UPDATE and load.buffer == block.buffer):
                add(load, condition, extra, Role.READ, step)
        add(block.target, when, extra, role, step + 1)

    if block.init is not None:
        first = [guard for v in block.reduced for guard in equal(values[v], v.start)]
        add_store(block.init, TRUE, first, Role.INIT, 0)
    role = Role.UPDATE if block.accumulation else Role.WRITE
    add_store(block.value, block.condition, [], role, 2)
    return tuple(dict.fromkeys(found))


@per_node
def uses(kernel: Kernel) -> dict[Buffer, tuple[Use, ...]]:
    """Every access of the kernel, by buffer, in textual order."""
    found: dict[Buffer, list[Use]] = {buffer: [] for buffer in kernel.buffers}
    for site in block_sites(kernel):
        for access in accesses(site.node):
            found[access.buffer].append(Use(site, access))
    return {buffer: tuple(each) for buffer, each in found.items()}


def writers(kernel: Kernel, buffer: Buffer) -> list[Block]:
    return [block for block in kernel.blocks if block.buffer == buffer]


def readers(kernel: Kernel, buffer: Buffer) -> list[Block]:
    return [block for block in kernel.blocks if buffer in block.reads]


def producers(kernel: Kernel, block: Block) -> list[Block]:
    """The earlier blocks that write what `block` reads."""
    earlier = kernel.blocks[: [each.id for each in kernel.blocks].index(block.id)]
    return [each for each in earlier if each.buffer in block.reads]


def consumers(kernel: Kernel, block: Block) -> list[Block]:
    """The later blocks that read what `block` writes."""
    later = kernel.blocks[[each.id for each in kernel.blocks].index(block.id) + 1 :]
    return [each for each in later if block.buffer in each.reads]
