"""RoiAlign, MaxRoiPool, DeformConv, Col2Im and MaxUnpool."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime

IMAGE = normal(2, 3, 15, 22)
_RANDOM = np.random.default_rng(0)
_CORNERS = np.sort(_RANDOM.uniform(-8, 30, (20, 2, 2)), 1).reshape(20, 4)
# Whole multiples of the bin counts, a point, far outside, and much larger than the image.
_AWKWARD = [
    [0, 0, 21, 15],
    [1, 2, 15, 8],
    [3, 3, 3, 3],
    [90, 90, 99, 99],
    [-301, -203, 411, 507],
    [-7, -3, 0, 0],
]
BOXES = np.float32([*_CORNERS, *_AWKWARD])
IMAGES = np.arange(len(BOXES)) % 2
BINS = {"output_height": 3, "output_width": 7}


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    "options",
    [
        {"opset": 16},
        {"opset": 16, "sampling_ratio": 3, "spatial_scale": 0.5},
        {"opset": 16, "sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 10},
    ],
)
def test_roi_align(mode, options):
    assert_matches(
        run_onnxruntime, "RoiAlign", [IMAGE, BOXES, IMAGES], mode=mode, atol=3e-5, **BINS, **options
    )


def test_roi_align_spoils_only_the_bad_boxes():
    boxes = np.float32(
        [[1, 1, 5, 5], [1, np.nan, 5, 5], [1, 1, np.inf, 5], [1, 1, 5, 5], [-1e30, 0, 1e30, 5]]
    )
    y = jax.jit(ops.roi_align)(IMAGE, boxes, np.array([0, 0, 0, 2, 0]))
    assert np.isnan(y).all((1, 2, 3)).tolist() == [False, True, True, True, False]
    assert_close(y[0].ravel(), IMAGE[0, :, 1:5, 1:5].mean((1, 2)))
    with pytest.raises(IndexError):
        ops.roi_align(IMAGE, boxes[:1], np.array([2]))


def test_no_boxes():
    assert ops.roi_align(IMAGE, BOXES[:0], IMAGES[:0], **BINS).shape == (0, 3, 3, 7)
    assert ops.max_roi_pool(IMAGE, np.zeros((0, 5), np.float32), pooled_shape=[2, 1]).shape == (0, 3, 2, 1)


@pytest.mark.parametrize(("bins", "scale"), [([3, 7], 1.0), ([2, 2], 0.5)])
def test_max_roi_pool(bins, scale):
    rois = np.float32(np.column_stack([IMAGES, BOXES]))
    assert_matches(
        run_onnxruntime, "MaxRoiPool", [IMAGE, rois], opset=7, pooled_shape=bins, spatial_scale=scale
    )


def test_max_roi_pool_gives_the_first_tie_the_gradient():
    def total(x):
        return ops.max_roi_pool(x, np.float32([[0, 0, 0, 1, 1]]), pooled_shape=[1, 1]).sum()

    assert_close(jax.grad(total)(np.float32([[[[0, 1], [1, 1]]]])), [[[[0.0, 1], [0, 0]]]])


def test_deform_conv():
    inputs = [normal(2, 6, 6, 7), normal(4, 3, 2, 3), 2 * normal(2, 36, 3, 4), normal(4), normal(2, 18, 3, 4)]
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    assert_matches(run_onnxruntime, "DeformConv", inputs, group=2, offset_group=3, **window)


@pytest.mark.parametrize("size", [(6,), (3, 4, 5)])
def test_deform_conv_of_any_rank(size):
    rank, output = len(size), [n - 1 for n in size]
    x, w, offset = normal(*size), normal(*[2] * rank), normal(2**rank, rank, *output)
    expected = 0
    for tap, moves in zip(np.ndindex(w.shape), offset):
        points = np.indices(output) + np.reshape(tap, (rank, *[1] * rank)) + moves
        expected += w[tap] * ndimage.map_coordinates(x, points, order=1, mode="grid-constant")
    assert_close(
        ops.deform_conv(x[None, None], w[None, None], offset.reshape(1, -1, *output))[0, 0], expected
    )


@pytest.mark.parametrize(
    ("shape", "image", "block", "window"),
    [
        ((2, 12, 12), [6, 7], [2, 3], {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}),
        ((1, 40, 11), [1, 60], [1, 40], {"strides": [1, 2]}),
        ((1, 8, 8), [5, 3, 3], [2, 2, 2], {"strides": [3, 1, 1]}),
    ],
)
def test_col2im(shape, image, block, window):
    assert_matches(run_onnxruntime, "Col2Im", [normal(*shape), np.array(image), np.array(block)], **window)


@pytest.mark.parametrize("opset", [9, 11])
def test_max_unpool(opset):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
    y, indices = ops.max_pool_with_indices(IMAGE, **window)
    assert_matches(run_onnxruntime, "MaxUnpool", [y, np.int64(indices)], opset=opset, **window)


def test_max_unpool_indices():
    def unpool(indices):
        return ops.max_unpool(np.float32([[[1, 2, 3]]]), indices, kernel_shape=[2])

    assert_close(jax.jit(unpool)(np.array([[[1, 1, 4]]])), [[[0.0, 2, 0, 0]]])
    with pytest.raises(jaxonnx.Error, match="index 4"):
        unpool(np.array([[[1, 1, 4]]]))
