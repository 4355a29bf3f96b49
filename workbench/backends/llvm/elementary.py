"""Elementary functions in LLVM.

They are written out, so that they run in vector lanes, and scalars get the same results. Each is
within 8 units in the last place, and keeps NaN and the infinities; the `f32` exp gives 0 for
results below 2e-38. The coefficients are near-minimax fits of the relative error, or else Taylor's.
The commonest have `f32` forms here, and the others take those of `f64`. What has neither calls the
C library, one lane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from workbench.backends.llvm import elementary_f64
from workbench.backends.llvm.builder import Builder, LlvmValue
from workbench.backends.llvm.formulas import Term, from_library
from workbench.ir.dtypes import boolean, f32, f64, i32

#: exp(r), for |r| <= ln(2) / 2.
_EXP = (1.0, 0.9999997, 0.49999148, 0.16667639, 0.041898232, 0.008290259)
#: (log(1 + f) - f) / f**2, for 1 + f from sqrt(1/2) to sqrt(2).
_LOG = (
    -0.49999997,
    0.33333325,
    -0.2500078,
    0.20001644,
    -0.16627042,
    0.14195925,
    -0.13114354,
    0.1277921,
    -0.077795856,
)
#: f(x) / x as a ratio of two polynomials in x**2, and the |x| from which f rounds to 1.
_TANH = (
    (1.0, 0.13381022, 0.003495585, 2.0609032e-05, 1.3354596e-08),
    (1.0, 0.4671434, 0.02587697, 0.00032856295, 7.7765304e-07),
    9.0,
)
_ERF = (
    (1.1283791, 0.18966757, 0.052668184, 0.003738379, 0.00028506317, 2.0664702e-06),
    (1.0, 0.5014213, 0.11381927, 0.014914343, 0.0011573846, 3.8270042e-05),
    3.9,
)
#: ln(2) in two parts. The first is so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
#: pi / 2 in such parts, which serve up to that angle.
_QUARTER_TURN, _LARGEST_ANGLE = (26353589 / 2**24, 1.5893254773528196e-08), 2.0**27


def _exp(x: Term) -> Term:
    x = x.clamped(-87.6, 89.0)
    # Adding 1.5 * 2**23 rounds to a whole n, and leaves the exponent of 2**(n - 1) in the low bits.
    shift = 1.5 * 2**23 + 126
    shifted = x.times_plus(1 / math.log(2), shift)
    whole = shifted - shift
    rest = whole.times_plus(-_LN2_LOW, whole.times_plus(-_LN2_HIGH, x))
    # In pairs of terms, since one long chain of multiply-adds would keep the core waiting.
    *pairs, doubled = (rest.times_plus(2 * _EXP[n + 1], 2 * _EXP[n]) for n in (0, 2, 4))
    square = rest * rest
    for pair in reversed(pairs):
        doubled = doubled.times_plus(square, pair)
    return doubled * shifted.to("bitcast", i32).op("shl", 23).to("bitcast", f32)


def _wave(name: str, x: Term) -> Term:
    bits, wide = elementary_f64.reduced(x.to("fpext", f64), _QUARTER_TURN, int(name == "cos"))
    quarters, rest = bits.to("trunc", i32), wide.to("fptrunc", f32)
    square = rest * rest
    cosine, sine = (
        square.polynomial([(-1) ** n / math.factorial(2 * n + odd) for n in range(5)])
        for odd in (0, 1)
    )
    size = (rest * sine).unless(quarters.to("trunc", boolean), cosine).to("bitcast", i32)
    near = size.op("xor", (quarters & 2).op("shl", 30)).to("bitcast", f32)
    return near.unless_rarely(abs(x) > _LARGEST_ANGLE, lambda: from_library(name, x))


def _log(x: Term) -> Term:
    is_tiny = x < 2.0**-126
    root_half = 0x3F3504F3  # The bits of sqrt(1/2), where the mantissa's range starts.
    bits = x.unless(is_tiny, x * 2.0**24).to("bitcast", i32) - root_half
    exponent = bits.op("ashr", 23).to("sitofp", f32)
    exponent = exponent.unless(is_tiny, exponent - 24)
    f = ((bits & (1 << 23) - 1) + root_half).to("bitcast", f32) - 1
    near = (f * f).times_plus(f.polynomial(_LOG), f)
    result = exponent.times_plus(_LN2_HIGH, exponent.times_plus(_LN2_LOW, near))
    result = result.unless(x.equals(math.inf), math.inf).unless(x.equals(0), -math.inf)
    return result.unless(x.op("fcmp ult", 0), math.nan)


def _saturating(above: Sequence[float], below: Sequence[float], end: float, x: Term) -> Term:
    """An odd function that rises to 1. Past the fit's end, it grows with x until it is clamped."""
    square = x * x
    square = square.unless(square > end**2, end**2)
    return (x * (square.polynomial(above) / square.polynomial(below))).clamped(-1, 1)


_FOR_F32: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    "log": _log,
    "sin": partial(_wave, "sin"),
    "cos": partial(_wave, "cos"),
    "tanh": partial(_saturating, *_TANH),
    "erf": partial(_saturating, *_ERF),
}
#: These never branch on their argument, which may come from memory that nothing has written.
_STRAIGHT = ("exp", "log", "tanh", "erf", "sigmoid")


def _applied(name: str, *args: Term) -> Term:
    is_narrow = args[0].value.dtype is f32
    if name == "sigmoid":
        return 1 / (_applied("exp", args[0] * -1) + 1)
    if is_narrow and name in _FOR_F32:
        return _FOR_F32[name](*args)
    if (wide := elementary_f64.FUNCTIONS.get(name)) is None:
        return from_library(name, *args)
    if is_narrow:
        return wide(*(each.to("fpext", f64) for each in args)).to("fptrunc", f32)
    return wide(*args)


def function(code: Builder, name: str, args: list[LlvmValue]) -> LlvmValue:
    values = args if name in _STRAIGHT else map(code.frozen, code.alike(*args))
    return _applied(name, *(Term(code, each) for each in values)).value
