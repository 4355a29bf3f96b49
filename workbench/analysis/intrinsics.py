"""Intrinsics: small kernels that hardware does at once, and the proof that a nest is one of them.

A tensorized loop keeps its plain loops, and with them its meaning. It only carries the annotation
`("tensorize", name)`, which `verify` checks again after every later step. An intrinsic's
code is kept here alone, so no kernel, trace or record can bring any in.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from workbench.analysis.dependences import Violation
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType
from workbench.ir.expr import TRUE, Buffer, Call, Const, Expr, Load, split_condition
from workbench.ir.expr_text import expr_text, index_text
from workbench.ir.guards import Guards, tidy
from workbench.ir.index import Index, Var
from workbench.ir.node import per_node
from workbench.ir.operators import COMBINERS
from workbench.ir.plain import only_block
from workbench.ir.program import Block, Kernel, Loop, LoopKind
from workbench.ir.sizes import sizes_in
from workbench.ir.tree import all_loops, site_of

T = TypeVar("T")
TENSORIZE = "tensorize"


class Code(NamedTuple):
    """The body of a function that does what an intrinsic's description says."""

    #: "llvm", "c" or "cuda".
    language: str
    text: str
    #: What a processor needs to run it, in LLVM's names.
    features: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Intrinsic:
    name: str
    #: One perfect nest around one store. It touches each parameter from end to end.
    description: Kernel
    #: By parameter, the storage scope that its buffer must have.
    scopes: tuple[tuple[str, str], ...] = ()
    #: The best first. A back end that finds none for its target runs the plain loops.
    codes: tuple[Code, ...] = ()
    is_built_in: bool = False
    #: A float with as few digits as it keeps of its operands, if it is coarser than described.
    rounds_as: DType | None = None

    def __repr__(self) -> str:
        return f"<intrinsic {self.name}>"

    @property
    def output(self) -> Buffer:
        return self.description.blocks[0].buffer

    @property
    def inputs(self) -> list[Buffer]:
        """The parameters that it reads. The output is among them if it is updated."""
        return [x for x in self.description.params if x in self.description.blocks[0].reads]

    @property
    def fragments(self) -> dict[str, Buffer]:
        """By name, the parameters that must be tiles which a warp holds, each with its scope."""
        scopes = {name: scope for name, scope in self.scopes if scope.startswith("wmma.")}
        held = (param for param in self.description.params if param.name in scopes)
        return {param.name: replace(param, scope=scopes[param.name]) for param in held}

    def code_for(self, language: str, features: Collection[str] = ()) -> Code | None:
        own = (code for code in self.codes if code.language == language)
        return next((code for code in own if all(x in features for x in code.features)), None)


#: By name.
INTRINSICS: dict[str, Intrinsic] = {}


class Declarations:
    #: How many the user has made, for a cache that cannot tell which of them it depends on.
    count = 0


class MatchedRegion(NamedTuple):
    """The part of a buffer that stands for one parameter of a description."""

    buffer: Buffer
    #: The element that stands for the parameter's first, over the loops outside the nest.
    base: tuple[Index, ...]
    #: For each axis of the parameter, the axis of `buffer` that it runs along.
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Match:
    block: Block
    #: The loops of the nest that are longer than 1, one for each such loop of the description.
    loops: tuple[Loop, ...]
    #: By the name of the description's parameter.
    operands: Mapping[str, MatchedRegion]
    #: Over the loops outside: where they fail, the whole nest is skipped.
    guards: Guards


class MismatchError(Exception):
    """A nest is not what an intrinsic does. The text says how they differ."""

    def __init__(self, reason: str, closeness: int = 0) -> None:
        super().__init__(reason)
        #: How much did match: 1 for the arithmetic, 2 for the types too.
        self.closeness = closeness


def _flaw(description: Kernel) -> str | None:
    """Why a kernel cannot describe an instruction."""
    if sizes_in(description):
        return "must have fixed sizes"
    loops, block = only_block(description.body[0]) if len(description.body) == 1 else ([], None)
    if block is None or not loops or description.temporaries:
        return "must be one nest of loops around one store"
    if block.init is not None:
        return f"must add to {block.buffer.name} as it is, and not set it first"
    if (block.guards, block.domain, block.condition) != ((), (), TRUE):
        return "must run its store in every iteration"
    block = block.substitute_iterators(block.binding_of)
    along = [x.as_var for x in block.indices if x.terms]
    if None in along or len(set(along)) < len(along):
        return f"must index {block.buffer.name} by bare loop variables, each once"
    for param in description.params:
        touched = [x.indices for x in (block.target, *block.loads) if x.buffer == param]
        if not touched:
            return f"does not use its parameter {param.name}"
        for size, indices in zip(param.shape, zip(*touched, strict=True), strict=True):
            if not all(isinstance(atom, Var) for index in indices for atom, _ in index.terms):
                return f"must index {param.name} by sums of loop variables"
            if (min(x.low for x in indices), max(x.high for x in indices)) != (0, size - 1):
                return f"must use all of {param.name}, from its first element to its last"
    return None


def check_description(name: str, description: Kernel) -> None:
    if flaw := _flaw(description):
        raise ArgumentError(f"The description of {name} {flaw}.")


def register(intrinsic: Intrinsic) -> None:
    """Make an intrinsic known to `tensorize`, in the place of any that has its name."""
    INTRINSICS[intrinsic.name] = intrinsic
    Declarations.count += not intrinsic.is_built_in


def declared() -> tuple[Intrinsic, ...]:
    """The user's own."""
    return tuple(each for each in list(INTRINSICS.values()) if not each.is_built_in)


def knowing(intrinsics: Iterable[Intrinsic], function: Callable[[], T]) -> T:
    """In a worker: call a function, with what its sender has declared."""
    INTRINSICS.update((each.name, each) for each in intrinsics)
    return function()


@per_node
def _names_in(kernel: Kernel) -> list[str]:
    return sorted({name for loop in all_loops(kernel) if (name := tensorized_as(loop))})


def intrinsics_in(kernel: Kernel) -> tuple[Intrinsic | None, ...]:
    """What the names in a kernel stand for now. Whatever caches its code has them in the key."""
    return tuple(map(INTRINSICS.get, _names_in(kernel)))


def tensorized_as(loop: Loop) -> str | None:
    """The name of the intrinsic that a loop was tensorized with."""
    name = dict(loop.annotations).get(TENSORIZE)
    return None if name is None else str(name)


def match_intrinsic(loop: Loop, name: str) -> Match:
    """How the nest from `loop` down does what an intrinsic does. Raises `MismatchError`.

    A reduction may still have its init, which is then no part of the match.
    """
    if name not in INTRINSICS:
        raise MismatchError(f"there is no intrinsic called {name!r}; declare it with wb.intrinsic")
    description = INTRINSICS[name].description
    model_loops, model = only_block(description.body[0])
    assert model is not None
    all_mine, block = only_block(loop)
    if block is None:
        raise MismatchError(f"{loop.name} is not a perfect nest around one block")
    if marked := [each for each in all_mine if each.kind is not LoopKind.SERIAL]:
        raise MismatchError(f"{marked[0].name} is {marked[0].kind}")
    mine, theirs = ([x for x in loops if x.extent > 1] for loops in (all_mine, model_loops))
    shapes = [" × ".join(str(x.extent) for x in loops) or "1" for loops in (mine, theirs)]
    if shapes[0] != shapes[1]:
        raise MismatchError(f"the nest is {shapes[0]}, and {name} does {shapes[1]}")

    units = {x.var: Index.of(x.var.start) for x in all_mine if x.extent == 1}
    values = {v: binding.substitute(units) for v, binding in block.binding_of.items()}
    flat = block.substitute_iterators(values)
    implied, condition = split_condition(flat.condition)
    guards = tidy([*(guard.substitute(units) for guard in block.guards), *flat.domain, *implied])
    inner = frozenset(each.var for each in mine)
    guards = tidy(_by_tiles(guard, mine) for guard in guards)
    if condition != TRUE or any(guard.variables & inner for guard in guards):
        raise MismatchError(
            f"a guard skips part of the nest, and {name} always does all of it. pad_einsum or "
            "peel can make the tiles whole"
        )
    # The description, over the nest's own loop variables.
    renamed = {x.var: Index.of(x.var.start) for x in model_loops}
    renamed |= {b.var: Index.of(a.var) - a.var.start for a, b in zip(mine, theirs, strict=True)}
    model = model.substitute_iterators(
        {v: binding.substitute(renamed) for v, binding in model.binding_of.items()}
    )
    matcher = _Matcher(name, inner, dict(INTRINSICS[name].scopes))
    operands = matcher.expr(flat.value, model.value, matcher.load(flat.target, model.target, {}))
    written = [key for key, each in operands.items() if each.buffer == block.buffer]
    if len(written) > 1:
        raise MismatchError(f"{block.buffer.name} is both the result and another operand")
    return Match(block, tuple(mine), operands, guards)


def _by_tiles(guard: Index, loops: Iterable[Loop]) -> Index:
    """The same test without the loops for whose iterations it always comes out alike."""
    for variable in sorted((x.var for x in loops), key=lambda v: abs(guard.stride(v) or 0)):
        if stride := guard.stride(variable):
            whole = guard // (abs(stride) * variable.extent)
            guard = guard if variable in whole.variables else whole
    return guard


def is_like(block: Block, intrinsic: Intrinsic) -> dict[str, Buffer] | None:
    """The buffer for each parameter, if a block has an intrinsic's arithmetic and types."""
    (model,) = intrinsic.description.blocks
    matcher = _Likeness(intrinsic.name, frozenset(), {})
    try:
        found = matcher.expr(block.value, model.value, matcher.load(block.target, model.target, {}))
    except MismatchError:
        return None
    return {name: region.buffer for name, region in found.items()}


Operands = dict[str, MatchedRegion]


class _Matcher(NamedTuple):
    name: str
    inner: frozenset[Var]
    scopes: Mapping[str, str]

    def expr(self, mine: Expr, model: Expr, known: Operands) -> Operands:
        if isinstance(mine, Load) and isinstance(model, Load):
            return self.load(mine, model, known)
        if not isinstance(mine, Call) and self.is_same(mine, model):
            return known
        if not (
            isinstance(mine, Call)
            and isinstance(model, Call)
            and (mine.op, mine.dtype) == (model.op, model.dtype)
        ):
            raise MismatchError(
                f"it computes {expr_text(mine)} where {self.name} computes {expr_text(model)}"
            )
        try:
            return self.each(mine.args, model.args, known)
        except MismatchError as first:
            if mine.op not in COMBINERS:
                raise
            try:
                return self.each(mine.args[::-1], model.args, known)
            except MismatchError as second:
                raise max(first, second, key=lambda error: error.closeness) from None

    def is_same(self, mine: Expr, model: Expr) -> bool:
        """For a number, or a value of the loop variables."""
        return mine == model

    def each(self, mine: tuple[Expr, ...], model: tuple[Expr, ...], known: Operands) -> Operands:
        for pair in zip(mine, model, strict=True):
            known = self.expr(*pair, known)
        return known

    def load(self, mine: Load, model: Load, known: Operands) -> Operands:
        buffer, key = mine.buffer, model.buffer.name
        if buffer.dtype is not model.dtype:
            raise MismatchError(
                f"{buffer.name} is {buffer.dtype}, and {key} must be {model.dtype}", 1
            )
        if buffer.scope != self.scopes.get(key, buffer.scope):
            raise MismatchError(f"{buffer.name} must have the scope {self.scopes[key]!r}", 2)
        base, axes = list(mine.indices), []
        for index in model.indices:
            along = [n for n, x in enumerate(base) if x.variables & index.variables]
            axes.append(along[0] if along else max(len(base) - 1, 0))
            if along or (base and index.constant):
                base[axes[-1]] -= index
        wanted = {v for index in model.indices for v in index.variables}
        if (
            any(index.variables & self.inner or not index.is_affine for index in base)
            or not wanted <= mine.variables
        ):
            steps = ", ".join(map(index_text, model.indices))
            raise MismatchError(f"{expr_text(mine)} is not a dense tile indexed by [{steps}]", 2)
        operand = MatchedRegion(buffer, tuple(base), tuple(axes))
        if known.get(key, operand) != operand:
            raise MismatchError(f"{self.name} uses one tile as {key}, and the nest uses two", 2)
        return {**known, key: operand}


class _Likeness(_Matcher):
    """Pays no heed to indices and scopes, which steps can change."""

    def is_same(self, mine: Expr, model: Expr) -> bool:
        return mine == model if isinstance(mine, Const) else type(mine) is type(model)

    def load(self, mine: Load, model: Load, known: Operands) -> Operands:
        region = MatchedRegion(mine.buffer, (), ())
        if mine.dtype is not model.dtype or known.get(model.buffer.name, region) != region:
            raise MismatchError("")
        return {**known, model.buffer.name: region}


def tensorized_nests_still_match(kernel: Kernel) -> Iterator[Violation]:
    for loop in all_loops(kernel):
        if (name := tensorized_as(loop)) is None:
            continue
        try:
            match_intrinsic(loop, name)
        except MismatchError as error:
            yield Violation(f"{loop.name} is tensorized as {name}, but {error}", loop)
        for outer in site_of(kernel, loop).loops:
            if outer.kind is LoopKind.VECTORIZED or tensorized_as(outer):
                reason = f"{loop.name} is tensorized inside {outer.name}, which uses the same lanes"
                yield Violation(reason, loop)
