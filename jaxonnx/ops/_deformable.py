"""DeformConv: the sampler, and then a matrix product."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Ints, Tensor, opaque, operator, require, working_type
from jaxonnx._kernels import Window
from jaxonnx._kernels.convolution import add_bias, conv_window
from jaxonnx._kernels.sampler import Sampling, interpolate


@operator("DeformConv", since=19, learned=("w", "b"), positions="offset")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints | None = None,
) -> Array:
    """`conv`, with each tap moved by its own `offset`, read linearly, and scaled by its own `mask`.

    `y[n, m, p] = b[m] + sum(w[m, c, k] * mask[n, k, p] * x[n, c, at(k, p) + offset[n, k, p]])` over channels
    `c` and taps `k`, where `at` is the pixel that `conv` would read. The keywords are static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes. Outside it is 0.
        w: (M, C / group, *kernel).
        offset: (N, offset_group * taps * rank, *output), in pixels and in the order of the axes of `x`.
        b: (M,).
        mask: (N, offset_group * taps, *output); by default ones.
        strides, pads, dilations, group, kernel_shape: As for `conv`.
        offset_group: How many equal runs of channels have offsets and masks of their own.

    Returns:
        (N, M, *output), in the type of `x`.

    >>> deform_conv(np.array([[[0.0, 2.0, 4.0]]]), np.ones((1, 1, 1)), np.full((1, 1, 3), 0.5)).tolist()
    [[[1.0, 3.0, 2.0]]]
    """
    window = conv_window(x.shape, w.shape, strides, pads, dilations, group, "NOTSET", kernel_shape)
    (batch, channels), rank, taps = x.shape[:2], window.rank, math.prod(window.kernel)
    divides = offset_group >= 1 and channels % offset_group == 0
    require(divides, f"offset_group={offset_group}", f"a divisor of {channels} channels")
    for name, tensor, each in (("offset", offset, rank), ("mask", mask, 1)):
        expected = (batch, offset_group * taps * each, *window.output)
        if tensor is not None:
            require(tensor.shape == expected, f"{name} of shape {tensor.shape}", f"{expected}")

    dtype, images = working_type(x.dtype, offset.dtype), batch * offset_group
    moves = jnp.asarray(offset, dtype).reshape(images, taps, rank, *window.output)
    coordinates = [moves[:, :, axis] + _unmoved(window, axis, dtype) for axis in range(rank)]
    source = jnp.asarray(x, dtype).reshape(images, channels // offset_group, *window.size)
    columns = interpolate(source, coordinates, Sampling())
    if mask is not None:
        columns = columns * mask.astype(dtype).reshape(images, 1, taps, *window.output)

    depth = w.shape[1] * taps
    filters = w.astype(dtype).reshape(group, len(w) // group, depth)
    y = jnp.einsum("gmk,ngkp->ngmp", filters, columns.reshape(batch, group, depth, math.prod(window.output)))
    return add_bias(y.reshape(batch, len(w), *window.output), b).astype(x.dtype)


def _unmoved(window: Window, axis: int, dtype: np.dtype) -> Array:
    """Where each tap of each window lies along `axis` before its offset. Broadcasts to (1, taps, *output)."""
    taps = lax.broadcasted_iota(dtype, window.kernel, axis).reshape(1, -1, *[1] * window.rank)
    shape = [count if other == axis else 1 for other, count in enumerate(window.output)]
    starts = lax.broadcasted_iota(dtype, (1, 1, *shape), 2 + axis) * float(window.strides[axis])
    # Hidden from XLA, which would add the padding to the offsets first, and round them.
    return opaque(starts + taps * float(window.dilations[axis]) - float(window.pads[axis][0]))
