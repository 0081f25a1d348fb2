"""Whether each CPU formulation still earns its place: `python -m benchmarks.formulations [PATTERN]`.

A figure is the time with the formulation over the time without it. One above 0.8 on every JAX that we support
should go. Run this after an upgrade of JAX.
"""

import contextlib
import functools
import math
import pkgutil
import re
import statistics
import sys
from unittest import mock

import jax
import numpy as np

from benchmarks.harness import US, Row, measure, with_gradients
from benchmarks.report import hardware
from jaxonnx import ops
from jaxonnx._kernels.convolution import conv_channels_last, dense
from jaxonnx._kernels.pooling import maxima
from jaxonnx._kernels.sampler import accelerators
from jaxonnx._kernels.sampler.definition import sample_plainly
from tests.support import normal

_ROUNDS, _SECONDS = 3, 0.05
FORWARD, FIRST, SECOND, BOTH = (), (0,), (1,), (0, 1)  # the inputs whose gradients are wanted


def _conv(image, filters, kernel, wanted, stride=1, group=1, last=True):
    (batch, channels, *size), rank = image, len(image) - 2
    options = {"strides": [stride] * rank, "pads": [kernel // 2] * 2 * rank, "group": group}
    shapes = [(batch, *size, channels) if last else image, (filters, channels // group, *[kernel] * rank)]
    return functools.partial(conv_channels_last if last else ops.conv, **options), shapes, wanted


def _pool(function, image, kernel, stride, wanted):
    return functools.partial(function, kernel_shape=[kernel] * 2, strides=[stride] * 2), [image], wanted


def _sample(image, mode, wanted):
    def sample(x, noise):  # near the identity, as grids are in use
        theta = np.tile(np.float32([[0.9, 0.1, 0], [-0.1, 0.9, 0]]), (image[0], 1, 1))
        return ops.grid_sample(x, noise / 1000 + np.asarray(grid(theta)), mode=mode)

    def grid(theta):
        with jax.ensure_compile_time_eval():
            return ops.affine_grid(theta, image)

    return sample, [image, (image[0], *image[2:], 2)], wanted


def _never(*_):
    return False


def _plain_gradient(function, *_):
    return function


_CONV, _SAMPLER = "_kernels.convolution", "_kernels.sampler"
# Each formulation, with what switches it off, and work of its kind: a function, its shapes and gradients.
TRIALS = {
    "by_patches": (
        {f"{_CONV}.dense.by_patches": dense.by_library},
        [_conv((1, 512, 7, 7), 512, 3, FORWARD), _conv((2, 256, 28, 28), 64, 1, BOTH)],
    ),
    "by_shifts": (
        {f"{_CONV}.dense.by_shifts": dense.by_library},
        [_conv((64, 1, 28, 28), 10, 5, FORWARD), _conv((2, 3, 224, 224), 32, 3, SECOND, 2)],
    ),
    "block_by_block": (
        {f"{_CONV}.blocks.suits_blocks": _never},
        [_conv((32, 3, 64, 64), 8, 7, BOTH), _conv((64, 10, 12, 12), 20, 5, BOTH)],
    ),
    "_back_over_tiles": (
        {f"{_CONV}.dense._back_over_tiles": dense._back_by_library},
        [_conv((4, 3, 128, 128), 64, 7, FIRST, 2), _conv((2, 3, 224, 224), 384, 16, FIRST, 16)],
    ),
    "slice_by_slice": (
        {f"{_CONV}.dense.slice_by_slice": lambda _, *operands: dense.by_library(*operands)},
        [_conv((1, 16, 24, 24, 24), 32, 3, FORWARD)],
    ),
    "side_by_side, before JAX 0.11": (
        {f"{_CONV}.strips._IS_NEEDED": False},
        [_conv((1, 64, 56, 56), 64, 3, FORWARD), _conv((8, 64, 56, 56), 64, 3, FIRST)],
    ),
    "step_by_step": (
        {f"{_CONV}.filter_sums.step_count": lambda *_: 1},
        [_conv((8, 64, 56, 56), 64, 3, SECOND), _conv((8, 128, 28, 28), 128, 3, SECOND)],
    ),
    "band_by_band": (
        {f"{_CONV}.bands.suits_bands": _never},
        [
            _conv((8, 3, 224, 224), 64, 7, BOTH, 2, last=False),
            _conv((8, 256, 28, 28), 256, 3, BOTH, 1, 16, False),
        ],
    ),
    "along_planes, one group": (
        {f"{_CONV}.choice._with_channels_first": _never},
        [_conv((64, 1, 28, 28), 10, 5, FORWARD, last=False)],
    ),
    "along_planes, depthwise": (
        {f"{_CONV}.choice._with_channels_first": _never},
        [_conv((8, 96, 28, 28), 96, 7, wanted, 1, 96, False) for wanted in (FORWARD, BOTH)],
    ),
    "along_planes, narrow groups": (
        {f"{_CONV}.narrow.MOST_PRODUCTS": 0},
        [_conv((8, 128, 28, 28), 128, 3, BOTH, 1, group, last) for group, last in ((32, False), (16, True))],
    ),
    "channel_by_channel": (
        {f"{_CONV}.choice._for_cpu": f"{_CONV}.choice.convolve_plainly"},
        [_conv((2, 96, 56, 56), 96, 3, wanted, 1, 96) for wanted in (FORWARD, BOTH)],
    ),
    "group_by_group": (
        {f"{_CONV}.choice._for_cpu": f"{_CONV}.choice.convolve_plainly"},
        [_conv((2, 256, 14, 14), 256, 3, wanted, 1, 4) for wanted in (FORWARD, BOTH)],
    ),
    "times_transposed": (
        {"_kernels.products._MOST_ROWS": 0},
        [(functools.partial(ops.gemm, trans_b=1), [(rows, 4608), (2048, 4608)], FORWARD) for rows in (1, 16)],
    ),
    "max_of_tiles": (
        {"_kernels.pooling.maxima.max_of_tiles": maxima.max_by_axis},
        [_pool(ops.max_pool, image, 2, 2, FORWARD) for image in ((64, 16, 28, 28), (8, 64, 112, 112))],
    ),
    "max_by_axis": (
        {"_kernels.pooling.maxima.max_by_axis": maxima.max_plainly},
        [_pool(ops.max_pool, (4, 64, 56, 56), *window, FORWARD) for window in ((3, 2), (5, 1))],
    ),
    "winners_by_axis": (
        {"_kernels.pooling.maxima.winners_by_axis": maxima.winners_plainly},
        [_pool(ops.max_pool, (2, 64, 32, 32), 13, 1, FIRST)],
    ),
    "gradient_by_tile": (
        {"_kernels.pooling.maxima.with_vjp": _plain_gradient},
        [_pool(ops.max_pool, (8, 64, 56, 56), *window, FIRST) for window in ((2, 2), (3, 2))],
    ),
    "gradient_by_reading": (
        {"_kernels.pooling.sums._has_few_readers": _never},
        [_pool(ops.average_pool, (1, 512, 60, 60), size, size, FIRST) for size in (4, 20)],
    ),
    "pad_by_reading": (
        {"ops._padding.pad_by_reading": lambda x, widths, mode, plainly: plainly(x)},
        [
            (lambda x: ops.pad(x, [0, 0, 1, 1] * 2, mode="reflect"), [(1, 256, 64, 64)], w)
            for w in (FORWARD, FIRST)
        ],
    ),
    "Resize's gradient by reading": (
        {"_kernels.axis_maps.with_vjp": _plain_gradient},
        [(lambda x: ops.resize(x, None, None, [4, 3, 384, 384], mode="linear"), [(4, 3, 256, 256)], FIRST)],
    ),
    "sums_by_block": (
        {"_kernels.cumulative._FEWEST_ELEMENTS": math.inf},
        [(lambda x: ops.cum_sum(x, 1), [shape], FORWARD) for shape in ((8, 32000), (8, 1024, 256))],
    ),
    "leading_by_block": (
        {"_kernels.ranking._FEWEST_ELEMENTS": math.inf},
        [(lambda x: ops.top_k(x, 50)[0], [shape], FORWARD) for shape in ((8, 50257), (1, 672000))],
    ),
    "leading_as_float32": (
        {"_kernels.ranking.leading_as_float32": "_kernels.ranking.leading_plainly"},
        [(lambda x: ops.top_k(x.astype(np.float16), 5)[0], [(64, 1000)], FORWARD)],
    ),
    "projections inside the loop": (
        {"_kernels.recurrence._FEWEST_ROWS": math.inf},
        [
            (lambda *inputs: ops.lstm(*inputs)[0], [(t, n, d), (1, 4 * d, d), (1, 4 * d, d)], FORWARD)
            for t, n, d in ((64, 32, 256), (200, 128, 128))
        ],
    ),
    "blend_unfused": (
        {f"{_SAMPLER}.forward.blend_unfused": sample_plainly},
        [_sample((8, 3, 256, 256), "linear", FORWARD)],
    ),
    "copy_nearest": (
        {f"{_SAMPLER}.forward.copy_nearest": sample_plainly},
        [_sample(image, "nearest", FORWARD) for image in ((8, 3, 256, 256), (4, 64, 64, 64))],
    ),
    "point_gradients_in_steps": (
        {f"{_SAMPLER}.interpolation._point_gradients_on_cpu": accelerators.point_gradients_by_axis},
        [_sample((8, 3, 256, 256), "linear", SECOND)],
    ),
    "scatter_by_tap": (
        {f"{_SAMPLER}.interpolation._scatter_on_cpu": accelerators.scatter_at_once},
        [_sample((4, 64, 64, 64), "linear", FIRST)],
    ),
    "scatter_by_cell": (
        {f"{_SAMPLER}.interpolation._MOST_CHANNELS_BY_CELL": 0},
        [_sample(image, "linear", FIRST) for image in ((8, 3, 256, 256), (16, 1, 128, 128))],
    ),
    "blend_vectors": (
        {f"{_SAMPLER}.interpolation._FEWEST_IN_A_VECTOR": math.inf},
        [_sample((4, 64, 64, 64), "cubic", wanted) for wanted in (FORWARD, SECOND)],
    ),
    "blend_row_pairs": (
        {f"{_SAMPLER}.interpolation._MOST_COPIES_A_POINT": 0},
        [_sample((16, 1, 128, 128), "cubic", wanted) for wanted in (FORWARD, SECOND)],
    ),
}


def _compiled(changes, function, shapes, wanted):
    jax.clear_caches()
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    with contextlib.ExitStack() as stack:
        for name, value in changes.items():
            value = pkgutil.resolve_name(f"jaxonnx.{value}") if isinstance(value, str) else value
            stack.enter_context(mock.patch(f"jaxonnx.{name}", value))
        work = with_gradients(function, inputs, wanted, normal(*jax.eval_shape(function, *inputs).shape))
        work()
    return work


def gain(changes, *work):
    row = Row("", "", {}, tolerance=math.inf)
    contenders = {US: _compiled({}, *work), "without": _compiled(changes, *work)}
    for _ in range(_ROUNDS):
        row.contenders = contenders
        measure(row, _SECONDS)
    return statistics.median(row.ratios("without"))


if __name__ == "__main__":
    print(hardware(), "", "| Formulation | Time with it, over the time without |", "|---|--:|", sep="\n")
    for name, (changes, works) in TRIALS.items():
        if re.search("".join(sys.argv[1:]), name):
            print(f"| {name} | {', '.join(f'{gain(changes, *work):.2f}' for work in works)} |", flush=True)
