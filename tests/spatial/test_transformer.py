"""What the layers share: each transform from a head with known offsets, and registering a pair."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxonnx
import jaxonnx.equinox
import jaxonnx.flax
from jaxonnx import spatial
from tests.support import assert_close, normal

X = normal(2, 6, 8, 1)


def layer(transform, offsets=None, localisation=lambda x: x.mean((1, 2)), features=1, **options):
    made = jaxonnx.flax.SpatialTransformer(localisation, features, transform=transform, **options)
    if offsets is not None:
        made.bias[...] = jnp.float32(offsets).ravel()
    return made


def test_rigid_and_similarity_offsets_are_a_shift_a_turn_and_the_logarithm_of_a_scale():
    for transform, offsets, scale in (
        ("rigid", [0.5, -1, 0.3], 1),
        ("similarity", [0.5, -1, 0.3, 0.7], np.e**0.7),
    ):
        expected = spatial.affine_grid([0.3, 0.3], scale, None, [2, -3], shape=(6, 8))
        assert_close(layer(transform, offsets).grid(X), expected)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("transform", "count"), [("rigid", 6), ("similarity", 7), ("affine", 12), ("perspective", 15)]
)
def test_the_matrix_gives_the_grid(transform, count):
    options = {"rank": 3, "output_shape": (2, 3, 4)}
    made, x = (
        layer(transform, normal(count) / 4, lambda x: x.mean((1, 2, 3)), **options),
        normal(1, 4, 5, 6, 1),
    )
    assert_close(spatial.perspective_grid(made.matrix(x), shape=(2, 3, 4)), made.grid(x))


def test_a_spline_has_no_matrix():
    with pytest.raises(jaxonnx.InvalidError, match="has no matrix"):
        layer("bspline").matrix(X)


@pytest.mark.parametrize("transform", ["bspline", "thin_plate"])
def test_control_points_for_each_axis(transform):
    made = layer(transform, np.tile([0.25, 0], 4 * 5), control_points=[4, 5])
    assert_close(made.grid(X), np.repeat(spatial.identity_grid((6, 8)) + np.float32([1, 0]), 2, 0), 0, 1e-4)
    with pytest.raises(jaxonnx.InvalidError, match="one for each axis"):
        layer(transform, control_points=(4, 4, 4))


def test_a_coarse_flow_is_resized():
    made = layer("flow", [1, 0], lambda x: x[:, ::2, ::2], padding_mode=["border", "wrap"])
    assert_close(made(X), np.roll(X, -2, 2))


def test_both_layers_see_a_fixed_image_as_further_channels():
    fixed, weight = normal(2, 6, 8, 1, seed=1), jnp.float32([[0, 0], [1, 0]])
    expected = spatial.warp(X, fixed * np.float32([1, 0]), channels_last=True)
    made = layer("flow", None, lambda x: x, 2)
    made.weight[...] = weight
    assert_close(nnx.jit(lambda made: made(X, fixed))(made), expected)
    made = eqx.tree_at(
        lambda m: m.weight, jaxonnx.equinox.SpatialTransformer(lambda x: x, 2, transform="flow"), weight
    )
    assert_close(jax.vmap(made)(*np.moveaxis([X, fixed], -1, 2)), np.moveaxis(expected, -1, 1))


def test_an_input_with_its_channels_first_gets_a_hint():
    with pytest.warns(jaxonnx.ModelWarning, match="channels_last=False"):
        layer("affine", features=16)(normal(2, 3, 16, 16))
