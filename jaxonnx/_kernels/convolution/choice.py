"""The convolution that every operator calls, which chooses a formulation by platform and shape."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic, surely, widened
from jaxonnx._kernels import MOST_UNROLLED_TAPS, Window
from jaxonnx._kernels.convolution import bands, blocks, dense, depthwise, narrow
from jaxonnx._kernels.convolution.definition import add_bias, conv_window, convolve_plainly
from jaxonnx._kernels.convolution.flat_planes import suits_flat_planes

# With longer rows, flat planes are only faster where they save transposing many channels.
_SHORT_ROW = 32
# Wider groups gain less than a fifth from bands.
_WIDEST_BANDED_GROUP = 32
_MOST_IN_PATCHES = 2**21  # elements; more leave the cache


@functools.partial(
    jax.jit, static_argnames=("window", "group", "channel_axis")
)  # layers of one shape trace once
def convolve(x: Array, w: Array, window: Window, group: int, channel_axis: int = 1) -> Array:
    """`convolve_plainly`, in the type of `x`. The tuned formulations take a free batch, but no free size."""
    if 0 in (*x.shape, *w.shape):
        return jnp.moveaxis(jnp.zeros((x.shape[0], w.shape[0], *window.output), x.dtype), 1, channel_axis)
    plain = functools.partial(convolve_plainly, window=window, group=group, channel_axis=channel_axis)

    def on_cpu(x: Array, w: Array) -> Array:
        formulation = convolve_plainly if is_symbolic(x.shape[1:], w.shape) else _for_cpu
        return formulation(widened(x), widened(w), window, group, channel_axis).astype(x.dtype)

    is_matmul = group == math.prod(w.shape[2:]) == 1 and channel_axis == x.ndim - 1 and x.dtype == jnp.float32
    if is_matmul:  # on every platform, which spares tracing and differentiating two branches
        return on_cpu(x, w.astype(x.dtype))
    cpu = on_cpu if is_float(x.dtype) else plain
    return lax.platform_dependent(x, w.astype(x.dtype), cpu=cpu, default=plain)


def _for_cpu(x: Array, w: Array, window: Window, group: int, channel_axis: int) -> Array:
    channels, products = w.shape[1], math.prod(w.shape[1:])
    is_blur = len(w) <= dense.FEW_CHANNELS and products > MOST_UNROLLED_TAPS
    if products > channels and suits_flat_planes(window) and not is_blur:
        # With the channels last, it must save more than two transposes cost.
        repays = channel_axis == 1 or channels > dense.FEW_CHANNELS or max(window.strides) > 1
        if group > 1 and channels > 1 and products <= narrow.MOST_PRODUCTS and repays:
            y = narrow.along_planes(jnp.moveaxis(x, channel_axis, 1), w, window, group)
            return jnp.moveaxis(y, 1, channel_axis)
        if channel_axis == 1 and (formulation := _with_channels_first(x, w, window, group)):
            return formulation(x, w, window, group)
    if channels <= dense.FEW_CHANNELS and (group > 1 or is_blur):
        return depthwise.channel_by_channel(x, w, window, group, channel_axis)
    x = jnp.moveaxis(x, channel_axis, -1)
    y = _one_group(x, w, window) if group == 1 else dense.group_by_group(_one_group, x, w, window, group)
    return jnp.moveaxis(y, -1, channel_axis)


def _with_channels_first(x: Array, w: Array, window: Window, group: int) -> Callable[..., Array] | None:
    """The formulation that is faster than moving the channels last, if there is one."""
    channels, products = w.shape[1], math.prod(w.shape[1:])
    keeps_rows = window.rank > 1 and max(window.strides) == 1 and window.size[1:] == window.output[1:]
    if products <= MOST_UNROLLED_TAPS:
        is_short = window.size[-1] <= _SHORT_ROW
        gains = is_short or len(w) > dense.FEW_CHANNELS if group == 1 else is_short and len(w) == group
        return narrow.along_planes if keeps_rows and gains else None
    is_narrow = (
        channels <= dense.FEW_CHANNELS
        if group == 1
        else dense.FEW_CHANNELS < channels <= _WIDEST_BANDED_GROUP
    )
    return bands.band_by_band if is_narrow and bands.suits_bands(x, w, window) else None


def _one_group(x: Array, w: Array, window: Window) -> Array:
    if blocks.suits_blocks(w, window):
        return blocks.block_by_block(x, w, window, _pixel_by_pixel)
    return _pixel_by_pixel(x, w, window)


def _pixel_by_pixel(x: Array, w: Array, window: Window) -> Array:
    taps = math.prod(window.kernel)
    if taps > 1 and taps * w.shape[1] <= MOST_UNROLLED_TAPS:
        return dense.by_shifts(x, w, window)
    if taps == 1 or (taps <= MOST_UNROLLED_TAPS and _repays_patches(x.shape[0], w, window)):
        return dense.by_patches(x, w, window)
    has_library = window.rank <= 2
    return dense.by_library(x, w, window) if has_library else dense.slice_by_slice(_one_group, x, w, window)


def _repays_patches(images: int, w: Array, window: Window) -> bool:
    """Whether to multiply patches: if they are smaller than the filters, or small and strided.

    With strides, most of what XLA's own image gradient adds up is zeros.
    """
    pixels = math.prod(window.output)
    shrinks = pixels * math.prod(window.strides) <= 0.6 * math.prod(window.size)
    is_small = surely(lambda: images * pixels * math.prod(w.shape[1:]) <= _MOST_IN_PATCHES)
    return surely(lambda: images * pixels <= 2 * len(w)) or (window.rank == 2 and shrinks and is_small)


def conv_channels_last(x: Array, w: Array, b: Array | None = None, **attributes: Any) -> Array:
    """Conv on (N, *spatial, C)."""
    window = conv_window((x.shape[0], x.shape[-1], *x.shape[1:-1]), w.shape, **attributes)
    return add_bias(convolve(x, w, window, attributes.get("group", 1), x.ndim - 1), b, x.ndim - 1)
