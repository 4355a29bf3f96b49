"""Whether a schedule chosen at some sizes would need too much memory at greater ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from workbench.builder.lengths import product
from workbench.ir.index import Index, Size
from workbench.ir.program import Kernel
from workbench.ir.sizes import sizes_in
from workbench.lower.storage import plan_storage

#: Sizes are tried this many times as great. Scratch may then be so many times the kernel's own.
_GROWTH, _MOST = 1 << 12, 1 << 7


def _scratch(kernel: Kernel) -> list[Index]:
    return [each.room for each in plan_storage(kernel).allocations if each.room]


def outgrows(scheduled: Kernel, plain: Kernel, typical: Mapping[str, int]) -> bool:
    """Whether its temporaries grow faster than the arguments, and than those of the plain loops.

    That is so if one is kept for every step in time, which costs little while the steps are few.
    """
    sizes = sizes_in(plain)
    trials = [
        {x: max(typical[x.name], 1) * (_GROWTH if x in grown else 1) for x in sizes}
        for grown in (sizes, *([each] for each in sizes))
    ]

    def is_more(amounts: list[Index], others: list[Index]) -> bool:
        return any(_total(amounts, at) > _MOST * _total(others, at) for at in trials)

    arguments = [Index.of(product([*x.lengths, x.dtype.bytes])) for x in plain.params]
    needed = _scratch(scheduled)
    return is_more(needed, arguments) and is_more(needed, [*arguments, *_scratch(plain)])


def _total(amounts: Iterable[Index], sizes: Mapping[Size, int]) -> int:
    return sum(max(each.evaluate(sizes), 0) for each in amounts)
