"""Operators that read or change a shape, and leave the elements as they are."""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    Ints,
    Tensor,
    as_sizes,
    axes_of,
    axis_of,
    flag,
    in_float32,
    ints,
    is_symbolic,
    namespace,
    operator,
    plain,
    require,
    revision_of,
    same_size,
    sizes_of,
)
from jaxonnx._kernels import CONCATENATION, ELEMENTWISE


@operator("Shape", metadata=("data",), folds=True, differentiable=False)
def shape(data: Tensor, *, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the axes of `data` from `start` up to `end`.

    The bounds work as in a Python slice. Inside your own `jit` the result is traced, so use `data.shape`
    where a static value is needed.

    >>> shape(np.zeros((2, 3, 4)), start=1).tolist()
    [3, 4]
    """
    return cast(Array, as_sizes(data.shape[start:end]))


@operator("Size", metadata=("data",), folds=True, differentiable=False)
def size(data: Tensor) -> Array:
    """The number of elements of `data`.

    The result is a scalar. Inside your own `jit` it is traced, so use `data.size` where a static value is
    needed.

    >>> size(np.zeros((2, 3))).tolist()
    6
    """
    return cast(Array, as_sizes(data.size))


@operator("Reshape", since=5, static=("shape",), folds=True, rearranges=True)
def reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Array:
    """Give `data` a new shape. One size may be -1; a 0 keeps that axis's size, unless `allowzero`.

    The elements keep their row-major order, and the -1 becomes whatever holds them all. `shape` is static.

    >>> reshape(np.zeros((2, 3, 4)), [0, -1]).shape
    (2, 12)
    """
    given = ints(shape, "shape")
    keeps = not flag(allowzero, "allowzero")
    sizes = [data.shape[i] if n == 0 and keeps and i < data.ndim else n for i, n in enumerate(given)]
    if is_symbolic(sizes, data.shape):
        return jnp.reshape(data, sizes)
    if -1 in sizes and (rest := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = data.size // rest
    fits = min(sizes, default=0) >= 0 and math.prod(sizes) == data.size
    require(fits, f"shape={list(given)}", f"one that holds the {data.size} elements of {data.shape}")
    return cast(Array, data.reshape(sizes))


@operator("Flatten", folds=True, rearranges=True)
def flatten(x: Tensor, *, axis: int = 1) -> Array:
    """Merge the axes before `axis` into rows, and the rest into columns.

    The result is always a matrix: `(prod(x.shape[:axis]), prod(x.shape[axis:]))`.

    >>> flatten(np.zeros((2, 3, 4)), axis=2).shape
    (6, 4)
    """
    require(-x.ndim <= axis <= x.ndim, f"axis={axis}", f"{-x.ndim} to {x.ndim}")
    return cast(Array, x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", static=("axes",), folds=True, rearranges=True)
def squeeze(data: Tensor, axes: Ints | None = None) -> Array:
    """Drop the `axes`, which must have size 1; by default every such axis.

    `axes` is static. An empty list drops none.

    >>> squeeze(np.zeros((1, 3, 1)), [-1]).shape
    (1, 3)
    """
    ones = [axis for axis, n in enumerate(data.shape) if same_size(n, 1)] if axes is None else axes
    return cast(Array, data.squeeze(axes_of(ones, data.ndim)))


@revision_of(squeeze)
def squeeze_all_if_no_axes(data: Tensor, axes: Ints | None = None) -> Array:
    """In a file, an empty list of axes is the same as none, as it is in ONNX Runtime."""
    return plain(squeeze)(data, axes if axes is not None and np.size(axes) else None)


@operator("Unsqueeze", static=("axes",), folds=True, rearranges=True)
def unsqueeze(data: Tensor, axes: Ints) -> Array:
    """Insert axes of size 1. `axes` are their positions in the result.

    `axes` is static, and negative ones count from the result's end.

    >>> unsqueeze(np.zeros((2, 3)), [0, -1]).shape
    (1, 2, 3, 1)
    """
    return namespace(data).expand_dims(data, axes_of(axes, data.ndim + np.size(axes)))


@operator("Transpose", folds=True, rearranges=True)
def transpose(data: Tensor, *, perm: Ints | None = None) -> Array:
    """Permute the axes; by default, reverse them.

    Axis i of the result is axis `perm[i]` of `data`.

    >>> transpose(np.zeros((2, 3, 4)), perm=[2, 0, 1]).shape
    (4, 2, 3)
    """
    order = tuple(range(data.ndim))[::-1] if perm is None else axes_of(perm, data.ndim, "perm")
    require(len(order) == data.ndim, f"perm={list(order)}", f"all {data.ndim} axes")
    return cast(Array, data.transpose(order))


@operator("Concat", since=4, folds=True, rearranges=True, channels_last=CONCATENATION)
def concat(*inputs: Tensor, axis: int) -> Array:
    """Join tensors along `axis`.

    They must agree in rank, and in the size of every other axis.

    >>> concat(np.array([[1], [2]]), np.array([[3], [4]]), axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    require(inputs, "no inputs", "at least one")
    xp, axis = namespace(*inputs), axis_of(axis, inputs[0].ndim)
    return in_float32(lambda *parts: xp.concatenate(parts, axis), *inputs)


@operator("Expand", since=8, static=("shape",), folds=True, rearranges=True)
def expand(x: ArrayLike, shape: Ints) -> Array:
    """Broadcast `x` and `shape` against each other.

    `shape` is static. Unlike in `np.broadcast_to`, a 1 in it keeps the size that `x` has.

    >>> expand(np.array([[1], [2]]), [1, 3]).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    sizes = jnp.broadcast_shapes(np.shape(x), sizes_of(shape, "shape"))
    return in_float32(lambda x: namespace(x).broadcast_to(x, sizes), x)


@operator("Identity", runs="graph", rearranges=True, channels_last=ELEMENTWISE)
def identity(x: Tensor) -> Array:
    """`x` itself, of any shape and type.

    In a model it may be a sequence, an optional or a map too.

    >>> identity(np.array([1, 2])).tolist()
    [1, 2]
    """
    return cast(Array, x)
