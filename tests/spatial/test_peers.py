"""Each row of the tables in docs/from-pytorch.md that have to do with warps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

from jaxonnx import ops, spatial
from jaxonnx.spatial import losses
from tests.spatial import peers
from tests.spatial.peers import CENTER, GRID, IMAGE, MATRIX, SCALE, SHIFT, SIZE, SOURCE, TARGET
from tests.support import assert_close

with np.load(peers.RECORD) as archive:
    RECORDED = dict(archive)
RADIANS, SHAPE = np.radians(peers.DEGREES), IMAGE.shape[2:]
FLOW, SECOND_FLOW = (np.moveaxis(field, 1, -1)[..., ::-1] for field in (peers.FIELD, peers.SECOND_FIELD))


def as_field(flow):
    return jnp.moveaxis(flow[..., ::-1], -1, 1)


def reflected(padding_mode, align_corners):
    points = spatial.to_pixels(GRID, shape=SHAPE, align_corners=align_corners)
    return spatial.sample(IMAGE, points, padding_mode=padding_mode)


def shrunk(**options):
    return ops.resize(IMAGE, sizes=SIZE, axes=[2, 3], antialias=1, exclude_outside=1, **options)


def warped_by_inverse(matrix):
    return spatial.sample(IMAGE, spatial.perspective_grid(np.linalg.inv(matrix), shape=SIZE))


def cropped():
    half = (peers.HIGH - peers.LOW) / [SIZE[1] - 1, SIZE[0] - 1] / 2
    return spatial.crop_and_resize(IMAGE, np.r_[peers.LOW - half, peers.HIGH + half][None, None], shape=SIZE)[
        :, 0
    ]


def correlation_with_zeros_around():
    a, b, mask = (
        np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)]) for x in (IMAGE, IMAGE + peers.FIELD, np.ones_like(IMAGE))
    )
    return 1 - losses.local_correlation(a, b, mask=mask[:, 0], window=5)


def unit(points):
    return points / 3.5 - 1


OURS = {
    "reflection False": lambda: reflected("reflection", False),
    "reflection True": lambda: reflected("mirror", True),
    "antialias linear": lambda: shrunk(mode="linear"),
    "antialias cubic": lambda: shrunk(mode="cubic", cubic_coeff_a=-0.5),
    "warp_perspective": lambda: warped_by_inverse(MATRIX),
    "warp_affine": lambda: warped_by_inverse(np.r_[MATRIX[0, :2], [[0, 0, 1]]]),
    "get_affine_matrix2d": lambda: spatial.affine_matrix(RADIANS, SCALE, None, SHIFT, CENTER, shape=SIZE),
    "get_rotation_matrix2d": lambda: spatial.affine_matrix(-RADIANS, SCALE, center=CENTER, shape=SIZE)[:, :2],
    "get_perspective_transform": lambda: spatial.fit_matrix(SOURCE[:, :4], TARGET[:, :4], kind="perspective"),
    "find_homography_dlt": lambda: spatial.fit_matrix(
        SOURCE, peers.MATCHES, peers.WEIGHTS, kind="perspective"
    ),
    "transform_points": lambda: spatial.transform_points(MATRIX, SOURCE),
    "normalize_pixel_coordinates": lambda: spatial.to_normalized(SOURCE, shape=SHAPE, align_corners=True),
    "crop_and_resize": cropped,
    "warp_image_tps": lambda: spatial.sample(
        peers.SQUARE, spatial.thin_plate_grid(SOURCE, TARGET, shape=(8, 8))
    ),
    "warp_points_tps": lambda: spatial.thin_plate_points(unit(SOURCE), unit(TARGET), GRID[:, 0]),
    "SpatialTransformer": lambda: spatial.warp(IMAGE, FLOW),
    "IntegrateVelocityField": lambda: as_field(
        spatial.integrate_velocity(FLOW, steps=3, padding_mode="zeros")
    ),
    "ResizeDisplacementField": lambda: as_field(spatial.resize_flow(FLOW, shape=(18, 24))),
    "compose": lambda: as_field(spatial.compose(FLOW, SECOND_FLOW, padding_mode="zeros")),
    "jacobian_determinant": lambda: spatial.jacobian_determinant(FLOW),
    "ncc": correlation_with_zeros_around,
    "spatial_gradient": lambda: losses.smoothness(FLOW),
    "dice": lambda: 1 - losses.dice(IMAGE > 0, IMAGE + peers.FIELD > 0),
}


@pytest.mark.sweep_except("reflection True", "antialias linear", "crop_and_resize", "SpatialTransformer")
@pytest.mark.parametrize("name", RECORDED)
def test_a_row_gives_what_was_recorded(name):
    assert_close(np.squeeze(jax.jit(OURS[name])()), np.squeeze(RECORDED[name]), 1e-4, 1e-4)


@pytest.mark.sweep
def test_scipy_s_coordinates_and_matrices_have_their_axes_the_other_way():
    coordinates = np.moveaxis(GRID[0], -1, 0) * 4 + 4
    points = np.moveaxis(coordinates[::-1], 0, -1)[None]
    y = spatial.sample(IMAGE, points, mode="spline", padding_mode="mirror")
    assert_close(y[0, 0], ndimage.map_coordinates(IMAGE[0, 0], coordinates, mode="mirror"), 1e-4, 1e-4)

    matrix = MATRIX[0, :2]
    y = spatial.sample(IMAGE, spatial.perspective_grid(matrix[::-1, [1, 0, 2]], shape=SIZE), mode="spline")
    expected = ndimage.affine_transform(IMAGE[0, 0], matrix, output_shape=SIZE, mode="grid-constant")
    assert_close(y[0, 0], expected, 1e-4, 1e-4)
