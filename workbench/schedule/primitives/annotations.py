"""Notes on loops and blocks. They guide rules and code generation, and never change results."""

from __future__ import annotations

from dataclasses import replace

from workbench.ir.program import Kernel, Statement
from workbench.ir.tree import annotated, splice
from workbench.schedule.arguments import Constant
from workbench.schedule.errors import ScheduleError
from workbench.schedule.primitive import Rewrite, primitive


@primitive("annotate {block_or_loop}", lambda *_: {"ann_key": "note", "ann_val": 1})
def annotate(kernel: Kernel, block_or_loop: Statement, ann_key: str, ann_val: Constant) -> Rewrite:
    """Attach a key and a value to a loop or block. Always legal."""
    if not ann_key:
        raise ScheduleError("the key is empty", block_or_loop)
    notes = annotated(block_or_loop.annotations, ann_key, ann_val)
    return Rewrite(splice(kernel, block_or_loop, [replace(block_or_loop, annotations=notes)]))


@primitive(
    "unannotate {block_or_loop}",
    lambda _, place: {"ann_key": next(iter(dict(place.annotations)), "note")},
)
def unannotate(kernel: Kernel, block_or_loop: Statement, ann_key: str) -> Rewrite:
    """Remove an annotation. Legal when the loop or block has it."""
    keys = list(dict(block_or_loop.annotations))
    if ann_key not in keys:
        raise ScheduleError(f"it has no annotation {ann_key!r}", block_or_loop, alternatives=keys)
    notes = annotated(block_or_loop.annotations, ann_key, None)
    return Rewrite(splice(kernel, block_or_loop, [replace(block_or_loop, annotations=notes)]))
