"""The samplers with many points in half precision, with a NaN among many, and with huge attributes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops, spatial
from jaxonnx.spatial._transformer import Transformer
from tests.support import assert_close, normal

partial = functools.partial
COUNT = 4096
IMAGE = np.float32([[[[1, 2], [4, 3]]]])
BOXES = np.tile(np.float32([0, 0, 0, 1, 1]), (COUNT, 1))
POINTS = np.tile(np.float32([[0.25, 0.5], [5, 5]]), (COUNT, 1, 1))

# In each, thousands of results draw on one value.
CASES = {
    "vmap of grids": (lambda x: jax.vmap(ops.grid_sample, (None, 0))(x, POINTS[:, None, None]), [IMAGE]),
    "affine_grid": (partial(ops.affine_grid, size=[1, 1, 64, 64]), [np.eye(2, 3, dtype=np.float32)[None]]),
    "one image": (
        lambda x, fill: spatial.sample(x, POINTS, fill, padding_mode="constant"),
        [IMAGE, np.float32(1)],
    ),
    "nearest": (
        lambda x, fill: spatial.sample(x, POINTS, fill, padding_mode="constant", mode="nearest"),
        [IMAGE, np.float32(1)],
    ),
    "one grid": (partial(spatial.sample, np.tile(IMAGE, (COUNT, 1, 1, 1))), [POINTS[:1]]),
    "antialias": (
        lambda x, fill: spatial.sample(x, POINTS[..., :1], fill, padding_mode="constant", antialias=True),
        [IMAGE[0, :, :1], np.float32(1)],
    ),
    "roi_align": (lambda x: ops.roi_align(x, BOXES[:, 1:], [0] * COUNT, sampling_ratio=1), [IMAGE]),
    "max_roi_pool": (lambda x: ops.max_roi_pool(x, BOXES, pooled_shape=[1, 1]), [IMAGE]),
    "deform_conv": (
        lambda x, w, b: ops.deform_conv(x, w, np.full((1, 2, 64, 64), 0.25, np.float32), b),
        [np.ones((1, 1, 64, 64), np.float32), IMAGE[..., :1, :1], np.float32([1])],
    ),
}


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, jnp.bfloat16) for name in CASES), ("max_roi_pool", np.float16)]
)
def test_half_precision_gradients_add_up_in_float32(name, dtype):
    function, arguments = CASES[name]

    def gradients(dtype):
        given = [np.asarray(x, dtype) for x in arguments]
        y = jax.eval_shape(function, *given)
        return jax.jit(lambda given, dy: jax.vjp(function, *given)[1](dy))(given, np.ones(y.shape, y.dtype))

    assert_close(gradients(dtype), gradients(np.float32), float(jnp.finfo(dtype).eps), 1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.grid_sample(x, ops.affine_grid(np.eye(2, 3)[None], x.shape), padding_mode="border"),
        lambda x: ops.grid_sample(np.ones_like(IMAGE), x.reshape(1, 64, -1, 2), padding_mode="border"),
        lambda x: spatial.sample(IMAGE, x.reshape(1, -1, 2), padding_mode="reflection", mode="nearest"),
        lambda x: spatial.sample(IMAGE[0], x.reshape(1, -1, 1), antialias=True),
        lambda x: ops.max_roi_pool(x, [[0.0, 0, 0, 127, 127]], pooled_shape=[64, 64]),
        lambda x: ops.roi_align(
            x, [[0.0, 0, 128, 128]], [0], output_height=64, output_width=64, sampling_ratio=2, mode="max"
        ),
    ],
)
def test_one_nan_survives_being_fused_into_a_sum(function):
    x = normal(1, 1, 128, 128)
    x[0, 0, 70, 9] = np.nan
    assert np.isnan(jax.jit(lambda x: function(x).sum())(x))


def program_length(function, *shapes):
    return len(jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).as_text())


@pytest.mark.parametrize(
    "length",
    [
        lambda n: program_length(
            lambda x, rois: ops.roi_align(x, rois, [0], sampling_ratio=n, output_width=n), IMAGE.shape, (1, 4)
        ),
        lambda n: program_length(partial(ops.max_roi_pool, pooled_shape=[n, n]), IMAGE.shape, (1, 5)),
        lambda n: program_length(ops.deform_conv, (1, 1, 1000), (1, 1, n), (1, n, 1001 - n)),
        lambda n: program_length(partial(ops.affine_grid, size=[1, 1, 1, 2**12 * n]), (1, 2, 3)),
    ],
)
def test_the_program_and_its_constants_do_not_grow_with_an_attribute(length):
    assert length(900) < 1.2 * length(10)


def test_a_long_affine_grid_is_correctly_rounded():
    count = 41 * 500
    grid = ops.affine_grid(np.eye(2, 3, dtype=np.float32)[None], [1, 1, 1, count])
    np.testing.assert_array_equal(grid[0, 0, :, 0], np.float32((2 * np.arange(count) + 1 - count) / count))


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.roi_align(IMAGE, BOXES[:1, 1:], [0], sampling_ratio=2**20),
        lambda: ops.roi_align(IMAGE, BOXES[:, 1:], [0] * COUNT, sampling_ratio=2**12, output_width=2**10),
        lambda: ops.roi_align(IMAGE, BOXES[:1, 1:], [0], output_height=2**30),
        lambda: ops.max_roi_pool(IMAGE, BOXES[:1], pooled_shape=[2**20, 2**20]),
        lambda: ops.affine_grid(np.eye(2, 3)[None], [1, 1, 2**20, 2**20]),
        lambda: ops.grid_sample(np.ones((1, 1, *[2] * 9)), np.ones((*[1] * 10, 9)), mode="cubic"),
        lambda: spatial.identity_grid((2**20, 2**20)),
        lambda: spatial.affine_grid(shape=(1, 2**40)),
        lambda: spatial.bspline_grid(np.zeros((1, 4, 4096, 2)), shape=(1, 2**24)),
        lambda: Transformer("thin_plate", 3, 1000, None, "linear", "zeros", False, False),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises(jaxonnx.Error, match=r"at most|up to"):
        call()
