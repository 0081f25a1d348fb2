"""Every compiled operator under jit, vmap, shard_map, both modes of differentiation, and export."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxonnx import ops
from jaxonnx._core.registry import REGISTRY
from tests.ops.cases import all_cases
from tests.support import assert_close, normal

CASES = all_cases()
DIFFERENTIABLE = [case for case in CASES if case.operator.differentiable]


def test_every_compiled_operator_has_a_case():
    kinds = {o.function: o.runs for found in REGISTRY.values() for o in found}
    names = {name for name in ops.__all__ if kinds.get(inspect.unwrap(getattr(ops, name))) == "compiled"}
    names |= {
        f"{domain}::{op_type}"
        for (domain, op_type), found in REGISTRY.items()
        if domain == "com.microsoft" and found[-1].runs == "compiled" and found[-1].differentiable
    }
    assert names - {case.name for case in CASES} == set()


def another(case, position):
    """Other valid values for an input."""
    x = case.inputs[position]
    if x.dtype == bool:
        return ~x
    if position in case.floats:
        return x * np.float32(0.75) if x.size < 2 else np.roll(x, 1) * np.float32(0.99)
    if x.dtype.kind == "f":
        return x
    moved = np.roll(x, 1, 0) if x.ndim else x
    return moved if (moved != x).any() else (x - np.sign(x)).astype(x.dtype)


def one_apart(count):
    """For each argument, and for none, which of them get a batch axis if that one does not."""
    return [
        tuple(None if i == apart else 0 for i in range(count)) for apart in range(-1, count * (count > 1))
    ]


@pytest.mark.sweep_except(20)
@pytest.mark.parametrize("case", [case for case in CASES if case.traced], ids=str)
def test_vmap_under_jit_matches_plain_calls_with_each_argument_unbatched(case):
    function, first = case.of(case.traced)
    second = [another(case, position) for position in case.traced]
    assert any((a != b).any() for a, b in zip(first, second))

    @jax.jit
    def batched(*pairs):
        return [
            jax.vmap(function, axes)(*(x[0] if axis is None else x for x, axis in zip(pairs, axes)))
            for axes in one_apart(len(pairs))
        ]

    for axes, result in zip(one_apart(len(first)), batched(*map(np.stack, zip(first, second)))):
        mixed = [a if axis is None else b for a, b, axis in zip(first, second, axes)]
        assert_close(result, jax.tree.map(lambda *ys: np.stack(ys), function(*first), function(*mixed)))


def weighted_sum(results):
    floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
    return sum(jnp.sum(jnp.sin(y) * normal(*y.shape, seed=9, dtype=y.dtype)).astype(float) for y in floats)


@pytest.mark.sweep_except(50)
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients_match_finite_differences(case):
    with jax.enable_x64():
        function, inputs = case.of(case.floats)
        inputs = [x.astype(np.float64) for x in inputs]
        directions = [normal(*x.shape, seed=i + 1, dtype=np.float64) for i, x in enumerate(inputs)]

        def loss(xs):
            return weighted_sum(function(*xs))

        @jax.jit
        def derivatives(t):
            def reverse(t):
                gradients = jax.grad(loss)([x + t * d for x, d in zip(inputs, directions)])
                return sum(jnp.vdot(g, d) for g, d in zip(gradients, directions))

            value, forward = jax.jvp(loss, ([x + t * d for x, d in zip(inputs, directions)],), (directions,))
            return value, forward, *jax.jvp(reverse, (t,), (1.0,))

        step = 1e-6
        _, forward, reverse, second = derivatives(0.0)
        differences = (np.array(derivatives(step)) - np.array(derivatives(-step))) / (2 * step)
        assert_close(
            [forward, reverse, second], [differences[0], differences[0], differences[2]], rtol=1e-5, atol=1e-6
        )


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients_under_shard_map(case):
    """The first or last argument differs between two devices, and the others are replicated."""
    function, inputs = case.of(case.floats)
    mesh = Mesh(np.array(jax.devices()[:2]), ("devices",))
    # Every argument is in the loss, so that each device has a loss of its own.
    gradient = jax.grad(lambda xs: weighted_sum([function(*xs), *xs]))
    plain, pairs = jax.jit(gradient), [np.stack([case.inputs[i], another(case, i)]) for i in case.floats]

    def with_split(i, inputs, pair):
        gradients = gradient([*inputs[:i], pair[0], *inputs[i + 1 :]])
        return gradients[:i] + gradients[i + 1 :], gradients[i][None]

    specs = (PartitionSpec(), PartitionSpec("devices"))
    for i in sorted({0, len(inputs) - 1}):
        sharded = jax.shard_map(
            lambda *xs, i=i: with_split(i, *xs), mesh=mesh, in_specs=specs, out_specs=specs
        )
        shared, own = jax.jit(sharded)(inputs, pairs[i])
        rows = list(zip(*(plain([*inputs[:i], x, *inputs[i + 1 :]]) for x in pairs[i])))
        assert_close([own, shared], [np.stack(rows.pop(i)), [np.add(*row) for row in rows]], 1e-4)


@pytest.mark.sweep_except(24)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_lowers_for_cuda_and_tpu(case):
    function, inputs = case.of(case.traced)
    # Exporting refuses a host callback, and any call of a library that JAX does not keep stable.
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*inputs)
    expected = jax.tree.leaves(jax.eval_shape(function, *inputs))
    assert [(y.shape, y.dtype) for y in exported.out_avals] == [(y.shape, y.dtype) for y in expected]
