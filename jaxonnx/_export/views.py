"""JAX arrays as views of ONNX tensors. Transposes, broadcasts and axes of size 1 cost no node until needed.

So the channels stay first from one convolution to the next, whatever layout the JAX code has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Shape, Tensor

Layout: TypeAlias = Sequence[int | None]  # for each axis of a tensor, the array's axis that it holds, if any


@dataclass(frozen=True, eq=False)
class View:
    """An array of `shape`. Its axis i is the tensor's `axes[i]`, broadcast if that is None or has size 1."""

    tensor: Tensor
    axes: tuple[int | None, ...]
    shape: Shape

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def layout(self) -> list[int | None]:
        return [self.axes.index(a) if a in self.axes else None for a in range(len(self.tensor.shape))]

    @property
    def full_layout(self) -> list[int | None]:
        """The tensor's own layout if it has every axis, and otherwise the array's."""
        return list(range(len(self.shape))) if None in self.axes else self.layout

    @property
    def varying(self) -> list[int]:
        """The array's axes that are not broadcast, in the tensor's order."""
        return [axis for axis, size in zip(self.layout, self.tensor.shape) if axis is not None and size != 1]

    def with_axes(self, sources: Sequence[int | None], shape: Sequence[Any]) -> "View":
        """The array whose axis i is this one's `sources[i]`."""
        return View(self.tensor, tuple(None if a is None else self.axes[a] for a in sources), tuple(shape))

    def known(self) -> np.ndarray:
        """A constant's value."""
        order = [axis for axis in self.axes if axis is not None]
        data = self.tensor.stored.transpose(order + [a for a in range(len(self.layout)) if a not in order])
        sizes = [1 if axis is None else self.tensor.shape[axis] for axis in self.axes]
        return np.broadcast_to(data.reshape(sizes), self.shape)


def view(tensor: Tensor, layout: Layout | None = None, shape: Sequence[Any] | None = None) -> View:
    shape = tensor.shape if shape is None else tuple(shape)
    order = list(range(len(shape)) if layout is None else layout)
    return View(tensor, tuple(order.index(a) if a in order else None for a in range(len(shape))), shape)


def constant_view(builder: Builder, array: np.ndarray) -> View:
    """A constant, of which only one slice is stored along the axes where all are equal."""
    small = array
    for axis in range(array.ndim if array.size > 1 else 0):
        first = small.take([0], axis)
        small = first if np.broadcast_to(first, small.shape).tobytes() == small.tobytes() else small
    kept = [axis for axis, size in enumerate(small.shape) if size != 1]
    return view(builder.constant(small.squeeze()), kept, array.shape)


def arranged(builder: Builder, x: View, layout: Layout, *, any_rank: bool = False) -> Tensor:
    """A tensor in `layout`, with size 1 where `x` repeats. With `any_rank`, leading 1s may be left out."""
    tensor, varying = x.tensor, x.varying
    sources = [x.axes[axis] if axis in varying and axis is not None else None for axis in layout]
    shape = tuple(1 if source is None else tensor.shape[source] for source in sources)
    order = [source for source in sources if source is not None]
    if order != sorted(order):
        spare = [axis for axis in range(len(tensor.shape)) if axis not in order]
        if len(tensor.shape) == len(shape):
            return builder.transpose(tensor, [spare.pop() if a is None else a for a in sources])
        tensor = builder.transpose(tensor, spare + order)
    if any_rank and (1,) * (len(shape) - len(tensor.shape)) + tensor.shape == shape:
        return tensor
    return builder.reshape(tensor, shape)


def dense(builder: Builder, x: View, layout: Layout | None = None) -> Tensor:
    """The whole array as a tensor, by default in its own order of axes."""
    layout = range(len(x.shape)) if layout is None else layout
    return builder.expand(arranged(builder, x, layout), in_layout(x.shape, layout))


def in_layout(sizes: Sequence[Any], layout: Layout, otherwise: Any = 1) -> list[Any]:
    """One entry for each axis of an array, as one for each axis of a tensor."""
    return [otherwise if axis is None else sizes[axis] for axis in layout]


def leader(operands: Sequence[View]) -> View:
    """The operand whose layout the others should take: the largest, and data before weights."""
    return max(operands, key=lambda x: (not x.tensor.is_fixed, len(x.varying), len(x.tensor.shape)))
