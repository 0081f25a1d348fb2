"""Matrices as values, against scikit-image, SciPy and closed forms."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from skimage import transform

import jaxonnx
from jaxonnx import ops, spatial
from tests.support import assert_close, normal

KINDS = {
    "rigid": "EuclideanTransform",
    "similarity": "SimilarityTransform",
    "perspective": "ProjectiveTransform",
}


def true_matrix(kind, rank):
    turn = Rotation.from_rotvec([0.9, -1.4, 2.0] if rank == 3 else [0, 0, 2.5]).as_matrix()[:rank, :rank]
    matrix = np.eye(rank + 1)
    matrix[:rank] = np.c_[turn * (1 if kind == "rigid" else 1.7), [30, -12, 7][:rank]]
    if kind in ("affine", "perspective"):
        matrix[:rank, :rank] += normal(rank, rank) / 4
    if kind == "perspective":
        matrix[rank, :rank] = [1e-3, -5e-4, 2e-4][:rank]
    return matrix


def moved(matrix, points):
    mapped = np.c_[points, np.ones(len(points))] @ matrix.T
    return mapped[:, :-1] / mapped[:, -1:]


def test_affine_matrix_is_the_matrix_of_affine_grid():
    for shape, arguments in {
        (4, 6): ([0.3, 1.0], [1, 2], 0.2, [3, 1]),
        (2, 3, 4): (normal(3), 2, normal(3)),
    }.items():
        matrix = spatial.affine_matrix(*arguments, shape=shape)
        assert_close(
            spatial.perspective_grid(matrix, shape=shape), spatial.affine_grid(*arguments, shape=shape)
        )


def test_affine_matrix_turns_about_the_middle_of_the_input():
    x = normal(1, 1, 8, 10)
    matrix = spatial.affine_matrix(np.pi / 2, shape=(4, 2), input_shape=(8, 10))
    turned = spatial.sample(x, spatial.perspective_grid(matrix, shape=(4, 2)))
    assert_close(turned, np.rot90(x[..., 3:5, 3:7], axes=(2, 3)), 0, 0)


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", [*KINDS, "affine"])
def test_a_fit_recovers_its_matrix_and_matches_scikit_image_under_noise(kind, rank):
    matrix, source = true_matrix(kind, rank), normal(12, rank, dtype=np.float64) * 40 + 100
    exact = moved(matrix, source)
    noisy = exact + normal(12, rank, seed=1)
    if kind == "affine":
        best = np.eye(rank + 1)
        best[:rank] = np.linalg.lstsq(np.c_[source, np.ones(12)], noisy)[0].T
    else:
        best = getattr(transform, KINDS[kind]).from_estimate(source, noisy).params
    # A weight of 2 counts as the pair twice, and one of 0 leaves it out.
    sources = np.stack([source, source, np.r_[source[:10], source[:2]], np.r_[source[:10], source[:2]]])
    targets = np.stack(
        [exact, noisy, np.r_[noisy[:10], noisy[:2]], np.r_[noisy[:10], np.full((2, rank), np.nan)]]
    )
    weights = np.ones((4, 12))
    weights[3] = [2, 2, *[1] * 8, 0, 0]
    fitted = spatial.fit_matrix(sources, targets, weights, kind=kind)
    landed = spatial.transform_points(fitted, source[None])
    assert_close(landed[:2], [exact, moved(best, source)], 0, 2e-3)
    assert_close(landed[2], landed[3], 0, 2e-3)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", [*KINDS, "affine"])
def test_two_derivatives_are_right_at_an_exact_fit_of_a_cube(kind, rank):
    corners = np.indices([2] * rank).reshape(rank, -1).T * 1.0
    direction, weights = (
        normal(*corners.shape, dtype=np.float64),
        normal(rank + 1, rank + 1, dtype=np.float64),
    )

    def total(t):
        return (spatial.fit_matrix(corners, corners + t * direction, kind=kind)[0] * weights).sum()

    with jax.enable_x64():
        both = jax.jit(lambda t: jax.jvp(jax.value_and_grad(total), (t,), (1.0,)))
        before, (_, derivatives), after = (np.array(both(t)) for t in (-1e-5, 0.0, 1e-5))
    assert_close(derivatives, (after[0] - before[0]) / 2e-5, 1e-6, 1e-6)


def test_a_rigid_fit_never_mirrors():
    source = normal(9, 3)
    fitted = np.asarray(spatial.fit_matrix(source, source * np.float32([-1, 1, 1]), kind="rigid"))[0]
    expected = transform.EuclideanTransform.from_estimate(source, source * [-1, 1, 1]).params
    assert_close([fitted, np.linalg.det(fitted)], [expected, 1.0], 0, 1e-4)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(("kind", "rank"), [("affine", 2), ("perspective", 2), ("rigid", 3)])
def test_points_in_a_line_decide_nothing(kind, rank):
    line = np.outer(np.arange(5.0), [1, 2, 3][:rank])
    assert np.isnan(spatial.fit_matrix(line, line + 1, kind=kind)).all()


def test_too_few_pairs_are_an_error():
    with pytest.raises(jaxonnx.InvalidError, match="3 pairs of points, expected at least 4"):
        spatial.fit_matrix(normal(3, 2), normal(3, 2), kind="perspective")


@pytest.mark.parametrize("align_corners", [False, True])
def test_normalized_positions_are_those_of_grid_sample(align_corners):
    x, points, options = normal(1, 2, 5, 7), normal(1, 3, 4, 2) + 3, {"align_corners": align_corners}
    grid = spatial.to_normalized(points, shape=(5, 7), **options)
    assert_close(ops.grid_sample(x, grid, **options), spatial.sample(x, points))
    assert_close(spatial.to_pixels(grid, shape=(5, 7), **options), points)


def test_a_box_of_whole_pixels_is_a_slice_and_a_box_of_everything_a_resize():
    x = normal(2, 3, 6, 8)
    boxes = [[1.5, 0.5, 5.5, 3.5], [5.5, 0.5, 1.5, 3.5], [5.5, 0.5, 9.5, 3.5]]
    part, mirrored, beyond = spatial.crop_and_resize(x, [boxes], shape=(3, 4)).swapaxes(0, 1)
    assert_close([part, mirrored], [x[..., 1:4, 2:6], x[..., 1:4, 5:1:-1]], 0, 0)
    assert_close(beyond, np.concatenate([x[..., 1:4, 6:], x[..., 1:4, 7:] / 2, x[..., 1:4, 7:] * 0], 3))
    whole = spatial.crop_and_resize(x, [[[-0.5, -0.5, 7.5, 5.5]]], shape=(9, 13))[:, 0]
    assert_close(whole, transform.resize(x, (2, 3, 9, 13), 1, "edge"))


def test_a_box_in_a_volume():
    x = normal(1, 1, 4, 5, 6)
    crop = spatial.crop_and_resize(x, [[[0.5, 1.5, -0.5, 4.5, 4.5, 1.5]]], shape=(2, 3, 4))
    assert_close(crop[:, 0], x[..., :2, 2:5, 1:5], 0, 0)
