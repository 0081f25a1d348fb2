"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError, is_float, is_symbolic
from jaxonnx._export.dtypes import has_kernel
from jaxonnx._export.rules.elementwise import cast
from jaxonnx._export.rules.nodes import merged, node
from jaxonnx._export.rules.windows import Window, windows_along
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense, view


class _Factor(NamedTuple):
    """An operand of a product. `free` maps its remaining axes, in the tensor's order, to the result's."""

    x: View
    batch: Sequence[int]
    summed: Sequence[int]
    free: dict[int, int]

    def size(self, axes: Any) -> Any:
        return math.prod(self.x.shape[axis] for axis in axes)


def _place(x: View, axis: int) -> int:
    return -1 if (place := x.axes[axis]) is None else place


def _factor(x: View, batch: Sequence[int], summed: Sequence[int], first: int) -> _Factor:
    free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
    long = sorted((axis for axis in free if x.shape[axis] != 1), key=lambda axis: _place(x, axis))
    return _Factor(x, batch, summed, {axis: first + free.index(axis) for axis in long})


@rule("dot_general")
def _product(translator: Translator, a: View, b: View, *, out: Any, dimension_numbers: Any, **_: Any) -> View:
    """One MatMul, with the operands on the sides where they need the fewest transposes."""
    builder, (summed, batch) = translator.builder, dimension_numbers
    widest = max(out.dtype, a.dtype, b.dtype, key=lambda dtype: (is_float(dtype), dtype.itemsize))
    a, b = (cast(builder, x, widest) for x in (a, b))
    factors = [
        _factor(a, batch[0], summed[0], len(batch[0])),
        _factor(b, batch[1], summed[1], len(a.shape) - len(summed[0])),
    ]
    left, right = sorted(
        factors, key=lambda f: (f.x.tensor.is_fixed, not set(f.x.varying[-1:]) & set(f.summed))
    )
    items = sorted(range(len(left.batch)), key=lambda i: _place(left.x, left.batch[i]))
    terms = sorted(range(len(left.summed)), key=lambda i: _place(left.x, left.summed[i]))
    leading, depth = [out.shape[i] for i in items], left.size(left.summed)
    # Against a plain matrix, MatMul takes any number of axes for the rows.
    rows = [left.size(left.free)] if items or not left.free else [left.x.shape[axis] for axis in left.free]
    columns = right.size(right.free)
    layouts = (
        [*(left.batch[i] for i in items), *left.free, *(left.summed[i] for i in terms)],
        [*(right.batch[i] for i in items), *(right.summed[i] for i in terms), *right.free],
    )
    inputs = [
        builder.reshape(dense(builder, left.x, layouts[0]), [*leading, *rows, depth]),
        builder.reshape(dense(builder, right.x, layouts[1]), [*leading, depth, columns]),
    ]
    y = builder.node("MatMul", inputs, a.dtype, (*leading, *rows, columns))
    layout = [*items, *(left.free.values() or [None]), *(right.free.values() or [None])]
    y = builder.reshape(y, [1 if axis is None else out.shape[axis] for axis in layout])
    return view(builder.cast(y, out.dtype), layout, out.shape)


@rewrite("conv_general_dilated")
def _convolution(
    x: Array,
    w: Array,
    *,
    out: Any,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    x = x.astype(out.dtype).transpose(dimension_numbers.lhs_spec)
    w = w.astype(out.dtype).transpose(dimension_numbers.rhs_spec)
    if batch_group_count > 1:  # each part of the batch has its own filters, as a group of channels would
        x = lax.collapse(jnp.moveaxis(x.reshape(batch_group_count, -1, *x.shape[1:]), 0, 1), 1, 3)
    shape = [out.shape[axis] for axis in dimension_numbers.out_spec]
    groups = feature_group_count * batch_group_count
    is_fixed = x.ndim > 2 and not is_symbolic(groups, w.shape) and 0 not in (*x.shape, *w.shape)
    if not is_fixed or not (has_kernel("Conv", out.dtype) or out.dtype == jnp.bfloat16):
        x = lax.pad(
            x, np.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(*p, n - 1) for p, n in zip(padding, lhs_dilation)]
        )
        y = _by_products(x, w, list(map(Window, w.shape[2:], window_strides, rhs_dilation)), groups, shape)
        return y.transpose(np.argsort(dimension_numbers.out_spec).tolist())
    how = {"group": int(groups), "dilations": list(map(int, rhs_dilation))}
    how["kernel_shape"] = list(w.shape[2:])
    if any(step != 1 for step in lhs_dilation):
        y = _transposed(x, w, padding, lhs_dilation, how)
        y = lax.slice(y, [0] * y.ndim, y.shape, [1, 1, *window_strides])
    else:
        if is_symbolic(padding) or np.min(padding) < 0:
            x, padding = _padded(x, padding), [(0, 0)] * len(padding)
        pads = np.transpose(padding).ravel().tolist()
        y = node("Conv", x, w, shape=shape, strides=list(map(int, window_strides)), pads=pads, **how)
    return y.transpose(np.argsort(dimension_numbers.out_spec).tolist())


def _by_products(x: Array, w: Array, windows: Sequence[Window], groups: Any, shape: Sequence[Any]) -> Array:
    """A convolution as a product with the image's patches, for the types and filters that Conv lacks."""
    for axis, window in enumerate(windows, start=2):
        x = windows_along(x, axis, window, shape[axis])
    patches = x.reshape(x.shape[0], groups, w.shape[1], *x.shape[2:])
    filters = w.reshape(groups, w.shape[0] // groups, *w.shape[1:])
    summed = [2, *range(3 + len(windows), patches.ndim)], list(range(2, filters.ndim))
    y = lax.dot_general(patches, filters, (summed, ([1], [0])))
    return merged(jnp.moveaxis(y, (0, -1), (1, 2)), 1, 3)


def _padded(x: Array, padding: Any) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *((a, b, 0) for a, b in padding)])


def _transposed(x: Array, w: Array, padding: Any, strides: Sequence[int], how: dict[str, Any]) -> Array:
    """A convolution over a dilated input is a ConvTranspose with flipped filters."""
    if is_symbolic(padding):
        raise UnsupportedError(
            "a transposed convolution needs padding of a fixed size. Crop its result instead"
        )
    groups, kernel = how["group"], w.shape[2:]
    filters = lax.collapse(w.reshape(groups, -1, w.shape[1], *kernel).swapaxes(1, 2), 0, 2)
    reach = (np.array(kernel) - 1) * how["dilations"]
    trimmed = reach[:, None] - np.array(padding)  # from each end of the full result
    pads, added = np.maximum(trimmed, 0), np.maximum(-trimmed, 0)
    extra = np.minimum(added[:, 1], np.array(strides) - 1)
    added[:, 1] -= extra
    growth = (reach - pads.sum(axis=1) + extra + 1).tolist()
    y = node(
        "ConvTranspose",
        x,
        jnp.flip(filters, range(2, w.ndim)),
        shape=(
            x.shape[0],
            w.shape[0],
            *((n - 1) * s + more for n, s, more in zip(x.shape[2:], strides, growth)),
        ),
        strides=list(map(int, strides)),
        pads=pads.T.ravel().tolist(),
        output_padding=extra.tolist(),
        **how,
    )
    return _padded(y, added.tolist())
