"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import (
    Length,
    Shape,
    are_equal,
    extent,
    fixed,
    plain,
    product,
    shape_text,
    shown,
)
from workbench.builder.tensors import Position, Tensor, broadcast, broadcast_shape, cast, full, wide
from workbench.builder.views import along, is_affine_reshape, padded, reshape, transpose
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType, bf16, f32
from workbench.ir.index import Index

T = TypeVar("T")


@dataclass(frozen=True)
class SlidingWindow:
    """How a window slides over the spatial axes of an image."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[Length, Length], ...]
    dilations: tuple[int, ...]
    channels_last: bool = True

    def __post_init__(self) -> None:
        if not len(self.size) == len(self.strides) == len(self.pads) == len(self.dilations):
            raise ArgumentError("The window, strides, padding and dilations differ in rank.")
        if min((*self.size, *self.strides, *self.dilations), default=0) < 1:
            raise ArgumentError("The window's sizes, strides and dilations must be at least 1.")

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * d + 1 for n, d in zip(self.size, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        return set(self.size + self.strides) == {1} and set(self.pads) == {(0, 0)}

    @property
    def names(self) -> list[str]:
        rank = len(self.size)
        return list("zyx"[-rank:]) if rank <= 3 else [f"x{axis}" for axis in range(rank)]

    @property
    def taps(self) -> dict[str, Length]:
        rank = len(self.size)
        names = "prq"[-rank:] if rank <= 3 else [f"r{axis}" for axis in range(rank)]
        return dict(zip(names, self.size, strict=True))

    def with_pads(self, pads: Sequence[tuple[Length, Length]]) -> SlidingWindow:
        return replace(self, pads=tuple(pads))

    def join(self, batch: T, space: Sequence[T], *channels: T) -> list[T]:
        return [batch, *space, *channels] if self.channels_last else [batch, *channels, *space]

    def split(self, items: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        """The batch, spatial and channel parts of a shape or a position."""
        rank = len(self.size)
        if len(items) < rank + 2:
            raise ArgumentError(f"A window of rank {rank} needs an input of rank {rank + 2}.")
        if self.channels_last:
            return items[0], items[1 : rank + 1], items[rank + 1 :]
        return items[0], items[-rank:], items[1:-rank]

    def loops(self, x: Tensor, **channels: Length) -> dict[str, Length]:
        """The loops over the result, for an input that is already padded."""
        batch, space, _ = self.split(x.shape)
        if any(extent(n) < span for n, span in zip(space, self.spans, strict=True)):
            raise ArgumentError(
                f"A window that spans {self.spans} does not fit in the padded size "
                f"{shape_text(space)}."
            )
        counts = [(n - w) // s + 1 for n, w, s in zip(space, self.spans, self.strides, strict=True)]
        names = self.join("n", self.names, *channels)
        return dict(zip(names, self.join(batch, counts, *channels.values()), strict=True))

    def under(self, space: Position, taps: Position) -> list[Index]:
        parts = zip(space, self.strides, taps, self.dilations, strict=True)
        return [index * stride + tap * dilation for index, stride, tap, dilation in parts]

    def pad(self, builder: KernelBuilder, x: Tensor, fill: Tensor) -> Tensor:
        self.split(x.shape)
        wider = padded(x, self.join((0, 0), self.pads, (0, 0)), fill)
        return builder.cheap("P", wider, self.join("n", self.names, "c"))


def pack_panels(array: Any, width: int) -> Any:
    """`[..., j]` as `[j // width, ..., j % width]`, with zeros past the end."""
    result = np.zeros((-(-array.shape[-1] // width), *array.shape[:-1], width), array.dtype)
    for panel, start in enumerate(range(0, array.shape[-1], width)):
        part = array[..., start : start + width]
        result[panel, ..., : part.shape[-1]] = part
    return result


def arranged(
    builder: KernelBuilder,
    w: Tensor,
    shape: Shape,
    order: Sequence[int],
    lead: int = 0,
    sums: DType | None = None,
) -> Tensor:
    """`w` reshaped, then transposed. A constant is stored so, in panels of its last axis.

    The first `lead` axes stay outside the panels, which suit a tile of the type `sums`.
    """
    view = transpose(reshape(w, shape), order)
    if not builder.is_constant(w):
        return builder.cheap("B", view)
    sizes = fixed(shape, "The shape of a constant")
    width = builder.panel_width(w, sums)
    if width is None:
        return builder.packed(w, view.shape, lambda array: array.reshape(sizes).transpose(order))
    count = -(-view.shape[-1] // width)
    panels = builder.packed(
        w,
        (*view.shape[:lead], count, *view.shape[lead:-1], width),
        lambda a: np.moveaxis(pack_panels(a.reshape(sizes).transpose(order), width), 0, lead),
    )
    return Tensor(
        view.shape,
        w.dtype,
        lambda p: panels.at([*p[:lead], p[-1] // width, *p[lead:-1], p[-1] % width]),
    )


def _in_pairs(builder: KernelBuilder, w: Tensor) -> Tensor | None:
    """A constant bf16 matrix in panels that keep each two rows together, for a dot product."""
    has_dot = builder.target and "avx512bf16" in builder.target.processor.features
    width = builder.panel_width(w, f32) if has_dot and (w.dtype, w.rank) == (bf16, 2) else None
    if width is None:
        return None
    depth, columns = fixed(w.shape, "The shape of a constant")
    if depth % 2 or columns % width:
        return None
    panels = builder.packed(
        w,
        (columns // width, depth // 2, width, 2),
        lambda array: array.reshape(depth // 2, 2, -1, width).transpose(2, 0, 3, 1),
    )
    return Tensor(
        w.shape, bf16, lambda p: panels.at([p[1] // width, p[0] // 2, p[1] % width, p[0] % 2])
    )


def _product(builder: KernelBuilder, a: Tensor, b: Tensor, total: DType) -> Tensor:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    a = cast(broadcast(a, batch + a.shape[-2:]), total)
    b = cast(broadcast(b, batch + b.shape[-2:]), total)
    names = ["b"] if len(batch) == 1 else [f"b{axis}" for axis in range(len(batch))]
    return builder.reduce(
        "T",
        "add",
        total,
        {**dict(zip(names, batch, strict=True)), "i": a.shape[-2], "j": b.shape[-1]},
        {"k": a.shape[-1]},
        lambda p, k: a[*p[:-1], *k] * b[*p[:-2], *k, p[-1]],
    )


def as_rows(builder: KernelBuilder, x: Tensor) -> Tensor:
    """Where one matrix serves every row, the batch is only more rows, as far as they can merge."""
    shapes = ((*x.shape[:n], product(x.shape[n:-1]), x.shape[-1]) for n in range(x.rank))
    return builder.cheap("A", reshape(x, next(s for s in shapes if is_affine_reshape(x.shape, s))))


def matmul(builder: KernelBuilder, a: Tensor, b: Tensor, total: DType | None = None) -> Tensor:
    """`a @ b` as numpy means it, in the type `total`, which is wide enough by default."""
    total = total or wide(a.dtype)
    if not a.rank or not b.rank or not are_equal(a.shape[-1:], [b.shape[-min(b.rank, 2)]]):
        shapes = f"{shape_text(a.shape)} and {shape_text(b.shape)}"
        raise ArgumentError(f"Matrices of shapes {shapes} cannot be multiplied.")
    depth = a.shape[-1]
    if b.rank <= 2:
        matrix, rows = (depth, product(b.shape[1:])), as_rows(builder, a)
        paired = _in_pairs(builder, b) if (a.dtype, total) == (bf16, f32) else None
        weights = arranged(builder, b, matrix, (0, 1)) if paired is None else paired
        result = _product(builder, rows, weights, total)
        return reshape(result, a.shape[:-1] + b.shape[1:])
    rows = builder.cheap("A", reshape(a, (1, depth)) if a.rank == 1 else a)
    result = _product(builder, rows, builder.cheap("B", b), total)
    return reshape(result, result.shape[:-2] + b.shape[-1:]) if a.rank == 1 else result


def convolution(
    builder: KernelBuilder,
    x: Tensor,
    w: Tensor,
    window: SlidingWindow,
    groups: int = 1,
    total: DType | None = None,
) -> Tensor:
    """Cross-correlation with weights `w[output channel, input channel of its group, *taps]`."""
    total = total or wide(x.dtype)
    batch, space, (channels, *extra) = window.split(x.shape)
    if extra or w.shape[2:] != window.size or groups < 1:
        raise ArgumentError(f"Weights of shape {w.shape} do not fit an input of rank {x.rank}.")
    filters, depth = fixed(w.shape[:2], "The channels of a convolution's weights")
    if not are_equal([depth * groups], [channels]) or filters % groups:
        raise ArgumentError(
            f"Weights of shape {w.shape} in {groups} group(s) do not fit "
            f"{shown(channels)} channels."
        )
    taps = range(2, w.rank)
    if builder.target and window.is_pointwise and groups == 1 and window.channels_last:
        rows = as_rows(builder, x)
        result = _product(builder, rows, arranged(builder, w, (filters, depth), (1, 0)), total)
        return reshape(result, (batch, *space, filters))

    source = cast(window.pad(builder, x, full((), 0, x.dtype)), total)
    inner = {**window.taps, "c": depth} if window.channels_last else {"c": depth, **window.taps}
    if groups == 1:
        outer = window.loops(source, o=filters)
        w = arranged(builder, w, w.shape, (*taps, 1, 0))
    elif groups == channels == filters:
        outer, inner = window.loops(source, c=channels), window.taps
        shape, order = (channels, *window.size), (*range(1, w.rank - 1), 0)
        if builder.is_constant(w):
            w = builder.packed(w, (*window.size, channels), lambda a: np.moveaxis(a[:, 0], 0, -1))
        else:
            w = builder.cheap("B", transpose(reshape(w, shape), order))
    else:
        outer = window.loops(source, g=groups, o=filters // groups)
        shape = (groups, filters // groups, *w.shape[1:])
        w = arranged(builder, w, shape, (0, *(axis + 1 for axis in taps), 2, 1), lead=1)
    weights = cast(w, total)

    def term(position: Position, rest: Position) -> Tensor:
        n, place, (*group, own) = window.split(position)
        named = dict(zip(inner, rest, strict=True))
        tap = [named[name] for name in window.taps]
        if "c" in named:
            channel = group[0] * depth + named["c"] if group else named["c"]
            weight = weights[*group, *tap, named["c"], own]
        else:
            channel, weight = own, weights[*tap, own]
        return source[*window.join(n, window.under(place, tap), channel)] * weight

    result = builder.reduce("T", "add", total, outer, inner, term)
    return reshape(result, window.join(batch, window.split(result.shape)[1], filters))


def flipped_weights(w: Tensor, groups: int) -> Tensor:
    """The weights `[input, output of its group, *taps]` of a transposed convolution, as those of
    the plain convolution that it equals."""
    if groups < 1 or w.rank < 3 or plain(w.shape[0] % groups):
        raise ArgumentError(f"Weights of shape {w.shape} do not divide into {groups} group(s).")
    channels, filters, *size = w.shape
    w = along(w, range(2, w.rank), slice(None, None, -1))
    w = reshape(w, (groups, channels // groups, filters, *size))
    w = transpose(w, (0, 2, 1, *range(3, w.rank)))
    return reshape(w, (groups * filters, channels // groups, *size))


def spread_out(x: Tensor, window: SlidingWindow) -> tuple[Tensor, SlidingWindow]:
    """The input and window of the plain convolution that a transposed one equals."""
    window.split(x.shape)
    pads = [(n - 1 - a, n - 1 - b) for n, (a, b) in zip(window.spans, window.pads, strict=True)]
    spacing = window.join(1, window.strides, 1)
    x = padded(x, window.join((0, 0), pads, (0, 0)), full((), 0, x.dtype), spacing)
    return x, replace(window, strides=(1,) * len(pads), pads=((0, 0),) * len(pads))
