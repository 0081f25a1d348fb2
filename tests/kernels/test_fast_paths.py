"""Each formulation that exists for speed against a plain one, as a CPU runs it and as other platforms do."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy.ndimage import map_coordinates

from jaxonnx import ops
from jaxonnx._core import fusion as _fusion
from jaxonnx._core.registry import plain
from jaxonnx._kernels.sampler import gradients as _sampler_gradients
from tests.support import assert_close, normal


@pytest.fixture(params=["cpu", "elsewhere"])
def platform(request, monkeypatch):
    if request.param == "elsewhere":
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, cpu: default(*args))


def derivatives(function, *inputs):
    """The value, its slope in one direction, and the gradients for one cotangent."""

    def run(*inputs):
        y, pull_back = jax.vjp(function, *inputs)
        slope = jax.jvp(function, inputs, tuple(normal(*x.shape, seed=2) for x in inputs))[1]
        return [y, slope, *pull_back(normal(*y.shape, seed=1))]

    return jax.jit(run)(*inputs)


# image, filters, strides, dilations, pads
CONVOLUTIONS = {
    "pointwise": ((2, 5, 6, 7), (4, 5, 1, 1), (2, 1), (1, 1), (1, 0, 0, 2)),
    "few channels": ((2, 2, 9, 8), (5, 2, 3, 2), (2, 1), (1, 2), (1, 0, 2, 1)),
    "few channels in 3-D": ((1, 1, 4, 5, 6), (3, 1, 2, 3, 2), (1, 2, 3), (2, 1, 1), (0, 1, 0, 1, 0, 0)),
    "more filters than positions": ((1, 8, 4, 5), (12, 8, 3, 3), (2, 1), (1, 2), (1, 1, 0, 2)),
    "dense": ((2, 9, 12, 9), (3, 9, 3, 3), (3, 2), (1, 2), (4, 1, 0, 0)),
    "a strided stem": ((2, 3, 14, 13), (5, 3, 7, 5), (2, 3), (1, 1), (3, 0, 2, 1)),
    "dense and long": ((2, 2, 90), (5, 2, 70), (4,), (1,), (3, 0)),
    "whole strides": ((2, 6, 9, 11), (3, 6, 4, 3), (2, 3), (1, 1), (1, 0, 2, 1)),
    "a large filter on few channels": ((2, 2, 9, 8), (3, 2, 7, 5), (1, 2), (1, 1), (3, 0, 2, 1)),
    "dense in 3-D": ((2, 5, 7, 6, 7), (2, 5, 3, 3, 2), (2, 1, 2), (2, 1, 2), (1, 0, 1, 0, 1, 0)),
    "eight slices": ((1, 5, 10, 3, 3), (5, 5, 8, 2, 1), (2, 1, 1), (1, 1, 1), (1, 0, 0, 0, 0, 1)),
    "too many slices": ((2, 5, 20, 3, 3), (5, 5, 9, 2, 1), (2, 1, 1), (2, 1, 1), (3, 0, 0, 1, 0, 1)),
    "strides past the kernel": ((2, 3, 20, 19), (5, 3, 5, 5), (7, 6), (1, 1), (1, 0, 0, 2)),
    "depthwise": ((2, 3, 9, 10), (3, 1, 3, 2), (2, 3), (2, 1), (5, 0, 1, 1)),
    "depthwise with a multiplier": (
        (2, 2, 4, 5, 4),
        (6, 1, 2, 2, 3),
        (1, 2, 1),
        (1, 1, 1),
        (0, 1, 1, 0, 0, 1),
    ),
    "depthwise and large": ((1, 2, 20, 11), (2, 1, 9, 8), (2, 1), (2, 1), (1, 2, 0, 3)),
    "depthwise and long": ((2, 3, 80), (3, 1, 67), (3,), (1,), (0, 5)),
    "narrow groups": ((2, 6, 6, 7), (4, 3, 3, 2), (1, 2), (1, 1), (1, 1, 1, 0)),
    "wide groups": ((2, 16, 6, 7), (6, 8, 3, 3), (2, 1), (1, 1), (1, 1, 1, 0)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_convolutions_match_xla(kind, platform):
    image, filters, strides, dilations, pads = CONVOLUTIONS[kind]
    x, w, group, rank = normal(*image), normal(*filters), image[1] // filters[1], len(strides)
    ours = functools.partial(plain(ops.conv), strides=strides, dilations=dilations, pads=pads, group=group)
    xla = functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=list(zip(pads[:rank], pads[rank:])),
        rhs_dilation=dilations,
        feature_group_count=group,
    )
    assert_close(derivatives(ours, x, w), derivatives(xla, x, w), 1e-4, 1e-4)


@pytest.mark.parametrize("kind", ["few channels", "dense", "depthwise"])
def test_a_convolution_gives_per_example_gradients_and_second_derivatives(kind):
    image, filters, *_ = CONVOLUTIONS[kind]
    x, w, group = normal(3, *image), normal(*filters) / 4, image[1] // filters[1]

    def through(conv):
        gradient = jax.grad(lambda w, x: jax.numpy.sin(conv(x, w)).mean())
        penalty = jax.grad(lambda w: (jax.vmap(gradient, (None, 0))(w, x) ** 2).sum())
        shared = jax.grad(lambda w: (jax.vmap(conv, (0, None))(x, w) ** 2).mean())
        return jax.jit(lambda w: [penalty(w), shared(w)])(w)

    xla = functools.partial(
        lax.conv_general_dilated, window_strides=(1, 1), padding="VALID", feature_group_count=group
    )
    assert_close(through(functools.partial(ops.conv, group=group)), through(xla), 1e-4)


def pooled_by_hand(x, kernel, strides, dilations, before, shape):
    """The index of each window's winner in the flattened `x`."""
    where = np.zeros(shape, int)
    for out in np.ndindex(shape):
        best = None
        for tap in np.ndindex(*kernel):
            at = np.multiply(out[2:], strides) + np.multiply(tap, dilations) - before
            if (at >= 0).all() and (at < x.shape[2:]).all():
                index = np.ravel_multi_index((*out[:2], *at), x.shape)
                if best is None or x.flat[index] > x.flat[best] or np.isnan(x.flat[index]):
                    best = index
        where[out] = best
    return where


def assert_pools_as_by_hand(x, kernel, strides, dilations, pads, ceil_mode=0):
    options = {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "ceil_mode": ceil_mode,
    }
    y, slope, gradient = derivatives(functools.partial(plain(ops.max_pool), **options), x)
    where = pooled_by_hand(x, kernel, strides, dilations, pads[: len(kernel)], y.shape)
    expected = np.bincount(where.ravel(), normal(*y.shape, seed=1).ravel(), x.size).reshape(x.shape)
    assert_close([y, slope, gradient], [x.flat[where], normal(*x.shape, seed=2).flat[where], expected])
    assert_close(jax.jit(functools.partial(plain(ops.max_pool_with_indices), **options))(x)[1], where)


def awkward(*shape):
    """Many ties, some NaNs, and stretches of -inf, which equals the padding."""
    x = np.round(normal(*shape))
    return np.where(normal(*shape, seed=5) > 1.7, np.nan, np.where(x < 1, -np.inf, x))


@given(st.data())
def test_max_pooling_matches_a_loop(data):
    def integers(*highs, low=1):
        return [data.draw(st.integers(low, high)) for high in highs]

    rank = data.draw(st.integers(1, 3))
    kernel, dilations = integers(*[3] * rank), integers(*[2] * rank)
    size = [(k - 1) * d + extra for k, d, extra in zip(kernel, dilations, integers(*[4] * rank))]
    pads = integers(*[k - 1 for k in kernel * 2], low=0)
    assert_pools_as_by_hand(
        awkward(1, 2, *size), kernel, integers(*[4] * rank), dilations, pads, *integers(1, low=0)
    )


@pytest.mark.parametrize(
    ("size", "kernel", "strides", "pads"),
    [
        ((7, 8), (2, 2), (2, 2), (0, 0, 0, 0)),
        ((7, 8), (3, 3), (2, 2), (1, 1, 1, 1)),
        ((11, 12), (9, 9), (1, 2), (2, 0, 0, 3)),
        ((700,), (600,), (50,), (0, 0)),
        ((600,), (600,), (600,), (0, 0)),
    ],
)
def test_max_pooling_of_every_kind_matches_a_loop(size, kernel, strides, pads, platform, monkeypatch):
    monkeypatch.setattr(_fusion, "_MOST_AT_ONCE", 250)
    assert_pools_as_by_hand(awkward(2, 4, *size), kernel, strides, [1] * len(size), pads)


def scipy_sample(x, grid):
    def one_image(image, grid):
        positions = [(grid[..., -1 - i] + 1) * (n / 2) - 0.5 for i, n in enumerate(image.shape[1:])]
        return jax.vmap(lambda plane: map_coordinates(plane, positions, order=1))(image)

    return jax.vmap(one_image)(x, grid)


@pytest.mark.parametrize(
    ("image", "points"),
    [
        ((2, 1, 5, 6), (7, 5)),
        ((2, 3, 5, 6), (7, 5)),
        ((2, 9, 4, 3), (7, 5)),
        ((1, 20, 9, 9), (2, 3)),
        ((1, 2, 3, 4, 5), (3, 3, 5)),
        ((1, 1, 2, 2), (3, 5)),
        ((1, 1, 1, 4), (3, 5)),
    ],
    ids=[
        "by cell",
        "by tap",
        "channels in steps",
        "few points of many channels",
        "volume",
        "one cell",
        "no cell",
    ],
)
def test_sampling_matches_map_coordinates(image, points, platform, monkeypatch):
    monkeypatch.setattr(_sampler_gradients, "_TILE", 50)
    x, grid = normal(*image), normal(image[0], *points, len(points)) * 0.7
    assert_close(derivatives(plain(ops.grid_sample), x, grid), derivatives(scipy_sample, x, grid), 1e-4, 1e-4)


def test_cubic_sampling_of_a_volume_gives_the_same_in_parts(monkeypatch):
    x, grid = normal(2, 2, 3, 4, 5), normal(2, 1, 1, 37, 3) * 0.7
    results = []
    for most in (2**20, 400):
        monkeypatch.setattr(_fusion, "_MOST_AT_ONCE", most)
        sample = functools.partial(plain(ops.grid_sample), mode="cubic")
        loss = jax.value_and_grad(lambda x, grid, f=sample: (f(x, grid) ** 2).sum(), (0, 1))
        results.append([jax.jit(sample)(x, grid), jax.jit(loss)(x, grid)])
    assert_close(*results)


def peak_over_operands(function, *shapes):
    sizes = (
        jax.jit(function)
        .lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
        .compile()
        .memory_analysis()
    )
    return 1 + sizes.temp_size_in_bytes / (sizes.argument_size_in_bytes + sizes.output_size_in_bytes)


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


def test_one_image_under_many_grids_is_not_copied_for_each():
    def loss(x, grids):
        return (jax.vmap(ops.grid_sample, (None, 0))(x, grids) ** 2).sum()

    assert peak_over_operands(jax.grad(loss, (0, 1)), (1, 3, 512, 512), (100, 1, 8, 8, 2)) <= 3
