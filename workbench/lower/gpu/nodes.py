"""The low-level IR of a GPU program. It adds a few instructions to `Store`.

The passes see each loop at its greatest length. The block and thread indices are variables like
any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from workbench.analysis.tensor_cores import TILE, USUAL_SIZE
from workbench.analysis.threads import BLOCK_AXES, THREAD_AXES
from workbench.ir.expr import TRUE, Buffer, Expr, Load, loads
from workbench.ir.guards import Guards
from workbench.ir.index import ZERO, Index, Size, Var, combined
from workbench.lower.nodes import Check, Gate, Invocation, Store

WARP = 32
#: The warps that take a `GroupMultiply` together, and the columns in a panel of its operands.
GROUP_WARPS = 4
PANEL = 64


class Serial(NamedTuple):
    """A loop that each thread runs in full."""

    var: Var
    body: tuple[Step, ...]
    is_unrolled: bool = False
    #: Where open sizes end it, and the tests by which data does in each thread, as in a `For`.
    end: Index | None = None
    gates: tuple[Gate, ...] = ()

    @property
    def stop(self) -> Index:
        return self.end or Index.of(self.var.high + 1)


class When(NamedTuple):
    guards: Guards
    body: tuple[Step, ...]


class Barrier(NamedTuple):
    """Every thread of the block waits here for the others."""

    reason: str = ""


class Copy(NamedTuple):
    """`count` neighbouring elements, moved by one instruction. Both ends are aligned to its size.

    Where `present` fails, the source is not read and the target gets zeros. An asynchronous copy
    has arrived only after an `Await` that covers it.
    """

    target: Load
    source: Load
    count: int  # type: ignore[assignment]
    guards: Guards = ()
    present: Expr = TRUE
    is_async: bool = False


class Commit(NamedTuple):
    """Closes a group of asynchronous copies."""

    reason: str = ""


class Await(NamedTuple):
    """Waits until no more than `pending` of this thread's groups of copies are under way."""

    pending: int


class Shuffle(NamedTuple):
    """Each thread gets `source` from the one whose lane in the warp is its own xor `distance`."""

    target: Load
    source: Load
    distance: int


class TileSet(NamedTuple):
    """The tiles that the warps of one launch hold."""

    #: The rows, columns and depth of a product.
    size: tuple[int, int, int] = USUAL_SIZE
    #: By the name of a fragment buffer, the shape of its tiles if that is not the usual one.
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    is_tf32: bool = False
    #: The name of a user's intrinsic that multiplies them as no tensor core does, if one does.
    modelled: str = ""

    def shape(self, fragment: Buffer) -> tuple[int, ...]:
        return dict(self.shapes).get(fragment.name, (TILE, TILE))

    def tile(self, fragment: Buffer) -> Buffer:
        return replace(fragment, shape=self.shape(fragment))


class FragmentFill(NamedTuple):
    """An element of a fragment buffer is a whole tile, which a warp holds together."""

    fragment: Load
    value: Expr
    guards: Guards = ()
    #: The user's own code for the instruction, if there is any. So too in the two below.
    call: Invocation | None = None


class FragmentMove(NamedTuple):
    """Loads or stores a tile whose rows (or columns) start `stride` elements apart in memory."""

    fragment: Load
    memory: Load
    stride: int
    is_store: bool
    is_column_major: bool = False
    guards: Guards = ()
    shape: tuple[int, ...] = (TILE, TILE)
    call: Invocation | None = None


class FragmentMultiply(NamedTuple):
    """`total += left @ right`. The flags tell how the operands were loaded."""

    total: Load
    left: Load
    right: Load
    left_is_column_major: bool = False
    right_is_column_major: bool = False
    guards: Guards = ()
    call: Invocation | None = None


class GroupMultiply(NamedTuple):
    """Warp y adds the product of its 16 rows, from `left` on, and `right` to a row of tiles.

    The operands lie in shared memory, in panels. Those of `right` are `stride` elements apart.
    """

    total: Load
    left: Load
    right: Load
    width: int
    stride: int
    right_is_column_major: bool
    guards: Guards = ()


class GroupPhase(NamedTuple):
    """Group products run in the background from "begin" on. "await" closes them as one batch,
    and waits until no more than `pending` batches are running."""

    phase: str
    pending: int = 0


TileStep: TypeAlias = FragmentFill | FragmentMove | FragmentMultiply | GroupMultiply
Guarded: TypeAlias = Store | Copy | TileStep
Leaf: TypeAlias = Guarded | Barrier | Commit | Await | Shuffle | GroupPhase
Step: TypeAlias = Leaf | Serial | When
Body: TypeAlias = tuple[Step, ...]


class Geometry(NamedTuple):
    """The size of a launch along x, y and z."""

    grid: tuple[int, ...]
    block: tuple[int, ...]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def block_variables(self) -> tuple[Var, ...]:
        return tuple(map(Var, BLOCK_AXES, self.grid))

    @property
    def thread_variables(self) -> tuple[Var, ...]:
        return tuple(map(Var, THREAD_AXES, self.block))

    @property
    def variables(self) -> dict[str, Var]:
        return {v.name: v for v in (*self.block_variables, *self.thread_variables)}


class Launch(NamedTuple):
    """One GPU function, and the grid that it runs on."""

    #: The last block that it computes.
    name: str
    geometry: Geometry
    #: The global buffers that it takes, and then the variables of the `Repeat`s around it.
    buffers: tuple[Buffer, ...]
    counters: tuple[Var, ...]
    #: Its shared, local and fragment buffers.
    allocations: tuple[Buffer, ...]
    body: Body
    #: If open sizes decide the grid, its lengths. It then runs as one row of all those blocks.
    open_grid: tuple[Index, ...] = ()
    tiles: TileSet = TileSet()

    @property
    def grid(self) -> tuple[Index, ...]:
        """What the host asks for."""
        if not self.open_grid:
            return tuple(map(Index.of, self.geometry.grid))
        lengths = (combined("max", each, ZERO) for each in self.open_grid)
        return reduce(partial(combined, "mul"), lengths), Index.of(1), Index.of(1)

    @property
    def shared_offsets(self) -> dict[Buffer, int]:
        """Where each shared buffer starts, in bytes."""
        shared = [each for each in self.allocations if each.scope == "shared"]
        shared.sort(key=self.swizzled.__contains__, reverse=True)  # These need most alignment.
        return {each: sum(map(_padded_bytes, shared[:n])) for n, each in enumerate(shared)}

    @property
    def swizzled(self) -> frozenset[Buffer]:
        """The operands of group products. Swizzling is left to code generation."""
        products = [leaf for leaf in leaves(self.body) if isinstance(leaf, GroupMultiply)]
        return frozenset(load.buffer for each in products for load in (each.left, each.right))

    @property
    def shared_bytes(self) -> int:
        return sum(map(_padded_bytes, self.shared_offsets))

    @property
    def written(self) -> frozenset[Buffer]:
        return frozenset(load.buffer for leaf in leaves(self.body) for load in writes(leaf))


class Repeat(NamedTuple):
    """A loop on the host, around launches."""

    var: Var
    stop: Index
    steps: tuple[Launch | Repeat, ...]


class Program(NamedTuple):
    """A kernel as launches, in order. All buffers are flat."""

    name: str
    arch: str
    params: tuple[Buffer, ...]
    #: Temporaries in global memory.
    scratch: tuple[Buffer, ...]
    steps: tuple[Launch | Repeat, ...]
    #: If there are any, each launch takes a last argument: two 64-bit words, zero at first. A
    #: failed check leaves its number plus one there, and the index.
    checks: tuple[Check, ...]
    #: The shape of what each flat buffer holds, padding included, for messages and pictures.
    shapes: dict[Buffer, tuple[int, ...]]
    #: The numbers that each launch takes after its counters.
    sizes: tuple[Size, ...] = ()
    #: For the global buffers that open sizes decide: their run-time strides, and their elements.
    pitches: tuple[tuple[Buffer, tuple[Index, ...]], ...] = ()
    lengths: tuple[tuple[Buffer, Index], ...] = ()

    def elements(self, buffer: Buffer) -> Index:
        return dict(self.lengths).get(buffer, Index.of(buffer.size))

    @property
    def launches(self) -> list[Launch]:
        """Each function once, in textual order."""

        def visit(steps: Iterable[Launch | Repeat]) -> Iterator[Launch]:
            for step in steps:
                yield from visit(step.steps) if isinstance(step, Repeat) else [step]

        return list(visit(self.steps))

    def sequence(
        self, sizes: Mapping[Size, int] | None = None
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Every launch of a call: its place in `launches`, and the values of its counters."""
        place = {id(launch): n for n, launch in enumerate(self.launches)}

        def visit(
            steps: Iterable[Launch | Repeat], values: tuple[int, ...]
        ) -> Iterator[tuple[int, tuple[int, ...]]]:
            for step in steps:
                if isinstance(step, Launch):
                    yield place[id(step)], values
                else:
                    for value in range(step.var.start, step.stop.evaluate(sizes or {})):
                        yield from visit(step.steps, (*values, value))

        return visit(self.steps, ())


def _padded_bytes(buffer: Buffer) -> int:
    return -(-buffer.size * buffer.dtype.bytes // 32) * 32


def is_fragment(buffer: Buffer) -> bool:
    return buffer.scope.startswith("wmma.")


def is_private(buffer: Buffer) -> bool:
    """Whether a buffer lies in the registers of a thread or a warp."""
    return buffer.scope == "local" or is_fragment(buffer)


def leaves(body: Iterable[Step]) -> Iterator[Leaf]:
    for step in body:
        if isinstance(step, Serial | When):
            yield from leaves(step.body)
        else:
            yield step


def are_group_products(body: Iterable[Step]) -> bool:
    return {type(leaf) for leaf in leaves(body)} == {GroupMultiply}


def map_leaves(body: Iterable[Step], change: Callable[[Leaf], Iterable[Step]]) -> Body:
    """Put any number of steps in the place of each leaf. Loops left empty go too."""
    result: list[Step] = []
    for step in body:
        if not isinstance(step, Serial | When):
            result += change(step)
        elif inner := map_leaves(step.body, change):
            result.append(step._replace(body=inner))
    return tuple(result)


def writes(leaf: Leaf) -> tuple[Load, ...]:
    """The first element of what an instruction writes."""
    if isinstance(leaf, Store | Copy | Shuffle):
        return (leaf.target,)
    if isinstance(leaf, FragmentMove):
        return (leaf.memory if leaf.is_store else leaf.fragment,)
    if isinstance(leaf, FragmentFill):
        return (leaf.fragment,)
    return (leaf.total,) if isinstance(leaf, FragmentMultiply | GroupMultiply) else ()


def reads(leaf: Leaf) -> tuple[Load, ...]:
    """The first element of each thing that an instruction reads."""
    if isinstance(leaf, Store):
        return leaf.loads
    if isinstance(leaf, Copy | Shuffle):
        return loads(leaf.source)
    if isinstance(leaf, FragmentMove):
        return (leaf.fragment if leaf.is_store else leaf.memory,)
    if isinstance(leaf, FragmentFill):
        return loads(leaf.value)
    return (
        (leaf.total, leaf.left, leaf.right)
        if isinstance(leaf, FragmentMultiply | GroupMultiply)
        else ()
    )
