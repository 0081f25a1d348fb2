"""Sharing XLA's convolution of a narrow image between the cores.

XLA splits the work into tasks by columns and by 64 filters, never by rows or images. So a picture of 56x56
under 64 filters keeps one core busy, whatever the batch. Cut into horizontal strips laid side by side,
it is wide enough for several tasks, and 1.5 times faster. From JAX 0.11 on, XLA shares it out itself.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax import lax

from jaxonnx._core import Array, surely
from jaxonnx._kernels import Window

_IS_NEEDED = jax.__version_info__ < (0, 11)
# With no more channels and filters than this, or a result larger than the image, XLA calls another library.
_FEW = 16
_FILTERS_OF_TASK = 64
# A task has 64 columns, doubled until it reads this many elements of patches and filters.
_TASK = 2**16
_LEAST_PRODUCTS = 2**25


def strip_count(images: int, channels: int, filters: int, window: Window) -> int:
    """How many strips make about four tasks. It is 1 where the copy would cost more than they save."""
    depth = channels * math.prod(window.kernel)
    is_small = surely(lambda: images * math.prod(window.output) * depth * filters < _LEAST_PRODUCTS)
    has_other_library = max(channels, filters) <= _FEW or np.greater(window.output, window.size).any()
    if not _IS_NEEDED or window.rank != 2 or filters > _FILTERS_OF_TASK or has_other_library or is_small:
        return 1
    (rows, columns), width = window.output, _width(window)
    task = next(n for n in 2 ** np.arange(6, 17) if (n + filters) * depth >= _TASK)
    most = min(int(4 * task // width), rows // window.kernel[0])
    if columns > task or width > 1.25 * columns or most * width < 1.5 * task:
        return 1
    return min(range(most, most // 2, -1), key=lambda count: -rows % count)


def _width(window: Window) -> int:
    return -(-window.padded_size[1] // window.strides[1])


def side_by_side(convolve: Callable[[Array, Window], Array], x: Array, window: Window, count: int) -> Array:
    """`convolve` of (N, H, W, C), as one of `count` overlapping strips. Results between them are dropped."""
    height, width = -(-window.output[0] // count), _width(window)
    (down, across), ((top, _), (left, _)) = window.strides, window.pads
    spans = [(k - 1) * d + 1 for k, d in zip(window.kernel, window.dilations)]
    rows = np.arange((height - 1) * down + spans[0])[:, None] + np.arange(count) * height * down
    pads = [(top, int(rows.max()) + 1 - top - x.shape[1], 0), (left, width * across - left - x.shape[2], 0)]
    padded = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
    strips = lax.collapse(padded.at[:, rows.astype(np.int32)].get(mode="promise_in_bounds"), 2, 4)
    ends = ((0, 0), (0, max(spans[1] - across, 0)))
    y = convolve(strips, replace(window, size=strips.shape[1:3], pads=ends, output=(height, count * width)))
    y = y.reshape(x.shape[0], height, count, width, y.shape[-1])[:, :, :, : window.output[1]]
    return lax.collapse(y.swapaxes(1, 2), 1, 3)[:, : window.output[0]]
