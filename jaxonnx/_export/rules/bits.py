"""Primitives on the bits of numbers: shifts, counts and bitcasts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError, is_float, widened
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.arithmetic import binade, has_minus_sign, plain_cast
from jaxonnx._export.rules.elementwise import each
from jaxonnx._export.rules.indexing import take
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, arranged


def _width(dtype: Any) -> int:
    return jnp.finfo(dtype).bits if is_float(dtype) else jnp.iinfo(dtype).bits


def _unsigned(dtype: Any) -> np.dtype:
    return jnp.dtype(f"uint{_width(dtype)}")


def _in_a_word(x: Array) -> Array:
    """An integer's bits, as the low ones of a uint32 or uint64."""
    return x.astype(_unsigned(x.dtype)).astype(f"uint{max(_width(x.dtype), 32)}")


# Shifts. ONNX shifts unsigned integers only, and not by their whole width.


def _shifted(x: Array, count: Array, direction: str) -> Array:
    moved = each("BitShift", _in_a_word(x), _in_a_word(count), direction=direction).astype(x.dtype)
    return jnp.where(_in_a_word(count) < _width(x.dtype), moved, 0)


rewrite("shift_left")(lambda x, count, **_: _shifted(x, count, "LEFT"))
rewrite("shift_right_logical")(lambda x, count, **_: _shifted(x, count, "RIGHT"))


@rule("shift_right_arithmetic")
def _shift_right(translator: Translator, x: View, count: View, *, out: Any) -> View:
    floats = _read_from(x)
    if floats and is_float(floats.dtype) and count.tensor.holds(_width(x.dtype) - 1):  # jnp.signbit
        return translator.call(lambda x: -has_minus_sign(x).astype(out.dtype), floats)[0]
    return translator.call(_shift_with_sign, x, count)[0]


def _shift_with_sign(x: Array, count: Array) -> Array:
    signed = x.astype(f"int{_width(x.dtype)}")
    moved = _shifted(jnp.where(signed < 0, -1 - signed, signed), count, "RIGHT")
    return jnp.where(signed < 0, -1 - moved, moved).astype(x.dtype)


# Counts


@rewrite("population_count")
def _count_ones(x: Array, **_: Any) -> Array:
    """Add neighbouring bits, then neighbouring pairs of bits, and so on."""
    totals, run = _in_a_word(x), 1
    while run < _width(x.dtype):
        mask = totals.dtype.type(np.iinfo(totals.dtype).max // (2**run + 1))  # `run` ones, `run` zeros, ...
        totals, run = (totals & mask) + (totals >> run & mask), 2 * run
    return totals.astype(x.dtype)


@rewrite("clz")
def _count_leading_zeros(x: Array, *, out: Any) -> Array:
    filled, run = _in_a_word(x), 1
    while run < _width(x.dtype):  # set every bit below the highest
        filled, run = filled | filled >> run, 2 * run
    return (_width(x.dtype) - _count_ones(filled)).astype(x.dtype)


@rewrite("mulhi")
def _high_half_of_product(a: Array, b: Array, *, out: Any) -> Array:
    """Long multiplication, with two digits of half the width."""
    half = _width(a.dtype) // 2
    (a1, a0), (b1, b0) = (
        (word >> half, word & word.dtype.type(2**half - 1)) for word in map(_in_a_word, (a, b))
    )
    first = a1 * b0 + (a0 * b0 >> half)
    second = a0 * b1 + (first & first.dtype.type(2**half - 1))
    high = (a1 * b1 + (first >> half) + (second >> half)).astype(a.dtype)
    return high - jnp.where(a < 0, b, 0) - jnp.where(b < 0, a, 0)


# Bitcasts. ONNX has them only from opset 26, so floats are taken apart and put together by arithmetic.


@rule("bitcast_convert_type")
def _bitcast(translator: Translator, x: View, *, out: Any, **_: Any) -> View:
    x = _read_from(x) or x
    if x.dtype == out.dtype:
        return x
    (y,) = translator.call(_reinterpreted, x, out.dtype)
    if is_float(x.dtype) != is_float(out.dtype) and x.shape == y.shape:
        y.tensor.meaning = Node("BitCast", [arranged(translator.builder, x, y.layout)])
    return y


def _read_from(x: View) -> View | None:
    """The array of which `x` is a bitcast, if it is one."""
    source = x.tensor.meaning
    return (
        dataclasses.replace(x, tensor=next(source.reads)) if source and source.op_type == "BitCast" else None
    )


def _reinterpreted(x: Array, dtype: np.dtype) -> Array:
    if any(is_float(t) and t.itemsize == 1 for t in (x.dtype, dtype)):
        raise UnsupportedError("the bits of floats narrower than 16 have no ONNX form. Use ops.bit_cast")
    bits, old, new = _bits_of(x) if is_float(x.dtype) else _in_a_word(x), _width(x.dtype), _width(dtype)
    if old > new:  # the lowest bits come first, along a new last axis
        bits = bits[..., None] >> np.arange(0, old, new, dtype=bits.dtype)
    elif old < new:
        parts = jnp.unstack(bits.astype(f"uint{max(new, 32)}"), axis=-1)
        bits = jnp.asarray(sum(part << old * i for i, part in enumerate(parts)))
    return (
        _float_from(_in_a_word(bits.astype(_unsigned(dtype))), dtype)
        if is_float(dtype)
        else bits.astype(dtype)
    )


def _bits_of(x: Array) -> Array:
    """Every NaN gives the bits of the plain quiet one."""
    limits, wide = jnp.finfo(x.dtype), widened(x)
    word = _unsigned(wide.dtype).type
    place, power = binade(wide, limits)
    # The leading 1 of a normal number adds the 1 by which its exponent's field exceeds `place`.
    digits = plain_cast(jnp.where(jnp.isfinite(wide), jnp.abs(wide) / power, 2) * 2.0**limits.nmant, word)
    bits = (place.astype(word) << limits.nmant) + digits
    bits = jnp.where(jnp.isnan(wide), word(np.array(np.nan, x.dtype).view(_unsigned(x.dtype))), bits)
    return bits | has_minus_sign(wide).astype(word) << (limits.bits - 1)


def _float_from(bits: Array, dtype: np.dtype) -> Array:
    limits = jnp.finfo(dtype)
    wide = np.promote_types(dtype, np.float32)
    # For each value of the sign and the exponent: a power of two, and the digit before the point.
    powers = np.concatenate([[limits.minexp], np.arange(limits.minexp, limits.maxexp), [np.inf]])
    scales = jnp.asarray(np.concatenate([2.0**powers, -(2.0**powers)]), wide)
    leading = jnp.asarray(np.tile(np.arange(len(powers)) > 0, 2), wide)
    head = (bits >> limits.nmant).astype(np.int32)
    fraction = (bits & bits.dtype.type(2**limits.nmant - 1)).astype(wide) * 2.0**-limits.nmant
    y = take(scales, head, 0) * (take(leading, head, 0) + fraction)
    return jnp.where(jnp.isinf(y) & (fraction > 0), np.nan, y).astype(dtype)


@rewrite("nextafter")
def _next_after(x: Array, towards: Array, *, out: Any) -> Array:
    bits, smallest = lax.bitcast_convert_type(x, _unsigned(x.dtype)), jnp.finfo(x.dtype).smallest_subnormal
    y = lax.bitcast_convert_type(jnp.where((towards > x) == (x > 0), bits + 1, bits - 1), x.dtype)
    y = jnp.where(x == 0, jnp.where(towards > 0, smallest, -smallest), y)
    return jnp.where(jnp.isnan(x) | jnp.isnan(towards), np.nan, jnp.where(x == towards, towards, y))
