"""ONNX operators that work on each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add, and_, eq, ge, gt, invert, le, lt, mod, mul, ne, neg, or_, sub, xor
from typing import Any

import numpy as np
import onnx

from workbench.builder.tensors import (
    Tensor,
    binary,
    cast,
    exp,
    full,
    log,
    maximum,
    minimum,
    sqrt,
    unary,
    where,
)
from workbench.ir.dtypes import DType, boolean, f32, f64
from workbench.models.graph import UnsupportedError, supported_dtype
from workbench.models.onnx_call import OnnxCall, OnnxTensor, Results, known, operator
from workbench.models.operators.shapes import expanded
from workbench.ops.activations import ACTIVATIONS

Formula = Callable[..., Tensor]
expm1, log1p = partial(unary, "expm1"), partial(unary, "log1p")
_NAMED = "Exp Expm1 Log Log1p Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Erf Sigmoid Floor Ceil"


def _softplus(x: Tensor) -> Tensor:
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


def _asinh(x: Tensor) -> Tensor:
    near = log1p(abs(x) + x * x / (1.0 + sqrt(1.0 + x * x)))
    magnitude = where(abs(x) > 1e9, log(abs(x)) + math.log(2), near)
    return where(x < 0, -magnitude, magnitude)


def _acosh(x: Tensor) -> Tensor:
    return where(x > 1e9, log(x) + math.log(2), log(x + sqrt(x - 1.0) * sqrt(x + 1.0)))


def _sign(x: Tensor) -> Tensor:
    return minimum(x, 1) if x.dtype.kind == "uint" else where(x > 0, 1, where(~(x < 0), x, -1))


def _shrink(x: Tensor, bias: float, lambd: float) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


#: Functions of one input, and of the attributes that `DEFAULTS` lists.
UNARY: dict[str, Formula] = {
    **{name: partial(unary, name.lower()) for name in _NAMED.split()},
    "Abs": abs,
    "Acosh": _acosh,
    "Asinh": _asinh,
    "Atanh": lambda x: 0.5 * (log1p(x) - log1p(-x)),
    "BitwiseNot": invert,
    "Celu": lambda x, alpha: where(x < 0, alpha * expm1(x / alpha), x),
    "Elu": lambda x, alpha: where(x < 0, alpha * expm1(x), x),
    "HardSigmoid": lambda x, alpha, beta: minimum(maximum(alpha * x + beta, 0.0), 1.0),
    "HardSwish": lambda x: x * minimum(maximum(x * (1 / 6) + 0.5, 0.0), 1.0),
    "IsNaN": lambda x: x != x,
    "LeakyRelu": lambda x, alpha: where(x < 0, alpha * x, x),
    "Mish": lambda x: x * unary("tanh", _softplus(x)),
    "Neg": neg,
    "Not": invert,
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": ACTIVATIONS["relu"],
    "Round": partial(unary, "rint"),
    "Selu": lambda x, alpha, gamma: gamma * where(x < 0, alpha * expm1(x), x),
    "Shrink": _shrink,
    "Sign": _sign,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1.0 + abs(x)),
    "Swish": lambda x, alpha: x * unary("sigmoid", alpha * x),
    "ThresholdedRelu": lambda x, alpha: where(x > alpha, x, 0.0),
}
BINARY: dict[str, Formula] = {
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "And": and_,
    "Or": or_,
    "Xor": ne,
    "BitwiseAnd": and_,
    "BitwiseOr": or_,
    "BitwiseXor": xor,
}
COMPARISONS = {"Equal": eq, "Greater": gt, "GreaterOrEqual": ge, "Less": lt, "LessOrEqual": le}
DEFAULTS = {
    "Celu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    "Shrink": {"bias": 0.0, "lambd": 0.5},
    "Swish": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}
#: Exported models do much arithmetic on shapes. With these, folding it compiles nothing.
FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def onnx_dtype(code: int, what: str, may_widen: bool = False) -> DType:
    try:
        numpy_type = onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise UnsupportedError(f"{what} has the unknown element type {code}.") from None
    return supported_dtype(numpy_type, what, may_widen)


@operator(*UNARY)
def of_one(call: OnnxCall) -> OnnxTensor:
    settings = {x[0]: float(call.attribute(*x)) for x in DEFAULTS.get(call.op, {}).items()}
    formula, dtype = partial(UNARY[call.op], **settings), boolean if call.op == "IsNaN" else None
    return call.map(formula, call[0], dtype=dtype, fold=FOLDS.get(call.op))


@operator(*BINARY, *COMPARISONS)
def of_two(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    formula = BINARY.get(call.op) or COMPARISONS[call.op]
    dtype = boolean if call.op in COMPARISONS else None
    return call.map(formula, call[0], call[1], dtype=dtype, fold=FOLDS.get(call.op))


def _rounds_down(x: Tensor, y: Tensor) -> Tensor:
    """Whether `x // y` lies below the quotient of ONNX, which rounds towards zero."""
    return (x % y != 0) & ((x < 0) != (y < 0))


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.dtype.is_float else x // y + where(_rounds_down(x, y), 1, 0)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_float:
        return where(x < 0, -(-x % abs(y)), x % abs(y))
    return x % y - where(_rounds_down(x, y), y, 0)


@operator("Div")
def divide(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    fold: Any = np.divide if call[0].dtype.is_float else lambda a, b: (a - np.fmod(a, b)) // b
    return call.map(_quotient, call[0], call[1], fold=fold)


@operator("Mod")
def modulo(call: OnnxCall) -> OnnxTensor:
    call.same_type(call.given)
    if call.attribute("fmod", 0):
        return call.map(_remainder, call[0], call[1], fold=np.fmod)
    return call.map(mod, call[0], call[1], fold=np.mod)


@operator("Pow")
def power(call: OnnxCall) -> OnnxTensor:
    base, exponent = call[0], call[1]
    fixed = exponent.node.value
    if fixed is not None and fixed.size == 1 and (count := fixed.item()) in (1, 2, 3, 4):
        return call.map(lambda x, _: reduce(mul, [x] * int(count)), base, exponent)
    if base.dtype is exponent.dtype and base.dtype.is_float:
        return call.map(pow, base, exponent)
    return call.map(lambda x, y: cast(x, f64) ** cast(y, f64), base, exponent)


@operator("Sum", "Mean", "Max", "Min")
def variadic(call: OnnxCall) -> OnnxTensor:
    values = call.given
    call.same_type(values)
    formula = partial(binary, {"Max": "max", "Min": "min"}.get(call.op, "add"))
    result = reduce(lambda a, b: call.map(formula, a, b, fold=FOLDS.get(call.op)), values)
    return call.map(lambda x: x / len(values), result) if call.op == "Mean" else result


@operator("Gelu")
def gelu(call: OnnxCall) -> OnnxTensor:
    is_exact = call.choice("approximate", "none", "tanh") == "none"
    return call.map(ACTIVATIONS["gelu" if is_exact else "gelu_tanh"], call[0])


@operator("Clip")
def clip(call: OnnxCall) -> OnnxTensor:
    bounds, dtype = {}, call[0].dtype
    # A bound that is left out is the greatest finite number: before opset 11, that of f32.
    finite = dtype if call.opset >= 11 or dtype is not f64 else f32
    for position, (name, op, sign) in enumerate([("min", "max", -1), ("max", "min", 1)], 1):
        if bound := call.optional(position):
            bounds[op] = bound
        elif dtype.is_float:
            bounds[op] = known(dtype(call.attribute(name, sign * np.finfo(finite.numpy).max)))

    def formula(x: Tensor, *limits: Tensor) -> Tensor:
        for op, limit in zip(bounds, limits, strict=True):
            x = binary(op, x, limit)
        return x

    return call.map(formula, call[0], *bounds.values())


@operator("IsInf")
def is_infinite(call: OnnxCall) -> OnnxTensor:
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    wanted = [value for name, value in signs.items() if call.attribute(name, 1)]
    never = full((), False, boolean)
    return call.map(lambda x: reduce(or_, [x == n for n in wanted], never), call[0], dtype=boolean)


@operator("Where")
def choose(call: OnnxCall) -> OnnxTensor:
    call.same_type([call[1], call[2]])
    return call.map(where, call[0], call[1], call[2], dtype=call[1].dtype, fold=np.where)


@operator("Cast", "CastLike")
def convert(call: OnnxCall) -> OnnxTensor:
    dtype = onnx_dtype(call.attribute("to"), "Its result") if call.op == "Cast" else call[1].dtype
    if call.op == "CastLike" and (name := call[1].node.narrow):
        raise UnsupportedError(f"Its result has the type {name}, which only QuantizeLinear gives.")
    if dtype is call[0].dtype and not call[0].node.narrow:
        return call[0]
    return call.map(lambda x: x, call[0], dtype=dtype, fold=lambda array: array)


@operator("Identity")
def identity(call: OnnxCall) -> OnnxTensor:
    return call[0]


@operator("Dropout")
def dropout(call: OnnxCall) -> Results:
    if call.setting("training_mode", 2, False) and call.setting("ratio", 1, 0.5):
        raise UnsupportedError("Training mode is not supported; export the model for inference.")
    mask = np.ones((), bool if call.opset >= 10 else call[0].dtype.numpy)
    return call[0], expanded(call, known(mask), call[0].shape)


@operator("If")
def branch(call: OnnxCall) -> Results:
    return call.inline(call.attribute("then_branch" if call.array(0).item() else "else_branch"))
