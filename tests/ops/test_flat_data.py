"""Norms of data without variance, where only a rounding error is left to be blown up."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, called_at_free_sizes, node_model, normal, parse, run_ours

pytestmark = pytest.mark.tuned

ONES, BIAS = np.ones(6, np.float32), np.full(6, 0.25, np.float32)
LEVELS = np.float32([3.3, 254.3, -1e6 / 3, 1e-3 / 7])
NORMS = {
    "layer": lambda x: ops.layer_normalization(x, ONES[:1], BIAS[:1], axis=1, epsilon=1e-12),
    "instance": lambda x: ops.instance_normalization(x, ONES, BIAS, epsilon=1e-12),
    "group": lambda x: ops.group_normalization(x, ONES, BIAS, num_groups=2, epsilon=1e-12),
    "batch": lambda x: ops.batch_normalization(x, ONES, BIAS, BIAS, ONES, epsilon=1e-12, training_mode=1),
    "mean and variance": lambda x: ops.mean_variance_normalization(x) + 0.25,
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_blank_image_gives_the_bias(norm):
    for level in LEVELS:
        assert (NORMS[norm](np.full((2, 6, 30, 31), level)) == 0.25).all()


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "EmbedLayerNormalization"])
def test_fused_norms_of_constant_rows_give_the_bias(op_type):
    rows, gamma = np.repeat(LEVELS[:, None], 384, 1), np.ones(384, np.float32)
    inputs = {
        "SkipLayerNormalization": [rows[None], rows[None] / 3, gamma, gamma / 4],
        "EmbedLayerNormalization": [np.int32([[0, 1, 2, 3]]), None, rows, rows / 3, None, gamma, gamma / 4],
    }[op_type]
    assert (run_ours(*node_model(op_type, inputs, domain="com.microsoft", opset=1))[0] == 0.25).all()


def test_a_norm_takes_free_sizes_that_might_be_empty():
    x = normal(2, 6, 5, 7)
    (y,) = called_at_free_sizes(lambda x: NORMS["instance"](x[:, :, 2:, ::2]), ["n, 6, h, w"], [[x]])
    assert_close(y, NORMS["instance"](x[:, :, 2:, ::2]))


def test_constant_rows_that_a_product_computes_give_zero():
    """The compiler may fuse the product with the subtraction, and round only once."""
    text = """g (float[2, 384] x, float s) => (float[2, 384] y) {
        scaled = Mul(x, s) y = LayerNormalization<epsilon = 1e-12>(scaled, gamma) }"""
    model = jaxonnx.load(parse(text, gamma=np.ones(384, np.float32)))
    assert_close(model(np.repeat(LEVELS[:2, None], 384, 1), np.float32(0.7)), np.zeros((2, 384)), atol=1e-4)


@pytest.mark.parametrize(("level", "first"), [(1000, 1000), (0, 1e4)], ids=["large mean", "first an outlier"])
def test_a_norm_and_its_gradient_keep_their_digits(level, first):
    x, cotangent = np.float32(level + normal(3, 768) / 100), normal(3, 768, seed=1)
    x[:, 0] = first
    y, vjp = jax.vjp(lambda x: ops.layer_normalization(x, ONES[:1], epsilon=0.0), x)
    deviation = x.std(1, np.float64, keepdims=True)
    expected = (x - x.mean(1, np.float64, keepdims=True)) / deviation
    slack = cotangent - cotangent.mean(1, keepdims=True) - expected * (cotangent * expected).mean(1)[:, None]
    assert_close(y, expected)
    assert_close(vjp(cotangent)[0] * deviation, slack)
