"""The convolution that every operator calls: XLA's own, or a CPU's formulation."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, Ints, Tensor, ints, is_float, require, require_rank, widened
from jaxonnx._kernels import Window, sliding_window
from jaxonnx._kernels.convolution.forms import for_cpu


def conv_window(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Ints | None = None,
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


def convolve(x: Array, w: Array, window: Window, group: int, channel_axis: int = 1) -> Array:
    """The convolution itself. The channels of `x`, and of the result, lie on axis 1 or on the last."""
    if 0 in (*x.shape, *w.shape):
        return jnp.moveaxis(jnp.zeros((len(x), len(w), *window.output), x.dtype), 1, channel_axis)

    def on_cpu(x: Array, w: Array) -> Array:
        return for_cpu(widened(x), widened(w), window, group, channel_axis).astype(x.dtype)

    def by_xla(x: Array, w: Array) -> Array:
        image = (0, channel_axis, *(axis for axis in range(1, x.ndim) if axis != channel_axis))
        axes = lax.ConvDimensionNumbers(image, tuple(range(w.ndim)), image)
        return lax.conv_general_dilated(
            x, w, window.strides, window.pads, None, window.dilations, axes, group
        )

    cpu = on_cpu if is_float(x.dtype) else by_xla
    return lax.platform_dependent(x, w.astype(x.dtype), cpu=cpu, default=by_xla)


def add_bias(y: Array, b: Tensor | None, channel_axis: int = 1) -> Array:
    """Add one value to each channel of `y`."""
    if b is None:
        return y
    require_rank(b, "the bias", 1)
    count = y.shape[channel_axis]
    require(len(b) == count, f"a bias of length {len(b)}", f"{count}, one for each filter")
    wide = widened(y)  # the bias's cotangent is a long sum
    return (wide + lax.broadcast_in_dim(b.astype(wide.dtype), y.shape, [channel_axis])).astype(y.dtype)


def conv_channels_last(x: Array, w: Array, b: Array | None = None, **attributes: Any) -> Array:
    """Conv on (N, *spatial, C)."""
    window = conv_window((len(x), x.shape[-1], *x.shape[1:-1]), w.shape, **attributes)
    return add_bias(convolve(x, w, window, attributes.get("group", 1), x.ndim - 1), b, x.ndim - 1)
