"""Attention, and the rotary embedding of positions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workbench.builder import movement, views
from workbench.builder.kernels import KernelBuilder
from workbench.builder.lengths import Length, Shape, are_equal, fixed, shape_text, total
from workbench.builder.tensors import Tensor, broadcast, cast, full, unary, where, widened
from workbench.ir.dtypes import boolean, f64, i64
from workbench.ir.expr import index_value
from workbench.ir.index import Index
from workbench.models.graph import ModelError
from workbench.models.onnx_call import OPERATORS, OnnxCall, OnnxTensor, operator
from workbench.ops import softmax_products

#: ONNX's number for f64. Narrower softmaxes are all taken in f32.
_DOUBLE = 11


def _head_shape(name: str, shape: Shape, heads: int | None) -> Shape:
    """`[batch, heads, length, width]`, for an input of three or four axes."""
    if len(shape) == 4:
        return shape
    if len(shape) != 3:
        raise ModelError(f"Its {name} must have 3 or 4 axes, not the shape {shape_text(shape)}.")
    (hidden,) = fixed(shape[2:], f"The last axis of its {name}")
    if not heads or heads < 0 or hidden % heads:
        raise ModelError(
            f"Its {name} has 3 axes, so it needs a count of heads that divides {hidden}, "
            f"not {heads}."
        )
    return shape[0], heads, shape[1], hidden // heads


def _by_head(x: Tensor, shape: Shape) -> Tensor:
    batch, heads, length, width = shape
    if x.rank == 4:
        return x
    return views.transpose(views.reshape(x, [batch, length, heads, width]), [0, 2, 1, 3])


def _with_past(call: OnnxCall, past: OnnxTensor | None, x: OnnxTensor, shape: Shape) -> OnnxTensor:
    """Keys or values by head, after those of earlier calls."""
    if x.rank == 3:
        batch, heads, length, width = shape
        x = OnnxTensor(call.reshaped(call.plain(x), [batch, length, heads, width]), (0, 2, 1, 3))
    if past is None:
        return x
    if past.rank != 4:
        raise ModelError(f"Its past must have 4 axes, not the shape {shape_text(past.shape)}.")
    parts = [OnnxTensor(call.plain(each), (0, 1, 2, 3)) for each in (past, x)]
    joined = OPERATORS["Concat"](replace(call, op="Concat", inputs=parts, attributes={"axis": 2}))
    assert isinstance(joined, OnnxTensor)
    return joined


def _place(shape: Shape, axis: int) -> Tensor:
    return Tensor(shape, i64, lambda position: index_value(position[axis]))


@dataclass(frozen=True)
class _Scoring:
    """How an `Attention` node comes by its scores."""

    query_shape: Shape
    scale: float
    cap: float
    is_double: bool
    #: How far before and after its own place a query sees, where that has a limit.
    left: int | None
    right: int | None
    #: How many keys precede the first query's own.
    past: Length
    #: Whether a mask's last axis may have length 1, to serve all keys.
    broadcasts: bool

    def stages(
        self, builder: KernelBuilder, q: Tensor, k: Tensor, mask: Tensor | None, used: Tensor | None
    ) -> list[Tensor]:
        """The scores as they are multiplied, capped and masked. `used` counts each batch's keys."""
        q, k = builder.cheap("Q", _by_head(q, self.query_shape)), builder.cheap("Keys", k)
        raw = softmax_products.scores_of(builder, q, k, self.scale)
        scores = capped = unary("tanh", raw * (1 / self.cap)) * self.cap if self.cap > 0 else raw
        if mask is not None:
            scores = softmax_products.masked(scores, self._fitted(mask, scores.shape))
        query, key = _place(scores.shape, 2), _place(scores.shape, 3)
        if used is None:
            query += Index.of(self.past)
        else:
            used = views.reshape(used, [scores.shape[0], 1, 1, 1])
            scores = where(key < used, scores, -math.inf)
            query += used - Index.of(scores.shape[2])
        if self.left is not None:
            scores = where(query - self.left <= key, scores, -math.inf)
        if self.right is not None:
            scores = where(key <= query + self.right, scores, -math.inf)
        return [raw, capped, cast(scores, f64) if self.is_double else scores]

    def _fitted(self, mask: Tensor, shape: Shape) -> Tensor:
        """A mask that stops short hides the keys beyond it."""
        own, keys = mask.shape[-1] if mask.rank else 1, shape[-1]
        is_short = isinstance(own, int) and isinstance(keys, int) and own < keys
        if is_short and mask.rank and not (own == 1 and self.broadcasts):
            hidden = full((), False if mask.dtype is boolean else -math.inf, mask.dtype)
            pads = [(0, 0)] * (mask.rank - 1) + [(0, total([keys, -own]))]
            mask = views.padded(mask, pads, hidden)
        return broadcast(mask, shape)


def _window(call: OnnxCall, name: str) -> int | None:
    if (size := call.attribute(name, -1)) < -1:
        raise ModelError(f"Its {name} must be -1 or more, not {size}.")
    return None if size < 0 else int(size)


def _require_fit(q: Shape, k: Shape, v: Shape) -> None:
    heads, shared = fixed([q[1], k[1]], "The counts of heads")
    is_grouped = heads == shared or (shared > 0 and heads % shared == 0)
    if not (is_grouped and are_equal([q[0], q[3], *k[:3]], [k[0], k[3], *v[:3]])):
        shapes = ", ".join(map(shape_text, (q, k, v)))
        raise ModelError(f"By head, its queries, keys and values do not fit together: {shapes}.")


@operator("Attention")
def attention(call: OnnxCall) -> list[OnnxTensor]:
    mask, past_keys, past_values, used = map(call.optional, range(3, 7))
    if (past_keys is None) != (past_values is None) or (past_keys and used):
        raise ModelError("It takes both past_key and past_value, or else nonpad_kv_seqlen.")
    call.same_type([call[0], call[1]])
    counts = [call.attribute(f"{each}_num_heads", None) for each in ("q", "kv", "kv")]
    shapes = [_head_shape(name, call[n].shape, counts[n]) for n, name in enumerate(("Q", "K", "V"))]
    _require_fit(*shapes)
    keys = _with_past(call, past_keys, call[1], shapes[1])
    values = _with_past(call, past_values, call[2], shapes[2])
    _require_fit(shapes[0], keys.shape, values.shape)
    if (scale := call.attribute("scale", None)) is None:
        scale = max(fixed(shapes[0][3:], "The width of a head")[0], 1) ** -0.5
    scoring = _Scoring(
        shapes[0],
        scale,
        call.attribute("softcap", 0.0),
        call.attribute("softmax_precision", None) == _DOUBLE,
        _window(call, "left_window_size"),
        0 if call.attribute("is_causal", 0) else _window(call, "right_window_size"),
        0 if past_keys is None else past_keys.shape[2],
        call.opset < 24,
    )

    def from_scores(
        finish: Callable[[KernelBuilder, Sequence[Tensor], Tensor], Tensor],
    ) -> OnnxTensor:
        def compute(builder: KernelBuilder, q: Tensor, *rest: Tensor) -> Tensor:
            k, v = (
                views.transpose(x, [each.order.index(axis) for axis in range(4)])
                for x, each in zip(rest, (keys, values), strict=False)
            )
            further = iter(rest[2:])
            given = [None if each is None else next(further) for each in (mask, used)]
            return finish(builder, scoring.stages(builder, q, k, *given), v)

        further = [call.plain(each) for each in (mask, used) if each is not None]
        return call.heavy([call.plain(call[0]), keys.node, values.node, *further], compute)

    def mixed(builder: KernelBuilder, stages: Sequence[Tensor], v: Tensor) -> Tensor:
        y = softmax_products.attended(builder, stages[-1], builder.cheap("Values", v))
        if call[0].rank == 4:
            return y
        batch, heads, length, width = y.shape
        joined = fixed([heads], "Heads")[0] * fixed([width], "The width of a head")[0]
        return views.reshape(views.transpose(y, [0, 2, 1, 3]), [batch, length, joined])

    def shown(builder: KernelBuilder, stages: Sequence[Tensor], _: Tensor) -> Tensor:
        if (mode := call.choice("qk_matmul_output_mode", 0, 1, 2, 3)) < 3:
            return stages[mode]  # type: ignore[no-any-return]
        return softmax_products.normalised(*softmax_products.weights_of(builder, stages[-1]))

    wants_scores = any(call.wanted[3:])
    return [from_scores(mixed), keys, values, *([from_scores(shown)] if wants_scores else [])]


@operator("RotaryEmbedding")
def rotary_embedding(call: OnnxCall) -> OnnxTensor:
    call.same_type([call[0], call[1], call[2]])
    shape = _head_shape("input", call[0].shape, call.attribute("num_heads", None))
    (width,) = fixed(shape[3:], "The width of a head")
    turned = call.attribute("rotary_embedding_dim", 0) or width
    if turned % 2 or not 0 <= turned <= width:
        raise ModelError(f"It turns an even count of a head's {width} elements, not {turned}.")
    half, has_positions = turned // 2, call.optional(3) is not None
    for table in call[1], call[2]:
        if table.rank != 3 - has_positions or table.shape[-1] != half:
            raise ModelError(
                f"Its caches must have {3 - has_positions} axes, the last of length {half}, "
                f"not the shape {shape_text(table.shape)}."
            )
    firsts, seconds = slice(0, half), slice(half, turned)
    if call.attribute("interleaved", 0):
        firsts, seconds = slice(0, turned, 2), slice(1, turned, 2)

    def compute(builder: KernelBuilder, x: Tensor, *tables: Tensor) -> Tensor:
        if has_positions:
            tables = tuple(movement.taken(builder, each, tables[2], 0) for each in tables[:2])
        cos, sin = (broadcast(widened(each)[:, None], (*shape[:3], half)) for each in tables)
        result = builder.temporary("Turned", x.shape, x.dtype)
        source, into = _by_head(x, shape), _by_head(result, shape)
        first, second = widened(source[..., firsts]), widened(source[..., seconds])
        builder.fill(into[..., firsts], cos * first - sin * second)
        builder.fill(into[..., seconds], sin * first + cos * second)
        builder.fill(into[..., turned:], source[..., turned:])
        return result

    return call.heavy([call.plain(call[n]) for n in range(3 + has_positions)], compute)
