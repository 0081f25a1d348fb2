"""Pooling, padding, resizing and sampling under `jax.export`, with a free batch and free image sizes."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.free_sizes import assert_exports, restored
from tests.support import assert_close, called_at_free_sizes, normal

IMAGE, SIZES = "n, 2, h, w", [(1, 1, 1), (2, 4, 3), (3, 5, 8)]
UNEVEN = {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [1, 2], "pads": [1] * 4, "ceil_mode": 1}
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}


def indices(x):
    y, where = ops.max_pool_with_indices(x, storage_order=1, **UNEVEN)
    return y + where.astype(y.dtype)


def resized(x):  # one axis to a number, and one to a symbolic size
    sizes = [x.shape[0], 2, 2, 2 * x.shape[2] - 1]
    return ops.resize(x, sizes=sizes, coordinate_transformation_mode="pytorch_half_pixel")


def padded(x):
    x = ops.pad(x, [0, 0, -x.shape[2] % 4, 1], 3.0, [2, 3])
    x = ops.pad(x, [0, 0, 9, 2, 0, 0, 2, -1], mode="reflect")
    return ops.pad(ops.pad(x, [7, 1], None, [2], mode="wrap"), [1, 2], None, [0], mode="edge")


def turned(x, theta):
    grid = ops.affine_grid(theta, x.shape, align_corners=1)
    return ops.grid_sample(x, grid + 0.01, padding_mode="reflection", align_corners=1)


CASES = {
    "MaxPool": [indices],
    "AveragePool": [partial(ops.average_pool, count_include_pad=1, **UNEVEN)],
    "LpPool": [
        partial(ops.lp_pool, kernel_shape=[9, 9], dilations=[2, 1], strides=[2, 2], auto_pad="SAME_LOWER")
    ],
    "global pools": [lambda x: ops.global_max_pool(x) + ops.global_average_pool(x) * ops.global_lp_pool(x)],
    "Pad": [padded],
    "CenterCropPad": [partial(ops.center_crop_pad, shape=[2, 6], axes=[2, 3])],
    "Resize, nearest": [resized],
    "Resize, antialiased": [partial(ops.resize, sizes=[2], axes=[3], mode="linear", antialias=1)],
    "Resize, a crop": [
        lambda x: ops.resize(x, [0.3, 1.1], None, x.shape[2:3], axes=[3], mode="linear", **CROP)
    ],
    "Upsample": [partial(ops.upsample, scales=[1, 1, 2, 1.5])],
    "ConvTranspose": [partial(ops.conv_transpose, strides=[2, 1], pads=[1, 0, 1, 1]), "2, 1, 3, 2"],
    "Col2Im": [lambda x: ops.col2im(x.reshape(x.shape[0], 2, -1), [x.shape[2], x.shape[3] + 1], [1, 2])],
    "AffineGrid and GridSample": [turned, "n, 2, 3"],
}


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("name", CASES)
def test_one_export_serves_every_image_size(name):
    function, *others = CASES[name]
    assert_exports(function, [IMAGE, *others], SIZES)


def test_pools_follow_each_other_without_padding():
    def pools(x):  # JAX cannot tell that (h - 2) * (w - 2) is a size
        return ops.global_max_pool(
            ops.max_pool(ops.average_pool(x, kernel_shape=[2, 2]), kernel_shape=[2, 2])
        )

    assert_exports(pools, [IMAGE], [(2, 5, 4)], ["h >= 3", "w >= 3"])


def test_resize_finds_exact_positions_on_a_long_axis():
    def resize(x):  # the length times the count is far past int32
        return ops.resize(x, sizes=[x.shape[0] + 12345], mode="linear")

    x = normal(300_001)
    assert_close(restored(resize, "n")(x), resize(x))


def test_antialiasing_stays_in_float32_in_64_bit_mode():
    resize, x = partial(ops.resize, sizes=[3], mode="cubic", antialias=1), normal(11)
    with jax.enable_x64():
        assert_close(called_at_free_sizes(resize, ["n"], [[x]]), [resize(x)])


def test_a_kept_aspect_ratio_names_the_constraint_that_decides_it():
    resize = partial(ops.resize, sizes=[4, 4], axes=[2, 3], keep_aspect_ratio_policy="not_smaller")
    with pytest.raises(jaxonnx.Error, match=r"Add the constraint '4\*w >= 4\*h"):
        restored(resize, IMAGE)
    assert_exports(resize, [IMAGE], [(1, 3, 3), (1, 3, 5)], ["w >= h"])


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (partial(ops.pad, pads=[0, -3], axes=[2]), "Add the constraint 'h - 3 >= 0'"),
        (partial(ops.resize, scales=[1, 1, 0.6, 1]), "the scale 0.6 for the symbolic size h.*Or give sizes"),
    ],
)
def test_what_cannot_be_decided_is_an_error_with_advice(function, advice):
    with pytest.raises(jaxonnx.Error, match=advice):
        restored(function, IMAGE)


@pytest.mark.sweep
def test_roi_align_takes_any_number_of_boxes_on_any_image():
    def pool(x, boxes):
        boxes, images = boxes + np.float32([[0, 0, 4, 4]]), jax.numpy.zeros(boxes.shape[0], int)
        return ops.roi_align(x, boxes, images)

    inputs = normal(1, 2, 5, 6), normal(3, 4)
    assert_close(called_at_free_sizes(pool, ["1, 2, h, w", "n, 4"], [inputs]), [pool(*inputs)])
