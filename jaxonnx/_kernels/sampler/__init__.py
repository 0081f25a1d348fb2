"""Reading an image between its pixels, for GridSample, DeformConv, RoiAlign and all of `jaxonnx.spatial`.

A tap is one pixel that a position reads, with its weight. N is the batch, C the channels, and P the points.

    definition      what sampling means, in plain JAX; read this first
    spline          the prefilter of mode "spline"
    forward         faster forward passes for a CPU
    backward        their gradients
    many_taps       both passes of cubic sampling for a CPU
    accelerators    both passes for GPUs and TPUs
    interpolation   the entry point, which chooses among them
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
