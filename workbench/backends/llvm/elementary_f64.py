"""Elementary functions of `f64`, written out. Arguments far out go to the C library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from workbench.backends.llvm.formulas import Term, from_library
from workbench.ir.dtypes import boolean, f64, i32

#: Constants in parts. All but the last are so short that their products with a count are exact.
_LN2 = (2977044471 / 2**32, 1.9082149292705877e-10)
_QUARTER_TURN = (6746518852 / 2**32, 2242054355 / 2**65, 640881756 / 2**98, 8.4784276603689e-32)
_LARGEST_ANGLE = 2.0**20
#: (2 atanh(s) / s - 2) / s**2 in s**2, for s up to 3 - sqrt(8).
_ATANH = (
    *(0.6666666666666666, 0.4000000000000088, 0.28571428570803253, 0.22222222391794727),
    *(0.18181795631498243, 0.15386240172447838, 0.13268760562036724, 0.1308675766695207),
)
#: (atan(t) / t - 1) / t**2 in t**2, for t up to tan(pi / 8).
_ATAN = (
    *(-0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714),
    *(-0.0909090457366906, 0.07692183087342026, -0.06664509989818045, 0.058581362519061465),
    *(-0.05085383488842831, 0.03922974453661223, -0.019174543572021332),
)
_SMALLEST_NORMAL = 2.0**-1022
#: The low half of a mantissa. Numbers without it have exact products.
_LOW_HALF = (1 << 27) - 1


def reduced(x: Term, parts: Sequence[float], bias: int) -> tuple[Term, Term]:
    """`x` as `n * sum(parts) + rest`. Gives an integer that ends in `n + bias`, and `rest`."""
    shift = 1.5 * 2**52 + bias
    shifted = x.times_plus(1 / sum(parts), shift)
    whole = shifted - shift
    for part in parts:
        x = whole.times_plus(-part, x)
    return shifted.bits, x


def _power_of_two(biased: Term) -> Term:
    return biased.op("shl", 52).as_f64


def _above_one(rest: Term) -> Term:
    """exp(rest) - 1, for a rest of little more than ln(2) / 2."""
    square = rest * rest
    even, odd = (
        square.polynomial([1 / math.factorial(n) for n in range(first, 14, 2)]) for first in (2, 3)
    )
    return odd.times_plus(rest, even).times_plus(square, rest)


def _exp(x: Term) -> Term:
    bits, rest = reduced(x.clamped(-746.0, 710.0), _LN2, 2 * 1023)
    # The power of two comes in two halves, since the whole may be too large or too small to hold.
    half = bits.op("lshr", 1)
    return (_above_one(rest) + 1) * _power_of_two(half) * _power_of_two(bits - half)


def _near_expm1(x: Term) -> Term:
    """For |x| up to 700."""
    bits, rest = reduced(x, _LN2, 1023)
    scale = _power_of_two(bits)
    return scale.times_plus(_above_one(rest), scale - 1)


def _signed_as(size: Term, x: Term) -> Term:
    return size.intrinsic("copysign", x)


def _growing(name: str, x: Term) -> Term:
    if name == "expm1":
        near = _signed_as(_near_expm1(x), x)
    else:
        rise = _near_expm1(abs(x))
        fall = rise / (rise + 1)
        is_odd = name == "sinh"
        near = _signed_as((rise + fall) * 0.5, x) if is_odd else (rise * 0.5).times_plus(fall, 1)
    return near.unless_rarely(abs(x) > 700, lambda: from_library(name, x))


def _tanh(x: Term) -> Term:
    rise = _near_expm1(abs(x.clamped(-20, 20)) * 2)
    return _signed_as(rise / (rise + 2), x)


def _split(x: Term) -> tuple[Term, Term]:
    """A normal number above 0 as `2**n * (1 + f)`, with 1 + f from sqrt(1/2) to sqrt(2)."""
    root_half = 0x3FE6A09E667F3BCD
    bits = x.bits - root_half
    exponent = bits.op("ashr", 52).to("trunc", i32).to("sitofp", f64)
    return exponent, ((bits & (1 << 52) - 1) + root_half).as_f64 - 1


def _logarithm(x: Term, joined: Callable[[Term, Term], Term]) -> Term:
    """`joined` gets the exponent, and the natural logarithm of the mantissa."""
    is_tiny = x < _SMALLEST_NORMAL
    exponent, f = _split(x.unless(is_tiny, x * 2.0**54))
    s = f / (f + 2)
    square = s * s
    # Since 2 s = f - s f, the error of s touches only the smaller term.
    near = s.times_plus(square * square.polynomial(_ATANH) - f, f)
    result = joined(exponent.unless(is_tiny, exponent - 54), near).unless(~(x < math.inf), x)
    return result.unless(x.equals(0), -math.inf).unless(x < 0, math.nan)


def _log(x: Term) -> Term:
    return _logarithm(x, lambda n, near: n.times_plus(_LN2[0], n.times_plus(_LN2[1], near)))


def _log1p(x: Term) -> Term:
    total = x + 1
    lost = (x - (total - 1)) / total
    return _signed_as(_log(total) + lost.unless(~(abs(lost) < 1), 0), x)


def _short(x: Term) -> Term:
    return (x.bits & ~_LOW_HALF).as_f64


def _pow(x: Term, y: Term) -> Term:
    """exp(y log x), with the logarithm in two parts, since y multiplies its error."""
    exponent, f = _split(x)
    inverse, f_high = 1 / (f + 2), _short(f)
    s = _short(f * inverse)
    s_low = (f - s * 2 - s * f_high - s * (f - f_high)) * inverse
    whole = s + s_low
    square = whole * whole
    small = (whole * square).times_plus(square.polynomial(_ATANH), s_low * 2)
    small, large = exponent.times_plus(_LN2[1], small), exponent * _LN2[0]
    high, y_high = _short(large + s * 2 + small), _short(y)
    low = large - high + s * 2 + small
    bits, rest = reduced(y_high * high, _LN2, 1023)
    near = (_above_one(rest + (y - y_high).times_plus(high, y * low)) + 1) * _power_of_two(bits)

    # A result that may be exact has to be: people round 10.0**k and 16**0.25 down.
    is_round = y.intrinsic("rint").equals(y) | ((near.bits + 8) & _LOW_HALF - 15).equals(0)
    is_usual = (x > _SMALLEST_NORMAL) & (x < math.inf) & (abs(y * high) < 64) & ~is_round
    is_zero = x.bits.equals(0) & (y > 0)
    return near.unless(is_zero, 0).unless_rarely(
        ~(is_usual | is_zero), lambda: from_library("pow", x, y)
    )


def _wave(name: str, x: Term) -> Term:
    quarters, rest = reduced(x, _QUARTER_TURN, int(name == "cos"))
    square = rest * rest
    cosine, sine = (
        square.polynomial([(-1) ** n / math.factorial(2 * n + odd) for n in range(9)])
        for odd in (0, 1)
    )
    is_odd, sine = quarters.to("trunc", boolean), sine * rest
    size, sign = sine.unless(is_odd, cosine), (quarters & 2).op("shl", 62)
    if name == "tan":
        size, sign = size / cosine.unless(is_odd, sine), quarters.op("shl", 63)
    near = size.bits.op("xor", sign).as_f64.unless(x.equals(0), 1 if name == "cos" else x)
    return near.unless_rarely(abs(x) > _LARGEST_ANGLE, lambda: from_library(name, x))


def _atan2(y: Term, x: Term) -> Term:
    up, across = abs(y), abs(x)
    is_steep = up > across
    small, great = up.unless(is_steep, across), across.unless(is_steep, up)
    # From an eighth of a turn, one goes back by the angle that is left.
    is_wide = small > great * math.tan(math.pi / 8)
    t = small.unless(is_wide, small - great) / great.unless(is_wide, small + great)
    square = t * t
    angle = (t * square).times_plus(square.polynomial(_ATAN), t).unless(great.equals(0), 0)
    angle = angle.unless(is_wide, angle + math.pi / 4)
    angle = angle.unless(is_steep, math.pi / 2 - angle)
    angle = angle.unless(x.bits.op("icmp slt", 0), math.pi - angle)
    is_far = ~(up + across < 1e300) | (great > 0) & (great < 1e-300)
    return _signed_as(angle, y).unless_rarely(is_far, lambda: from_library("atan2", y, x))


def _other_side(x: Term) -> Term:
    return ((1 - x) * (x + 1)).intrinsic("sqrt")


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "exp": _exp,
    **{name: partial(_growing, name) for name in ("expm1", "sinh", "cosh")},
    "tanh": _tanh,
    "log": _log,
    "log2": lambda x: _logarithm(x, lambda n, near: near.times_plus(1 / math.log(2), n)),
    "log1p": _log1p,
    "pow": _pow,
    **{name: partial(_wave, name) for name in ("sin", "cos", "tan")},
    "atan2": _atan2,
    "atan": lambda x: _atan2(x, x.like(1)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
}
