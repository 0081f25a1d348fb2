"""Reading an image between its pixels, for every rank, mode and padding, with both gradients.

GridSample, DeformConv, RoiAlign and all of `jaxonnx.spatial` use it.
"""

from jaxonnx._kernels.sampler.interpolation import interpolate, require_countable
from jaxonnx._kernels.sampler.taps import (
    TAP_COUNT,
    Sampling,
    Tap,
    axis_taps,
    cubic_far,
    cubic_near,
    fold_point,
)
