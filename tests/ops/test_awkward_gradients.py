"""Gradients at kinks, zeros and infinities, where finite differences say nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonnx import ops
from tests.support import assert_close, normal

INF = np.inf


def gradient(function, x):
    return jax.jit(jax.grad(lambda x: function(x).sum()))(np.array(x, np.float32))


@pytest.mark.parametrize(
    ("function", "points", "derivatives"),
    [
        (ops.relu, [0], [0]),
        (ops.abs, [0, -1], [0, -1]),
        (partial(ops.leaky_relu, alpha=0.25), [0], [0.25]),
        (lambda x: ops.prelu(x, 0.25), [0], [0.25]),
        (partial(ops.elu, alpha=2.0), [0], [2]),
        (lambda x: ops.clip(x, 0, 6), [-1, 0, 6, 7], [0, 1, 1, 0]),
        (partial(ops.hard_sigmoid, alpha=0.25), [-2, 0, 2], [0, 0.25, 0]),
        (ops.hard_swish, [-3, 3], [0, 1]),
        (ops.softsign, [0], [1]),
        (ops.softplus, [0], [0.5]),
        (lambda x: ops.mod(x, -2.0), [0, 4], [1, 1]),
        (lambda x: ops.pow(x, jnp.arange(3.0)), [0, 0, 0], [0, 1, 0]),
        (ops.reduce_max, [1, 3, 3], [0, 0.5, 0.5]),
        (ops.reduce_prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: ops.cum_prod(x, 0), [2, 0, 3], [1, 8, 0]),
        (lambda x: ops.scatter_nd(x[:1], [[0], [0]], x[1:], reduction="mul"), [2, 0, 3], [0, 6, 0]),
        (lambda x: ops.det(jnp.diag(x)), [2, 0, 3, 1], [0, 6, 0, 0]),
        (ops.reduce_log_sum_exp, [-INF, 0, 0], [0, 0.5, 0.5]),
        (ops.reduce_log_sum_exp, [-INF, -INF], [0, 0]),
        (ops.log_cum_sum_exp, [-INF, -INF, 0, 0], [0, 0, 1.5, 0.5]),
        (ops.reduce_l1, [0, 0], [0, 0]),
        (ops.reduce_l2, [0, 0], [0, 0]),
        (ops.lp_normalization, [0, 0], [0, 0]),
        (partial(ops.lp_normalization, p=1), [0, 0], [0, 0]),
    ],
)
def test_derivatives_at_kinks_and_zeros(function, points, derivatives):
    assert_close(gradient(function, points), np.array(derivatives, float))


@pytest.mark.parametrize(
    "function",
    [
        *(ops.elu, ops.selu, ops.celu, ops.sigmoid, ops.tanh, ops.softplus, ops.softsign, ops.mish),
        *(ops.swish, ops.gelu, partial(ops.gelu, approximate="tanh"), ops.hard_swish),
        *(ops.softmax, ops.log_softmax, ops.reduce_log_sum_exp),
    ],
)
def test_saturated_activations_have_finite_gradients(function):
    assert np.isfinite(gradient(function, [-1e30, -1e4, -100, 100, 1e4, 1e30])).all()


@pytest.mark.parametrize(
    "function", [ops.sqrt, ops.log, lambda x: ops.log1p(x - 1), lambda x: ops.pow(x, 0.5)]
)
def test_a_masked_root_or_logarithm_has_gradient_zero(function):
    derivatives = gradient(lambda x: ops.where(x > 0, function(x), 0.0), [-1, 0, 1])
    assert derivatives[:2].tolist() == [0, 0]
    assert derivatives[2] in (0.5, 1)


@pytest.mark.parametrize("function", [ops.softmax, ops.log_softmax])
def test_a_fully_masked_row_is_nan_with_gradient_zero(function):
    mask = np.array([[-INF, -INF, -INF], [0, 0, -INF]], np.float32)
    assert np.isnan(function(mask)).tolist() == [[True] * 3, [False] * 3]
    derivatives = gradient(lambda x: jnp.nan_to_num(function(x + mask))[:, 0], np.zeros((2, 3)))
    derivative = 0.25 if function is ops.softmax else 0.5
    assert_close(derivatives, np.array([[0, 0, 0], [derivative, -derivative, 0]]))


@pytest.mark.parametrize(
    "function",
    [
        partial(ops.mean_variance_normalization, axes=[1]),
        lambda x: ops.layer_normalization(x, np.ones(3, np.float32)),
        lambda x: ops.rms_normalization(x, np.ones(3, np.float32)),
    ],
)
def test_normalising_a_constant_has_finite_gradients(function):
    assert np.isfinite(gradient(lambda x: function(x) * normal(2, 3), np.zeros((2, 3)))).all()


def test_ignored_labels_have_gradient_zero():
    loss = partial(ops.softmax_cross_entropy_loss, ignore_index=-100)
    assert np.isnan(loss(normal(2, 2), [-100, -100]))
    assert not gradient(lambda x: loss(x, [-100, -100]), normal(2, 2)).any()
    assert_close(
        gradient(lambda x: loss(x, [-100, 0]), [[-INF, -INF], [0, 0]]), np.array([[0, 0], [-0.5, 0.5]])
    )


def test_selected_values_carry_gradients():
    x = jnp.array([3.0, 1.0, 3.0])
    assert jax.grad(lambda x: ops.compress(x * x, x > 2).sum())(x).tolist() == [6, 0, 6]
    assert jax.grad(lambda x: ops.unique(x)[1])(x).tolist() == [1, 0, 0]
