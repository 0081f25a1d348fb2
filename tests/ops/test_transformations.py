"""Every compiled operator under jit, vmap, both modes of differentiation, and export."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxonnx import ops
from jaxonnx.ops._registry import REGISTRY
from tests.ops.cases import all_cases
from tests.support import assert_close, normal

CASES = all_cases()
DECLARED = {o.function: o for registrations in REGISTRY.values() for o in registrations}


def declared(function):
    return DECLARED[inspect.unwrap(function)]


def as_function(case, positions):
    def function(*values):
        given = dict(zip(positions, values))
        return case.function(*(given.get(i, value) for i, value in enumerate(case.inputs)), **case.attributes)

    return function, [case.inputs[i] for i in positions]


def traced_positions(case):
    operator = declared(case.function)
    arrays = [i for i, value in enumerate(case.inputs) if isinstance(value, np.ndarray)]
    return [i for i in arrays if operator.input_name(i) not in operator.static]


def float_positions(case):
    return [i for i in traced_positions(case) if case.inputs[i].dtype == np.float32 and i not in case.fixed]


def test_every_compiled_operator_has_a_case():
    compiled = {name for name in ops.__all__ if declared(getattr(ops, name)).kind == "compiled"}
    assert compiled - {case.function.__name__ for case in CASES} == set()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap_under_jit_matches_plain_calls(case):
    positions = traced_positions(case)
    function, first = as_function(case, positions)
    second = [x * np.float32(0.99) if i in float_positions(case) else x for i, x in zip(positions, first)]
    stacked = [np.stack(pair) for pair in zip(first, second)]
    batched = jax.jit(jax.vmap(function, axis_size=2))(*stacked)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(function(*first)))
    assert_close(batched, jax.tree.map(lambda *ys: np.stack(ys), function(*first), function(*second)))


@pytest.mark.parametrize("case", [c for c in CASES if declared(c.function).differentiable], ids=str)
def test_gradients_match_finite_differences(case):
    with jax.enable_x64():
        function, inputs = as_function(case, float_positions(case))
        inputs = [x.astype(np.float64) for x in inputs]
        directions = [normal(*x.shape, seed=i + 1, dtype=np.float64) for i, x in enumerate(inputs)]

        def loss(xs):
            floats = [y for y in jax.tree.leaves(function(*xs)) if jnp.issubdtype(y.dtype, jnp.floating)]
            return sum(jnp.sum(jnp.sin(y) * normal(*y.shape, seed=9, dtype=y.dtype)) for y in floats)

        @jax.jit
        def derivatives(t):
            def reverse(t):
                gradients = jax.grad(loss)([x + t * d for x, d in zip(inputs, directions)])
                return sum(jnp.vdot(g, d) for g, d in zip(gradients, directions))

            value, forward = jax.jvp(loss, ([x + t * d for x, d in zip(inputs, directions)],), (directions,))
            return value, forward, *jax.jvp(reverse, (t,), (1.0,))

        step = 1e-6
        _, forward, reverse, second = derivatives(0.0)
        slopes = (np.array(derivatives(step)) - np.array(derivatives(-step))) / (2 * step)
        assert_close([forward, reverse, second], [slopes[0], slopes[0], slopes[2]], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_lowers_for_cuda_and_tpu(case):
    function, inputs = as_function(case, traced_positions(case))
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*inputs)
    assert exported.platforms == ("cuda", "tpu")
    assert "callback" not in exported.mlir_module()
