"""Key-value caches: inputs that come back as outputs, longer by the tokens of the call."""

from __future__ import annotations

from workbench.builder.lengths import Length
from workbench.ir.index import Index, Size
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


def sizes_of_a_step(graph: Graph) -> dict[str, int]:
    """The open sizes that are 1 where a model with a cache takes one token of one sequence."""
    found: dict[str, int] = {}
    shapes = {node.shape: node for node in graph.inputs.values()}
    for after in {node.shape: node for _, node in graph.outputs}.values():
        for before in shapes.values():
            growth = _growth(before, after)
            if growth is not None and (size_of(growth) or growth == Index.of(1)):
                batch = before.shape[:1] if before.shape[0] == after.shape[0] else ()
                found |= {size.name: 1 for size in map(size_of, (*batch, growth)) if size}
    return found
