"""Elementwise arithmetic, with NumPy's broadcasting."""

from jaxonnx.ops._dtypes import is_integer
from jaxonnx.ops._registry import operator
from jaxonnx.ops._values import Array, Tensor, namespace


@operator("Add", since=7, folds=True)
def add(a: Tensor, b: Tensor) -> Array:
    """`a + b`."""
    return a + b


@operator("Sub", since=7, folds=True)
def sub(a: Tensor, b: Tensor) -> Array:
    """`a - b`."""
    return a - b


@operator("Mul", since=7, folds=True)
def mul(a: Tensor, b: Tensor) -> Array:
    """`a * b`."""
    return a * b


@operator("Div", since=7, folds=True)
def div(a: Tensor, b: Tensor) -> Array:
    """`a / b`. Integers round towards zero."""
    if is_integer(a.dtype) and is_integer(b.dtype):
        return (a - namespace(a, b).fmod(a, b)) // b
    return a / b
