"""A tensorized nest whose intrinsic has code becomes a call of that code.

The code sees only dense copies of its tiles, so it knows nothing of strides, layouts or guards.
The copies cost nothing: once the call is inlined, they are the loads and stores that it needs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from workbench.analysis.intrinsics import (
    INTRINSICS,
    Code,
    Intrinsic,
    Match,
    MatchedRegion,
    MismatchError,
    match_intrinsic,
    tensorized_as,
)
from workbench.errors import BuildError
from workbench.ir.expr import Buffer, Load
from workbench.ir.index import ZERO, Index, Var, flatten
from workbench.ir.program import Block, Kernel, Loop, LoopKind
from workbench.ir.tree import all_loops, splice
from workbench.lower.flatten import Flattener
from workbench.lower.nodes import OPERAND, For, Instruction, Invocation, Store, stores


class Invoker:
    """Plans the calls of a kernel on a CPU, with the code that each intrinsic has in a language."""

    def __init__(self, kernel: Kernel, language: str, features: Collection[str]) -> None:
        #: By the id of each loop that becomes a call.
        self.calls: dict[int, tuple[Match, Invocation]] = {}
        for loop in all_loops(kernel):
            intrinsic = INTRINSICS.get(tensorized_as(loop) or "")
            if intrinsic and (code := intrinsic.code_for(language, features)):
                match = matched(kernel, loop, intrinsic.name)
                self.calls[loop.id] = match, invocation_of(intrinsic, code, OPERAND)

    @property
    def operands(self) -> list[Buffer]:
        """The dense copies."""
        return list(dict.fromkeys(x for _, call in self.calls.values() for x in call.operands))

    def with_lanes(self, kernel: Kernel) -> Kernel:
        """Mark the loop along each result's rows, so that its init is vector code."""
        for match, _ in self.calls.values():
            columns = match.block.indices[-1:]
            along = {v for x in columns for v in x.substitute(match.block.binding_of).variables}
            if lanes := [loop for loop in match.loops if loop.var in along]:
                kernel = splice(kernel, lanes[-1], [replace(lanes[-1], kind=LoopKind.VECTORIZED)])
        return kernel

    def applied(self, body: Sequence[Instruction], flattener: Flattener) -> tuple[Instruction, ...]:
        """Flattened code with calls in the place of their nests."""
        result: list[Instruction] = []
        for each in body:
            if not isinstance(each, For):
                result.append(each)
            elif each.origin in self.calls:
                result += called(each, *self.calls[each.origin], flattener)
            else:
                result.append(each._replace(body=self.applied(each.body, flattener)))
        return tuple(result)


def called(
    nest: For, match: Match, invocation: Invocation, flattener: Flattener
) -> Iterator[Instruction]:
    """What takes the place of a nest: any init, the copies in, the call, and the copy out."""
    yield from _without([nest], stores([nest])[-1])
    intrinsic = invocation.intrinsic
    tiles = dict(zip(intrinsic.description.params, invocation.operands, strict=True))
    for param in intrinsic.inputs:
        yield _copy(flattener, match, param, tiles[param], is_result=False)
    yield Store(tiles[intrinsic.output], ZERO, invocation, match.guards, origin=match.block.id)
    yield _copy(flattener, match, intrinsic.output, tiles[intrinsic.output], is_result=True)


def matched(kernel: Kernel, loop: Loop, name: str) -> Match:
    """A step has seen to the match, but the intrinsic may have been declared anew since."""
    try:
        return match_intrinsic(loop, name)
    except MismatchError as error:
        raise BuildError(
            f"Cannot build {kernel.name}: {loop.name} is tensorized as {name}, but {error}."
        ) from None


def invocation_of(intrinsic: Intrinsic, code: Code, scope: str) -> Invocation:
    operands = tuple(
        Buffer(f"{intrinsic.name}.{param.name}", (param.size,), param.dtype, scope)
        for param in intrinsic.description.params
    )
    return Invocation(intrinsic, code, operands, intrinsic.output.dtype)


def _without(body: Sequence[Instruction], update: Store) -> Iterator[Instruction]:
    """What is left of a nest without its update: an init that could not be taken out of it."""
    for each in body:
        if isinstance(each, For):
            if inner := tuple(_without(each.body, update)):
                yield each._replace(body=inner, origin=None)
        elif each is not update:
            yield each


def _element(flattener: Flattener, match: Match, tile: MatchedRegion, axes: Sequence[Var]) -> Load:
    """The element of a tile that some loops select, with its flat address."""
    indices = list(tile.base)
    for variable, axis in zip(axes, tile.axes, strict=True):
        if variable.extent > 1:
            indices[axis] += Index.of(variable)
    loops = tuple(sorted({v for index in (*indices, *match.guards) for v in index.variables}))
    own = Load(tile.buffer, tuple(indices))
    bindings = tuple(map(Index.of, loops))
    block = Block(match.block.name, loops, bindings, tile.buffer, own.indices, own)
    (store,) = stores(flattener.block(replace(block, domain=match.guards)))
    return store.target


def _copy(
    flattener: Flattener, match: Match, param: Buffer, dense: Buffer, is_result: bool
) -> Instruction:
    axes = [Var(f"tile.{n}", extent) for n, extent in enumerate(param.shape)]
    element = _element(flattener, match, match.operands[param.name], axes)
    (address,), axes = element.indices, [axis for axis in axes if axis.extent > 1]
    # Rows that follow each other in memory are one long row.
    while len(axes) > 1 and address.is_affine and address.stride(axes[-1]) == 1:
        outer, inner = axes[-2:]
        if address.stride(outer) != inner.extent:
            break
        axes[-2:] = [inner._replace(extent=outer.extent * inner.extent)]
        address = address.substitute({outer: ZERO, inner: Index.of(axes[-1])})
    place = flatten(map(Index.of, axes), [axis.extent for axis in axes])
    ends = Load(dense, (place,)), Load(element.buffer, (address,))
    target, source = ends[::-1] if is_result else ends
    copy: Instruction = Store(
        target.buffer, target.indices[0], source, match.guards, origin=match.block.id
    )
    for axis in reversed(axes):
        kind = LoopKind.VECTORIZED if axis is axes[-1] else LoopKind.UNROLLED
        copy = For(axis, ZERO, Index.of(axis.extent), (copy,), kind)
    return copy
