"""Convolving few channels a block at a time, against the definition."""

import functools

import jax
import numpy as np
import pytest

from jaxonnx._kernels import sliding_window
from jaxonnx._kernels.convolution import blocks, convolve
from jaxonnx._kernels.convolution.definition import convolve_plainly
from tests.support import assert_close, derivatives, normal

pytestmark = pytest.mark.tuned


def both_convolutions(image, filters, **options):
    window = sliding_window(image[1:3], filters[2:], **options)
    return [
        functools.partial(f, window=window, group=1, channel_axis=3) for f in (convolve, convolve_plainly)
    ]


@pytest.mark.parametrize(
    ("filters", "options", "suits"),
    [
        ((32, 16, 4, 11), {}, True),
        ((33, 16, 4, 11), {}, False),
        ((4, 17, 5, 5), {}, False),
        ((8, 3, 3, 5), {}, False),
        ((8, 3, 5, 12), {}, False),
        ((8, 3, 5, 5), {"strides": (1, 2)}, False),
        ((8, 3, 5, 5), {"dilations": (2, 1)}, False),
    ],
)
def test_which_filters_suit_blocks(filters, options, suits):
    assert blocks.suits_blocks(np.zeros(filters), sliding_window((20, 20), filters[2:], **options)) == suits


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("image", "filters", "pads", "most_at_once"),
    [
        ((2, 7, 17, 3), (6, 3, 5, 6), (2, 0, 1, 3), 2**22),
        ((2, 7, 17, 3), (6, 3, 5, 6), (2, 0, 1, 3), 4000),  # two steps
        ((2, 7, 22, 3), (6, 3, 5, 6), (0, 0, 0, 0), 2000),  # three, so the forward pass is the library's
        ((3, 9, 8, 1), (5, 1, 5, 5), (0, 0, 0, 0), 2**22),  # a forward pass by shifts
        ((1, 4, 11, 16), (5, 16, 4, 11), (0, 0, 0, 0), 1),  # one result
    ],
)
def test_blocks_match_the_definition(image, filters, pads, most_at_once, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_AT_ONCE", most_at_once)
    jax.clear_caches()
    inputs = normal(*image), normal(*filters) / 4
    assert_close(*(derivatives(f, *inputs) for f in both_convolutions(image, filters, pads=pads)), 1e-4, 1e-4)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_value_reaches_only_what_reads_it(bad):
    x, w, dy = normal(2, 7, 14, 3), normal(5, 3, 5, 5), normal(2, 3, 10, 5)
    x[0, 6, 13, 1] = x[1, 0, 5, 0] = dy[0, 1, 2, 3] = bad
    y, pull_back = jax.vjp(both_convolutions(x.shape, w.shape)[0], x, w)
    patches, dx = np.lib.stride_tricks.sliding_window_view(x, (5, 5), (1, 2)), np.zeros_like(x)
    with np.errstate(invalid="ignore"):
        for i, j in np.ndindex(5, 5):
            dx[:, i : i + 3, j : j + 10] += np.einsum("nhwm,mc->nhwc", dy, w[:, :, i, j])
        expected = [
            np.einsum("nhwcij,mcij->nhwm", patches, w),
            dx,
            np.einsum("nhwcij,nhwm->mcij", patches, dy),
        ]
    assert_close([y, *pull_back(dy)], expected, 1e-4, 1e-4)


@pytest.mark.sweep
def test_blocks_take_a_free_batch_and_give_second_derivatives():
    x, w = normal(3, 6, 9, 3), normal(5, 3, 5, 5) / 8

    def gradient(conv, w, x):
        return jax.grad(lambda w: jax.numpy.sin(conv(x, w)).mean())(w)

    def penalty(conv, w):
        return (jax.vmap(functools.partial(gradient, conv, w))(x[:, None]) ** 2).sum()

    ours, plain = both_convolutions(x.shape, w.shape)
    assert_close(*(jax.jit(jax.grad(functools.partial(penalty, f)))(w) for f in (ours, plain)), 1e-4, 1e-4)
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 9, 3"), x.dtype)
    exported = jax.export.export(jax.jit(functools.partial(gradient, ours)))(w, free)
    assert_close(exported.call(w, x), gradient(plain, w, x), 1e-4, 1e-4)
