"""Softmax and the norms at sizes where XLA hands them to its library, and what their gradients keep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxonnx import ops
from tests.support import assert_close, normal


@pytest.mark.tuned
def test_a_large_softmax_keeps_its_special_values():
    x, weights = normal(512, 128) * 30, normal(512, 128, seed=1)
    x[0], x[1, 5], x[2, 7], x[3, ::2], x[4, 1:] = -np.inf, np.inf, np.nan, -np.inf, np.finfo(np.float32).min
    y, pull_back = jax.vjp(jax.jit(ops.softmax), x)
    (dx,), expected = pull_back(weights), scipy.special.softmax(np.float64(x[3:]), 1)
    assert np.isnan(y[:3]).all() and not y[3, ::2].any() and not y[4, 1:].any() and not dx[:2].any()
    assert_close([y[3:]], [np.float32(expected)], atol=1e-7)
    assert_close([dx[3:]], [np.float32(expected * (weights[3:] - (expected * weights[3:]).sum(1)[:, None]))])


@pytest.mark.tuned
@pytest.mark.parametrize(
    "layer",
    [ops.gelu, ops.swish, ops.softmax, lambda x: ops.layer_normalization(x, np.ones(256, np.float32) / 2)],
    ids=["gelu", "swish", "softmax", "layer_normalization"],
)
def test_each_layer_adds_at_most_two_tensors_to_a_training_step(layer):
    def temporaries(depth):
        def loss(weights, x):
            for w in weights:
                x = layer(ops.matmul(x, w))
            return jnp.square(x).sum()

        step = jax.jit(jax.grad(loss)).lower([normal(256, 256)] * depth, x).compile()
        return step.memory_analysis().temp_size_in_bytes

    x = normal(8, 256, 256)
    assert temporaries(8) - temporaries(4) < 4 * 2.2 * x.nbytes


@pytest.mark.parametrize("rows", [1, 16, 17])
@pytest.mark.parametrize("columns", [511, 512])
def test_few_rows_times_many_weights(rows, columns):
    a, b, dy = normal(rows, 1024), normal(columns, 1024, seed=1) / 32, normal(rows, columns, seed=2)
    y, pull_back = jax.vjp(lambda a, b: ops.gemm(a, b, trans_b=1), a, b)
    assert_close([y, *pull_back(dy)], [a @ b.T, dy @ b, dy.T @ a])
