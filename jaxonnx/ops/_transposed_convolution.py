"""ConvTranspose."""

import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    ints,
    is_half,
    one_of,
    operator,
    require,
    require_feasible,
    require_rank,
    widened,
    with_gradients,
)
from jaxonnx._kernels import AutoPad, pad_pairs, per_axis, sliding_window, split_padding
from jaxonnx._kernels.convolution import add_bias, convolve


@operator("ConvTranspose", learned=("w", "b"))
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Array:
    """The transpose of `conv`: each pixel of `x` adds a scaled copy of the filters to the result.

    `x[n, c, i] * w[c, m, k]` is added to `y[n, m, i * stride + k * dilation - pad]`. An axis of `n` pixels
    gets `stride * (n - 1) + dilation * (kernel - 1) + 1 + output_padding`, less its `pads`. The keywords are
    static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes.
        w: (C, M / group, *kernel).
        b: (M,).
        strides, dilations: One for each spatial axis; by default 1.
        pads: What is cut off the result: all the starts, and then all the ends.
        group: How many equal runs of channels have filters of their own.
        auto_pad: "SAME_UPPER" and "SAME_LOWER" choose the pads that give `n * stride`, with an odd one at
            the end or at the start. "VALID" means none.
        kernel_shape: If given, it must be that of `w`.
        output_padding: Added to the end of each spatial axis.
        output_shape: The result's spatial shape, which then chooses the pads.

    Returns:
        (N, M, *output), in the type of `x`.

    >>> conv_transpose(np.array([[[1.0, 10.0]]]), np.array([[[1.0, 2.0, 3.0]]]), strides=[2]).tolist()
    [[[1.0, 2.0, 13.0, 20.0, 30.0]]]
    """
    require_rank(x, "x", 3, or_more=True)
    require_rank(w, "filters", x.ndim)
    require(w.shape[0] == x.shape[1], f"{x.shape[1]} input channels", f"{w.shape[0]}")
    require(group >= 1 and w.shape[0] % group == 0, f"group={group}", f"a divisor of {w.shape[0]} channels")
    one_of(auto_pad, "auto_pad", get_args(AutoPad))
    rank, size, kernel = x.ndim - 2, x.shape[2:], w.shape[2:]
    given = kernel if kernel_shape is None else ints(kernel_shape, "kernel_shape")
    require(given == kernel, f"kernel_shape={list(given)}", f"the filters' {list(kernel)}")
    steps, spacing = per_axis(strides, "strides", rank), per_axis(dilations, "dilations", rank)
    extra = per_axis(output_padding, "output_padding", rank, 0)
    whole = [s * (n - 1) + d * (k - 1) + 1 + e for n, k, s, d, e in zip(size, kernel, steps, spacing, extra)]

    pairs = pad_pairs(pads, rank)
    require(auto_pad == "NOTSET" or not np.any(pairs), f"pads with auto_pad={auto_pad!r}", "only one of them")
    output = () if output_shape is None else ints(output_shape, "output_shape")
    if len(output) == x.ndim:
        output = output[2:]  # some exporters write the batch and channels too
    if not output and auto_pad.startswith("SAME"):
        output = tuple(n * s for n, s in zip(size, steps))
    if output:
        output = per_axis(output, "output_shape", rank, 0)
        # An output that is longer than the filters reach grows at its end.
        starts = [split_padding(max_dim(full - n, 0), auto_pad)[0] for full, n in zip(whole, output)]
    else:
        starts = [before for before, _ in pairs]
        output = tuple(full - sum(pair) for full, pair in zip(whole, pairs))
        require(all(n >= 0 for n in output), f"pads that leave the shape {output}", "no negative size")

    require_feasible((x.shape[0], w.shape[1] * group, *map(max_dim, whole, output)), x.shape)
    if 0 in (*x.shape, *w.shape):
        return add_bias(jnp.zeros((x.shape[0], w.shape[1] * group, *output), x.dtype), b)
    y = _uncropped(jnp.asarray(x), jnp.asarray(w, x.dtype), steps, spacing, group)
    crop = [(-start, start + n - full, 0) for start, n, full in zip(starts, output, y.shape[2:])]
    return add_bias(lax.pad(y, np.zeros((), y.dtype), [(0, 0, 0), (0, 0, 0), *crop]), b)


def _uncropped(x: Array, w: Array, strides: tuple[int, ...], dilations: tuple[int, ...], group: int) -> Array:
    """The result before cropping: the image gradient of the convolution that leads back to `x`."""
    size = tuple(
        s * (n - 1) + d * (k - 1) + 1 for n, k, s, d in zip(x.shape[2:], w.shape[2:], strides, dilations)
    )
    back = functools.partial(
        convolve, window=sliding_window(size, w.shape[2:], strides, None, dilations), group=group
    )

    def forward(x: Array, w: Array) -> Array:
        blank = jnp.zeros_like(x, shape=(x.shape[0], w.shape[1] * group, *size))
        return jax.vjp(lambda y: back(y, w), blank)[1](x)[0]

    def image_gradient(x: Array, w: Array, dy: Array) -> Array:
        return back(dy, w)

    def filter_gradient(x: Array, w: Array, dy: Array) -> Array:
        return jax.vjp(lambda w: back(dy, w), w)[1](x)[0]

    transposed = with_gradients(forward, image_gradient, filter_gradient)

    def in_float32(x: Array, w: Array) -> Array:  # so that under `vmap` cotangents add up in float32
        return transposed(widened(x), widened(w)).astype(x.dtype)

    return (
        lax.platform_dependent(x, w, cpu=in_float32, default=transposed) if is_half(x) else transposed(x, w)
    )
