"""Conv."""

import jax.numpy as jnp
from jax import lax

from jaxonnx.ops._checks import ints, require, require_rank
from jaxonnx.ops._registry import operator
from jaxonnx.ops._values import Array, Ints, Tensor
from jaxonnx.ops._windows import Window, sliding_window


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints | None = None,
) -> Array:
    """Correlate `x`, (N, C, *spatial), with the filters `w`, (M, C / group, *kernel), and add `b`, (M,)."""
    window = conv_window(x.shape, w.shape, strides, pads, dilations, group, auto_pad, kernel_shape)
    return add_bias(convolve(x, w, window, group), b)


def conv_window(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    strides: Ints | None,
    pads: Ints | None,
    dilations: Ints | None,
    group: int,
    auto_pad: str,
    kernel_shape: Ints | None,
) -> Window:
    """Check that an image, filters and attributes fit together."""
    require(len(x_shape) >= 3, f"x of shape {x_shape}", "rank 3 or more")
    require(len(w_shape) == len(x_shape), f"filters of shape {w_shape}", f"rank {len(x_shape)}, like x")
    require(group >= 1 and w_shape[0] % group == 0, f"group={group}", f"a divisor of {w_shape[0]} filters")
    require(x_shape[1] == w_shape[1] * group, f"{x_shape[1]} input channels", f"{w_shape[1] * group}")
    if kernel_shape is not None:
        given = ints(kernel_shape, "kernel_shape")
        require(given == w_shape[2:], f"kernel_shape={list(given)}", f"the filters' {list(w_shape[2:])}")
    return sliding_window(x_shape[2:], w_shape[2:], strides, pads, dilations, auto_pad)


def convolve(x: Array, w: Array, window: Window, group: int) -> Array:
    """The convolution itself, channels first."""
    if 0 in (*x.shape, *w.shape):
        return jnp.zeros((len(x), len(w), *window.output), x.dtype)
    return lax.conv_general_dilated(
        x, w.astype(x.dtype), window.strides, window.pads, None, window.dilations, feature_group_count=group
    )


def add_bias(y: Array, b: Tensor | None) -> Array:
    """Add one value to each channel of `y`, which is (N, C, *spatial)."""
    if b is None:
        return y
    require_rank(b, "the bias", 1)
    require(len(b) == y.shape[1], f"a bias of length {len(b)}", f"{y.shape[1]}, one for each filter")
    return y + b.astype(y.dtype).reshape(1, len(b), *[1] * (y.ndim - 2))
