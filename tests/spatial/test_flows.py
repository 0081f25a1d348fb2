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
