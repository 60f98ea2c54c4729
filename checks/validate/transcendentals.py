"""float64 transcendentals as formulas, which vectorize where calls into libm would not.

Each is within 1e-11, a twenty-thousandth of the tightest bound, or else gives NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ...ops.kernel.expr import Expr, literal, where
from ...ops.kernel.numerics import INFINITY, NAN, clamp, copy_sign, lesser, magnitude, multiply_add
from ...tensors.dtypes import FLOAT64, INT64

_ERF_IS_ONE = 5.0


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = literal(coefficients[-1], FLOAT64)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """A power of two p and a small r, with exp(x) = p * (1 + r)."""
    x = clamp(x, -400, 400)  # far outside float32, and with no slow subnormals to come
    carrier = 1.5 * 2**52 + 1023  # adding it rounds, and leaves the biased exponent in the low bits
    carried = multiply_add(x, 1 / math.log(2), carrier)
    rest = multiply_add(carried - carrier, -math.log(2), x)
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(1, 11)])
    return (carried.bitcast(INT64) << 52).bitcast(FLOAT64), rest * series


def exp(x: Expr) -> Expr:
    power, rest = _exp_parts(x)
    return multiply_add(power, rest, power)


def expm1(x: Expr) -> Expr:
    power, rest = _exp_parts(x)
    return multiply_add(power, rest, power - 1)


def log(x: Expr) -> Expr:
    bits = x.bitcast(INT64)
    exponent = (bits - literal(math.sqrt(0.5), FLOAT64).bitcast(INT64)) >> 52
    near_one = (bits - (exponent << 52)).bitcast(FLOAT64)
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(8)])
    value = multiply_add(exponent.to(FLOAT64), math.log(2), series)
    value = where((x >= 2.0**FLOAT64.min_exponent) & (x < INFINITY), value, NAN)
    return where(magnitude(x) <= 0, -INFINITY, value)  # quantized, it is the lowest code


def log1p(x: Expr) -> Expr:
    near = x + 1
    return log(near) + (x - (near - 1)) / near


def tanh(x: Expr) -> Expr:
    small = expm1(magnitude(x) * -2)
    return copy_sign(magnitude(small / (small + 2)), x)


@cache
def _erf_coefficients() -> list[float]:
    """Of -log(erfc(x)) / x up to _ERF_IS_ONE, with that range mapped to -1..1."""
    chebyshev = np.polynomial.chebyshev

    def exponent(t: float) -> float:
        x = (t + 1) * _ERF_IS_ONE / 2
        return -math.log(math.erfc(x)) / x

    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(exponent), 20)).tolist())


def erf(x: Expr) -> Expr:
    size = lesser(_ERF_IS_ONE, magnitude(x))
    value = -expm1(-size * _polynomial(size * (2 / _ERF_IS_ONE) - 1, _erf_coefficients()))
    return copy_sign(where(size >= _ERF_IS_ONE, 1, magnitude(value)), x)


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, erf)
}
