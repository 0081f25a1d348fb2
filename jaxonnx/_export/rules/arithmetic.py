"""Elementwise primitives that ONNX lacks, or defines otherwise, in terms of those that it has."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError, is_float, is_integer, widened
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.elementwise import cast, each
from jaxonnx._export.rules.nodes import emitted
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense

rewrite("square")(lambda x, **_: x * x)
rewrite("rsqrt")(lambda x, **_: each("Reciprocal", lax.sqrt(x)))
rewrite("neg")(lambda x, **_: 0 - x if x.dtype.kind == "u" else each("Neg", x))
rewrite("clamp")(lambda low, x, high, **_: jnp.minimum(jnp.maximum(x, low), high))
rewrite("is_finite")(lambda x, **_: jnp.abs(x) < np.inf)
rewrite("exp2")(lambda x, **_: jnp.full_like(x, 2) ** x)
rewrite("cbrt")(lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3))
rewrite("pow")(lambda x, y, *, out: each("Pow", *jnp.broadcast_arrays(x, y.astype(x.dtype))))
rewrite("fmuladd")(lambda a, b, c, **_: a * b + c)
rewrite("polynomial")(lambda x, *terms, **_: functools.reduce(lambda y, term: y * x + term, terms[::-1]))
# The order that sorts and searches use, in which NaN is the largest.
rewrite("lt_to")(lambda a, b, **_: (a < b) | (jnp.isnan(b) & ~jnp.isnan(a)))
rewrite("le_to")(lambda a, b, **_: (a <= b) | jnp.isnan(b))
rewrite("eq_to")(lambda a, b, **_: (a == b) | (jnp.isnan(a) & jnp.isnan(b)))


# Types


def _plain_cast(x: Array, dtype: Any) -> Array:
    return emitted(lambda translator, x: cast(translator.builder, x, dtype), x, shape=x.shape, dtype=dtype)


@rule("convert_element_type")
def _convert(translator: Translator, x: View, *, out: Any, **_: Any) -> View:
    if x.dtype != out.dtype and out.dtype.kind == "V" and out.dtype != jnp.bfloat16:
        raise UnsupportedError(f"a cast to {out.dtype} rounds and saturates otherwise in ONNX. Use ops.cast")
    if is_float(x.dtype) and is_integer(out.dtype):
        return translator.call(_saturated, x, out.dtype)[0]
    return cast(translator.builder, x, out.dtype)


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """JAX saturates and turns NaN into 0, where ONNX's Cast is undefined."""
    x, (low, high) = widened(x), (dtype.type(n) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    whole = _plain_cast(jnp.maximum(jnp.where(jnp.isnan(x), 0, x), float(low)), dtype)
    return jnp.where(x >= float(high), high, whole)


@rule("bitcast_convert_type")
def _bitcast(translator: Translator, x: View, *, out: Any, **_: Any) -> View:
    if x.dtype == out.dtype or (is_integer(x.dtype) and is_integer(out.dtype) and x.shape == out.shape):
        return cast(translator.builder, x, out.dtype)
    (bits,) = translator.refused(f"reading the bits of {x.dtype} as {out.dtype} has no ONNX form", [x], [out])
    if is_float(x.dtype) and x.shape == out.shape:  # the sign alone may still be wanted
        bits.tensor.meaning = Node("BitCast", [dense(translator.builder, x)])
    return bits


@rewrite("reduce_precision")
def _reduce_precision(x: Array, *, out: Any, exponent_bits: int, mantissa_bits: int) -> Array:
    if exponent_bits >= jnp.finfo(x.dtype).nexp and mantissa_bits >= jnp.finfo(x.dtype).nmant:
        return x
    raise UnsupportedError("reduce_precision has no ONNX form. Cast to the narrow type and back")


# Division and rounding


def _safe_divisor(y: Array) -> tuple[Array, Array]:
    """Runtimes crash on 0, and on -1 under the lowest integer. Gives the divisor without those, and where."""
    is_unsafe = (y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0
    return jnp.where(is_unsafe, 1, y), is_unsafe


@rewrite("div")
def _divide(x: Array, y: Array, *, out: Any) -> Array:
    if is_float(x.dtype):
        return each("Div", *jnp.broadcast_arrays(x, y))
    safe, is_unsafe = _safe_divisor(y)
    by_zero = np.array(-1).astype(x.dtype)
    return jnp.where(is_unsafe, jnp.where(y == 0, by_zero, -x), each("Div", *jnp.broadcast_arrays(x, safe)))


@rewrite("rem")
def _remainder(x: Array, y: Array, *, out: Any) -> Array:
    if is_float(x.dtype):
        return each("Mod", *jnp.broadcast_arrays(x, y), fmod=1)
    return jnp.where(y == 0, x, each("Mod", *jnp.broadcast_arrays(x, _safe_divisor(y)[0]), fmod=1))


@rewrite("round")
def _round(x: Array, *, out: Any, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return each("Round", x)
    below = jnp.floor(jnp.abs(x))
    return jnp.sign(x) * jnp.where(jnp.abs(x) - below >= 0.5, below + 1, below)


@rewrite("integer_pow")
def _integer_power(x: Array, *, out: Any, y: int) -> Array:
    if y < 0:
        return each("Reciprocal", _integer_power(x, out=out, y=-y))
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_power(x, out=out, y=y // 2)
    return root * root * x if y % 2 else root * root


# Shifts. ONNX shifts unsigned integers only, and not by their whole width.


def _shifted(x: Array, count: Array, direction: str) -> Array:
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    wide = np.promote_types(unsigned, np.uint32)
    bits, count = (v.astype(unsigned).astype(wide) for v in jnp.broadcast_arrays(x, count))
    moved = each("BitShift", bits, count, direction=direction).astype(x.dtype)
    return jnp.where(count < 8 * x.dtype.itemsize, moved, 0)


rewrite("shift_left")(lambda x, count, **_: _shifted(x, count, "LEFT"))
rewrite("shift_right_logical")(lambda x, count, **_: _shifted(x, count, "RIGHT"))


@rule("shift_right_arithmetic")
def _shift_right(translator: Translator, x: View, count: View, *, out: Any) -> View:
    source = x.tensor.meaning
    if source and source.op_type == "BitCast" and count.tensor.holds(8 * x.dtype.itemsize - 1):  # jnp.signbit
        floats = dataclasses.replace(x, tensor=next(source.reads))
        return translator.call(lambda x: -_has_minus_sign(x).astype(out.dtype), floats)[0]
    return translator.call(_shift_with_sign, x, count)[0]


def _has_minus_sign(x: Array) -> Array:
    return (x < 0) | (1 / x < 0)  # -0.0 too


def _shift_with_sign(x: Array, count: Array) -> Array:
    signed = x.astype(f"int{8 * x.dtype.itemsize}")
    moved = _shifted(jnp.where(signed < 0, -1 - signed, signed), count, "RIGHT")
    return jnp.where(signed < 0, -1 - moved, moved).astype(x.dtype)


# Functions whose obvious spelling would lose the small values that they exist for


@rewrite("log1p")
def _log1p(x: Array, *, out: Any, **_: Any) -> Array:
    x = widened(x)
    total = 1 + x  # the quotient below undoes its rounding
    return jnp.where((total == 1) | (x == np.inf), x, jnp.log(total) * (x / (total - 1))).astype(out.dtype)


@rewrite("expm1")
def _expm1(x: Array, *, out: Any, **_: Any) -> Array:
    x = widened(x)
    grown = jnp.exp(x)
    near_zero = jnp.where(grown == 1, x, (grown - 1) * (x / jnp.log(grown)))  # likewise
    return jnp.where(jnp.abs(x) < 1, near_zero, grown - 1).astype(out.dtype)


@rule("erfc")
def _erfc(translator: Translator, x: View, *, out: Any) -> View:
    (y,) = translator.call(_complementary_error, x)
    y.tensor.meaning = Node("Erfc", [x.tensor])
    return y


def _complementary_error(x: Array) -> Array:
    """`1 - erf(x)` up to 1, and past that Laplace's continued fraction, with terms enough for the type."""
    wide = widened(x)
    square = jnp.maximum(wide, 1) ** 2
    fraction = square
    for n in range(24 if wide.dtype == np.float32 else 96, 0, -1):  # two of its levels at a time
        fraction = square + (2 * n - 1.5) - (n * (n - 0.5)) / fraction
    tail = jnp.where(wide < 30, jnp.exp(-square) * wide / (math.sqrt(math.pi) * fraction), 0)
    return jnp.where(wide > 1, tail, 1 - lax.erf(wide)).astype(x.dtype)


@rewrite("atan2")
def _atan2(y: Array, x: Array, *, out: Any) -> Array:
    up, across = jnp.abs(y), jnp.abs(x)
    angle = jnp.arctan(jnp.where(up == across, jnp.sign(up), up / across))  # 0 / 0 and inf / inf
    angle = jnp.where(_has_minus_sign(x), np.pi - angle, angle)
    return jnp.where(_has_minus_sign(y), -angle, angle)
