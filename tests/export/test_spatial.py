"""Everything in `jaxonnx.spatial` exports, with a free batch and a free image size."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import spatial
from jaxonnx.spatial import losses
from jaxonnx.spatial._transformer import Transform
from tests.export.checking import assert_same, shaken
from tests.support import normal

CONTROLS = np.float32([[0, 0], [7, 0], [0, 5], [7, 5], [3, 2], [5, 1]])
IN_SPACE = np.float32([[0, 0, 0], [7, 0, 1], [0, 5, 2], [7, 5, 6], [3, 2, 7], [5, 1, 3]])


def fits(x, flow, points):
    in_space = IN_SPACE[None] + points[..., :1] * points[:, ::-1, 1:] / 30
    kinds = ("similarity", "affine", "perspective")
    in_plane = [spatial.fit_matrix(CONTROLS, points, kind=kind) for kind in kinds]
    return in_plane, spatial.fit_matrix(IN_SPACE, in_space, kind="rigid")


def matrices(points):
    return jnp.eye(3)[None] + points.reshape(-1, 3, 4)[..., :3] / 300


def lattice(points):
    return points[:, :4, None] * points[:, None, 2:] / 30


# For each name a call on images (N, 2, H, W), a flow (N, H, W, 2) and points (N, 6, 2).
CALLS = {
    "affine_grid": lambda x, flow, p: spatial.affine_grid(p[:, 0, 0], p[:, 1], shape=x.shape[2:]),
    "affine_matrix": lambda x, flow, p: spatial.affine_matrix(
        p[:, 0, 0], shape=x.shape[2:], spacing=[1, 2.0]
    ),
    "bspline_grid": lambda x, flow, p: spatial.bspline_grid(lattice(p), shape=x.shape[2:]),
    "bspline_points": lambda x, flow, p: spatial.bspline_points(lattice(p), p, shape=x.shape[2:]),
    "compose": lambda x, flow, p: spatial.compose(flow, flow),
    "crop_and_resize": lambda x, flow, p: [
        spatial.crop_and_resize(x, p.reshape(-1, 3, 4), shape=(2, 3), antialias=smooth)
        for smooth in (False, True)
    ],
    "fit_matrix": fits,
    "identity_grid": lambda x, flow, p: spatial.identity_grid(x.shape[2:]),
    "inside": lambda x, flow, p: spatial.inside(p, shape=x.shape[2:]),
    "integrate_velocity": lambda x, flow, p: spatial.integrate_velocity(flow),
    "invert_flow": lambda x, flow, p: spatial.invert_flow(flow),
    "jacobian_determinant": lambda x, flow, p: [
        spatial.jacobian_determinant(flow, differences=how) for how in ("central", "corners")
    ],
    "perspective_grid": lambda x, flow, p: spatial.perspective_grid(matrices(p), shape=x.shape[2:]),
    "resize_flow": lambda x, flow, p: spatial.resize_flow(flow, shape=(2 * x.shape[2], 3)),
    "sample": lambda x, flow, p: [spatial.sample(x, p, mode=mode) for mode in ("linear", "spline")],
    "splat": lambda x, flow, p: spatial.splat(p.mT, p, shape=x.shape[2:]),
    "thin_plate_grid": lambda x, flow, p: spatial.thin_plate_grid(p, p[::-1] * 1.1, shape=x.shape[2:]),
    "thin_plate_points": lambda x, flow, p: spatial.thin_plate_points(CONTROLS, p, p + 1),
    "to_normalized": lambda x, flow, p: spatial.to_normalized(p, shape=x.shape[2:]),
    "to_pixels": lambda x, flow, p: spatial.to_pixels(p, shape=x.shape[2:]),
    "transform_points": lambda x, flow, p: spatial.transform_points(matrices(p), p),
    "warp": lambda x, flow, p: spatial.warp(x, flow),
    "bending_energy": lambda x, flow, p: losses.bending_energy(flow, spacing=[1, 2.0]),
    "dice": lambda x, flow, p: losses.dice(x**2, x[::-1] ** 2),
    "local_correlation": lambda x, flow, p: losses.local_correlation(
        x, x[::-1] ** 2, flow[..., 0] > 0, window=3
    ),
    "mutual_information": lambda x, flow, p: losses.mutual_information(x, x**2, bins=4, value_range=(-2, 2)),
    "smoothness": lambda x, flow, p: losses.smoothness(flow),
}


def test_each_public_function_has_a_call():
    assert CALLS.keys() == {*spatial.__all__, *losses.__all__} - {"losses"}


@pytest.mark.sweep_except("thin_plate_grid", "dice")
@pytest.mark.parametrize("name", CALLS)
def test_a_function(name):
    model = jaxonnx.export(CALLS[name], ("n", 2, "h", "w"), ("n", "h", "w", 2), ("n", 6, 2))
    arrays = normal(3, 2, 7, 8), 0.1 * normal(3, 7, 8, 2), CONTROLS + 0.3 * normal(3, 6, 2)
    assert_same(model, arrays, jax.jit(CALLS[name])(*arrays), 2e-4)


@pytest.mark.sweep_except("flax-rigid")
@pytest.mark.parametrize("transform", typing.get_args(Transform))
@pytest.mark.parametrize("framework", ["flax", "equinox"])
def test_a_layer(framework, transform):
    if framework == "flax":
        import jaxonnx.flax as layers
    else:
        import jaxonnx.equinox as layers

    def localisation(x):  # of (..., H, W, C)
        return x if transform in ("flow", "velocity") else x.mean((-3, -2))

    layer = shaken(layers.SpatialTransformer(localisation, 2, transform=transform, channels_last=True), 0.03)
    function = layer if framework == "flax" else jax.vmap(layer)
    x = normal(3, 9, 5, 2)
    assert_same(jaxonnx.export(function, ("n", "h", "w", 2)), [x], jax.jit(lambda x: function(x))(x), 2e-4)
