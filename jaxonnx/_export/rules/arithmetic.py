"""Elementwise primitives that ONNX lacks, or defines otherwise, in terms of those that it has."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError, is_float, is_integer, widened
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.elementwise import cast, each, elementwise
from jaxonnx._export.rules.indexing import take
from jaxonnx._export.rules.nodes import emitted
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View

rewrite("square", on="both")(lambda x, **_: x * x)
rewrite("one_minus_square", on="both")(lambda x, **_: (1 - x) * (1 + x))
rewrite("rsqrt")(lambda x, **_: each("Reciprocal", lax.sqrt(x)))
rewrite("neg")(lambda x, **_: 0 - x if x.dtype.kind == "u" else each("Neg", x))
rewrite("clamp")(lambda low, x, high, **_: jnp.minimum(jnp.maximum(x, low), high))
rewrite("is_finite")(lambda x, **_: jnp.abs(x) < np.inf)
rewrite("exp2")(lambda x, **_: jnp.full_like(x, 2) ** x)
rewrite("exp2m1")(
    lambda x, **_: jnp.where(jnp.abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.full_like(x, 2) ** x - 1)
)
rewrite("log2p1")(lambda x, **_: jnp.where(x < 1, jnp.log1p(x) / math.log(2), _log2(1 + x)))
rewrite("cbrt")(lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3))
rewrite("pow")(lambda x, y, *, out: each("Pow", x, y.astype(x.dtype)))
rewrite("fmuladd")(lambda a, b, c, **_: a * b + c)
rewrite("polynomial")(lambda x, *terms, **_: functools.reduce(lambda y, term: y * x + term, terms[::-1]))
# The order that sorts and searches use, in which NaN is the largest.
rewrite("lt_to")(lambda a, b, **_: (a < b) | (jnp.isnan(b) & ~jnp.isnan(a)))
rewrite("le_to")(lambda a, b, **_: (a <= b) | jnp.isnan(b))
rewrite("eq_to")(lambda a, b, **_: (a == b) | (jnp.isnan(a) & jnp.isnan(b)))


# Types


def plain_cast(x: Array, dtype: Any) -> Array:
    return emitted(lambda translator, x: cast(translator.builder, x, dtype), x, shape=x.shape, dtype=dtype)


@rule("convert_element_type")
def _convert(translator: Translator, x: View, *, out: Any, **_: Any) -> View:
    if x.dtype != out.dtype and out.dtype.name.startswith(("float4", "float6_", "float8_e8")):
        raise UnsupportedError(f"a cast to {out.dtype} rounds and saturates otherwise in ONNX. Use ops.cast")
    if is_float(x.dtype) and is_integer(out.dtype):
        return translator.call(_saturated, x, out.dtype)[0]
    if x.dtype != out.dtype and out.dtype.name.startswith("float8"):
        return translator.call(_to_float8, x, out.dtype)[0]
    return cast(translator.builder, x, out.dtype)


def _to_float8(x: Array, dtype: np.dtype) -> Array:
    """ONNX Runtime misjudges numbers just past the type's range, so those become infinite first."""
    limits = jnp.finfo(dtype)
    halfway = np.float32(float(limits.max) + 2.0 ** (limits.maxexp - limits.nmant - 2))
    x = x.astype(np.float32)
    overflows = jnp.abs(x) > halfway if np.isfinite(halfway.astype(dtype)) else jnp.abs(x) >= halfway
    return plain_cast(jnp.where(overflows, x * np.inf, x), dtype)


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """JAX saturates and turns NaN into 0, where ONNX's Cast is undefined."""
    x, (low, high) = widened(x), (dtype.type(n) for n in (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max))
    if dtype.kind == "V":  # narrower than a byte. ONNX would round where JAX truncates
        return plain_cast(jnp.clip(x, float(low), float(high)).astype(np.int32), dtype)
    whole = plain_cast(jnp.maximum(jnp.where(jnp.isnan(x), 0, x), float(low)), dtype)
    return jnp.where(x >= float(high), high, whole)


@rewrite("reduce_precision")
def _reduce_precision(x: Array, *, out: Any, exponent_bits: int, mantissa_bits: int) -> Array:
    limits, y = jnp.finfo(x.dtype), widened(x)
    if mantissa_bits < limits.nmant:
        unit = binade(y, limits)[1]
        y = jnp.where(
            jnp.isfinite(y), jnp.round(y / unit * 2.0**mantissa_bits) / 2.0**mantissa_bits * unit, y
        )
    if exponent_bits < limits.nexp:  # the narrow type has no subnormal numbers
        bias = 2 ** (exponent_bits - 1) - 1
        y = jnp.where(
            jnp.abs(y) >= 2.0 ** (bias + 1), y * np.inf, jnp.where(jnp.abs(y) < 2.0 ** (1 - bias), y * 0, y)
        )
    return y.astype(x.dtype)


def binade(x: Array, limits: Any) -> tuple[Array, Array]:
    """The largest power of two up to `|x|` among a type's normal numbers: its place in them, and itself."""
    powers = jnp.asarray(2.0 ** np.arange(limits.minexp, limits.maxexp), x.dtype)
    estimate = jnp.round(jnp.log(jnp.abs(x)) / math.log(2)) - limits.minexp  # right, or 1 too high
    place = plain_cast(jnp.where(estimate > 0, jnp.minimum(estimate, len(powers) - 1), 0), np.int32)
    place -= (take(powers, place, 0) > jnp.abs(x)) & (place > 0)
    return place, take(powers, place, 0)


@rule("fma")
def _fused_multiply_add(translator: Translator, *operands: View, out: Any) -> View:
    """The product of two float32 numbers is exact in float64."""
    builder = translator.builder
    a, b, c = (cast(builder, x, np.float64) for x in operands)
    return cast(builder, elementwise(builder, "Add", elementwise(builder, "Mul", a, b), c), out.dtype)


# Division and rounding


def _safe_divisor(y: Array) -> tuple[Array, Array]:
    """Runtimes crash on 0, and on -1 under the lowest integer. Gives 1 for those, and where they are."""
    is_unsafe = (y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0
    return jnp.where(is_unsafe, 1, y), is_unsafe


@rewrite("div")
def _divide(x: Array, y: Array, *, out: Any) -> Array:
    if is_float(x.dtype):
        return each("Div", x, y)
    safe, is_unsafe = _safe_divisor(y)
    by_zero = np.array(-1).astype(x.dtype)
    return jnp.where(is_unsafe, jnp.where(y == 0, by_zero, -x), each("Div", x, safe))


@rewrite("rem")
def _remainder(x: Array, y: Array, *, out: Any) -> Array:
    if is_float(x.dtype):
        return each("Mod", x, y, fmod=1)
    return jnp.where(y == 0, x, each("Mod", x, _safe_divisor(y)[0], fmod=1))


@rewrite("round")
def _round(x: Array, *, out: Any, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return each("Round", x)
    below = jnp.floor(jnp.abs(x))
    return jnp.sign(x) * jnp.where(jnp.abs(x) - below >= 0.5, below + 1, below)


@rewrite("integer_pow", on="both")
def _integer_power(x: Array, *, out: Any, y: int) -> Array:
    if y < 0:
        power = _integer_power(x, out=out, y=-y)
        return each("Reciprocal", power) if is_float(x.dtype) else 1 / power
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_power(x, out=out, y=y // 2)
    return root * root * x if y % 2 else root * root


def has_minus_sign(x: Array) -> Array:
    return (x < 0) | (1 / x < 0)  # -0.0 too


# Exponentials and logarithms, where the obvious formula would lose digits


@rule("logistic")
def _logistic(translator: Translator, x: View, *, out: Any) -> View:
    """ONNX Runtime's Sigmoid has an absolute error of 1e-7. So below 0 this is exp(x) * sigmoid(-x)."""
    (y,) = translator.call(lambda x: jnp.exp(jnp.minimum(x, 0)) * each("Sigmoid", jnp.abs(x)), x)
    y.tensor.meaning = Node("Logistic", [x.tensor])
    return y


@rewrite("log2")
def _log2(x: Array, **_: Any) -> Array:
    """Exact for powers of two."""
    wide = widened(x)
    place, power = binade(wide, limits := jnp.finfo(wide.dtype))
    is_near_1 = (wide > 0.5) & (wide < 1)  # where the two terms would cancel
    whole, power = jnp.where(is_near_1, 0, place + limits.minexp), jnp.where(is_near_1, 1, power)
    return (whole + jnp.log(wide / power) / math.log(2)).astype(x.dtype)


@rewrite("log1p")
def _log1p(x: Array, *, out: Any, **_: Any) -> Array:
    x = widened(x)
    total = 1 + x  # the quotient below undoes its rounding
    return jnp.where((total == 1) | (x == np.inf), x, jnp.log(total) * (x / (total - 1))).astype(out.dtype)


@rewrite("expm1")
def _expm1(x: Array, *, out: Any, **_: Any) -> Array:
    x = widened(x)
    grown = jnp.exp(x)
    near_zero = jnp.where(
        grown == 1, x, (grown - 1) * (x / jnp.log(grown))
    )  # the quotient undoes the rounding
    return jnp.where(jnp.abs(x) < 1, near_zero, grown - 1).astype(out.dtype)
