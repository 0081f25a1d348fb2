"""Circular and hyperbolic functions. ONNX Runtime has most only in float32, so float64 takes formulas."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, widened
from jaxonnx._export.rules.arithmetic import has_minus_sign
from jaxonnx._export.rules.elementwise import each
from jaxonnx._export.translating import rewrite


def _atan(x: Array) -> Array:
    """The float32 angle, plus the tangent of its error."""
    bounded = jnp.clip(x, -1e30, 1e30)
    angle = jnp.arctan(bounded.astype(np.float32)).astype(x.dtype)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    return angle + (bounded * cos - sin) / (cos + bounded * sin)


def _sinh(x: Array) -> Array:
    half = jnp.expm1(jnp.abs(x) / 2)  # halved, so that it overflows only with the result
    return jnp.sign(x) * jnp.where(jnp.isinf(half), half, (half + half / (half + 1)) * jnp.cosh(x / 2))


def _cosh(x: Array) -> Array:
    root = jnp.exp(jnp.abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


def _asinh(x: Array) -> Array:
    a = jnp.abs(x)
    return jnp.sign(x) * jnp.where(
        a > 1e9, jnp.log(a) + math.log(2), jnp.log1p(a + a * a / (1 + jnp.sqrt(1 + a * a)))
    )


def _acosh(x: Array) -> Array:
    return jnp.where(x > 1e9, jnp.log(x) + math.log(2), jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1)))


_IN_FLOAT64: dict[str, Callable[[Array], Array]] = {
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "asin": lambda x: jnp.arctan(x / jnp.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * jnp.arctan(jnp.sqrt((1 - x) / (1 + x))),
    "atan": _atan,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
}


def _function(name: str, x: Array, **_: Any) -> Array:
    return _IN_FLOAT64[name](x) if x.dtype == np.float64 else each(name.capitalize(), x)


for _name in _IN_FLOAT64:
    rewrite(_name)(functools.partial(_function, _name))


@rewrite("atan2")
def _atan2(y: Array, x: Array, *, out: Any) -> Array:
    up, across = jnp.abs(y), jnp.abs(x)
    angle = jnp.arctan(jnp.where(up == across, jnp.sign(up), up / across))  # 0 / 0 and inf / inf
    angle = jnp.where(has_minus_sign(x), np.pi - angle, angle)
    return jnp.where(has_minus_sign(y), -angle, angle)


# Angles in half turns. Reducing them before multiplying by pi is exact.


def _within_a_turn(x: Array) -> Array:
    return widened(x) - 2 * jnp.round(widened(x) / 2)


@rewrite("sinpi")
def sinpi(x: Array, **_: Any) -> Array:
    angle = _within_a_turn(x)
    return jnp.sin(np.pi * jnp.where(jnp.abs(angle) > 0.5, jnp.sign(angle) - angle, angle)).astype(x.dtype)


@rewrite("cospi")
def cospi(x: Array, **_: Any) -> Array:
    return jnp.sin(np.pi * (0.5 - jnp.abs(_within_a_turn(x)))).astype(x.dtype)


rewrite("tanpi")(lambda x, **_: sinpi(x) / cospi(x))
rewrite("asinpi")(lambda x, **_: lax.asin(x) / np.pi)
rewrite("acospi")(lambda x, **_: lax.acos(x) / np.pi)
rewrite("atanpi")(lambda x, **_: lax.atan(x) / np.pi)
rewrite("atan2pi")(lambda y, x, **_: lax.atan2(y, x) / np.pi)
