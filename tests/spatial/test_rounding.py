"""Warps whose right answer is a round number, which rounding errors or a careless edge would miss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import jaxonnx
from jaxonnx import ops, spatial
from jaxonnx.spatial._transformer import Transformer
from tests.support import assert_close, normal


def uniform(low, high, *shape):
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize(("dtype", "mode"), [(np.uint8, "cubic"), (np.int16, "linear"), (np.int32, "cubic")])
def test_a_flat_integer_image_keeps_its_level(dtype, mode):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    levels = np.array([low, low // 3, 1, 77, high // 300, high - 2, high], dtype)[None, :, None, None]
    x, grid = np.tile(levels, (1, 1, 16, 13)), uniform(-0.7, 0.7, 1, 30, 30, 2)
    expected = np.tile(levels, (1, 1, 30, 30))
    assert_close(ops.grid_sample(x, grid, mode=mode), expected)
    assert_close(spatial.sample(x, grid * 20, mode=mode, padding_mode="reflection"), expected)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_identity_grid_returns_an_integer_image(mode):
    x = uniform(0, 256, 1, 2, 41, 211).astype(np.uint8)
    grid = ops.affine_grid(np.eye(2, 3, dtype=np.float32)[None], x.shape)
    assert_close(ops.grid_sample(x, grid, mode=mode), x)


def test_grid_sample_truncates_real_fractions_and_saturates():
    x, grid = np.array([[[-128, -128, 127, 127]]], np.int8), np.array([[[-0.125], [0.125], [0.249]]])
    assert ops.grid_sample(x, grid).tolist() == [[[-64, 63, 126]]]  # -64.25, 63.25 and 126.49
    overshooting = ops.grid_sample(x, [[[-0.5], [0.5]]], mode="cubic", padding_mode="border")
    assert overshooting.tolist() == [[[-128, 127]]]


TURNS = np.arange(-5, 9)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(("size", "mode"), [(7, "cubic"), (200, "linear")])
def test_quarter_turns_read_nothing_outside(size, mode):
    x = normal(1, 1, size, size)
    grid = spatial.affine_grid(TURNS * np.pi / 2, shape=(size, size))
    y = spatial.sample(x, grid, np.nan, padding_mode="constant", mode=mode)
    np.testing.assert_array_equal(y, [np.rot90(x[0], turns, (1, 2)) for turns in TURNS])


def test_every_turn_that_maps_a_cube_to_itself_is_exact():
    turns = Rotation.create_group("O")
    vectors = np.concatenate([turns.as_rotvec(), *(np.outer(TURNS * np.pi / 2, axis) for axis in np.eye(3))])
    matrices = Rotation.from_rotvec(vectors).as_matrix().round()
    expected = np.einsum("nij,jzyx->nzyxi", matrices, np.indices((6, 6, 6))[::-1] - 2.5) + 2.5
    np.testing.assert_array_equal(spatial.affine_grid(vectors, shape=(6, 6, 6)), expected)


def test_a_quarter_turn_keeps_its_derivatives_and_other_angles_their_values():
    def point(angle):  # (cos, sin) of the angle
        return spatial.affine_grid(angle, translation=[1, 0], center=[-1, 0], shape=(1, 1))[0, 0, 0]

    assert_close(jax.jacrev(point)(np.pi / 2), np.array([-1.0, 0]))
    assert_close(jax.hessian(point)(np.pi / 2), np.array([0.0, -1]))
    for angle in np.float32([1e-9, np.pi / 2 + 1e-5, 1e7]):
        assert_close(point(angle), np.array([np.cos(float(angle)), np.sin(float(angle))]), 1e-3, 0)


@pytest.mark.sweep
@pytest.mark.parametrize(("transform", "size"), [("affine", 7), ("perspective", 94)])
def test_a_layer_turns_by_quarters_exactly(transform, size):
    layer, x = Transformer(transform, 2, 4, None, "linear", "zeros", False, False), normal(3, 1, size, size)
    angles = np.float32([1, 2, 3]) * np.float32(np.pi / 2)
    cos, sin = np.cos(angles), np.sin(angles)
    offsets = np.stack([cos - 1, -sin, 0 * cos, sin, cos - 1, 0 * cos], 1)
    _, bias = layer.initial_head(6)
    y = layer.resample(x, layer.grid(x, offsets, np.eye(6, len(bias), dtype=np.float32), bias))
    np.testing.assert_array_equal(y, [np.rot90(image, turns + 1, (1, 2)) for turns, image in enumerate(x)])


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(5, 6), (3, 2, 3)])
def test_antialiasing_fills_only_the_pixels_that_reach_outside(shape):
    scales = np.array([[1.05], [1.5], [2], [3], [4]])
    for fill in (0.0, np.nan):
        for scale in scales:
            # The first pixel along each axis lies just outside, and the second just inside.
            grid = spatial.affine_grid(scale=scale[None], center=-0.5, translation=-scale[0], shape=shape)
            x = np.ones((1, 1, *[20] * len(shape)), np.float32)
            y = np.asarray(spatial.sample(x, grid, fill, padding_mode="constant", antialias=True))[0, 0]
            assert_close(y[(slice(1, None),) * len(shape)], np.ones(np.subtract(shape, 1)))
            assert_close(y[0], np.full(shape[1:], fill))


def test_antialiasing_weighs_a_pixel_on_the_edge_by_its_part_inside():
    parts = np.array([0.1, 0.25, 0.5, 0.9])
    shifts = np.stack([4 * (1 - parts), 0 * parts], 1)
    grid = spatial.affine_grid(scale=4, center=-0.5, translation=shifts, shape=(4, 4))
    y = spatial.sample(np.ones((1, 1, 16, 16), np.float32), grid, antialias=True)
    assert_close(y[:, 0, :, -1], np.tile(parts[:, None], 4), atol=0.01)


def test_wrapping_at_whole_multiples_of_the_size():
    x, points = normal(1, 1, 41), 41 * np.arange(-50, 50, dtype=np.float32)[:, None] + np.float32([0, 0.5])
    expected = ndimage.map_coordinates(x[0, 0], points[None], order=1, mode="grid-wrap")
    assert_close(spatial.sample(x, points[None, ..., None], padding_mode="wrap")[0, 0], expected)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (np.uint8, np.nan),
        (np.uint8, -1),
        (np.uint8, [0, 256]),
        (np.int8, 0.5),
        (np.int32, np.inf),
        (np.int32, np.float32(2**31)),
        (np.bool_, 2),
        (np.float16, 1e5),
        (np.float32, 1e300),
        (np.float32, 1j),
        (jnp.float8_e4m3fn, np.inf),
    ],
)
def test_a_fill_that_the_type_cannot_hold_is_refused(dtype, fill):
    x, points = np.ones((1, 2, 4), dtype), np.full((1, 4, 1), 9.0)
    with pytest.raises(jaxonnx.Error, match="fill_value"):
        spatial.sample(x, points, fill, padding_mode="constant")
    with pytest.raises(jaxonnx.Error, match="fill_value"):
        jax.jit(lambda x: spatial.warp(x=x, flow=points, fill_value=fill, padding_mode="constant"))(x)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("dtype", "fill"), [(np.uint8, 255.0), (np.int32, 2**31 - 3), (np.bool_, True), (jnp.bfloat16, 0.1)]
)
def test_a_fill_that_the_type_holds_comes_back(dtype, fill):
    y = spatial.sample(np.zeros((1, 1, 4), dtype), [[[9.5]]], fill, mode="linear", padding_mode="constant")
    assert y.item() == np.array(fill).astype(dtype).item()


@pytest.mark.parametrize("batch", [2, 4])
def test_a_flat_list_runs_over_the_axes_whatever_the_batch(batch):
    def corner(scale):
        return spatial.affine_grid(np.zeros(batch), scale, center=0, shape=(2, 2))[:, 1, 1].tolist()

    assert corner([1, 2]) == [[1, 2]] * batch
    assert corner(np.arange(batch)[:, None]) == [[item, item] for item in range(batch)]
    with pytest.raises(jaxonnx.Error, match=r"one number for each item is \(N, 1\)"):
        corner([1, 2, 3, 4])
