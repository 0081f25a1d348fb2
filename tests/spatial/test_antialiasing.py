"""The pyramid and the probes. The zone plates are in test_sampling.py."""

import functools

import jax
import numpy as np
import pytest

from jaxonnx import spatial
from jaxonnx._core import fusion, plain
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial import _pyramid
from tests.free_sizes import restored
from tests.support import assert_close, normal


def shrunk(x, shape):
    """Means over area: repeat each pixel until the new ones hold whole numbers of them."""
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        x = np.stack([part.mean(axis) for part in np.split(np.repeat(x, new, axis), new, axis)], axis)
        assert x.shape[axis] == new <= old
    return x


def read_levels(x, points, levels, how):
    at = _pyramid.located(list(points), levels, x.shape[2:], how)
    return interpolate(_pyramid.packed(x, how), at, Sampling())


@pytest.mark.parametrize("shape", [(19, 14), (1, 9), (5, 2, 11)], ids=str)
def test_each_level_holds_means_over_area_and_wraps(shape):
    x, cases = normal(*shape), []
    expected = x
    for level in range(max(shape).bit_length() - 1):
        expected = shrunk(expected, [max(size >> level, 1) for size in shape])
        pixel = np.divide(shape, expected.shape)[:, None]
        centres = (np.indices(expected.shape).reshape(len(shape), -1) + 0.5) * pixel - 0.5
        between = functools.reduce(lambda y, a: (y + np.roll(y, 1, a)) / 2, range(len(shape)), expected)
        for points, values in [(centres, expected), (centres - pixel / 2, between)]:
            cases.append((points, np.full(values.size, level), values.ravel()))
    points, levels, values = (np.concatenate(parts, -1) for parts in zip(*cases))
    read = jax.jit(functools.partial(read_levels, how=Sampling(padding="wrap")))
    assert_close(read(x[None, None], np.float32(points[:, None]), levels[None])[0, 0], values, 1e-4, 1e-4)


@pytest.mark.sweep
def test_free_sizes_give_the_same_levels():
    points, levels = normal(2, 1, 60) * 9, jax.numpy.arange(60)[None] % 3
    read = functools.partial(
        read_levels, points=points, levels=levels, how=Sampling(padding=("zeros", "wrap"))
    )
    call = restored(read, "1, 1, h, w")
    for x in (normal(1, 1, 11, 6), normal(1, 1, 1, 14)):
        assert_close(call(x), jax.jit(read)(x), 1e-4, 1e-4)


def test_the_mean_is_continuous_in_the_shrink_and_exact_on_a_ramp():
    growing = np.geomspace(0.9, 14, 4000, dtype=np.float32)
    scales = np.r_[
        np.c_[growing, growing], np.c_[np.full_like(growing, 14), growing[::-1]]
    ]  # square, then oblong
    grid = spatial.affine_grid(0.4, scales, translation=[30.3, 33.1], shape=(3, 3))
    rows, columns = np.indices((64, 61))
    x = np.stack([normal(64, 61), 2 * rows - columns])[None].astype(np.float32)
    noise, ramp = np.asarray(spatial.sample(x, grid, antialias=True))[:, :, 1, 1].T
    assert np.abs(np.diff(noise)).max() < 0.01 < np.ptp(noise) / 30  # a probe that jumped would give 0.1
    assert_close(ramp, np.full(8000, 2 * 34.1 - 31.3), atol=0.05)


def test_an_item_s_result_does_not_depend_on_the_passes_that_others_need():
    x = normal(1, 1, 40, 40)
    x[..., 5, 3] = np.nan  # which a coarser level spreads further
    grids = spatial.affine_grid(0.2, [[0.7, 0.7], [2, 2], [3, 3], [12, 1]], center=-0.5, shape=(4, 3))
    shrink = functools.partial(spatial.sample, x, antialias=True)
    alone = [shrink(np.stack([grid] * 4))[0] for grid in np.asarray(grids)]
    assert_close(shrink(grids), np.stack(alone))


@pytest.mark.sweep
def test_vmap_keeps_the_choice_of_passes_and_changes_no_value():
    x, grids = normal(1, 1, 30), normal(3, 1, 4, 1) * np.float32([0.1, 2, 9])[:, None, None, None] + 15
    shrink = functools.partial(spatial.sample, x, antialias=True)
    assert_close(jax.vmap(shrink)(grids)[:, 0], shrink(grids[:, 0]))
    assert " conditional(" in jax.jit(jax.vmap(shrink)).lower(grids).compile().as_text()


def test_a_nan_pixel_spoils_only_what_is_near_it():
    """The first rows of one level lie next to the last rows of the one before."""
    x = np.ones((1, 1, 64, 64), np.float32)
    x[..., 0, 0] = np.nan
    grid = spatial.affine_grid(scale=[[2], [4.5], [8]], center=-0.5, shape=(34, 34))
    y = spatial.sample(x, grid, padding_mode="border", antialias=True)
    rows, columns = np.nonzero(np.isnan(y).any((0, 1)))
    assert np.isnan(y[..., 0, 0]).all() and max(*rows, *columns) <= 1


@pytest.mark.sweep
def test_many_points_are_taken_in_parts(monkeypatch):
    def with_gradient():  # traced anew each time
        y, pull_back = jax.vjp(lambda x: plain(spatial.sample)(x, points, antialias=True), normal(2, 2, 7))
        return y, pull_back(normal(*y.shape))

    points = normal(2, 7, 1) * 3 + 3
    whole = jax.jit(lambda: with_gradient())()
    monkeypatch.setattr(fusion, "_MOST_AT_ONCE", 40)
    assert_close(jax.jit(lambda: with_gradient())(), whole)
