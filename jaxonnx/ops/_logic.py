"""Comparisons, logic and bit operations, with NumPy's broadcasting."""

import functools
from typing import Literal, cast, get_args

import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    flag,
    in_float32,
    namespace,
    one_of,
    operator,
    require,
    require_integers,
    type_of,
    widened,
)

Shift = Literal["LEFT", "RIGHT"]
_discrete = functools.partial(operator, folds=True, differentiable=False)


@operator("Where", since=9, folds=True)
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`x` where `condition` holds, and `y` elsewhere.

    Elementwise; all three broadcast as in NumPy. `condition` must be of type bool.
    """
    dtype = type_of(condition)
    require(dtype == np.bool_, f"a condition of type {dtype}", "bool")
    return in_float32(functools.partial(namespace(condition, x, y).where, condition), x, y)


@_discrete("Equal", since=7)
def equal(a: ArrayLike, b: ArrayLike) -> Array:
    """`a == b`.

    Elementwise; `a` and `b` broadcast as in NumPy. The result is bool, and false wherever an operand is
    NaN.
    """
    return cast(Array, a == b)


@_discrete("Less", since=7)
def less(a: ArrayLike, b: ArrayLike) -> Array:
    """`a < b`.

    Elementwise; `a` and `b` broadcast as in NumPy. The result is bool, and false wherever an operand is
    NaN.
    """
    return cast(Array, a) < cast(Array, b)


@_discrete("LessOrEqual", since=12)
def less_or_equal(a: ArrayLike, b: ArrayLike) -> Array:
    """`a <= b`.

    Elementwise; `a` and `b` broadcast as in NumPy. The result is bool, and false wherever an operand is
    NaN.
    """
    return cast(Array, a) <= cast(Array, b)


@_discrete("Greater", since=7)
def greater(a: ArrayLike, b: ArrayLike) -> Array:
    """`a > b`.

    Elementwise; `a` and `b` broadcast as in NumPy. The result is bool, and false wherever an operand is
    NaN.
    """
    return cast(Array, a) > cast(Array, b)


@_discrete("GreaterOrEqual", since=12)
def greater_or_equal(a: ArrayLike, b: ArrayLike) -> Array:
    """`a >= b`.

    Elementwise; `a` and `b` broadcast as in NumPy. The result is bool, and false wherever an operand is
    NaN.
    """
    return cast(Array, a) >= cast(Array, b)


@_discrete("IsNaN", since=9)
def is_nan(x: ArrayLike) -> Array:
    """Where `x` is NaN.

    Elementwise: the result is bool, in the shape of `x`.
    """
    return namespace(x).isnan(x)


@_discrete("IsInf", since=10)
def is_inf(x: ArrayLike, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    """Where `x` is an infinity of a sign that is asked for.

    Elementwise: the result is bool, in the shape of `x`.
    """
    x = widened(x)  # some 8-bit types have no infinity to compare with
    negative, positive = flag(detect_negative, "detect_negative"), flag(detect_positive, "detect_positive")
    return ((x == -np.inf) & negative) | ((x == np.inf) & positive)


@_discrete("Not", since=1)
def not_(x: ArrayLike) -> Array:
    """Where `x` is false.

    Elementwise: the result is bool, in the shape of `x`.
    """
    return namespace(x).logical_not(x)


@_discrete("And", since=7)
def and_(a: ArrayLike, b: ArrayLike) -> Array:
    """Where both are true.

    Elementwise, on bools; `a` and `b` broadcast as in NumPy.
    """
    return namespace(a, b).logical_and(a, b)


@_discrete("Or", since=7)
def or_(a: ArrayLike, b: ArrayLike) -> Array:
    """Where either is true.

    Elementwise, on bools; `a` and `b` broadcast as in NumPy.
    """
    return namespace(a, b).logical_or(a, b)


@_discrete("Xor", since=7)
def xor(a: ArrayLike, b: ArrayLike) -> Array:
    """Where exactly one is true.

    Elementwise, on bools; `a` and `b` broadcast as in NumPy.
    """
    return namespace(a, b).logical_xor(a, b)


@_discrete("BitwiseNot", since=18)
def bitwise_not(x: ArrayLike) -> Array:
    """`~x`: every bit of an integer flipped.

    Elementwise: the result has the shape of `x`.
    """
    return ~cast(Array, x)


@_discrete("BitwiseAnd", since=18)
def bitwise_and(a: ArrayLike, b: ArrayLike) -> Array:
    """`a & b`.

    Elementwise, on integers of one type; `a` and `b` broadcast as in NumPy.
    """
    return cast(Array, a) & cast(Array, b)


@_discrete("BitwiseOr", since=18)
def bitwise_or(a: ArrayLike, b: ArrayLike) -> Array:
    """`a | b`.

    Elementwise, on integers of one type; `a` and `b` broadcast as in NumPy.
    """
    return cast(Array, a) | cast(Array, b)


@_discrete("BitwiseXor", since=18)
def bitwise_xor(a: ArrayLike, b: ArrayLike) -> Array:
    """`a ^ b`.

    Elementwise, on integers of one type; `a` and `b` broadcast as in NumPy.
    """
    return cast(Array, a) ^ cast(Array, b)


@_discrete("BitShift", since=11)
def bit_shift(x: ArrayLike, y: ArrayLike, *, direction: Shift) -> Array:
    """Shift `x` by `y` bits to the "LEFT" or "RIGHT". A negative or too large `y` shifts every bit out.

    Elementwise, on integers of one type; `x` and `y` broadcast as in NumPy.

    >>> bit_shift(np.array([1, 3]), 2, direction="LEFT").tolist()
    [4, 12]
    """
    one_of(direction, "direction", get_args(Shift))
    require_integers(x, "x")
    x, y = cast(Array, x), cast(Array, y)
    return x << y if direction == "LEFT" else x >> y
