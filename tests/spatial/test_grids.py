import jax
import numpy as np
import pytest
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from scipy.spatial.transform import Rotation
from skimage import transform

import jaxonnx
from jaxonnx import spatial
from tests.support import assert_close, normal

SHAPES = [(9, 12), (5, 6, 7)]


def positions(shape):
    return np.indices(shape, dtype=float)[::-1].reshape(len(shape), -1).T


def flat(grid):
    return np.asarray(grid).reshape(len(grid), -1, grid.shape[-1])


@pytest.mark.parametrize("shape", SHAPES)
def test_every_generator_gives_the_identity_exactly(shape):
    rank = len(shape)
    controls = normal(6, rank) * 3
    for grid in (
        spatial.identity_grid(shape),
        spatial.affine_grid(shape=shape),
        spatial.perspective_grid(np.eye(rank + 1), shape=shape),
        spatial.thin_plate_grid(controls, controls, shape=shape),
        spatial.bspline_grid(np.zeros((1, *[4] * rank, rank)), shape=shape),
    ):
        assert grid.shape == (1, *shape, rank)
        np.testing.assert_array_equal(flat(grid)[0], positions(shape))


def test_affine_matches_scikit_image():
    angles, shears, scale, shift = [0.4, -2.0], np.array([0.3, -0.1]), (1.5, 0.8), (3, -2)
    grid = spatial.affine_grid(angles, scale, shears, shift, center=0, shape=(9, 12))
    for item, angle, shear in zip(flat(grid), angles, shears):
        expected = transform.AffineTransform(
            rotation=angle, scale=scale, shear=(-np.arctan(shear), 0), translation=shift
        )
        assert_close(item, expected(positions((9, 12))))


def test_a_quarter_turn_about_the_middle_is_rot90():
    x = normal(1, 1, 6, 6)
    assert_close(spatial.sample(x, spatial.affine_grid(np.pi / 2, shape=(6, 6))), np.rot90(x, axes=(2, 3)))


def test_affine_in_three_dimensions_matches_scipy():
    vectors = normal(4, 3, dtype=float) * np.array([[1e-4], [0.04], [0.1], [2]])
    scale, middle = np.array([1.5, 0.8, 1.1]), np.array([3, 2.5, 2])
    slanted = (positions((5, 6, 7)) - middle) * scale @ np.array([[1, 0.1, 0.2], [0, 1, 0.3], [0, 0, 1]]).T
    expected = np.array([Rotation.from_rotvec(v).apply(slanted) + middle + [1, 2, 3] for v in vectors])
    with jax.enable_x64():
        grid = spatial.affine_grid(vectors, scale, [0.1, 0.2, 0.3], [1, 2, 3], shape=(5, 6, 7))
    assert_close(flat(grid), expected, 1e-12, 1e-12)


def test_derivatives_of_a_rotation_at_zero_are_cross_products():
    def corner(vector):
        return spatial.affine_grid(vector, center=[-1, -2, -3], shape=(1, 1, 1))[0, 0, 0, 0]

    def series(vector):
        once = jax.numpy.cross(vector, np.array([1, 2, 3], np.float32))
        return once + jax.numpy.cross(vector, once) / 2

    for derivative in (jax.jacrev, jax.hessian):
        assert_close(*(jax.jit(derivative(f))(np.zeros(3, np.float32)) for f in (corner, series)))


@pytest.mark.parametrize("shape", SHAPES)
def test_perspective_matches_scikit_image(shape):
    rank = len(shape)
    matrices = np.eye(rank + 1) + normal(2, rank + 1, rank + 1) * np.array([0.3] * rank + [0.01])[:, None]
    expected = np.array([transform.ProjectiveTransform(m)(positions(shape)) for m in matrices])
    assert_close(flat(spatial.perspective_grid(matrices, shape=shape)), expected)
    affine = positions(shape) @ matrices[0, :rank, :rank].T + matrices[0, :rank, rank]
    assert_close(flat(spatial.perspective_grid(matrices[0, :rank], shape=shape))[0], affine)


def test_the_horizon_has_finite_gradients():
    def total(matrix):
        return spatial.sample(normal(1, 1, 4, 4), spatial.perspective_grid(matrix, shape=(4, 4))).sum()

    assert np.isfinite(jax.grad(total)(np.array([[1, 0, 0], [0, 1, 0], [0, -1, 2]], np.float32))).all()


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("smoothing", [0.0, 30.0])
@pytest.mark.parametrize(("shape", "kernel"), [((40, 600), "thin_plate_spline"), ((8, 9, 10), "linear")])
def test_thin_plate_matches_scipy(shape, kernel, smoothing):
    controls = np.random.default_rng(0).uniform(0, shape[::-1], (12, len(shape)))
    targets = controls + normal(2, 12, len(shape))
    splines = [RBFInterpolator(controls, t, kernel=kernel, degree=1, smoothing=smoothing) for t in targets]
    grid = spatial.thin_plate_grid(controls, targets, smoothing, shape=shape)
    assert_close(flat(grid), np.array([spline(positions(shape)) for spline in splines]), atol=0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("rank", [2, 3])
def test_thin_plate_has_finite_second_derivatives_with_controls_on_pixels(rank):
    controls = positions((2,) * rank).astype(np.float32) * 2

    def total(controls):
        return (spatial.thin_plate_grid(controls, normal(*controls.shape), shape=(3,) * rank) ** 2).sum()

    hessian = jax.jit(jax.hessian(total))(controls)
    assert np.isfinite(hessian).all() and hessian.any()


def test_thin_plate_is_nan_where_the_controls_decide_no_spline():
    in_line, repeated, good = np.outer([0, 1, 3, 7], [0.3, 0.7]), normal(4, 2)[[0, 1, 2, 0]], normal(4, 2)
    grid = spatial.thin_plate_grid(np.stack([in_line, repeated, good]), normal(4, 2, seed=1), shape=(3, 3))
    assert np.isnan(grid[:2]).all() and np.isfinite(grid[2]).all()


@pytest.mark.parametrize(("shape", "lattice"), [((9, 12), (4, 7)), ((5, 6, 7), (5, 4, 6))])
def test_bspline_matches_scipy(shape, lattice):
    moves = normal(1, *lattice, len(shape))
    where = positions(shape)[:, ::-1] * (np.array(lattice) - 3) / (np.array(shape) - 1) + 1
    flow = [
        ndimage.map_coordinates(m, where.T, order=3, prefilter=False) for m in np.moveaxis(moves[0], -1, 0)
    ]
    assert_close(flat(spatial.bspline_grid(moves, shape=shape))[0], positions(shape) + np.transpose(flow))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spatial.identity_grid((1, 3, 8, 8)), r"\(H, W\) or \(D, H, W\)"),
        (lambda: spatial.affine_grid(np.eye(2, 3), shape=(4, 4)), "rotation of shape"),
        (lambda: spatial.affine_grid(scale=[1, 2, 3], shape=(4, 4)), "scale of shape"),
        (lambda: spatial.affine_grid(0.5, shape=(4, 4, 4)), r"rotation of shape \(\), expected \(3,\)"),
        (lambda: spatial.affine_grid([1, 2], shear=[1, 2, 3], shape=(4, 4)), "batch sizes"),
        (lambda: spatial.perspective_grid(np.eye(3), shape=(4, 4, 4)), "matrix of shape"),
        (lambda: spatial.thin_plate_grid(np.eye(2), np.eye(2), shape=(4, 4)), "K at least 3"),
        (lambda: spatial.bspline_grid(np.zeros((1, 3, 4, 2)), shape=(4, 4)), "4 or more"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jaxonnx.Error, match=message):
        call()
