"""Each formulation that exists for speed against a plain one, as a CPU runs it and as other platforms do."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from jaxonnx import ops
from jaxonnx._core import fusion as _fusion
from jaxonnx._core.registry import plain
from tests.support import assert_close, derivatives, normal


@pytest.fixture(params=["cpu", "elsewhere"])
def platform(request, monkeypatch):
    if request.param == "elsewhere":
        monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, cpu: default(*args))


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
