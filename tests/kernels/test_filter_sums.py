"""A large convolution's filter gradient, summed a few pixels at a time, against the definition's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxonnx import ops
from jaxonnx._kernels import sliding_window
from jaxonnx._kernels.convolution import dense, filter_sums
from jaxonnx._kernels.convolution.definition import convolve_plainly
from tests.support import assert_close, derivatives, normal

pytestmark = pytest.mark.tuned


@pytest.fixture
def small_steps(monkeypatch):
    """Steps of five pixels in each of two images."""
    monkeypatch.setattr(filter_sums, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(filter_sums, "_LEAST_PIXELS", 10)


def both_forms(size, kernel, **options):
    window = sliding_window(size, kernel, **options)
    return functools.partial(dense.by_library, window=window), lambda x, w: convolve_plainly(
        x, w, window, 1, 3
    )


def filter_gradient(conv):
    return jax.grad(lambda w, x: jnp.sin(conv(x, w)).sum())


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("size", "kernel", "options"),
    [
        ((5, 6), (3, 3), {"pads": (1, 1, 1, 1)}),  # six whole steps
        ((9, 8), (3, 2), {}),  # the last step overlaps
        ((12, 11), (2, 4), {"strides": (3, 2), "dilations": (2, 1), "pads": (4, 0, 0, 3)}),
        ((20, 19), (2, 3), {"strides": (7, 6)}),  # pixels that no window reads
        ((1, 17), (1, 3), {"dilations": (1, 3)}),
    ],
)
def test_steps_sum_to_the_definitions_gradient(size, kernel, options, small_steps):
    x, w = normal(2, *size, 5), normal(4, 5, *kernel)
    assert filter_sums.step_count(x, w, sliding_window(size, kernel, **options)) > 1
    ours, plain = both_forms(size, kernel, **options)
    assert_close(derivatives(ours, x, w), derivatives(plain, x, w), 1e-4, 1e-4)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("image", "filters", "steps"),
    [
        ((1, 64, 33, 67), (4, 64, 2, 4), 1),  # exactly 2**20 elements of patches
        ((1, 64, 33, 68), (4, 64, 2, 4), 2),
        ((2, 512, 18, 18), (4, 512, 3, 3), 1),  # 512 pixels of large patches
        ((2, 512, 18, 19), (4, 512, 3, 3), 2),
        ((900, 512, 3, 4), (4, 512, 3, 3), 2),  # a step takes a pixel of every image, at least
        ((1, 64, 8000), (4, 64, 5), 1),
        ((1, 32, 6, 40, 40), (5, 32, 3, 3, 3), 5),  # a volume, slice by slice
    ],
)
def test_only_large_images_go_step_by_step(image, filters, steps, monkeypatch):
    counts, step_count = [], filter_sums.step_count
    monkeypatch.setattr(
        filter_sums, "step_count", lambda *args: counts.append(step_count(*args)) or counts[-1]
    )
    jax.clear_caches()
    x, w = normal(*image), normal(*filters) / 100
    plain = functools.partial(convolve_plainly, window=sliding_window(image[2:], filters[2:]), group=1)
    actual = jax.jit(filter_gradient(ops.conv))(w, x)
    expected = jax.jit(filter_gradient(functools.partial(plain, channel_axis=1)))(w, x)
    assert set(counts) == {steps}
    assert_close(actual, expected, 1e-4, 1e-4 * abs(expected).max())


def test_a_bad_value_in_the_overlap_counts_once(small_steps):
    """Of 49 pixels, the last two steps share the 45th: row 6, column 2."""
    ours, plain = both_forms((9, 8), (3, 2))
    x, w, dy = normal(2, 9, 8, 5), normal(4, 5, 3, 2), normal(2, 7, 7, 4)
    bad_x, bad_dy = x.copy(), dy.copy()
    bad_x[0, 8, 2, 1], bad_x[1, 0, 0, 3], bad_dy[1, 6, 2, 2] = np.inf, np.nan, -np.inf
    for image, cotangent in [(bad_x, dy), (x, bad_dy)]:
        actual, expected = (
            jax.vjp(functools.partial(conv, image), w)[1](cotangent) for conv in (ours, plain)
        )
        assert np.isinf(expected).any()
        assert_close(actual, expected, 1e-4, 1e-4)


@pytest.mark.sweep
def test_steps_give_per_example_gradients_and_second_derivatives(small_steps):
    x, w = normal(3, 2, 9, 8, 5), normal(4, 5, 3, 2) / 4

    def penalty(conv):
        per_example = jax.vmap(filter_gradient(conv), (None, 0))
        return jax.jit(jax.grad(lambda w, x: (per_example(w, x) ** 2).mean(), (0, 1)))(w, x)

    assert_close(*map(penalty, both_forms((9, 8), (3, 2))), 1e-4, 1e-4)


@pytest.mark.sweep
def test_steps_follow_a_sharded_batch(small_steps):
    ours, plain = map(filter_gradient, both_forms((9, 8), (3, 2)))
    mesh, x, w = Mesh(np.array(jax.devices()[:2]), ("batch",)), normal(4, 9, 8, 5), normal(4, 5, 3, 2) / 4
    by_hand = jax.jit(jax.shard_map(ours, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P()))
    split = jax.device_put(x, NamedSharding(mesh, P("batch")))
    assert_close([by_hand(w, x), jax.jit(ours)(w, split)], [plain(w, x)] * 2, 1e-4, 1e-4)
    assert "all-gather" not in jax.jit(ours).lower(w, split).compile().as_text()
