"""Pooling's tuned formulations against its definition, as a CPU runs them and as other platforms do."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxonnx import ops
from jaxonnx._core import fusion, plain
from jaxonnx._kernels import sliding_window
from jaxonnx._kernels.pooling import maxima, sums, window_max, window_sum, winners
from tests.support import assert_close, derivatives, normal

pytestmark = pytest.mark.tuned

UNROLLED = {"winners_by_comparison", "gradient_by_tile"}
# The size, kernel, strides, pads and dilations, and the tuned formulations that a CPU takes.
MAXIMA = {
    "tiles": ((7, 8), (2, 2), (2, 2), None, None, {"max_of_tiles", *UNROLLED}),
    "padded tiles": ((7, 8), (2, 2), (2, 2), (1, 0, 0, 0), None, {"max_by_axis", *UNROLLED}),
    "overlapping": ((7, 8), (3, 3), (2, 2), (1, 1, 1, 1), (1, 2), {"max_by_axis", *UNROLLED}),
    "the most unrolled taps": ((100,), (64,), (16,), None, None, {"max_by_axis", *UNROLLED}),
    "more taps": ((11, 16), (5, 13), (1, 2), (2, 0, 0, 3), None, {"max_by_axis", "winners_by_axis"}),
    "more taps, dilated": (
        (12, 9, 5),
        (5, 5, 3),
        (2, 1, 4),
        (2, 1, 0, 0, 3, 2),
        (2, 1, 1),
        {"max_by_axis", "winners_by_axis"},
    ),
    "more taps that overlap one way": ((11, 26), (5, 13), (1, 13), None, None, {"max_by_axis"}),
    "long": ((700,), (600,), (50,), None, None, {"max_by_axis"}),
    "one long tile": ((600,), (600,), (600,), None, None, {"max_by_axis"}),
}


def awkward(*shape):
    """Many ties, some NaNs, and runs of -inf, which equals the padding."""
    x = np.round(normal(*shape))
    return np.where(normal(*shape, seed=5) > 1.7, np.nan, np.where(x < 1, -np.inf, x))


def winners_by_hand(x, window):
    """The index of each window's winner in the flattened `x`."""
    where = np.zeros(x.shape[:2] + window.output, int)
    for out in np.ndindex(where.shape):
        best, start = None, np.multiply(out[2:], window.strides) - [before for before, _ in window.pads]
        for tap in np.ndindex(*window.kernel):
            at = start + np.multiply(tap, window.dilations)
            if (at >= 0).all() and (at < x.shape[2:]).all():
                index = np.ravel_multi_index((*out[:2], *at), x.shape)
                if best is None or x.flat[index] > x.flat[best] or np.isnan(x.flat[index]):
                    best = index
        where[out] = best
    return where


def derivatives_by_hand(x, where):
    gradient = np.bincount(where.ravel(), normal(*where.shape, seed=1).ravel(), x.size).reshape(x.shape)
    return [x.flat[where], normal(*x.shape, seed=2).flat[where], gradient]


def record(monkeypatch, module, *names):
    """The set of those formulations that get traced."""
    used = set()

    def recorded(function, *args, **kwargs):
        used.add(function.__name__)
        return function(*args, **kwargs)

    for name in names:
        monkeypatch.setattr(module, name, functools.partial(recorded, getattr(module, name)))
    return used


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize("name", MAXIMA)
def test_max_pooling_and_its_definition_match_a_loop(name, platform, monkeypatch):
    *geometry, tuned = MAXIMA[name]
    window, x = sliding_window(*geometry), awkward(2, 4, *geometry[0])
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, **branches: branches[platform](*args))
    monkeypatch.setattr(fusion, "_MOST_AT_ONCE", 250)
    used = record(monkeypatch, maxima, "max_of_tiles", "max_by_axis", "winners_by_axis", *UNROLLED)
    where = winners_by_hand(x, window)
    y, in_plane = x.flat[where], where % x[0, 0].size
    assert_close([maxima.max_plainly(x, window), maxima.winners_plainly(x, window)], [y, in_plane], 0, 0)
    assert_close(derivatives(lambda x: window_max(x, window), x), derivatives_by_hand(x, where))
    assert_close(jax.jit(lambda x, y: winners(x, y, window))(x, y), in_plane)
    assert used == (tuned if platform == "cpu" else tuned & UNROLLED)


@pytest.mark.sweep
@given(st.data())
def test_max_pool_matches_a_loop(data):
    def integers(*highs, low=1):
        return [data.draw(st.integers(low, high)) for high in highs]

    rank = data.draw(st.integers(1, 3))
    kernel, dilations = integers(*[3] * rank), integers(*[2] * rank)
    size = [(k - 1) * d + extra for k, d, extra in zip(kernel, dilations, integers(*[4] * rank))]
    options = {"kernel_shape": kernel, "dilations": dilations, "strides": integers(*[4] * rank)}
    options |= {"pads": integers(*[k - 1 for k in kernel * 2], low=0), "ceil_mode": integers(1, low=0)[0]}
    x = awkward(1, 2, *size)
    where = winners_by_hand(x, sliding_window(x.shape[2:], **options))
    actual = derivatives(functools.partial(plain(ops.max_pool), **options), x)
    assert_close(actual, derivatives_by_hand(x, where))
    assert_close(ops.max_pool_with_indices(x, **options)[1], where)


@pytest.mark.parametrize("dilations", [(1, 1), (3, 2)])
@pytest.mark.parametrize("taps", [8, 9])
def test_window_sums_match_the_definition(taps, dilations, monkeypatch):
    x, window = normal(2, 2, 31, 8), sliding_window((31, 8), (taps, 3), (2, 3), (4, 1, 2, 0), dilations)

    def by_definition(x):
        return sums.sum_plainly(sums.sum_plainly(window.pad(x, 0), window, 0), window, 1)

    used, expected = record(monkeypatch, sums, "sum_by_reduction"), derivatives(by_definition, x)
    assert_close(derivatives(lambda x: window_sum(x, window), x), expected)
    assert bool(used) == (taps == 9)
    padded = np.pad(x, [(0, 0), (0, 0), (4, 2), (1, 0)])
    rows, columns = window.positions(0) + 4, window.positions(1) + 1
    assert_close(expected[0], padded[:, :, rows].sum(3)[..., columns].sum(4))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("geometry", "reads"),
    [
        (((17, 14), (4, 7), (4, 4), (1, 3, 2, 0)), True),
        (((17, 14), (3, 7), (3, 4), (1, 3, 2, 0)), False),
        (((7, 3), (7, 1), (1, 2)), True),  # one window
        (((30,), (4,), (11,), (2, 9), (2,), "NOTSET", 1), True),  # some pixels are in none
    ],
)
def test_the_gradient_of_sums_with_long_strides_matches_the_definition(geometry, reads, monkeypatch):
    x, window = normal(2, 2, *geometry[0]), sliding_window(*geometry)

    def by_definition(x):
        return functools.reduce(lax.add, (view for _, view in window.taps(window.pad(x, 0))))

    used = record(monkeypatch, sums, "gradient_by_reading")
    assert_close(derivatives(lambda x: window_sum(x, window), x), derivatives(by_definition, x))
    assert bool(used) == reads
