"""ONNX operators that combine elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from workbench.models.graph import Kind
from workbench.models.site import Site, Value, operator
from workbench.ops import statistics
from workbench.ops.draft import Draft
from workbench.ops.tensor import Tensor, apply, axes_of, widened

#: The formula for each element, the combiner, and the formula for the result.
REDUCTIONS = {
    "ReduceL1": ("abs({0})", "sum", None),
    "ReduceL2": ("{0} * {0}", "sum", "sqrt({0})"),
    "ReduceLogSum": (None, "sum", "log({0})"),
    "ReduceMax": (None, "max", None),
    "ReduceMin": (None, "min", None),
    "ReduceProd": (None, "prod", None),
    "ReduceSum": (None, "sum", None),
    "ReduceSumSquare": ("{0} * {0}", "sum", None),
    "GlobalMaxPool": (None, "max", None),
}


def _combined(op: str, draft: Draft, x: Tensor, axes: Sequence[int]) -> Tensor:
    if op in ("ReduceMean", "GlobalAveragePool"):
        return statistics.mean(draft, "T", x, axes)
    if op == "ReduceLogSumExp":
        return statistics.log_sum_exp(draft, x, axes)
    before, combiner, after = REDUCTIONS[op]
    result = statistics.reduced(
        draft, "T", combiner, apply(before, widened(x)) if before else x, axes
    )
    return apply(f"{result.dtype}({after})", result) if after else result


def _shaped(
    x: Value, axes: Sequence[int], keep: bool, reduce: Callable[[Draft, Tensor], Tensor]
) -> tuple[Callable[[Draft, Tensor], Tensor], Sequence[int]]:
    """A reduction over stored axes that keeps them or not, and the layout of its result."""
    if keep:
        return lambda draft, t: statistics.kept_axes(reduce(draft, t), t, axes), x.order
    left = [axis for own, axis in enumerate(x.order) if own not in axes]
    return reduce, [sorted(left).index(axis) for axis in left]


def reduction(site: Site, op: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    own = tuple(sorted(map(x.stored, axes)))
    compute, order = _shaped(x, own, keep, lambda draft, t: _combined(op, draft, t, own))
    return site.heavy([x.node], compute, order, axes=own if keep else None)


@operator(*REDUCTIONS, "ReduceMean", "ReduceLogSumExp", "GlobalAveragePool")
def reduce(site: Site) -> Value:
    x = site[0]
    if site.op.startswith("Global"):
        return reduction(site, site.op, x, range(2, x.rank))
    given = site.setting("axes", 1, [])
    if given == [] and not site.attribute("noop_with_empty_axes", 0):
        given = None
    return reduction(site, site.op, x, axes_of(given, x.rank), site.attribute("keepdims", 1))


@operator("ArgMax", "ArgMin")
def position(site: Site) -> Value:
    x, combiner = site[0], site.op[3:].lower()
    axis, last = x.stored(site.attribute("axis", 0)), site.attribute("select_last_index", 0)
    compute, order = _shaped(
        x,
        [axis],
        site.attribute("keepdims", 1),
        lambda draft, t: statistics.position_of(draft, combiner, t, axis, last),
    )
    return Value(site.add(Kind.HEAVY, [x.node], compute), tuple(order))


@operator("Softmax", "LogSoftmax")
def softmax(site: Site) -> Value:
    x, log = site[0], site.op == "LogSoftmax"
    if site.opset >= 13:
        axes = [x.stored(site.attribute("axis", -1))]
    else:
        first = x.order[x.stored(site.attribute("axis", min(x.rank - 1, 1)))]
        axes = sorted(map(x.stored, range(first, x.rank)))
    return site.heavy([x.node], lambda draft, t: statistics.softmax(draft, t, axes, log), x.order)


@operator("LpNormalization")
def lp_normalization(site: Site) -> Value:
    norm = reduction(
        site, f"ReduceL{site.choice('p', 2, 1)}", site[0], [site.attribute("axis", -1)]
    )
    return site.map("0.0 if {1} == 0 else {0} / {1}", site[0], norm)


@operator("CumSum")
def cumulative_sum(site: Site) -> Value:
    x = site[0]
    axis = x.stored(site.array(1).item())
    is_reversed, is_exclusive = site.attribute("reverse", 0), site.attribute("exclusive", 0)

    def compute(draft: Draft, t: Tensor) -> Tensor:
        return statistics.running_sum(draft, t, axis, is_reversed, is_exclusive)

    return site.heavy([x.node], compute, x.order)
