"""What a CPU build makes of annotations on loops: prefetches and unrolling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from workbench.ir.expr import Buffer
from workbench.ir.index import LONG, Index, Var
from workbench.ir.program import LoopKind
from workbench.lower.nodes import For, Instruction, Prefetch, instructions, stores

AUTO_UNROLL = "pragma_auto_unroll_max_step"
#: Automatic unrolling stops at this many statements, whatever the annotation allows.
MAX_STEPS = 1024
#: A vector loop counts as one statement for this many of its iterations.
TYPICAL_LANES = 8
CACHE_LINE = 64
#: So few prefetches in a row need no loop.
MAX_INLINE_PREFETCHES = 8
#: Of a loop of open length, so many iterations are fetched ahead. The processor follows the rest.
OPEN_RUN = 32

Body = tuple[Instruction, ...]


def apply_hints(body: Sequence[Instruction]) -> Body:
    """Flattened code with each annotation that a CPU understands put into effect."""
    return tuple(_hinted(each) if isinstance(each, For) else each for each in body)


def _hinted(loop: For) -> For:
    notes = dict(loop.annotations)
    fetches = [
        fetch
        for key, distance in notes.items()
        if key.startswith("prefetch.") and isinstance(distance, int)
        for fetch in _prefetches(loop, key.removeprefix("prefetch."), distance)
    ]
    loop = loop._replace(body=apply_hints(loop.body))
    if isinstance(limit := notes.get(AUTO_UNROLL), int) and limit > 0:
        loop = _unrolled(loop, min(limit, MAX_STEPS))[0]
    return loop._replace(body=(*fetches, *loop.body))


def _unrolled(loop: For, limit: int) -> tuple[For, int | None]:
    """A loop with what fits unrolled, and its statements, or None if a real loop is left."""
    parts = [_unrolled(x, limit) if isinstance(x, For) else (x, 1) for x in loop.body]
    loop = loop._replace(body=tuple(part for part, _ in parts))
    sizes = [size for _, size in parts if size is not None]
    if len(sizes) < len(parts) or loop.kind is LoopKind.PARALLEL:
        return loop, None
    if loop.kind is LoopKind.VECTORIZED:
        return loop, sum(sizes) * -(-loop.var.extent // TYPICAL_LANES)
    steps = sum(sizes) * loop.var.extent
    if loop.kind is LoopKind.SERIAL and steps > limit:
        return loop, None
    return loop._replace(kind=LoopKind.UNROLLED), steps


def _prefetches(loop: For, name: str, distance: int) -> Iterator[Instruction]:
    """Hints for each cache line of a buffer that a later iteration of a loop uses."""
    inner = {each.var for each in instructions(loop.body) if isinstance(each, For)}
    ahead = {loop.var: Index.of(loop.var) + distance}
    seen = set()
    for store in stores(loop.body):
        for load in (*store.loads, store.target):
            buffer, (index,) = load.buffer, load.indices
            if buffer.name != name or not index.is_affine or loop.var not in index.variables:
                continue
            own, base = index.partition(lambda atom: not atom.variables.isdisjoint(inner))
            steps = sorted((abs(c), atom.high - atom.low + 1) for atom, c in own.terms)
            steps = [(stride, count if count < LONG else OPEN_RUN) for stride, count in steps]
            key = base.terms, (base.constant + own.low) * buffer.dtype.bytes // CACHE_LINE, *steps
            if key not in seen:
                seen.add(key)
                yield _lines(buffer, base.substitute(ahead) + own.low, steps)


def _lines(buffer: Buffer, first: Index, steps: list[tuple[int, int]]) -> Instruction:
    """Loops over the cache lines of a region, given its strides and counts, smallest first."""
    line = CACHE_LINE // buffer.dtype.bytes
    run = 1
    while steps and steps[0][0] <= max(run, line):
        (stride, count), *steps = steps
        run += stride * (count - 1)
    steps = [(line, -(-run // line)), *steps]
    variables = [Var(f"{buffer.name}.line{n}", count) for n, (_, count) in enumerate(steps)]
    terms = [(Index.of(v), stride) for v, (stride, _) in zip(variables, steps, strict=True)]
    result: Instruction = Prefetch(buffer, first + Index.sum(terms))
    copies = 1
    for variable in variables:
        copies *= variable.extent
        kind = LoopKind.UNROLLED if copies <= MAX_INLINE_PREFETCHES else LoopKind.SERIAL
        result = For(variable, Index(), Index.of(variable.extent), (result,), kind)
    return result
