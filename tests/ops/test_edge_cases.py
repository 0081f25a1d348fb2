"""One-node models on which other runtimes have gone wrong, with int64 inputs both fed and stored."""

import numpy as np
import pytest

from tests.support import assert_close, node_model, run_ours

INF, NAN, MAX, MIN = np.inf, np.nan, 2**63 - 1, -(2**63)


def floats(values, *shape):
    return np.array(values, np.float32).reshape(shape or np.shape(values))


def grid(*points):
    return floats(points, *[1] * len(points[0]), len(points), -1)


COUNTDOWN = floats(range(9, 0, -1), 1, 1, 3, 3)
DISTANT = grid((INF, 0), (3e38, 0), (1e10, 0), (-INF, 0))
ROW = floats([1, 2, 3, 4, 5], 1, 1, 5)
RAMP = floats([0, 1, 2, 3])
TWO_PEAKS = floats([0, 9, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0], 1, 2, 2, 3)


def check(op_type, inputs, *expected, **options):
    integers = [i for i, x in enumerate(inputs) if x is not None and np.asarray(x).dtype == np.int64]
    for stored in ((), integers):
        results = run_ours(*node_model(op_type, inputs, outputs=len(expected), stored=stored, **options))
        assert_close([np.ravel(y) for y in results], [np.array(e, float) for e in expected])


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        ([COUNTDOWN, DISTANT], {}, [0, 0, 0, 0]),
        ([COUNTDOWN, DISTANT], {"padding_mode": "border"}, [4, 4, 4, 6]),
        ([COUNTDOWN, grid((NAN, 0), (0, 0))], {}, [NAN, 5]),
        ([COUNTDOWN, grid((NAN, 0), (0, 0))], {"mode": "nearest"}, [NAN, 5]),
        ([COUNTDOWN, grid((1 / 3, 0))], {"mode": "bilinear", "opset": 16}, [4.5]),
        # Cubic clamps each tap, not the point.
        (
            [floats(range(16), 1, 1, 4, 4), grid((-1.1, 0))],
            {"mode": "cubic", "padding_mode": "border"},
            [5.95275],
        ),
        ([floats(range(64), 1, 1, 4, 4, 4), grid((0.1, 0.2, 0.3))], {"mode": "cubic"}, [43.7835]),
        # Ties round to even.
        (
            [floats([10, 20, 30, 40], 1, 1, 1, 4), grid((-0.5, 0), (0, 0), (0.5, 0))],
            {"mode": "nearest"},
            [10, 30, 30],
        ),
        ([floats([7], 1, 1, 1, 1), grid((2.5, -3))], {"padding_mode": "reflection", "align_corners": 1}, [7]),
    ],
)
def test_grid_sample(inputs, options, expected):
    check("GridSample", inputs, expected, **options)


def test_affine_grid_puts_a_lone_pixel_at_zero():
    check("AffineGrid", [floats(np.eye(2, 3), 1, 2, 3), [1, 1, 1, 2]], [-1, 0, 1, 0], align_corners=1)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (ROW, {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}, [[1, 3, 5]]),
        (ROW, {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}, [[2, 3, 4, 5, 4]]),
        (ROW, {"kernel_shape": [2], "strides": [2], "auto_pad": "SAME_LOWER"}, [[1, 3, 5]]),
        (TWO_PEAKS, {"kernel_shape": [2, 3]}, [[9, 8], [1, 9]]),
        (TWO_PEAKS, {"kernel_shape": [2, 3], "storage_order": 1}, [[9, 8], [2, 7]]),
        (
            np.int8([[[-128, -128, -5]]]),
            {"kernel_shape": [2], "pads": [1, 1]},
            [[-128, -128, -5, -5], [0, 0, 2, 2]],
        ),
        (floats([1, NAN, 5, 6], 1, 1, 4), {"kernel_shape": [4]}, [[NAN], [1]]),
    ],
)
def test_max_pool(x, options, expected):
    check("MaxPool", [x], *expected, **options)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([[1], [MAX]], [1, 2, 3]),
        ([[-1], [MIN], [0], [-1]], [3, 2, 1, 0]),
        ([[-10], [MIN], [0], [-1]], [0]),
        ([[MAX], [MIN], [-1], [MIN]], [3]),
        ([[0], [4], None, [2]], [0, 2]),
    ],
)
def test_slice(bounds, expected):
    check("Slice", [RAMP, *bounds], expected)


def test_slice_bounds_as_attributes():
    check("Slice", [RAMP], [1, 2], starts=[1], ends=[-1], opset=9)


def test_gather_nd_counts_from_the_end_after_batch_dims():
    check("GatherND", [floats(range(10), 2, 5), [[-1], [-2]]], [4, 8], batch_dims=1)


def test_average_pool_does_not_count_the_ceil_overhang():
    options = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", [ROW[..., :4]], [1, 3, 2], **options)


def test_softmax_flattens_before_opset_13():
    check("Softmax", [np.zeros((1, 2, 2), np.float32)], [0.25] * 4, opset=11)


def test_an_input_omitted_in_the_middle():
    check("Clip", [RAMP, None, np.float32(2)], [0, 1, 2, 2])


def test_scatter_nd_with_repeated_and_negative_indices():
    inputs = [np.zeros((2, 2), np.float32), [[0, 1], [0, 1], [-1, 0]], floats([3, 5, 7])]
    check("ScatterND", inputs, [0, 5, 7, 0], reduction="max")
