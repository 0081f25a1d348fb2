"""The sampler's tuned formulations against its definition, as a CPU runs them and as other platforms do."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax.scipy.ndimage import map_coordinates

from jaxonnx import ops
from jaxonnx._core import fusion
from jaxonnx._kernels.sampler import Sampling, accelerators, backward, fold_point, forward, many_taps
from jaxonnx._kernels.sampler.definition import sample_plainly
from jaxonnx._kernels.sampler.interpolation import sample_tuned
from tests.support import assert_close, derivatives, normal

pytestmark = pytest.mark.tuned

LINEAR = Sampling()
# The image, the number of points, the sampling, and a CPU's formulation of the image's gradient.
CASES = {
    "one channel": ((2, 1, 5, 6), 35, LINEAR, "by_cell"),
    "too many channels for cells": ((2, 4, 5, 6), 35, Sampling(padding="border"), "by_tap"),
    "two channels on a line": ((2, 2, 7), 35, Sampling(padding="reflection"), "by_cell"),
    "one cell": ((1, 1, 2, 2), 15, LINEAR, "by_cell"),
    "no cell": ((1, 1, 1, 4), 15, LINEAR, "by_tap"),
    "cells would wrap": ((1, 1, 3, 4), 15, Sampling(padding="wrap"), "by_tap"),
    "a spare channel": ((2, 3, 5, 6), 35, Sampling(keeps_level=True), "by_cell"),
    "a spare channel, by tap": ((2, 3, 5, 6), 35, Sampling(padding="wrap"), "by_tap"),
    "the most channels in one step": ((2, 4, 4, 4), 3, LINEAR, "by_tap"),
    "few points, plane by plane": ((2, 5, 4, 4), 2, LINEAR, "by_cell"),
    "steps of three channels": ((2, 9, 4, 3), 35, LINEAR, "by_tap"),
    "a volume": ((1, 2, 3, 4, 5), 45, LINEAR, "by_cell"),
    "nearest": ((2, 2, 5, 6), 35, Sampling("nearest"), "by_tap"),
    "the most fused taps": ((2, 1, 5, 6), 35, Sampling("cubic", "reflection", True), "by_tap"),
    "points in parts": ((1, 2, 3, 4, 2), 37, Sampling("cubic"), "by_tap"),
}
CUBIC = Sampling("cubic")
# The same, with the formulation for four taps, if the case is on that side of its threshold.
FOUR_TAPS = {
    "the fewest channels in a vector": ((2, 8, 5, 8), 10, Sampling("spline", ("wrap", "zeros")), "vectors"),
    "vectors in parts": ((1, 9, 3, 4), 37, CUBIC, "vectors"),
    "too few points for vectors": ((1, 8, 5, 8), 9, CUBIC, None),
    "the most channels with a margin": ((1, 7, 5, 6), 60, CUBIC, "row_pairs"),
    "too few points for a margin": ((1, 1, 5, 6), 59, CUBIC, None),
    "a margin wider than the image": ((2, 1, 1, 3), 60, Sampling("cubic", "reflection"), "row_pairs"),
    "a margin for each axis": ((1, 2, 2, 4), 60, Sampling("spline", ("mirror", "border")), "row_pairs"),
    "a margin would wrap": ((1, 1, 2, 3), 60, Sampling("cubic", ("zeros", "wrap")), None),
    "a level needs all rows": ((1, 1, 2, 3), 60, Sampling("cubic", keeps_level=True), None),
}


def operands(shape, count):
    """An image, and points in and around it, of which every fourth is on a whole pixel."""
    points = [(normal(shape[0], count, seed=i) * 0.4 + 0.5) * n - 0.5 for i, n in enumerate(shape[2:])]
    for c in points:
        c[:, 3::4] = c[:, 3::4].round()
    return normal(*shape), *points


def after_folding(sample, how):
    """Both take folded points. On the last pixel derivatives may differ, but the fold's own is 0 there."""
    return lambda x, *points: sample(
        how, x, *(fold_point(c, x.shape[2 + axis], how.along(axis)) for axis, c in enumerate(points))
    )


@functools.cache
def by_definition(name):
    shape, count, how, *_ = CASES[name]
    return derivatives(after_folding(sample_plainly, how), *operands(shape, count))


@pytest.fixture
def used(monkeypatch):
    """The names of the formulations that get traced."""
    names = set()

    def recorded(name, function, *args, **kwargs):
        names.add(name)
        return function(*args, **kwargs)

    for module, formulations in (
        (backward, ("point_gradients_in_steps", "scatter_by_tap", "scatter_by_cell")),
        (accelerators, ("point_gradients_by_axis", "scatter_at_once")),
        (forward, ("in_parts",)),
        (
            many_taps,
            (
                "blend_vectors",
                "point_gradients_of_vectors",
                "blend_row_pairs",
                "point_gradients_of_row_pairs",
            ),
        ),
    ):
        for name in formulations:
            monkeypatch.setattr(module, name, functools.partial(recorded, name, getattr(module, name)))
    return names


@pytest.mark.sweep_except("one channel", "too many channels for cells-cpu")
@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize("name", CASES)
def test_each_formulation_matches_the_definition(name, platform, used, monkeypatch):
    shape, count, how, scatter = CASES[name]
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, **branches: branches[platform](*args))
    monkeypatch.setattr(backward, "_TILE", 50)
    monkeypatch.setattr(fusion, "_MOST_AT_ONCE", 200)
    actual = derivatives(after_folding(sample_tuned, how), *operands(shape, count))
    assert_close(actual, by_definition(name), 1e-4, 1e-4)
    on_cpu = {"point_gradients_in_steps", f"scatter_{scatter}", *["in_parts"] * (name == "points in parts")}
    assert used == (on_cpu if platform == "cpu" else {"point_gradients_by_axis", "scatter_at_once"})


@pytest.mark.sweep_except("shape0")
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("shape", [(3, 3, 5, 6), (2, 1, 7), (2, 2, 3, 4, 2)])
def test_cells_take_only_what_their_points_read(shape, devices, monkeypatch):
    """On one device the whole batch has one table, in which an image's end is next to the following one."""
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    x, *points = operands(shape, 40)
    dy = normal(*shape[:2], 40)
    for c, size in zip(points, shape[2:]):
        c[0, :4] = (-2.5, -0.5, size - 0.5, size)
    dy[0, :, :4] = np.nan

    def image_gradient(sample):
        return jax.jit(lambda x: jax.vjp(lambda x: after_folding(sample, LINEAR)(x, *points), x)[1](dy))(x)

    assert_close(image_gradient(sample_tuned), image_gradient(sample_plainly))


@pytest.mark.sweep_except("the most channels", "too few")
@pytest.mark.parametrize("name", FOUR_TAPS)
def test_four_taps_match_the_definition(name, used, monkeypatch):
    shape, count, how, form = FOUR_TAPS[name]
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: cpu(*args))
    monkeypatch.setattr(fusion, "_MOST_AT_ONCE", 200)
    x, *points = operands(shape, count)
    points[0][0, :2], points[1][0, 1:3] = (-9, 40), (40, -9)

    def with_derivatives(sample):
        y, pull_back = jax.vjp(functools.partial(after_folding(sample, how), x), *points)
        return y, pull_back(normal(*y.shape))

    if form:
        compiled = jax.jit(with_derivatives, static_argnums=0)
        assert_close(compiled(sample_tuned), compiled(sample_plainly), 1e-4, 1e-4)
    else:
        jax.eval_shape(lambda: with_derivatives(sample_tuned))
    assert used == ({f"blend_{form}", f"point_gradients_of_{form}"} if form else {"point_gradients_in_steps"})


@pytest.mark.sweep
@pytest.mark.parametrize("channels", [1, 8])
def test_four_taps_copy_whole_positions_and_keep_a_nan_position_to_itself(channels):
    x = np.tile(np.float32([[-0.0, 1e-42, np.nan], [np.inf, 3, -1e-40]]), (1, channels, 4, 4))
    points = np.indices((8, 12), np.float32).reshape(2, 1, 96)
    points[1, 0, -1] = np.nan
    y = jax.jit(after_folding(sample_tuned, Sampling("cubic", copies_whole=True)))(x, *points)
    assert y[..., :-1].tobytes() == x.reshape(y.shape)[..., :-1].tobytes() and np.isnan(y[..., -1]).all()


@pytest.mark.sweep
@pytest.mark.parametrize("channels", [2, 8])
def test_four_taps_have_second_derivatives_under_vmap(channels):
    x, *points = operands((1, channels, 2, 3), 40)

    def curvatures(sample):
        def along_itself(x):
            derivatives = jax.grad(lambda *xs: (after_folding(sample, CUBIC)(*xs) ** 2).sum(), (0, 1))
            return jax.jvp(derivatives, (x, *points), (x, *points))

        return jax.jit(jax.vmap(along_itself))(np.stack([x, x[..., ::-1]]))

    assert_close(curvatures(sample_tuned), curvatures(sample_plainly), 1e-4, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize(
    ("mode", "padding"), [("linear", "zeros"), ("linear", "wrap"), ("cubic", "reflection")]
)
def test_whole_positions_are_copied_and_keep_their_derivatives(mode, padding, platform, monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, **branches: branches[platform](*args))
    how = Sampling(mode, padding, copies_whole=True)
    x = np.float32([[[[-0.0, 1e-42, np.nan], [np.inf, 3, -1e-40]]]])
    points = np.indices((2, 3), np.float32).reshape(2, 1, 6)
    assert jax.jit(after_folding(sample_tuned, how))(x, *points).tobytes() == x.tobytes()

    def with_derivatives(sample, how):
        inputs = operands((1, 2, 4, 5), 12)
        return jax.jit(lambda *xs: jax.jvp(after_folding(sample, how), xs, xs))(*inputs)

    assert_close(
        with_derivatives(sample_tuned, how),
        with_derivatives(sample_plainly, Sampling(mode, padding)),
        1e-4,
        1e-4,
    )


@pytest.mark.sweep_except("linear-2")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("mode", "rank", "loops"), [("linear", 2, 0), ("cubic", 2, 0), ("linear", 3, 0), ("cubic", 3, 1)]
)
def test_accelerators_scatter_once_and_get_nothing_of_a_cpu(mode, rank, loops, platform):
    x, grid = (jax.ShapeDtypeStruct(s, np.float32) for s in ((2, 3, *[64] * rank), (2, *[64] * rank, rank)))
    gradients = jax.jit(jax.grad(lambda *xs: (ops.grid_sample(*xs, mode=mode) ** 2).sum(), (0, 1)))
    text = gradients.trace(x, grid).lower(lowering_platforms=(platform,)).as_text()
    assert (text.count('"stablehlo.scatter"'), text.count("stablehlo.while")) == (1, loops)
    assert "inlineable" not in text and "complex" not in text


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(2, 3, 5, 6), (1, 1, 1, 4), (1, 2, 3, 4, 5)], ids=str)
def test_the_definition_matches_map_coordinates(shape):
    def one_image(image, *points):
        return jax.vmap(lambda plane: map_coordinates(plane, points, order=1))(image)

    inputs = operands(shape, 35)
    actual = derivatives(functools.partial(sample_plainly, LINEAR), *inputs)
    assert_close(actual, derivatives(jax.vmap(one_image), *inputs), 1e-4, 1e-4)


@pytest.mark.parametrize("sample", [sample_plainly, sample_tuned])
def test_nearest_pixels_are_copied(sample):
    nearest = jax.jit(functools.partial(sample, Sampling("nearest")))
    assert nearest(np.int32([[[2**30 + 1, 7]]]), np.float32([[0.4, 0.6, 2]])).tolist() == [
        [[2**30 + 1, 7, 0]]
    ]
    y = nearest(np.float32([[[np.inf, 7]]]), np.float32([[0, np.nan, 1, -1]]))
    assert_close(y, [[[np.inf, np.nan, 7, 0]]], 0, 0)


@pytest.mark.parametrize(
    ("side", "expected"), [(2**15 - 1, "point_gradients_in_steps"), (2**15, "point_gradients_by_axis")]
)
def test_channels_share_a_flat_index_only_where_it_fits(side, expected, used, monkeypatch):
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: cpu(*args))
    x, c = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1, 2, 2**15, side), (1, 3)))
    jax.eval_shape(jax.grad(lambda c, x: sample_tuned(LINEAR, x, c, c).sum()), c, x)
    assert used == {expected}


def peak_over_operands(function, *shapes):
    compiled = jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).compile()
    sizes = compiled.memory_analysis()
    return 1 + sizes.temp_size_in_bytes / (sizes.argument_size_in_bytes + sizes.output_size_in_bytes)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    "shape",
    [(8, 3, 256, 256), (64, 1, 28, 28), (2, 1, 256, 256), (4, 64, 64, 64), (1, 1, 64, 64, 64)],
    ids=str,
)
def test_the_gradient_of_sampling_needs_at_most_three_times_its_operands(mode, shape):
    def gradients(x, grid, cotangent):
        return jax.vjp(functools.partial(ops.grid_sample, mode=mode), x, grid)[1](cotangent)

    def loss(x, grid):  # here both passes read the result
        return (ops.grid_sample(x, grid, mode=mode) ** 2).sum()

    grid = (shape[0], *shape[2:], len(shape) - 2)
    assert peak_over_operands(gradients, shape, grid, shape) <= 3
    assert peak_over_operands(jax.grad(loss, (0, 1)), shape, grid) <= 3


@pytest.mark.sweep
def test_one_image_under_many_grids_is_not_copied_for_each():
    def loss(x, grids):
        return (jax.vmap(ops.grid_sample, (None, 0))(x, grids) ** 2).sum()

    assert peak_over_operands(jax.grad(loss, (0, 1)), (1, 3, 512, 512), (100, 1, 8, 8, 2)) <= 3
