"""Random operators: their distributions, and where their randomness comes from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, normal, parse

COUNT = 20000
KEY = jax.random.key(0)


def test_draws_follow_their_distributions():
    gaussian = ops.random_normal(shape=[COUNT], mean=3.0, scale=2.0, key=KEY)
    assert scipy.stats.kstest(np.asarray(gaussian), scipy.stats.norm(3, 2).cdf).pvalue > 0.01
    flat = ops.random_uniform_like(np.zeros(COUNT, int), dtype=1, low=-1.0, high=3.0, key=KEY)
    assert scipy.stats.kstest(np.asarray(flat), scipy.stats.uniform(-1, 4).cdf).pvalue > 0.01
    coins = ops.bernoulli(np.tile(np.float32([0, 0.2, 1]), (COUNT, 1)), key=KEY)
    assert_close(coins.mean(0), np.array([0, 0.2, 1]), atol=0.01)


def test_multinomial_never_draws_an_impossible_class():
    logits = np.float32([[-np.inf, 100, -np.inf, 100 + np.log(3), -np.inf]])
    shares = np.bincount(ops.multinomial(logits, sample_size=COUNT, key=KEY)[0], minlength=5) / COUNT
    assert not shares[::2].any()
    assert_close(shares[1::2], np.array([0.25, 0.75]), atol=0.01)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_narrow_uniform_draws_stay_below_the_upper_bound(dtype):
    assert 0.99 < float(ops.random_uniform(shape=[COUNT], dtype=dtype, key=KEY).max()) < 1


def test_the_key_and_the_seed_decide_the_draws():
    def draw(**options):
        return tuple(ops.random_normal(shape=[3], **options).tolist())

    key = jax.random.key(7)
    choices = [{"seed": 1.0}, {"seed": 1.5}, {"key": key}, {"key": key, "seed": 1.0}]
    assert [draw(**choice) for choice in choices] == [draw(**choice) for choice in choices]
    assert len({draw(**choice) for choice in choices}) == len(choices)


def test_two_nodes_draw_different_numbers():
    text = "g (float[8] x) => (float[8] a, float[8] b) { a = RandomNormalLike(x)\n b = RandomNormalLike(x) }"
    a, b = jaxonnx.load(parse(text))(normal(8))
    assert (a != b).all()


def test_dropout_with_a_traced_ratio_and_mode():
    x, drop = normal(COUNT), jax.jit(lambda *inputs: ops.dropout_with_mask(*inputs, key=KEY))
    y, mask = drop(x, 0.25, True)
    assert abs(np.mean(np.asarray(mask)) - 0.75) < 0.01
    assert_close(y, np.where(mask, x / 0.75, 0))
    assert_close(drop(x, 0.25, False), (x, np.ones(COUNT, bool)))
    assert_close(drop(x, 0.0, True), (x, np.ones(COUNT, bool)))
    assert_close(drop(x, 1.0, True), (0 * x, np.zeros(COUNT, bool)))


@pytest.mark.parametrize("mode", [None, False])
def test_dropout_outside_training_compiles_to_nothing(mode):
    text = jax.jit(lambda x: ops.dropout(x, 0.5, mode)).lower(normal(4)).compile().as_text()
    assert not any(word in text for word in ("u32", "conditional(", "divide(", "multiply(", "select("))


@pytest.mark.parametrize(
    ("op_type", "distribution"), [("RandomNormal", "norm"), ("RandomUniform", "uniform")]
)
def test_a_node_without_inputs_runs_in_a_model(op_type, distribution):
    model = jaxonnx.load(parse(f"g () => (float[{COUNT}] y) {{ y = {op_type}<shape=[{COUNT}]>() }}"))
    assert scipy.stats.kstest(np.asarray(model()), distribution).pvalue > 1e-3
