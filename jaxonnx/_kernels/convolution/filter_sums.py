"""The filter gradient of a dense convolution on a CPU, from (N, H, W, C) and its result's cotangent.

XLA's library sees a convolution whose kernel is the whole cotangent, and slows down once that leaves the
cache. Matrix products over a few pixels at a time are then about twice as fast.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_symbolic, varying_like
from jaxonnx._kernels import Window

_MOST_AT_ONCE = 2**20  # elements of patches
# Each step adds to the whole gradient, which is not worth it for fewer pixels than this.
_LEAST_PIXELS = 512


def step_count(x: Array, w: Array, window: Window) -> int:
    """In how many steps to sum. 1 leaves it to XLA, which is as fast on small images and on one axis."""
    if window.rank != 2 or is_symbolic(x.shape[0]):
        return 1
    pixels = math.prod(window.output)
    at_once = max(_MOST_AT_ONCE // math.prod(w.shape[1:]), _LEAST_PIXELS)
    return min(-(-x.shape[0] * pixels // at_once), pixels)


def step_by_step(x: Array, dy: Array, window: Window, steps: int) -> Array:
    """The gradient, as (M, C, *kernel). Each step takes some pixels of every image: they may be sharded."""
    source, dy = lax.collapse(window.pad(x, 0, 1), 1, -1), lax.collapse(dy, 1, -1)
    (images, pixels, filters), channels = dy.shape, x.shape[-1]
    size = -(-pixels // steps)
    taps = np.ravel_multi_index(window.tap_offsets().T, window.padded_size).astype(np.int32)
    axes = lax.GatherDimensionNumbers((0, 3), (1,), (1,))

    def add(total: Array, first: Array) -> tuple[Array, None]:
        start = lax.min(first, np.int32(pixels - size))
        chosen = start + lax.iota(np.int32, size)
        places = _corners(chosen, window)[:, None, None] + taps[None, :, None]
        patches = lax.gather(source, places, axes, (images, 1, channels), mode="promise_in_bounds")
        both = [lax.dynamic_slice_in_dim(dy, start, size, 1, allow_negative_indices=False), patches]
        if pixels % size:  # the last step overlaps. Both sides are zeroed, or an infinity would become NaN
            both = [jnp.where(lax.broadcast_in_dim(chosen >= first, v.shape, [1]), v, 0) for v in both]
        cotangents, patches = (v.reshape(images * size, -1) for v in both)
        return total + lax.dot_general(cotangents, patches, (((0,), (0,)), ((), ()))), None

    blank = varying_like(jnp.zeros_like(x, shape=(filters, len(taps) * channels)), dy)
    total = lax.scan(add, blank, jnp.arange(0, pixels, size, np.int32))[0]
    return jnp.moveaxis(total.reshape(filters, *window.kernel, channels), -1, 1)


def _corners(pixels: Array, window: Window) -> Array:
    """Where the windows of these output pixels start in the padded image. Both are flat indices."""
    (down, across), width = window.strides, np.int32(window.output[1])
    return lax.div(pixels, width) * down * window.padded_size[1] + lax.rem(pixels, width) * across
