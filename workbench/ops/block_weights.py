"""Products with weights of a few bits, of which each group along the sum has a scale of its own.

The weights are only ever unpacked in registers. On a CPU each group is summed as it is stored, and
its scale and zero point come in once, afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.analysis.dot_products import nibble_products
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import are_equal, fixed, shape_text
from workbench.builder.reductions import reduced
from workbench.builder.tensors import (
    Position,
    Tensor,
    as_tensor,
    binary,
    cast,
    full,
    unary,
    where,
    wide,
)
from workbench.builder.views import reshape
from workbench.errors import ArgumentError
from workbench.ir.dtypes import f32, i8, i32
from workbench.ir.index import Index
from workbench.ops.linear import as_rows, pack_panels
from workbench.ops.quantized import filled, row_loops, trimmed

#: The columns are packed in panels of this many registers.
PANEL_VECTORS = 4


def field(word: Tensor, number: Index, bits: int) -> Tensor:
    """One of the numbers of some bits that an integer holds, counted from its low end."""
    return binary("shr", cast(word, i32), cast(as_tensor(number * bits), i32)) & (1 << bits) - 1


def _term_by_term(
    builder: KernelBuilder, x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor, bits: int
) -> Tensor:
    (columns, groups, size), fields = codes.shape, 8 // bits

    def term(position: Position, rest: Position) -> Tensor:
        (*row, j), (g, k, n) = position, rest
        offset = cast(zero[j, g] if zero.rank else zero, x.dtype)
        weight = cast(field(codes[j, g, k], n, bits), x.dtype) - offset
        return x[*row, g, k * fields + n] * (weight * cast(scale[j, g], x.dtype))

    outer = {**row_loops(x[..., 0]), "j": columns}
    return builder.reduce("T", "add", x.dtype, outer, {"g": groups, "k": size, "n": fields}, term)


def _in_panels(builder: KernelBuilder, x: Tensor, width: int) -> Callable[[Index, Index], Tensor]:
    """Gives the scale or the zero point of a column and a group."""
    if not x.rank:
        return lambda _, __: cast(x, f32)
    columns, groups = shape = fixed(x.shape, "The shape of a constant")
    panels = builder.packed(
        x, (-(-columns // width), groups, width), lambda a: pack_panels(a.reshape(shape).T, width)
    )
    return lambda j, g: cast(panels[j // width, g, j % width], f32)


def _words(codes: Any, shape: tuple[int, ...], width: int) -> Any:
    """Bytes `[column, group, byte]` as words `[panel, group, word, column]`."""
    words = np.ascontiguousarray(codes).reshape(shape).view("<i4")
    return pack_panels(np.moveaxis(words, 0, -1), width)


def _paired(words: Any) -> Any:
    """The eight nibbles of each word, as four bytes that hold the nth and the nth after four."""
    halves = words.view("<u2").reshape(*words.shape, 2).astype(np.uint32)
    halves = (halves | halves << 8) & 0x00FF00FF
    halves = (halves | halves << 4) & 0x0F0F0F0F
    return (halves[..., 0] | halves[..., 1] << 4).astype("<u4")[..., None].view(np.uint8)


def _as_bytes(builder: KernelBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each group rounded to signed bytes, and what a step of those stands for."""
    top = reduced(builder, "Top", "max", abs(x), [x.rank - 1])
    inverse = builder.store("Inverse", where(top == 0, 0.0, 127.0 / top))
    values = builder.store("Q", cast(unary("rint", x * inverse[..., None]), i8))
    return values, builder.store("Step", top / 127.0)


def _group_by_group(
    builder: KernelBuilder,
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    bits: int,
    may_round: bool,
) -> Tensor:
    assert builder.target is not None
    width, fields = builder.target.lanes(f32.bytes) * PANEL_VECTORS, 32 // bits
    columns, groups, size = shape = fixed(codes.shape, "The shape of a constant")
    panels, step = (-(-columns // width), groups, size // 4, width), None
    if may_round:
        x, step = _as_bytes(builder, x)
        w = builder.packed(codes, (*panels, 4), lambda a: _paired(_words(a, shape, width)))
    else:
        w = builder.packed(codes, panels, lambda a: _words(a, shape, width), i32)

    def product(position: Position, rest: Position) -> Tensor:
        (*row, g, j), (k, n) = position, rest
        word, first = w[j // width, g, k, j % width], k * fields + n
        if not may_round:
            return x[*row, g, first] * cast(field(word, n, bits), f32)
        parts = x[*row, g, first], x[*row, g, first + 4], word[n]
        return Tensor((), i32, lambda _: nibble_products(*(each.at(()) for each in parts)))

    def scaled(position: Position, rest: Position) -> Tensor:
        (*row, j), (g,) = position, rest
        factor = scales(j, g) if step is None else step[*row, g] * scales(j, g)
        return (cast(parts[*row, g, j], f32) - zeros(j, g) * sums[*row, g]) * factor

    total = i32 if may_round else f32
    sums = builder.store(
        "Sum", cast(reduced(builder, "S", "add", cast(x, total), [x.rank - 1]), f32)
    )
    rows, across = row_loops(x[..., 0]), {"j": panels[0] * width}
    inner = {"k": size // 4, "n": 4 if may_round else fields}
    scales, zeros = _in_panels(builder, scale, width), _in_panels(builder, zero, width)
    parts = builder.reduce("P", "add", total, {**rows, "g": groups, **across}, inner, product)
    return trimmed(builder.reduce("T", "add", f32, rows | across, {"g": groups}, scaled), columns)


def matmul(
    builder: KernelBuilder,
    a: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    bits: int,
    may_round: bool = False,
) -> Tensor:
    """`a @ w`, where `w[k, j]` is `(code - zero[j, group]) * scale[j, group]`.

    `codes[j, group]` are the bytes of one group of a column, each filled from its low bits. `zero`
    may be a scalar. With `may_round`, each group of `a` may be rounded to bytes first.
    """
    columns, groups, size = fixed(codes.shape, "The shape of quantized weights")
    total, length = wide(a.dtype), size * 8 // bits
    if not a.rank or not are_equal([-(-a.shape[-1] // length)], [groups]):
        raise ArgumentError(
            f"The shape {shape_text(a.shape)} does not fit {groups} groups of {length} weights."
        )
    rows = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    x = as_rows(builder, filled(cast(rows, total), length, full((), 0, total)))
    x = reshape(x, (*x.shape[:-1], groups, length))
    constants = [codes, scale, *([zero] if zero.rank else [])]
    if total is f32 and size % 4 == 0 and all(map(builder.panel_width, constants)):
        result = _group_by_group(builder, x, codes, scale, zero, bits, may_round and bits == 4)
    else:
        result = _term_by_term(builder, x, codes, scale, zero, bits)
    return reshape(result, (*a.shape[:-1], columns))
