"""Strided vector loads that together cover a square, fetched as rows and turned in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from workbench.backends.llvm.builder import Builder, LlvmValue
from workbench.backends.llvm.values import ValueEmitter, padded_width
from workbench.ir.dtypes import DType, boolean, i16, i32
from workbench.ir.expr import TRUE, Buffer, guarded_loads
from workbench.ir.index import Index, Var
from workbench.lower.nodes import Store

#: The elements of a row that are fetched at once: a 128-bit lane of 32-bit elements.
RUN = 4


def _columns(code: Builder, rows: Sequence[LlvmValue]) -> list[LlvmValue]:
    """The four columns of some rows of four, with shuffles that stay inside 128-bit lanes."""
    width = len(rows)
    groups = []
    for first in range(RUN):
        parts = list(rows[first::RUN])
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [code.shuffle(a, b, range(2 * a.width)) for a, b in pairs]
        groups.append(parts[0])

    def mix(first: LlvmValue, second: LlvmValue, pattern: Sequence[int]) -> LlvmValue:
        picks = [
            base + n % RUN + width * (n // RUN) for base in range(0, width, RUN) for n in pattern
        ]
        return code.shuffle(first, second, picks)

    low = [mix(groups[n], groups[n + 1], (0, 4, 1, 5)) for n in (0, 2)]
    high = [mix(groups[n], groups[n + 1], (2, 6, 3, 7)) for n in (0, 2)]
    return [mix(a, b, pattern) for a, b in (low, high) for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _parts(code: Builder, word: LlvmValue, dtype: DType) -> list[LlvmValue]:
    """The narrow elements in each lane of a vector of 32-bit words."""
    shifted = (code.with_constant("lshr", word, bits) for bits in range(0, 32, dtype.bits))
    parts = [code.convert("trunc", each, i16 if dtype.is_half else dtype) for each in shifted]
    return [code.viewed(part, dtype) for part in parts] if dtype.is_half else parts


def _fetched(
    values: ValueEmitter, buffer: Buffer, starts: Sequence[Index], count: int
) -> list[LlvmValue]:
    """The columns of `count` elements from each start. Narrow ones travel a word at a time."""
    code, rows = values.code, [values.read_run(buffer, start, count) for start in starts]
    if _in_word(buffer.dtype) == 1:
        return _columns(code, rows)
    rows = [code.viewed(row, i32) for row in rows]
    words = _columns(code, rows) if rows[0].width == RUN else [code.gathered(rows, len(rows))]
    return [part for word in words for part in _parts(code, word, buffer.dtype)]


def _in_word(dtype: DType) -> int:
    return max(i32.bytes // dtype.bytes, 1)


def preload_transposed(values: ValueEmitter, stores: Sequence[Store]) -> None:
    """Before a run of stores, load what they would gather from neighbouring columns."""
    written = {store.buffer for store in stores}
    wanted: dict[tuple[Buffer, Index, Var], set[int]] = defaultdict(set)
    for store in stores:
        lane = store.lane
        if lane is None or store.guards or store.condition != TRUE:
            continue
        if lane.extent < RUN or lane.extent != padded_width(lane.extent):
            continue
        for load, when in guarded_loads(store.value):
            buffer, (index,) = load.buffer, load.indices
            if when == TRUE and buffer not in written and buffer.dtype is not boolean:
                if index.is_affine and abs(index.stride(lane) or 0) >= RUN:
                    wanted[buffer, Index(index.terms), lane].add(index.constant)
    for (buffer, base, lane), offsets in wanted.items():
        narrow = _in_word(buffer.dtype)
        for count in (RUN * narrow, narrow) if narrow > 1 else (RUN,):
            for first in sorted(offsets):
                if offsets.issuperset(range(first, first + count)):
                    offsets.difference_update(range(first, first + count))
                    start = base + first
                    starts = [start.substitute({lane: Index.of(n)}) for n in range(lane.extent)]
                    for n, column in enumerate(_fetched(values, buffer, starts, count)):
                        values.loaded.setdefault(buffer, {})[start + n, lane] = column
