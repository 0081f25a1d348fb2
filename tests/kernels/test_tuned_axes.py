"""The tuned formulations of Pad, CumSum, TopK and the recurrent layers, on both sides of their thresholds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxonnx import ops
from jaxonnx._core import plain
from jaxonnx._kernels import cumulative, ranking, recurrence
from jaxonnx.ops import _padding
from tests.kernels.test_pooling import record
from tests.support import assert_close, derivatives, normal


@pytest.fixture
def small_thresholds(monkeypatch):
    monkeypatch.setattr(cumulative, "_FEWEST_ELEMENTS", 96)
    monkeypatch.setattr(ranking, "_FEWEST_ELEMENTS", 2048)
    monkeypatch.setattr(recurrence, "_FEWEST_PROJECTED", 3 * 16 * 6)
    monkeypatch.setattr(_padding, "_LONGEST_TABLE", 20)


pytestmark = pytest.mark.usefixtures("small_thresholds")


@pytest.mark.parametrize(
    ("mode", "widths", "reads"),
    [
        ("reflect", [(0, 0), (1, 2), (2, 0)], True),
        ("edge", [(1, 1), (0, 0), (3, 12)], True),
        ("edge", [(1, 1), (0, 0), (3, 13)], False),
        ("wrap", [(0, 5), (7, 1), (0, 0)], True),
        ("reflect", [(0, 0), (0, 0), (2, 2)], False),
    ],
)
def test_pad_copies_what_numpy_does(mode, widths, reads, monkeypatch):
    x, used = normal(2, 6, 5), record(monkeypatch, _padding, "pad_by_reading")
    x[0, 0, 0] = np.nan
    sources = np.pad(np.arange(x.size).reshape(x.shape), widths, mode)
    pad = functools.partial(plain(ops.pad), pads=np.transpose(widths).ravel(), mode=mode)
    assert_close(derivatives(pad, x), derivatives(lambda x: x.ravel()[sources], x))
    assert bool(used) == reads


@pytest.mark.parametrize(
    ("shape", "axis", "options", "by_block"),
    [
        ((6, 16), 1, {}, True),
        ((7, 15), 1, {"reverse": 1}, False),
        ((95,), 0, {}, False),
        ((2, 21, 3), 1, {"reverse": 1, "exclusive": 1}, True),
    ],
)
def test_cum_sum_is_a_product_with_a_triangle(shape, axis, options, by_block, monkeypatch):
    triangle = np.tri(shape[axis], k=-options.get("exclusive", 0), dtype=np.float32)
    triangle = triangle if options.get("reverse") else triangle.T
    x, used = normal(*shape), record(monkeypatch, cumulative, "sums_by_block")
    expected = derivatives(lambda x: jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ triangle, -1, axis), x)
    assert_close(derivatives(functools.partial(plain(ops.cum_sum), axis=axis, **options), x), expected)
    assert bool(used) == by_block


@pytest.mark.tuned
def test_cum_sum_keeps_its_digits_and_spreads_only_forwards():
    x = np.full((4, 100_003), 0.1, np.float32)
    x[1, 43], x[2, [20, 90]], x[3, 13] = np.inf, [np.inf, -np.inf], np.nan
    wrapping = np.random.default_rng(0).integers(0, 256, (3, 50), np.uint8)
    actual = jax.jit(lambda *both: [plain(ops.cum_sum)(x, 1) for x in both])(x, wrapping)
    with np.errstate(invalid="ignore"):
        assert_close(actual, [x.cumsum(1, np.float64), wrapping.cumsum(1, np.uint8)], 3e-7, 0)


def with_ties_and_extremes(dtype, *shape):
    x = np.round(normal(*shape, dtype=np.float64) * 2)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        x = np.where(x > 5, limits.max, np.where(x < -4, limits.min, x + 4 * (limits.min == 0)))
        x[0], x[1] = limits.min, limits.max
    else:
        x[0], x[1, ..., -2:], x[1, ..., 7], x[2] = -np.inf, -np.nan, np.nan, x[2] * 0
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "shape", "k", "tuned"),
    [
        (np.float32, (4, 2, 1031), 4, {"leading_by_block"}),
        (np.float32, (4, 2, 1023), 4, set()),
        (np.float32, (4, 511), 1, set()),
        (np.float16, (4, 512), 2, {"leading_by_block"}),
        (jnp.bfloat16, (4, 40), 40, {"leading_as_float32"}),
        (np.int32, (4, 777), 3, {"leading_by_block"}),
        (np.uint32, (4, 300), 290, {"leading_as_float32"}),
        (np.int8, (4, 40), 9, {"leading_as_float32"}),
    ],
)
def test_top_k_matches_a_stable_sort(dtype, shape, k, tuned, monkeypatch):
    x = with_ties_and_extremes(dtype, *shape)
    used = record(monkeypatch, ranking, "leading_by_block", "leading_as_float32")
    actual = jax.jit(lambda x: [plain(ops.top_k)(x, k, largest=flag)[1] for flag in (0, 1)])(x)
    keys = np.nan_to_num(x.astype(np.float64), nan=1e99, neginf=-1e99)
    assert_close(actual, [np.argsort(sign * keys, stable=True)[..., :k] for sign in (1, -1)])
    assert used == tuned


def recurrent_inputs(gates, steps, batch):
    return [normal(steps, batch, 3), normal(1, 2 * gates, 3), normal(1, 2 * gates, 2), normal(1, 4 * gates)]


@pytest.mark.sweep
@pytest.mark.parametrize(("layer", "gates"), [(ops.gru, 3), (ops.lstm, 4)])
def test_a_large_batch_recurs_like_its_items(layer, gates):
    """One item is not projected in the loop, and does not transpose `r`."""
    x, *weights = recurrent_inputs(gates, 3, 16)
    lengths = np.arange(16, dtype=np.int32) % 4

    def run(x, *weights, lengths=lengths):
        return plain(layer)(x, *weights, lengths, direction="reverse")[0]

    def by_item(x, *weights):
        one = jax.vmap(lambda x, n: run(x[:, None], *weights, lengths=n[None])[:, :, 0], (1, 0), 2)
        return one(x, lengths)

    expected = derivatives(by_item, x, *weights)
    assert_close([jax.jit(run)(x, *weights), *derivatives(run, x, *weights)], [expected[0], *expected])
    for part, is_tuned in ((x, True), (x[:2], False), (np.tile(x[:, :15], (2, 1, 1)), False)):
        assert ("platform_index" in str(jax.make_jaxpr(plain(layer))(part, *weights))) == is_tuned


def all_together(x):
    """Of (6, 16)."""
    _, *weights = recurrent_inputs(4, 6, 16)
    y = plain(ops.cum_sum)(plain(ops.pad)(x, [1, 1, 0, 1], mode="reflect"), 1)[1:, 1:-1]
    y = plain(ops.lstm)(y[..., None] * np.float32([0.1, 0.2, -0.3]), *weights)[0]
    y = plain(ops.average_pool)(y, kernel_shape=[4, 1], strides=[4, 1])
    return plain(ops.top_k)(jnp.tile(y.ravel(), 50), 2)[0].sum() + (y**2).sum()


@pytest.mark.sweep
def test_all_keep_second_order_under_vmap_and_shard_map(monkeypatch):
    x = normal(2, 6, 16)

    def curvature():
        def run(x):
            return all_together(x), *jax.jvp(jax.grad(all_together), (x,), (x,))

        return jax.vmap(run)

    mesh, spec = Mesh(np.array(jax.devices()[:2]), ("items",)), PartitionSpec("items")
    actual = jax.jit(jax.shard_map(curvature(), mesh=mesh, in_specs=spec, out_specs=spec))(x)
    monkeypatch.undo()  # at its real thresholds, such a small input takes the plain ways
    assert_close(actual, jax.jit(curvature())(x), 1e-4, 1e-4)


def test_none_reaches_another_device():
    def run(x):
        return all_together(x), jax.grad(all_together)(x)

    traced = jax.jit(run).trace(normal(6, 16))
    marks = ["inlineable", "bitcast_convert", "is_finite"]  # of gradients that read, TopK and CumSum
    for platform in ("cpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert [mark in text for mark in marks] == [platform == "cpu"] * 3
