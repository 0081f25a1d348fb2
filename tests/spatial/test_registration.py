"""Pixels that are not square, landmarks on splines, and the layers' velocity."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import NdBSpline, RBFInterpolator
from scipy.spatial.transform import Rotation

import jaxonnx
import jaxonnx.equinox
from jaxonnx import spatial
from jaxonnx._core import plain
from jaxonnx.spatial import _splines
from tests.support import assert_close, normal


def layer(transform, bias=None, localisation=lambda x: x.reshape(len(x), -1).mean(1), **options):
    made = jaxonnx.equinox.SpatialTransformer(localisation, 1, transform=transform, **options)
    return made if bias is None else eqx.tree_at(lambda made: made.bias, made, jnp.float32(bias))


def test_a_motion_happens_in_the_units_of_the_spacing():
    turn, shift, shape, source = [0.3, -0.5, 0.2], np.array([4, -2, 6]), (3, 4, 5), (4, 7, 6)
    spacing, input_spacing = np.array([[3, 1, 0.5], [1, 1, 2]]), np.array([2, 0.8, 0.7])
    pixels = np.moveaxis(np.indices(shape)[::-1], 0, -1) - (np.array(shape[::-1]) - 1) / 2
    moved = [pixels * sizes[::-1] @ Rotation.from_rotvec(turn).as_matrix().T + shift for sizes in spacing]
    expected = np.array(moved) / input_spacing[::-1] + (np.array(source[::-1]) - 1) / 2
    options = {"spacing": spacing, "input_spacing": input_spacing, "shape": shape, "input_shape": source}
    assert_close(spatial.affine_grid(turn, translation=shift, **options), expected)
    matrix = spatial.affine_matrix(turn, translation=shift, **options)
    assert_close(spatial.perspective_grid(matrix, shape=shape), expected)


def test_a_spacing_alone_moves_nothing_and_the_centre_is_a_position():
    grids = spatial.affine_grid([0, 1.0], center=[1, 2], spacing=(0.7, 4.1), shape=(4, 5))
    assert_close(grids[:1], spatial.identity_grid((4, 5)), 0, 0)
    assert_close(grids[1, 2, 1], [1.0, 2.0])


def test_a_rigid_layer_keeps_distances_in_the_units_of_the_spacing():
    options = {"spacing": (3, 1), "input_spacing": (2, 0.5), "output_shape": (4, 6)}
    made, x = layer("rigid", [0.5, -1, 0.3], **options), normal(1, 5, 9)
    options["shape"], shift = options.pop("output_shape"), [0.5 * 3 * 1, -1 * 2 * 3]  # in half widths
    grid, matrix = jax.jit(lambda: (made.grid(x), made.matrix(x)))()
    assert_close(grid, spatial.affine_grid(0.3, translation=shift, input_shape=(5, 9), **options)[0])
    assert_close(spatial.perspective_grid(matrix, shape=(4, 6))[0], grid)


def test_a_layer_s_settings_survive_a_pickle():
    made = layer("velocity", localisation=abs, spacing=[2, 1])
    assert jax.tree.structure(pickle.loads(pickle.dumps(made))) == jax.tree.structure(made)


@pytest.mark.parametrize("spacing", [(1, -1), (1, 2, 3), (1, np.nan), "mm"], ids=str)
def test_a_bad_spacing_is_refused(spacing):
    with pytest.raises(jaxonnx.InvalidError, match="spacing"):
        spatial.affine_matrix(spacing=spacing, shape=(2, 2))
    with pytest.raises(jaxonnx.InvalidError, match="input_spacing"):
        layer("rigid", input_spacing=spacing)


def dense_layer(transform):
    made = layer(transform, localisation=lambda x: x[:, ::2, ::2])
    return eqx.tree_at(lambda made: made.weight, made, jnp.float32([[4, 1]]))


WAVES = np.float32(np.sin(np.arange(32) / 3) * np.hanning(24)[:, None] * np.hanning(32))[None]


def test_a_velocity_is_integrated_and_does_not_fold_where_a_flow_does():
    made = dense_layer("velocity")
    run = jax.jit(lambda: (dense_layer("flow").flow(WAVES)[None], made.flow(WAVES)[None], made(WAVES)[None]))
    velocity, flow, warped = run()
    assert_close(flow, spatial.integrate_velocity(velocity), 1e-4, 1e-4)
    assert_close(warped, spatial.warp(WAVES[None], flow), 1e-4, 1e-4)
    least = spatial.jacobian_determinant(jnp.concatenate([velocity, flow]), differences="corners").min((1, 2))
    assert least[0] < 0 < least[1]


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(("rank", "most"), [(2, 2**22), (3, 100)], ids=["2-D at once", "3-D in parts"])
def test_landmarks_follow_a_thin_plate_spline(rank, most, monkeypatch):
    monkeypatch.setattr(_splines, "_MOST_TERMS", most)
    controls, points = normal(8, rank) * 9, normal(1, 11, rank) * 12
    targets, kernel = controls + normal(2, 8, rank), "thin_plate_spline" if rank == 2 else "linear"
    expected = [
        RBFInterpolator(controls, t, kernel=kernel, degree=1, smoothing=2)(points[0]) for t in targets
    ]
    found = jax.jit(lambda *inputs: plain(spatial.thin_plate_points)(*inputs))(controls, targets, points, 2.0)
    assert_close(found, np.array(expected), 1e-4, 1e-3)


@pytest.mark.parametrize("shape", [(9, 13), pytest.param((5, 9, 13), marks=pytest.mark.sweep)], ids=str)
def test_landmarks_follow_a_b_spline(shape):
    counts = (4, 5, 7)[-len(shape) :]
    lattice = normal(2, *counts, len(shape))
    points = np.random.default_rng(0).random((1, 20, len(shape))) * (np.array(shape[::-1]) - 1)
    knots = tuple((np.arange(n + 4) - 3) * (size - 1) / (n - 3) for n, size in zip(counts, shape))
    expected = [points[0] + NdBSpline(knots, np.float64(item), 3)(points[0, :, ::-1]) for item in lattice]
    assert_close(spatial.bspline_points(lattice, points, shape=shape), np.array(expected))


def test_inside_is_where_linear_sampling_reads_no_padding():
    points = np.float32(np.r_[normal(60, 3) * 2 + 1, [[0, 0, 0], [4, 3, 2], [np.nan, 1, 1]]])[None]
    marked = spatial.sample(np.ones((1, 1, 3, 4, 5)), points, np.nan, padding_mode="constant")
    assert_close(spatial.inside(points, shape=(3, 4, 5)), np.isfinite(np.asarray(marked[:, 0])))


@pytest.mark.sweep
def test_boxes_and_splats_take_their_channels_last():
    def both(x, channels_last):
        crops = spatial.crop_and_resize(x, [[[-2, 0, 3, 2.5]]], shape=(2, 3), channels_last=channels_last)
        return crops[:, 0], spatial.splat(
            x, normal(1, 4, 5, 2) + 1, shape=(3, 4), channels_last=channels_last
        )

    x, both = normal(2, 3, 4, 5), jax.jit(both, static_argnums=1)
    assert_close([np.moveaxis(y, -1, 1) for y in both(np.moveaxis(x, 1, -1), True)], both(x, False))
