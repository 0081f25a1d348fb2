import itertools

import numpy as np
import pytest
from scipy.linalg import expm

import jaxonnx
from jaxonnx import spatial
from tests.support import assert_close, normal

SHAPES = [(15, 18), (13, 14, 15)]


def linear_flow(matrix, shape):
    """The flow of `p -> matrix @ p` about the middle, which linear interpolation reads exactly."""
    centred = np.moveaxis(np.indices(shape)[::-1], 0, -1) - (np.array(shape[::-1]) - 1) / 2
    return (centred @ matrix.T - centred)[None]


def middle(flow):
    return flow[:, *[slice(5, -5)] * flow.shape[-1]]


@pytest.mark.parametrize("shape", SHAPES)
def test_composing_linear_flows_multiplies_their_matrices(shape):
    a, b = np.eye(len(shape)) + 0.1 * normal(2, len(shape), len(shape))
    both = spatial.compose(linear_flow(a, shape), linear_flow(b, shape))
    assert_close(middle(both), middle(linear_flow(a @ b, shape)))


def test_composing_is_warping_by_the_first_and_then_the_second():
    x, (first, second) = normal(1, 1, 6, 7), np.round(normal(2, 1, 6, 7, 2) * 2)
    twice = spatial.warp(spatial.warp(x, first, padding_mode="wrap"), second, padding_mode="wrap")
    once = spatial.warp(x, spatial.compose(first, second, padding_mode="wrap"), padding_mode="wrap")
    np.testing.assert_array_equal(once, twice)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_linear_velocity_integrates_to_the_matrix_exponential(shape):
    rate = 0.15 * normal(len(shape), len(shape))
    flow = spatial.integrate_velocity(linear_flow(np.eye(len(shape)) + rate, shape), steps=10)
    assert_close(middle(flow), middle(linear_flow(expm(rate), shape)), atol=1e-3)


def test_an_integrated_velocity_does_not_fold_and_its_negative_undoes_it():
    velocity = 12 * np.sin(np.moveaxis(np.indices((64, 64)), 0, -1) * np.pi / 32)[None]
    forth, back = (spatial.integrate_velocity(v, padding_mode="wrap") for v in (velocity, -velocity))
    assert spatial.jacobian_determinant(velocity).min() < 0 < spatial.jacobian_determinant(forth).min()
    assert np.abs(spatial.compose(forth, back, padding_mode="wrap")).max() < 0.3


@pytest.mark.parametrize("shape", SHAPES)
def test_jacobian_determinant_matches_numpy_and_a_closed_form(shape):
    rank = len(shape)
    flow = normal(2, *shape, rank)
    jacobian = np.stack(np.gradient(flow, axis=range(rank, 0, -1)), axis=-1) + np.eye(rank)
    assert_close(spatial.jacobian_determinant(flow), np.linalg.det(jacobian))
    matrix = normal(rank, rank)
    expected = np.full((1, *shape), np.linalg.det(matrix))
    assert_close(spatial.jacobian_determinant(linear_flow(matrix, shape)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda flow: spatial.compose(flow, flow[:, 1:]), "spatial shape"),
        (lambda flow: spatial.compose(flow, flow, padding_mode="reflection"), "padding_mode"),
        (lambda flow: spatial.integrate_velocity(flow, steps=-1), "steps=-1"),
        (lambda flow: spatial.jacobian_determinant(flow[0]), "flow of shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jaxonnx.Error, match=message):
        call(normal(1, 4, 5, 2))


def test_corner_differences_find_a_fold_between_neighbours():
    flow = np.zeros((1, 4, 6, 2), np.float32)
    flow[..., 0] = [0.9, -0.9] * 3
    assert spatial.jacobian_determinant(flow)[..., 1:-1].min() == 1
    assert_close(spatial.jacobian_determinant(flow, differences="corners"), np.full((1, 4, 6), -0.8))


def test_corner_differences_are_the_least_of_the_one_sided_determinants():
    flow = normal(1, 3, 4, 5, 3) / 3
    grid = (flow + np.asarray(spatial.identity_grid((3, 4, 5))))[0]

    def side(axis, ahead):
        return np.pad(
            np.diff(grid, axis=axis), [(1 - ahead, ahead) if a == axis else (0, 0) for a in range(4)], "edge"
        )

    choices = itertools.product((0, 1), repeat=3)
    expected = [
        np.linalg.det(np.stack([side(2 - i, c) for i, c in enumerate(choice)], -1)) for choice in choices
    ]
    assert_close(spatial.jacobian_determinant(flow, differences="corners")[0], np.min(expected, 0))


def test_a_resized_flow_is_the_same_motion():
    def flow_at(shape):  # a stretch about the middle, and a shift by a tenth of each side
        grid = spatial.affine_grid(scale=[1.2, 0.9], translation=np.array(shape[::-1]) / 10, shape=shape)
        return grid - spatial.identity_grid(shape)

    assert_close(spatial.resize_flow(flow_at((8, 12)), shape=(4, 4)), flow_at((4, 4)))
    assert_close(
        spatial.resize_flow(flow_at((8, 12)), shape=(16, 24))[:, 1:-1, 1:-1], flow_at((16, 24))[:, 1:-1, 1:-1]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(40, 48), (12, 14, 16)], ids=str)
def test_an_inverse_undoes_a_strong_smooth_flow(shape):
    lattice = normal(2, *[6] * len(shape), len(shape)) * shape[0] / 3
    velocity = spatial.bspline_grid(lattice, shape=shape) - spatial.identity_grid(shape)
    edges = np.abs(spatial.to_normalized(spatial.identity_grid(shape), shape=shape, align_corners=True))
    flow = spatial.integrate_velocity(velocity * np.prod(1 - edges**2, -1, keepdims=True))
    assert spatial.jacobian_determinant(flow, differences="corners").min() > 0
    assert np.abs(np.diff(flow, axis=1)).max() > 1  # so the usual fixed-point iteration diverges
    assert np.abs(spatial.compose(flow, spatial.invert_flow(flow))).max() < 1e-3


def test_the_inverse_of_a_turn_and_a_stretch():
    shape = (21, 21)
    forth, back = (
        spatial.affine_grid(angle, scale, shape=shape) - spatial.identity_grid(shape)
        for angle, scale in ((1.3, 2.5), (-1.3, 0.4))
    )
    assert_close(spatial.invert_flow(forth), back, 0, 1e-4)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 2)], ids=str)
def test_splat_adds_each_value_under_a_tent(shape):
    values, points = normal(2, 3, 9), normal(1, 9, len(shape)) * 2 + 1
    centres = np.asarray(spatial.identity_grid(shape))[0]
    tents = (1 - np.abs(centres[..., None, :] - points[0])).clip(0).prod(-1)
    assert_close(spatial.splat(values, points, shape=shape), np.einsum("ncp,...p->nc...", values, tents))
