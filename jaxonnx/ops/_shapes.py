"""Operators that read or change a shape, and leave the elements as they are."""

import math

import numpy as np

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    axes_of,
    axis_of,
    flag,
    in_float32,
    ints,
    namespace,
    operator,
    plain,
    require,
    revision_of,
)
from jaxonnx._kernels import CONCATENATION, ELEMENTWISE


@operator("Shape", metadata=("data",), folds=True, differentiable=False)
def shape(data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    """The sizes of the axes of `data` from `start` up to `end`."""
    return np.array(data.shape[start:end], np.int64)


@operator("Size", metadata=("data",), folds=True, differentiable=False)
def size(data: Tensor) -> Tensor:
    """The number of elements of `data`."""
    return np.array(data.size, np.int64)


@operator("Reshape", since=5, static=("shape",), folds=True, rearranges=True)
def reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Array:
    """Give `data` a new shape. One size may be -1; a 0 keeps that axis's size, unless `allowzero`."""
    given = ints(shape, "shape")
    keeps = not flag(allowzero, "allowzero")
    sizes = [data.shape[i] if n == 0 and keeps and i < data.ndim else n for i, n in enumerate(given)]
    if -1 in sizes and (rest := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = data.size // rest
    fits = min(sizes, default=0) >= 0 and math.prod(sizes) == data.size
    require(fits, f"shape={list(given)}", f"one that holds the {data.size} elements of {data.shape}")
    return data.reshape(sizes)


@operator("Flatten", folds=True, rearranges=True)
def flatten(x: Tensor, *, axis: int = 1) -> Array:
    """Merge the axes before `axis` into rows, and the rest into columns."""
    require(-x.ndim <= axis <= x.ndim, f"axis={axis}", f"{-x.ndim} to {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=("axes",), folds=True, rearranges=True)
def squeeze(data: Tensor, axes: Ints | None = None) -> Array:
    """Drop the `axes`, which must have size 1; by default every such axis."""
    return data.squeeze(None if axes is None else axes_of(axes, data.ndim))


@operator("Unsqueeze", static=("axes",), folds=True, rearranges=True)
def unsqueeze(data: Tensor, axes: Ints) -> Array:
    """Insert axes of size 1. `axes` are their positions in the result."""
    return namespace(data).expand_dims(data, axes_of(axes, data.ndim + np.size(axes)))


@operator("Transpose", folds=True, rearranges=True)
def transpose(data: Tensor, *, perm: Ints | None = None) -> Array:
    """Permute the axes; by default, reverse them."""
    order = tuple(range(data.ndim))[::-1] if perm is None else axes_of(perm, data.ndim, "perm")
    require(len(order) == data.ndim, f"perm={list(order)}", f"all {data.ndim} axes")
    return data.transpose(order)


@operator("Concat", since=4, folds=True, rearranges=True, channels_last=CONCATENATION)
def concat(*inputs: Tensor, axis: int) -> Array:
    """Join tensors along `axis`."""
    require(inputs, "no inputs", "at least one")
    xp, axis = namespace(*inputs), axis_of(axis, inputs[0].ndim)
    return in_float32(lambda *parts: xp.concatenate(parts, axis), *inputs)


@operator("Expand", since=8, static=("shape",), folds=True, rearranges=True)
def expand(x: Tensor, shape: Ints) -> Array:
    """Broadcast `x` and `shape` against each other."""
    sizes = np.broadcast_shapes(x.shape, ints(shape, "shape"))
    return in_float32(lambda x: namespace(x).broadcast_to(x, sizes), x)


@operator("Identity", runs="graph", rearranges=True, channels_last=ELEMENTWISE)
def identity(x: Tensor) -> Array:
    """`x` itself. In a model it may be a sequence, an optional or a map too."""
    return x


@revision_of(squeeze)
def squeeze_all_if_no_axes(data: Tensor, axes: Ints | None = None) -> Array:
    """In a file, an empty list of axes is the same as none, as it is in ONNX Runtime."""
    return plain(squeeze)(data, axes if axes is not None and np.size(axes) else None)
