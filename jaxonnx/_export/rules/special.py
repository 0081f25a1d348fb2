"""Special functions, from series and continued fractions with as many terms as the type needs."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, widened
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.elementwise import each
from jaxonnx._export.rules.trigonometry import cospi, sinpi
from jaxonnx._export.translating import Decorator, Translator, rewrite, rule
from jaxonnx._export.views import View

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_MOST_TERMS = 20_000  # of a series that runs until it converges


def _special(name: str) -> Decorator:
    """Register a function whose operands arrive with one shape, and in at least float32."""

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        rewrite(name)(
            lambda *xs, out, **_: function(*map(widened, jnp.broadcast_arrays(*xs))).astype(out.dtype)
        )
        return function

    return decorate


def _fitted(function: Callable[[float], float], low: float, high: float, x: Array) -> Array:
    """A smooth function of Python floats, as its Chebyshev series from `low` to `high`."""
    terms = np.polynomial.Chebyshev.interpolate(np.vectorize(function), 48, (low, high)).coef
    needed = np.abs(terms) > max(jnp.finfo(x.dtype).eps / 8, 1e-15) * np.abs(terms).max()
    first, *rest = terms[: np.flatnonzero(needed)[-1] + 1].tolist()
    doubled = (jnp.clip(x, low, high) - (low + high) / 2) * (4 / (high - low))
    total, before = rest.pop(), 0.0
    for term in reversed(rest):  # Clenshaw's recurrence
        total, before = doubled * total + (term - before), total
    return doubled / 2 * total + (first - before)


# Error functions


@rewrite("erf")
def _erf(x: Array, **_: Any) -> Array:
    if x.dtype != np.float64:
        return each("Erf", x)
    near_zero = x * _fitted(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square), 0, 1, x * x)
    return jnp.where(jnp.abs(x) > 1, jnp.sign(x) * (1 - _erfc_above_1(jnp.abs(x))), near_zero)


@rule("erfc")
def _erfc(translator: Translator, x: View, *, out: Any) -> View:
    def complement(x: Array) -> Array:
        return jnp.where(x > 1, _erfc_above_1(widened(x)), 1 - lax.erf(widened(x))).astype(x.dtype)

    (y,) = translator.call(complement, x)
    y.tensor.meaning = Node("Erfc", [x.tensor])
    return y


def _erfc_above_1(x: Array) -> Array:
    """Laplace's continued fraction."""
    square = jnp.maximum(x, 1) ** 2
    fraction = square
    for n in range(24 if x.dtype == np.float32 else 96, 0, -1):  # two of its levels at a time
        fraction = square + (2 * n - 1.5) - (n * (n - 0.5)) / fraction
    return jnp.where(x < 30, jnp.exp(-square) * x / (math.sqrt(math.pi) * fraction), 0)


@_special("erf_inv")
def _inverse_erf(x: Array) -> Array:
    """The result over `x` is smooth in w = -log(1 - x**2), and in the tails in the root of w."""

    def ratio(w: float) -> float:
        x = math.sqrt(-math.expm1(-w))
        return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x

    w, last = -jnp.log((1 - x) * (1 + x)), math.sqrt(-math.log(jnp.finfo(x.dtype).eps))
    tail = _fitted(lambda root: ratio(root**2), 2, last, jnp.sqrt(jnp.maximum(w, 4)))
    return x * jnp.where(w == np.inf, w, jnp.where(w > 4, tail, _fitted(ratio, 0, 4, w)))


# Bessel functions


def _scaled_bessel(order: int, x: Array) -> Array:
    angles = (np.arange(4096) + 0.5) * (np.pi / 4096)

    def integral(x: float) -> float:  # of a periodic function, so the midpoint rule is exact to rounding
        return float(np.mean(np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.cos(order * angles)))

    size = jnp.abs(x)
    near = _fitted(lambda x: integral(x) / x**order, 0, 8, size) * size**order
    far = _fitted(lambda u: integral(1 / u) / math.sqrt(u), 0, 1 / 8, 1 / jnp.maximum(size, 8))
    return jnp.where(size > 8, far * lax.rsqrt(jnp.maximum(size, 8)), near) * jnp.sign(x) ** order


_special("bessel_i0e")(functools.partial(_scaled_bessel, 0))
_special("bessel_i1e")(functools.partial(_scaled_bessel, 1))


# The gamma function and its derivatives. Recurrences raise the argument until Stirling's series converges.


def _series(x: Array) -> tuple[int, list[tuple[int, float]]]:
    """How far to raise the argument, and the pairs (k, Bernoulli number B_k) that are then needed."""
    shift, count = (5, 4) if x.dtype == np.float32 else (10, 8)
    return shift, [(2 * i + 2, number) for i, number in enumerate(_BERNOULLI[:count])]


def _in_inverse_squares(z: Array, terms: list[Any]) -> Array:
    """terms[0] + terms[1] / z**2 + terms[2] / z**4 + ..."""
    inverse = 1 / (z * z)
    return functools.reduce(lambda total, term: total * inverse + term, terms[::-1])


@_special("lgamma")
def _log_gamma(x: Array) -> Array:
    shift, numbers = _series(x)
    z, factor = jnp.where(x < 0, 1 - x, x), jnp.ones_like(x)
    large = jnp.maximum(z, shift)
    correction = _in_inverse_squares(large, [b / (k * (k - 1)) for k, b in numbers]) / large
    stirling = (large - 0.5) * (jnp.log(large) - 1) + (math.log(2 * math.pi) - 1) / 2 + correction
    # Small arguments go down into [1, 2] instead, where the function's two zeros are factored out.
    small = jnp.minimum(z, shift)
    for _ in range(shift - 2):
        small, factor = (
            jnp.where(small > 2, small - 1, small),
            jnp.where(small > 2, factor * (small - 1), factor),
        )
    t = jnp.where(small < 1, small, small - 1)
    y = t * (t - 1) * _fitted(_log_gamma_without_zeros, 0, 1, t) + jnp.where(
        z < 1, -jnp.log(z), jnp.log(factor)
    )
    y = jnp.where(z > shift, stirling, y)
    y = jnp.where(x < 0, math.log(math.pi) - jnp.log(jnp.abs(sinpi(x))) - y, y)
    return jnp.where(jnp.isinf(x), np.inf, y)


def _log_gamma_without_zeros(t: float) -> float:
    return math.lgamma(1 + t) / (t * (t - 1))


@_special("digamma")
def _digamma(x: Array) -> Array:
    (shift, numbers), positive = _series(x), jnp.where(x < 0, 1 - x, x)
    z = positive + shift
    y = jnp.log(z) - 0.5 / z - _in_inverse_squares(z, [0.0, *(b / k for k, b in numbers)])
    y -= sum(1 / (positive + i) for i in reversed(range(shift)))
    y = jnp.where(x < 0, y - np.pi * cospi(x) / sinpi(x), y)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), np.nan, y)


@_special("zeta")
def _zeta(s: Array, q: Array) -> Array:
    """The first terms of Hurwitz's sum, and the Euler-Maclaurin formula for the rest."""
    shift, numbers = _series(s)
    z, terms, rising = q + 2 * shift, [], s
    for k, b in numbers:
        terms.append(rising * (b / math.factorial(k)))
        rising = rising * (s + k - 1) * (s + k)
    rest = z / (s - 1) + 0.5 + _in_inverse_squares(z, terms) / z
    y = z**-s * rest + sum((q + i) ** -s for i in reversed(range(2 * shift)))
    is_pole = (q <= 0) & (q == jnp.floor(q))
    y = jnp.where(is_pole, jnp.where(s % 2 == 0, np.inf, np.nan), y)
    return jnp.where(s == 1, np.inf, jnp.where(s < 1, np.nan, y))


@_special("polygamma")
def _polygamma(n: Array, x: Array) -> Array:
    y = (2 * (n % 2) - 1) * jnp.exp(lax.lgamma(n + 1)) * lax.zeta(n + 1, x)
    return jnp.where((n < 0) | (n != jnp.floor(n)), np.nan, jnp.where(n == 0, lax.digamma(x), y))


# Incomplete gamma and beta functions


def _continued_fraction(first: Array, level: Callable[[Array], tuple[Array, Array]]) -> Array:
    """first + a1 / (b1 + a2 / (b2 + ...)), where `level(n)` gives (an, bn), by Lentz's method."""
    limits = jnp.finfo(first.dtype)

    def nonzero(x: Array) -> Array:
        return jnp.where(x == 0, math.sqrt(limits.tiny), x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        n, value, c, d, is_open = state
        a, b = level(n)
        c, d = nonzero(b + a / c), 1 / nonzero(b + a * d)
        return (
            n + 1,
            jnp.where(is_open, value * c * d, value),
            c,
            d,
            is_open & (jnp.abs(c * d - 1) > limits.eps),
        )

    first = nonzero(first)
    start: tuple[Array, ...] = (
        jnp.ones((), first.dtype),
        first,
        first,
        jnp.zeros_like(first),
        jnp.ones_like(first, bool),
    )
    return lax.while_loop(lambda state: state[-1].any() & (state[0] < _MOST_TERMS), step, start)[1]


def _incomplete_gamma(is_upper: bool, a: Array, x: Array) -> Array:
    """Each tail has a continued fraction that converges where the tail is the smaller one."""
    is_above = x > a + 1

    def level(n: Array) -> tuple[Array, Array]:
        below = jnp.where(n % 2 == 1, -(a + (n - 1) / 2), n / 2) * x
        return jnp.where(is_above, n * (a - n), below), jnp.where(is_above, x + 2 * n + 1 - a, a + n)

    fraction = _continued_fraction(jnp.where(is_above, x + 1 - a, a), level)
    tail = jnp.where(jnp.isinf(x) | jnp.isinf(a), 0, jnp.exp(a * jnp.log(x) - x - lax.lgamma(a)) / fraction)
    y = jnp.where((a == 0) & (x > 0), float(not is_upper), jnp.where(is_above == is_upper, tail, 1 - tail))
    return jnp.where((a < 0) | (x < 0), np.nan, y)


_special("igamma")(functools.partial(_incomplete_gamma, False))
_special("igammac")(functools.partial(_incomplete_gamma, True))


@_special("regularized_incomplete_beta")
def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    is_mirrored = x > (a + 1) / (a + b + 2)  # where the other tail converges faster
    power = jnp.exp(a * jnp.log(x) + b * jnp.log1p(-x) + lax.lgamma(a + b) - lax.lgamma(a) - lax.lgamma(b))
    p, q, t = jnp.where(is_mirrored, b, a), jnp.where(is_mirrored, a, b), jnp.where(is_mirrored, 1 - x, x)

    def level(n: Array) -> tuple[Array, Array]:
        m = jnp.floor(n / 2)
        numerator = jnp.where(n % 2 == 1, -(p + m) * (p + q + m), m * (q - m))
        return numerator * t / ((p + n - 1) * (p + n)), jnp.ones_like(t)

    tail = power / (p * _continued_fraction(jnp.ones_like(t), level))
    y = jnp.where(is_mirrored, 1 - tail, tail)
    # In these limits all the mass lies at 0, or at 1.
    at_0, at_1 = (a == 0) | jnp.isinf(b), (b == 0) | jnp.isinf(a)
    y = jnp.where(at_0, x > 0, jnp.where(at_1, x == 1, y))
    is_valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_0 & at_1)
    return jnp.where(is_valid, y, np.nan)
