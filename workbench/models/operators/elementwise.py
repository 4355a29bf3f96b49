"""ONNX operators that work on each element alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from workbench.ir.dtypes import DType, boolean
from workbench.models.graph import UnsupportedError, supported_dtype
from workbench.models.site import Results, Site, Value, known, operator
from workbench.ops.tensor import ACTIVATIONS

_SOFTPLUS = "(max({0}, 0.0) + log1p(exp(-abs({0}))))"
_ASINH = "(log(abs({0})) + 0.6931471805599453 if abs({0}) > 1e9 else log1p(abs({0}) + {0} * {0} / (1.0 + sqrt(1.0 + {0} * {0}))))"  # noqa: E501
_NAMED = "Exp Expm1 Log Log1p Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Erf Sigmoid Floor Ceil"

#: Formulas whose result has the type of their inputs. `{alpha}` and the like are attributes.
FORMULAS = {
    **{name: f"{name.lower()}({{0}})" for name in _NAMED.split()},
    "Abs": "abs({0})",
    "Acosh": "log({0} + sqrt({0} - 1.0) * sqrt({0} + 1.0))",
    "Add": "{0} + {1}",
    "And": "{0} and {1}",
    "Asinh": f"-{_ASINH} if {{0}} < 0 else {_ASINH}",
    "Atanh": "0.5 * (log1p({0}) - log1p(-{0}))",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseNot": "~{0}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "Celu": "{alpha} * expm1({0} / {alpha}) if {0} < 0 else {0}",
    "Elu": "{alpha} * expm1({0}) if {0} < 0 else {0}",
    "HardSigmoid": "clip({alpha} * {0} + {beta}, 0.0, 1.0)",
    "HardSwish": "{0} * clip({0} * 0.16666666666666666 + 0.5, 0.0, 1.0)",
    "LeakyRelu": "{alpha} * {0} if {0} < 0 else {0}",
    "Mish": f"{{0}} * tanh({_SOFTPLUS})",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "not {0}",
    "Or": "{0} or {1}",
    "PRelu": "{0} * {1} if {0} < 0 else {0}",
    "Reciprocal": "1.0 / {0}",
    "Relu": ACTIVATIONS["relu"],
    "Round": "rint({0})",
    "Selu": "{gamma} * ({alpha} * expm1({0}) if {0} < 0 else {0})",
    "Shrink": "{0} + {bias} if {0} < -{lambd} else {0} - {bias} if {0} > {lambd} else 0",
    "Sign": "1 if {0} > 0 else {0} if not {0} < 0 else -1",
    "Softplus": _SOFTPLUS,
    "Softsign": "{0} / (1.0 + abs({0}))",
    "Sub": "{0} - {1}",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "ThresholdedRelu": "{0} if {0} > {alpha} else 0.0",
    "Xor": "{0} != {1}",
}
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
TESTS = {
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
}
#: Exported models do much arithmetic on shapes. With these, folding it compiles nothing.
FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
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


def onnx_dtype(code: int, what: str) -> DType:
    try:
        numpy_type = onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise UnsupportedError(f"{what} has the unknown element type {code}.") from None
    return supported_dtype(numpy_type, what)


@operator(*FORMULAS, *TESTS)
def by_formula(site: Site) -> Value:
    formula = FORMULAS.get(site.op) or TESTS[site.op]
    for name, default in DEFAULTS.get(site.op, {}).items():
        formula = formula.replace(f"{{{name}}}", f"({float(site.attribute(name, default))!r})")
    values = [site[0], site[1]] if "{1}" in formula else [site[0]]
    site.same_type(values)
    if site.op == "Sign" and site[0].dtype.kind == "uint":
        formula = "min({0}, 1)"
    dtype = boolean if site.op in TESTS else None
    return site.map(formula, *values, dtype=dtype, fold=FOLDS.get(site.op))


@operator("Div")
def divide(site: Site) -> Value:
    site.same_type(site.given)
    if site[0].dtype.is_float:
        return site.map("{0} / {1}", site[0], site[1], fold=np.divide)
    # ONNX rounds towards zero, and the kernel language rounds down.
    formula = "{0} // {1} + (1 if {0} % {1} != 0 and ({0} < 0) != ({1} < 0) else 0)"
    return site.map(formula, site[0], site[1], fold=lambda a, b: (a - np.fmod(a, b)) // b)


@operator("Mod")
def modulo(site: Site) -> Value:
    site.same_type(site.given)
    if not site.attribute("fmod", 0):
        return site.map("{0} % {1}", site[0], site[1], fold=np.mod)
    formula = "{0} % {1} - ({1} if {0} % {1} != 0 and ({0} < 0) != ({1} < 0) else 0)"
    if site[0].dtype.is_float:
        formula = "-(-{0} % abs({1})) if {0} < 0 else {0} % abs({1})"
    return site.map(formula, site[0], site[1], fold=np.fmod)


@operator("Pow")
def power(site: Site) -> Value:
    base, exponent = site[0], site[1]
    fixed = exponent.node.value
    if fixed is not None and fixed.size == 1 and fixed.item() in (1, 2, 3, 4):
        return site.map(" * ".join(["{0}"] * int(fixed.item())), base, exponent)
    if base.dtype is exponent.dtype and base.dtype.is_float:
        return site.map("pow({0}, {1})", base, exponent)
    return site.map("pow(f64({0}), f64({1}))", base, exponent)


@operator("Sum", "Mean", "Max", "Min")
def variadic(site: Site) -> Value:
    values = site.given
    site.same_type(values)
    formula = {"Max": "max({0}, {1})", "Min": "min({0}, {1})"}.get(site.op, "{0} + {1}")
    result = functools.reduce(lambda a, b: site.map(formula, a, b, fold=FOLDS.get(site.op)), values)
    return site.map(f"{{0}} / {len(values)}", result) if site.op == "Mean" else result


@operator("Gelu")
def gelu(site: Site) -> Value:
    is_exact = site.choice("approximate", "none", "tanh") == "none"
    return site.map(ACTIVATIONS["gelu" if is_exact else "gelu_tanh"], site[0])


@operator("Clip")
def clip(site: Site) -> Value:
    values, formula = [site[0]], "{0}"
    for position, (name, function) in enumerate([("min", "max"), ("max", "min")], 1):
        bound = site.optional(position)
        if bound is None and name in site.attributes:
            bound = known(site[0].dtype(site.attributes[name]))
        if bound is not None:
            formula = f"{function}({formula}, {{{len(values)}}})"
            values.append(bound)
    return site.map(formula, *values)


@operator("IsInf")
def is_infinite(site: Site) -> Value:
    signs = {"detect_positive": "{0} == inf", "detect_negative": "{0} == -inf"}
    tests = [test for name, test in signs.items() if site.attribute(name, 1)]
    return site.map(" or ".join(tests) or "False", site[0], dtype=boolean)


@operator("Where")
def where(site: Site) -> Value:
    site.same_type([site[1], site[2]])
    values = site[0], site[1], site[2]
    return site.map("{1} if {0} else {2}", *values, dtype=site[1].dtype, fold=np.where)


@operator("Cast", "CastLike")
def cast(site: Site) -> Value:
    dtype = onnx_dtype(site.attribute("to"), "Its result") if site.op == "Cast" else site[1].dtype
    if dtype is site[0].dtype:
        return site[0]
    formula = "{0} != 0" if dtype is boolean else "{0}"
    return site.map(formula, site[0], dtype=dtype, fold=lambda array: array)


@operator("Identity")
def identity(site: Site) -> Value:
    return site[0]


@operator("Dropout")
def dropout(site: Site) -> Results:
    if site.setting("training_mode", 2, False) and site.setting("ratio", 1, 0.5):
        raise UnsupportedError("Training mode is not supported; export the model for inference.")
    mask = np.ones((), bool if site.opset >= 10 else site[0].dtype.numpy)
    return site[0], known(np.broadcast_to(mask, site[0].shape))


@operator("If")
def branch(site: Site) -> Results:
    return site.inline(site.attribute("then_branch" if site.array(0).item() else "else_branch"))
