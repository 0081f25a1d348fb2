"""Reading an image between its pixels, for GridSample, DeformConv, RoiAlign and all of `jaxonnx.spatial`.

Read `definition` first, then a CPU's `forward` and `backward` passes and those for `many_taps`, then
those for `accelerators`, then `interpolation`, which chooses.
"""

from jaxonnx._kernels.sampler.definition import (
    TAP_COUNT,
    AnyMode,
    AnyPadding,
    Mode,
    Padding,
    Sampling,
    Tap,
    axis_taps,
    cubic_far,
    cubic_near,
    fold_point,
    take,
)
from jaxonnx._kernels.sampler.interpolation import interpolate, require_countable
from jaxonnx._kernels.sampler.spline import extended
