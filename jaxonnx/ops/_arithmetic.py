"""Elementwise arithmetic, with NumPy's broadcasting."""

import functools
import operator as arithmetic
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    Tensor,
    canonical,
    divided,
    flag,
    in_float32,
    is_float,
    is_integer,
    namespace,
    one_element,
    opaque,
    operator,
    require,
    type_of,
    widened,
    working_type,
)
from jaxonnx._kernels import ELEMENTWISE, integer_mean


@operator("Add", since=7, folds=True, hides_literals=True, channels_last=ELEMENTWISE)
def add(a: ArrayLike, b: ArrayLike) -> Array:
    """`a + b`.

    Elementwise; `a` and `b` broadcast as in NumPy. A Python number takes the other operand's type.
    """
    return in_float32(arithmetic.add, a, b)


@operator("Sub", since=7, folds=True, hides_literals=True, fixed=("a", "b"), channels_last=ELEMENTWISE)
def sub(a: ArrayLike, b: ArrayLike) -> Array:
    """`a - b`.

    Elementwise; `a` and `b` broadcast as in NumPy. A Python number takes the other operand's type.
    """
    return in_float32(arithmetic.sub, a, b)


@operator("Mul", since=7, folds=True, hides_literals=True, channels_last=ELEMENTWISE)
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """`a * b`.

    Elementwise; `a` and `b` broadcast as in NumPy. A Python number takes the other operand's type.
    """
    return in_float32(arithmetic.mul, a, b)


@operator("Div", since=7, folds=True, fixed=("a", "b"), channels_last=ELEMENTWISE)
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """`a / b`. Integers round towards zero.

    Elementwise; `a` and `b` broadcast as in NumPy.

    >>> div(np.array([7, -7]), 2).tolist()
    [3, -3]
    """
    return in_float32(quotient, a, b)


def quotient(a: Array, b: Tensor) -> Array:
    if is_integer(a.dtype) and is_integer(b.dtype):
        return (a - namespace(a, b).fmod(a, b)) // b
    is_real = namespace(a, b) is jnp and is_float(jnp.result_type(a, b))
    return divided(a, b) if is_real else a / b


@operator("Mod", since=10, folds=True, fixed=("a", "b"))
def mod(a: ArrayLike, b: ArrayLike, *, fmod: int = 0) -> Array:
    """The remainder of `a / b`. It has the sign of `b`, or with `fmod` that of `a`.

    Elementwise; `a` and `b` broadcast as in NumPy.

    >>> mod(-7, 3).tolist(), mod(-7, 3, fmod=1).tolist()
    (2, -1)
    """
    return in_float32(namespace(a, b).fmod if flag(fmod, "fmod") else _floored_remainder, a, b)


def _floored_remainder(a: Array, b: Array) -> Array:
    xp = namespace(a, b)
    rest = xp.mod(a, b)
    if xp is np or not is_float(rest.dtype):
        return rest
    # A zero takes the sign of `b` too. Subtracting +0 keeps that sign, and brings the derivative back.
    zero = jax.lax.stop_gradient(jnp.copysign(jnp.zeros_like(rest), b))
    return jnp.where(rest == 0, zero - (jax.lax.stop_gradient(rest) - rest), rest)


@operator("Pow", since=7, folds=True, fixed=("x", "y"), channels_last=ELEMENTWISE)
def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """`x ** y` in the type of `x`, whatever the type of `y`. A root has derivative 0 at and below 0.

    Elementwise; `x` and `y` broadcast as in NumPy. Powers of integers round towards zero.
    """
    xp, x, y = namespace(x, y), cast(Array, x), cast(Array, y)
    if getattr(x, "weak_type", False) and is_float(y.dtype):
        x = x.astype(y.dtype)  # a Python number has no type of its own to keep
    if is_integer(x.dtype):
        return _integer_power(x, y)
    wide = working_type(x.dtype)
    base, exponent = x.astype(wide), y.astype(wide)
    if xp is np:
        return xp.power(base, exponent).astype(x.dtype)
    # These conditions vanish at compile time when the exponent is a constant whole number.
    steep = (base == 0) & (exponent >= 0) & (exponent < 1)
    unreal = (base < 0) & (base > -np.inf) & (exponent != jnp.floor(exponent))
    power = opaque(jnp.where(steep | unreal, 1, opaque(base)) ** exponent)
    return jnp.where(unreal, np.nan, jnp.where(steep & (exponent > 0), 0, power)).astype(x.dtype)


def _integer_power(x: Array, y: Array) -> Array:
    """Exact for a whole exponent, and rounded towards zero for a negative or fractional one."""
    xp = namespace(x, y)
    # Past 63 only 0, 1 and -1 do not overflow, and they need no more than the parity.
    count = xp.where((y > 63) | (y < 0), 62 + y % 2, y).astype(x.dtype)
    exact = xp.where((y < 0) & (xp.abs(x) != 1), xp.zeros((), x.dtype), xp.power(x, count))
    if is_integer(y.dtype):
        return exact
    wide = np.float64 if xp is np else canonical(np.float64)
    return xp.where(y == xp.floor(y), exact, xp.power(x.astype(wide), y.astype(wide)).astype(x.dtype))


@operator("Neg", since=6, folds=True, channels_last=ELEMENTWISE)
def neg(x: ArrayLike) -> Array:
    """`-x`.

    Elementwise: the result has the shape of `x`.
    """
    return -cast(Array, x)


@operator("Abs", since=6, folds=True, channels_last=ELEMENTWISE)
def abs(x: ArrayLike) -> Array:
    """`|x|`, with derivative 0 at 0.

    Elementwise: the result has the shape of `x`.
    """
    return magnitude(x)


def magnitude(x: ArrayLike) -> Array:
    xp = namespace(x)
    return xp.where(x == 0, xp.zeros((), type_of(x)), xp.abs(x))


@operator("Sign", since=9, folds=True)
def sign(x: ArrayLike) -> Array:
    """-1, 0 or 1, as `x` is negative, zero or positive.

    Elementwise: the result has the shape of `x`.
    """
    return namespace(x).sign(x)


@operator("Reciprocal", since=6, folds=True, channels_last=ELEMENTWISE)
def reciprocal(x: ArrayLike) -> Array:
    """`1 / x`.

    Elementwise: the result has the shape of `x`.
    """
    return opaque(namespace(x).reciprocal(opaque(x)))


@operator("Floor", since=6, folds=True)
def floor(x: ArrayLike) -> Array:
    """The largest whole number that is not above `x`.

    Elementwise: the result has the shape of `x`.
    """
    return namespace(x).floor(x)


@operator("Ceil", since=6, folds=True)
def ceil(x: ArrayLike) -> Array:
    """The smallest whole number that is not below `x`.

    Elementwise: the result has the shape of `x`.
    """
    return namespace(x).ceil(x)


@operator("Round", since=11, folds=True)
def round(x: ArrayLike) -> Array:
    """Round to the nearest whole number, and halves to the even one.

    Elementwise: the result has the shape of `x`.

    >>> round(np.array([0.5, 1.5, 2.6])).tolist()
    [0.0, 2.0, 3.0]
    """
    return namespace(x).rint(x) if is_float(type_of(x)) else cast(Array, x)


def _extreme(name: str, inputs: tuple[ArrayLike, ...]) -> Array:
    require(inputs, "no inputs", "at least one")
    choose = getattr(namespace(*inputs), name)
    # On a CPU, XLA hands `max` and a sum after it to a library that drops NaN. `opaque` prevents that.
    return in_float32(lambda *xs: functools.reduce(lambda a, b: opaque(choose(a, b)), xs), *inputs)


@operator("Min", since=6, folds=True, fixed=(0, 1), channels_last=ELEMENTWISE)
def min(*inputs: ArrayLike) -> Array:
    """The elementwise minimum. NaN wins, and two tied inputs share the gradient.

    It takes one input or more, which broadcast as in NumPy.
    """
    return _extreme("minimum", inputs)


@operator("Max", since=6, folds=True, fixed=(0, 1), channels_last=ELEMENTWISE)
def max(*inputs: ArrayLike) -> Array:
    """The elementwise maximum. NaN wins, and two tied inputs share the gradient.

    It takes one input or more, which broadcast as in NumPy.
    """
    return _extreme("maximum", inputs)


def _total(inputs: tuple[ArrayLike, ...], divisor: int) -> Array:
    require(inputs, "no inputs", "at least one")
    dtype = namespace(*inputs).result_type(*inputs)
    terms = [widened(cast(Array, x).astype(dtype)) for x in inputs]

    def add_up(*terms: Array) -> Array:
        return functools.reduce(arithmetic.add, terms)

    if divisor == 1:
        return add_up(*terms).astype(dtype)
    if is_integer(dtype):
        return integer_mean(add_up, terms, divisor)
    return quotient(add_up(*terms), np.array(divisor, terms[0].dtype)).astype(dtype)


@operator("Sum", since=6, folds=True, hides_literals=True, channels_last=ELEMENTWISE)
def sum(*inputs: ArrayLike) -> Array:
    """`inputs[0] + inputs[1] + ...`, added up in at least float32.

    Elementwise, over one input or more, which broadcast as in NumPy. `reduce_sum` sums over axes.
    """
    return _total(inputs, 1)


@operator("Mean", since=6, folds=True, hides_literals=True, channels_last=ELEMENTWISE)
def mean(*inputs: ArrayLike) -> Array:
    """`(inputs[0] + inputs[1] + ...) / len(inputs)`, added up in at least float32.

    Elementwise, over one input or more, which broadcast as in NumPy. `reduce_mean` averages over axes.
    """
    return _total(inputs, len(inputs))


@operator("Clip", since=6, folds=True, fixed=("min", "max"), channels_last=ELEMENTWISE)
def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """Limit `x` to `[min, max]`, by default its type's finite range. If the bounds cross, `max` wins.

    Exactly on a bound, the gradient goes to `x`. `x` has any shape. Each bound is one element, and may be
    traced.

    >>> clip(np.array([-5, 1, 9]), 0, 6).tolist()
    [0, 1, 6]
    """
    xp, x = namespace(x, min, max), cast(Array, x)
    limits = jnp.finfo(x.dtype) if is_float(x.dtype) else jnp.iinfo(x.dtype)
    low = xp.asarray(limits.min, x.dtype) if min is None else one_element(min, "min").astype(x.dtype)
    high = xp.asarray(limits.max, x.dtype) if max is None else one_element(max, "max").astype(x.dtype)

    def limited(x: Array, low: Array, high: Array) -> Array:
        raised = xp.where(x < low, low, x)
        return xp.where(raised > high, high, raised)

    return in_float32(limited, x, low, high)
