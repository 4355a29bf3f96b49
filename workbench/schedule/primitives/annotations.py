"""Notes on loops and blocks. They guide rules and code generation, and never change results."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from workbench.ir.program import Kernel
from workbench.ir.tree import annotated, splice
from workbench.schedule.arguments import Constant, Scope
from workbench.schedule.errors import ScheduleError
from workbench.schedule.primitive import Rewrite, primitive


def with_annotation(kernel: Kernel, place: Scope, key: str, value: Any) -> Kernel:
    """The kernel with one annotation set, or removed if `value` is None."""
    notes = annotated(place.annotations, key, value)
    if isinstance(place, Kernel):
        return replace(kernel, annotations=notes)
    return splice(kernel, place, [replace(place, annotations=notes)])


@primitive("annotate {block_or_loop}", lambda *_: {"ann_key": "note", "ann_val": 1})
def annotate(kernel: Kernel, block_or_loop: Scope, ann_key: str, ann_val: Constant) -> Rewrite:
    """Attach a key and a value to a loop, a block, or "root", the whole kernel. Always legal.

    On a loop, `"pragma_auto_unroll_max_step"` has the loops inside unrolled, innermost first, for
    as long as that makes no more statements than its value.
    """
    if not ann_key:
        raise ScheduleError("the key is empty")
    return Rewrite(with_annotation(kernel, block_or_loop, ann_key, ann_val))


@primitive(
    "unannotate {block_or_loop}",
    lambda _, place: {"ann_key": next(iter(dict(place.annotations)), "note")},
)
def unannotate(kernel: Kernel, block_or_loop: Scope, ann_key: str) -> Rewrite:
    """Remove an annotation. Legal when the loop or block has it."""
    keys = list(dict(block_or_loop.annotations))
    if ann_key not in keys:
        places = [] if isinstance(block_or_loop, Kernel) else [block_or_loop]
        raise ScheduleError(f"it has no annotation {ann_key!r}", *places, alternatives=keys)
    return Rewrite(with_annotation(kernel, block_or_loop, ann_key, None))
