"""TVM's ways to overrule its analysis. They are declared so that calling one says why it fails."""

from __future__ import annotations

from workbench.ir.program import Block, Kernel
from workbench.schedule.arguments import Anything
from workbench.schedule.errors import ScheduleError
from workbench.schedule.primitive import Rewrite, primitive

_DERIVED = "What a block reads and writes is derived from its statement, and cannot be declared."


@primitive("change the type of the buffer of {block}")
def unsafe_set_dtype(
    kernel: Kernel, block: Block, buffer_index: Anything, dtype: Anything
) -> Rewrite:
    """Always refused: another type changes the results. Declare the type in the kernel."""
    raise ScheduleError(
        "another type would change the results, which no step may do",
        block,
        hint=f"Declare {block.buffer.name} with that type in the kernel itself. "
        "set_dtype widens a temporary, which changes no value.",
    )


@primitive("hide accesses of {block}")
def unsafe_hide_buffer_access(
    kernel: Kernel, block: Block, buf_type: Anything, buf_index_array: Anything
) -> Rewrite:
    """Always refused: later steps would be judged on less than the block does."""
    raise ScheduleError(
        "later steps would be checked against less than it does, and could go wrong unseen",
        block,
        hint=_DERIVED,
    )


@primitive("declare the accesses of {block}")
def annotate_buffer_access(
    kernel: Kernel,
    block: Block,
    buffer_index: Anything,
    buf_type: Anything,
    gen_new_ranges: Anything,
) -> Rewrite:
    """Always refused: regions are derived, and a declared one could be too small."""
    raise ScheduleError(
        "later steps would believe a region that nothing has proved",
        block,
        hint=f"{_DERIVED} Bound an index with min and max to narrow it.",
    )
