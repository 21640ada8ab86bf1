"""ATen's elementwise operators, each as a function of scalars with its positional arguments."""

import functools
import math
import operator
import sys
from collections.abc import Callable

from .derivatives import sign
from .expressions import FUNCTIONS, Operand, Scalar

# Whole powers up to this one are products, which are several times as fast as `pow`.
_HIGHEST_PRODUCT = 8


def power(x: Scalar, exponent: Operand) -> Scalar:
    n = x.table.of(exponent).value
    if n == 0:
        return x.table.of(1)
    if n is None or not (abs(n) == 0.5 or (n.is_integer() and abs(n) <= _HIGHEST_PRODUCT)):
        return x.call("pow", exponent)
    if n < 0:
        return 1 / power(x, -n)
    if n <= 1:
        return x if n == 1 else x.call("sqrt")
    half = power(x, n // 2)
    return half * half * x if n % 2 else half * half


def maximum(a: Scalar, b: Scalar) -> Scalar:
    """A tie shares the derivative, and a NaN comes through."""
    return (a > b).where(a, (a < b).where(b, 0.5 * a + 0.5 * b))


def _minimum(a: Scalar, b: Scalar) -> Scalar:
    return (a < b).where(a, (a > b).where(b, 0.5 * a + 0.5 * b))


def _clamp(x: Scalar, low: Scalar | None = None, high: Scalar | None = None) -> Scalar:
    if low is not None:
        x = ((x < low) | low.is_nan()).where(low, x)
    return x if high is None else ((x > high) | high.is_nan()).where(high, x)


def _hardtanh(x: Scalar, low: Operand = -1, high: Operand = 1) -> Scalar:
    """As `clamp`, but with no slope at the bounds."""
    value = (x < low).where(low, (x > high).where(high, x))
    return value.like(((x <= low) | (x >= high)).where(0, x))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = a.call("fmod", b)
    value = (rest.truth() & ~(rest < 0).equals(b < 0)).where(rest + b, rest)
    return value.like(a - b * _floor_divide(a, b))


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """As Python's, which is exact where the floor of a rounded quotient is not."""
    rest = a.call("fmod", b)
    quotient = ((a - rest) / b).call("rint") - (rest.truth() & ~(rest < 0).equals(b < 0))
    return b.equals(0).where(a / b, quotient.call("copysign", a / b)).detach()


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return a / b
    return _floor_divide(a, b) if rounding_mode == "floor" else (a / b).call("trunc")


def _round(x: Scalar, decimals: int = 0) -> Scalar:
    scale = 10.0 ** abs(decimals)
    return (x * scale).call("rint") / scale if decimals >= 0 else (x / scale).call("rint") * scale


def _lerp(a: Scalar, b: Scalar, weight: Scalar) -> Scalar:
    return (abs(weight) < 0.5).where(a + weight * (b - a), b - (b - a) * (1 - weight))


def _nan_to_num(
    x: Scalar, nan: Scalar | None = None, high: Scalar | None = None, low: Scalar | None = None
) -> Scalar:
    largest = sys.float_info.max
    stand_in = x.is_nan().where(nan or 0, (x > 0).where(high or largest, low or -largest))
    return (abs(x) < math.inf).where(x, stand_in)


def _sigmoid(x: Scalar) -> Scalar:
    # Written so that no exponential overflows, which would make the derivative NaN.
    small = (x < 0).where(x, -x).call("exp")
    return (x < 0).where(small, 1) / (1 + small)


def _softplus(x: Scalar, beta: Operand = 1, threshold: Operand = 20) -> Scalar:
    return (x * beta > threshold).where(x, (x * beta).call("exp").call("log1p") / beta)


def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * power(x, 3))
        return 0.5 * x * (1 + inner.call("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).call("erf"))


def _elu(x: Scalar, alpha: Operand = 1, scale: Operand = 1, rate: Operand = 1) -> Scalar:
    return (x <= 0).where((x * rate).call("expm1") * alpha, x) * scale


def _sinc(x: Scalar) -> Scalar:
    angle = math.pi * x
    # The series at zero is there for the second derivative.
    return x.equals(0).where(1 - angle * angle / 6, angle.call("sin") / angle)


def _logaddexp(a: Scalar, b: Scalar) -> Scalar:
    high, low = (a < b).where(b, a), (a < b).where(a, b)
    same_infinity = a.equals(b) & abs(a).equals(math.inf)
    return same_infinity.where(a, high + (low - high).call("exp").call("log1p"))


def _primitive(name: str, x: Scalar, *others: Scalar) -> Scalar:
    return x.call(name, *others)


RULES: dict[str, Callable[..., Scalar]] = {
    **{name: functools.partial(_primitive, name) for name in FUNCTIONS},
    **{name: getattr(operator, name) for name in ("abs", "neg", "mul", "lt", "le", "gt", "ge")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call("sqrt"),
    "pow": power,
    "exp2": lambda x: x.table.of(2).call("pow", x),
    "logaddexp": _logaddexp,
    "sinc": _sinc,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "lerp": _lerp,
    "round": _round,
    "frac": lambda x: x - x.call("trunc"),
    "sign": sign,
    "sgn": sign,
    "signbit": lambda x: x.table.of(1).call("copysign", x) < 0,
    "maximum": maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "where": Scalar.where,
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "nan_to_num": _nan_to_num,
    "relu": lambda x: (x < 0).where(0, x).like((x <= 0).where(0, x)),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "hardtanh": _hardtanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "gelu": _gelu,
    "elu": _elu,
    "eq": Scalar.equals,
    "ne": lambda a, b: ~a.equals(b),
    "isnan": Scalar.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "logical_xor": lambda a, b: ~a.truth().equals(b.truth()),
}
