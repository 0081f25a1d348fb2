"""Comparisons, logic and bit operations, with NumPy's broadcasting."""

import functools

import numpy as np

from jaxonnx._core import (
    Array,
    Tensor,
    flag,
    in_float32,
    namespace,
    one_of,
    operator,
    require,
    require_integers,
    widened,
)


@operator("Where", since=9, folds=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Array:
    """`x` where `condition` holds, and `y` elsewhere."""
    require(condition.dtype == np.bool_, f"a condition of type {condition.dtype}", "bool")
    return in_float32(functools.partial(namespace(condition, x, y).where, condition), x, y)


@operator("Equal", since=7, folds=True, differentiable=False)
def equal(a: Tensor, b: Tensor) -> Array:
    """`a == b`."""
    return a == b


@operator("Less", since=7, folds=True, differentiable=False)
def less(a: Tensor, b: Tensor) -> Array:
    """`a < b`."""
    return a < b


@operator("LessOrEqual", since=12, folds=True, differentiable=False)
def less_or_equal(a: Tensor, b: Tensor) -> Array:
    """`a <= b`."""
    return a <= b


@operator("Greater", since=7, folds=True, differentiable=False)
def greater(a: Tensor, b: Tensor) -> Array:
    """`a > b`."""
    return a > b


@operator("GreaterOrEqual", since=12, folds=True, differentiable=False)
def greater_or_equal(a: Tensor, b: Tensor) -> Array:
    """`a >= b`."""
    return a >= b


@operator("IsNaN", since=9, folds=True, differentiable=False)
def is_nan(x: Tensor) -> Array:
    """Where `x` is NaN."""
    return namespace(x).isnan(x)


@operator("IsInf", since=10, folds=True, differentiable=False)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    """Where `x` is an infinity of a sign that is asked for."""
    x = widened(x)  # some 8-bit types have no infinity to compare with
    negative, positive = flag(detect_negative, "detect_negative"), flag(detect_positive, "detect_positive")
    return ((x == -np.inf) & negative) | ((x == np.inf) & positive)


@operator("Not", since=1, folds=True, differentiable=False)
def not_(x: Tensor) -> Array:
    """Where `x` is false."""
    return namespace(x).logical_not(x)


@operator("And", since=7, folds=True, differentiable=False)
def and_(a: Tensor, b: Tensor) -> Array:
    """Where both are true."""
    return namespace(a, b).logical_and(a, b)


@operator("Or", since=7, folds=True, differentiable=False)
def or_(a: Tensor, b: Tensor) -> Array:
    """Where either is true."""
    return namespace(a, b).logical_or(a, b)


@operator("Xor", since=7, folds=True, differentiable=False)
def xor(a: Tensor, b: Tensor) -> Array:
    """Where exactly one is true."""
    return namespace(a, b).logical_xor(a, b)


@operator("BitwiseNot", since=18, folds=True, differentiable=False)
def bitwise_not(x: Tensor) -> Array:
    """`~x`."""
    return ~x


@operator("BitwiseAnd", since=18, folds=True, differentiable=False)
def bitwise_and(a: Tensor, b: Tensor) -> Array:
    """`a & b`."""
    return a & b


@operator("BitwiseOr", since=18, folds=True, differentiable=False)
def bitwise_or(a: Tensor, b: Tensor) -> Array:
    """`a | b`."""
    return a | b


@operator("BitwiseXor", since=18, folds=True, differentiable=False)
def bitwise_xor(a: Tensor, b: Tensor) -> Array:
    """`a ^ b`."""
    return a ^ b


@operator("BitShift", since=11, folds=True, differentiable=False)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Array:
    """Shift `x` by `y` bits to the "LEFT" or "RIGHT". A negative or too large `y` shifts every bit out."""
    one_of(direction, "direction", ("LEFT", "RIGHT"))
    require_integers(x, "x")
    return x << y if direction == "LEFT" else x >> y
