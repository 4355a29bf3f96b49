"""Key-value caches: inputs that come back as outputs, longer by the tokens of the call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from workbench.builder.lengths import Length
from workbench.ir.index import Index, Size
from workbench.ir.sizes import size_atoms
from workbench.models.graph import Graph, GraphNode


def size_of(length: Length) -> Size | None:
    """The open size that a length is, with nothing added or multiplied."""
    atoms = [atom for atom, _ in Index.of(length).terms]
    if len(atoms) == 1 and isinstance(size := atoms[0], Size) and not size.parts:
        return size if length == Index.of(size) else None
    return None


def _growth(before: GraphNode, after: GraphNode) -> Index | None:
    if before.dtype is not after.dtype or len(before.shape) != len(after.shape):
        return None
    changed = [(a, b) for a, b in zip(before.shape, after.shape, strict=True) if a != b]
    if len(changed) != 1 or not size_of(changed[0][0]):
        return None
    return Index.of(changed[0][1]) - changed[0][0]


def _caches(graph: Graph) -> Iterator[tuple[GraphNode, GraphNode, Index]]:
    """For each shape of cache: an input, the output that it becomes, and by how much it grows."""
    shapes = {node.shape: node for node in graph.inputs.values()}
    for after in {node.shape: node for _, node in graph.outputs}.values():
        for before in shapes.values():
            growth = _growth(before, after)
            if growth is not None and (size_of(growth) or growth == Index.of(1)):
                yield before, after, growth


def sizes_of_a_step(graph: Graph) -> tuple[dict[str, int], dict[str, int]]:
    """The open sizes that are 1 where a model with a cache takes one token of one sequence.

    First those that count the tokens, then those that count the sequences.
    """
    tokens: dict[str, int] = {}
    batch: dict[str, int] = {}
    for before, after, growth in _caches(graph):
        if size := size_of(growth):
            tokens[size.name] = 1
        if before.shape[0] == after.shape[0] and (size := size_of(before.shape[0])):
            batch[size.name] = 1
    return tokens, batch


def sizes_of_masks(graph: Graph, typical: Mapping[str, int]) -> dict[str, int]:
    """A typical length for each mask beside a cache: it has to cover the past and the tokens.

    A mask is a matrix whose rows have an open length that nothing else has.
    """
    shapes = [node.shape for node in graph.inputs.values()]
    uses = Counter(size for shape in shapes for n in shape for size in size_atoms(Index.of(n)))
    own = [x for shape in shapes if len(shape) == 2 and (x := size_of(shape[1])) and uses[x] == 1]
    values = {Size(name): number for name, number in typical.items()}
    for before, after, _ in _caches(graph):
        (total,) = (b for a, b in zip(before.shape, after.shape, strict=True) if a != b)
        masks = (x for x in own if x not in size_atoms(Index.of(total)))
        return {size.name: Index.of(total).evaluate(values) for size in masks}
    return {}
