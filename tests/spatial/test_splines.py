"""The spline mode, the mirror padding, and a padding for each axis, against SciPy and NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import jaxonnx
from jaxonnx import spatial
from tests.support import assert_close, derivatives, normal

SCIPY = {"zeros": "grid-constant", "constant": "grid-constant", "border": "nearest", "reflection": "reflect"}
SCIPY |= {"mirror": "mirror", "wrap": "grid-wrap"}
NUMPY = {
    "zeros": "constant",
    "border": "edge",
    "reflection": "symmetric",
    "mirror": "reflect",
    "wrap": "wrap",
}


def points_around(shape, count=200):
    return np.float32((normal(1, count, len(shape)) * 0.6 + 0.5) * shape[::-1])


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize(
    ("padding", "mode", "shape"),
    [(padding, "spline", (14, 17)) for padding in SCIPY]
    + [("mirror", "linear", (4, 5)), ("mirror", "spline", (1, 2)), ("mirror", "spline", (3, 4, 5))],
    ids=str,
)
def test_matches_scipy(padding, mode, shape):
    x, points, fill = normal(1, 1, *shape), points_around(shape), 1.5 if padding == "constant" else None
    order = 3 if mode == "spline" else 1
    expected = map_coordinates(x[0, 0], points[0].T[::-1], np.float64, order, SCIPY[padding], fill or 0)
    assert_close(spatial.sample(x, points, fill, mode=mode, padding_mode=padding)[0, 0], expected, 0, 2e-5)


def test_the_spline_is_a_hundred_times_more_accurate_than_linear_on_a_smooth_image():
    def wave(points):
        return np.sin(points[..., 0] / 4) * np.cos(points[..., 1] / 5)

    x, points = (
        wave(np.asarray(spatial.identity_grid((48, 48))))[None],
        normal(1, 500, 2).clip(-2, 2) * 5 + 24,
    )
    linear, spline = (
        np.std(spatial.sample(x, points, mode=m)[0] - wave(points)) for m in ("linear", "spline")
    )
    assert spline < linear / 100


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("paddings", "mode"),
    [
        (("wrap", "mirror"), "linear"),
        (("zeros", "reflection"), "linear"),
        (("border", "wrap"), "nearest"),
        (("mirror", "zeros"), "cubic"),
        (("wrap", "border"), "spline"),
    ],
    ids=str,
)
def test_each_axis_has_its_own_padding(paddings, mode):
    def on_a_padded_copy(x, points):
        for axis, padding in enumerate(paddings, start=2):
            x = jnp.pad(x, [(40 * (a == axis),) * 2 for a in range(4)], NUMPY[padding])
        return spatial.sample(x, points + 40, mode=mode)

    def direct(x, points):
        return spatial.sample(x, points, mode=mode, padding_mode=paddings)

    inputs = normal(1, 2, 5, 6), points_around((5, 6), 40)
    assert_close(derivatives(direct, *inputs), derivatives(on_a_padded_copy, *inputs), 1e-4, 1e-4)


def test_a_fill_lies_only_beyond_its_own_axis():
    points = [[[-3.0, 0.0], [0.0, -3.0], [0.5, -0.5]]]
    y = spatial.sample(np.float32([[[[1, 3]]]]), np.float32(points), 10, padding_mode=("constant", "wrap"))
    assert y.tolist() == [[[3, 10, 6]]]


def test_a_nan_fill_marks_what_a_spline_reads_beyond_the_outer_pixels():
    points = np.float32([[[-0.1], [0.3], [1.9], [2.1]]])
    y = spatial.sample(normal(1, 1, 3), points, np.nan, mode="spline", padding_mode="constant")
    assert np.isnan(y).tolist() == [[[True, False, False, True]]]


def test_anti_aliasing_follows_each_axis():
    """A panorama that is rolled gives the same picture, rolled."""
    x, grid = normal(1, 1, 16, 32), spatial.affine_grid(scale=8, center=-0.5, translation=2.0, shape=(2, 4))
    images = np.concatenate([x, np.roll(x, 8, 3)])
    y = spatial.sample(images, grid, padding_mode=("zeros", "wrap"), antialias=True)
    assert_close(y[1], np.roll(y[0], 1, 2))


@pytest.mark.parametrize(("paddings", "fill"), [(("wrap",), None), (("zeros", "constant"), 1)])
def test_paddings_that_do_not_fit(paddings, fill):
    with pytest.raises(jaxonnx.InvalidError, match="padding_mode"):
        spatial.sample(normal(1, 1, 2, 2), normal(1, 3, 2), fill, padding_mode=paddings)


def test_a_hint_for_a_grid_without_its_batch_axis():
    with pytest.warns(jaxonnx.ModelWarning, match=r"points\[None\]"):
        spatial.sample(normal(1, 1, 4, 3), spatial.identity_grid((4, 3))[0])


def test_wide_integers_are_blended_if_the_mode_says_so():
    assert spatial.sample(np.array([[[0, 4]]]), [[[0.5], [1.0]]], mode="linear").tolist() == [[[2, 4]]]
