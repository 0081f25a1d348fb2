"""Faults that show only at thousands of elements: sums that stall in half precision, and lost NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonnx import ops
from tests.ops.cases import Case, all_cases
from tests.support import normal

ROWS = 4096
DIFFERENTIABLE = [case for case in all_cases() if case.operator.differentiable]


def float_results(results):
    return [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]


def gradients_in(dtype, function, inputs, seed):
    """Every row has the same cotangent, so a sum over them grows steadily, and a narrow one stalls."""
    results, vjp = jax.vjp(lambda *xs: float_results(function(*xs)), *(x.astype(dtype) for x in inputs))
    weights = [1 + np.arange(y.shape[-1] if y.ndim > 1 else 1, dtype=np.float32) % 3 for y in results]
    cotangents = [
        jnp.broadcast_to(seed * w[0 if y.ndim < 2 else ...], y.shape).astype(y.dtype)
        for y, w in zip(results, weights)
    ]
    return [gradient.astype(np.float32) for gradient in vjp(cotangents)]


def assert_half_gradients_match(function, in_float32, inputs, factor=1):
    @jax.jit
    def gradients(inputs, seed):
        halves = [gradients_in(dtype, function, inputs, seed) for dtype in (jnp.bfloat16, np.float16)]
        return gradients_in(np.float32, in_float32, inputs, seed * factor), halves

    inputs = [x.astype(jnp.bfloat16).astype(np.float16).astype(np.float32) for x in inputs]
    # Given at run time, so that XLA cannot fold the sums; small, so that they fit float16.
    expected, halves = jax.device_get(gradients(inputs, np.float32(2**-6)))
    floor = 1e-2 * max(np.abs(gradient).max() for gradient in expected)
    for actual, tolerance in zip(halves, (0.06, 0.01)):
        for ours, theirs in zip(actual, expected):
            assert np.abs(ours - theirs).max() <= tolerance * max(np.abs(theirs).max(), floor)


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_half_precision_gradients_of_a_large_batch(case):
    """All rows share every argument but the first or the last, so its cotangents are summed."""
    function, inputs = case.of(case.floats)
    batched = sorted({0, len(inputs) - 1})
    count = max(1024, ROWS // inputs[0].size)

    def over_rows(i, inputs, count):
        rows = jnp.broadcast_to(inputs[i].astype(np.float32), (count, *inputs[i].shape))
        return jax.vmap(lambda x: function(*inputs[:i], x, *inputs[i + 1 :]))(rows.astype(inputs[i].dtype))

    assert_half_gradients_match(
        lambda *xs: [over_rows(i, xs, count) for i in batched],
        lambda *xs: over_rows(0, xs, 1),
        inputs,
        count * len(batched),
    )


LONG, ONE, ZEROS = np.abs(normal(1, 1, 64, 64)) + 2, np.float32([1.5]), np.zeros((ROWS, 1), np.int32)
SPREAD = [
    *(Case(f, (LONG, ONE)) for f in (ops.add, ops.sub, ops.mul, ops.div, ops.pow, ops.mod, ops.min, ops.sum)),
    Case(ops.max, (-LONG, ONE)),
    Case(ops.mean, (LONG, ONE)),
    Case(ops.prelu, (-LONG, ONE)),
    Case(ops.clip, (-LONG, ONE, 2 * ONE)),
    Case(ops.where, (LONG < 0, LONG, ONE)),
    Case(ops.expand, (ONE, [ROWS])),
    Case(ops.tile, (ONE, [ROWS])),
    Case(ops.one_hot, (ZEROS, 2, normal(2))),
    *(Case(f, (normal(2, 1), ZEROS)) for f in (ops.gather, ops.gather_elements, ops.gather_nd)),
    Case(ops.conv, (LONG, normal(1, 1, 1, 1), ONE)),
    Case(ops.gemm, (LONG.reshape(-1, 1), normal(1, 1), ONE)),
    Case(ops.pad, (ONE, [ROWS, 0], 2 * ONE)),
    Case(ops.resize, (ONE, None, None, [ROWS])),
    Case(ops.grid_sample, (normal(1, 1, 2, 2), np.zeros((1, 64, 64, 2), np.float32))),
    Case(ops.negative_log_likelihood_loss, (-LONG.reshape(-1, 1), ZEROS[:, 0], ONE), {"reduction": "sum"}),
    Case(ops.rotary_embedding, (LONG.reshape(1, 1, -1, 2), normal(1, 1), normal(1, 1), ZEROS[::2].T)),
]


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize("case", SPREAD, ids=str)
def test_half_precision_gradients_of_an_operand_that_is_read_many_times(case):
    function, inputs = case.of(case.floats)
    assert_half_gradients_match(function, function, inputs)


@pytest.mark.sweep_except(4)
@pytest.mark.tuned
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_nan_survives_fusion_into_a_sum(case):
    function, inputs = case.of(case.floats)
    fused = jax.jit(lambda *rows: [y.sum() for y in float_results(jax.vmap(function)(*rows))])
    for position, x in enumerate(inputs):
        spoiled = [*inputs[:position], np.full_like(x, np.nan), *inputs[position + 1 :]]
        rows = [
            np.concatenate([np.broadcast_to(a, (ROWS, *a.shape)), b[None]]) for a, b in zip(inputs, spoiled)
        ]
        expected = [np.isnan(y).any() for y in float_results(function(*jax.device_put(spoiled)))]
        assert np.isnan(fused(*rows)).tolist() == expected
