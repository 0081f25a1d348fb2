"""A residual stream keeps its values and derivatives, and its program grows with its depth, no faster."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx._core import computed_once
from tests.support import assert_close, normal, parse


def stream(depth, type_="float", step="t{i} = Tanh(x{i}) m{i} = MatMul(t{i}, w) s{i} = Mul(m{i}, v)"):
    nodes = " ".join(step.format(i=i) + f" x{i + 1} = Add(x{i}, s{i})" for i in range(depth))
    text = f"g ({type_}[N,4] x0) => ({type_}[N,4] x{depth}) {{ {nodes} }}"
    return jaxonnx.load(parse(text, w=normal(4, 4), v=normal(4) / 4))


@pytest.mark.parametrize(("depth", "is_stored"), [(4, False), (5, True)])
def test_a_stream_keeps_its_derivatives(depth, is_stored):
    def by_hand(params, x):
        for _ in range(depth):
            x = x + jnp.tanh(x) @ params["w"] * params["v"]
        return x

    def results(function):
        loss = jax.grad(lambda params, x: jnp.sin(function(params, x)).sum())
        return jax.jit(lambda p: [jax.jacfwd(function, 1)(p, x[0]), jax.vmap(loss, (None, 0))(p, x)])(
            model.params
        )

    model, x = stream(depth), normal(2, 3, 4)
    assert_close(*(jax.tree.leaves(results(function)) for function in (model.apply, by_hand)), 1e-4, 1e-4)
    assert ("jaxonnx_identity" in str(jax.make_jaxpr(model)(x[0]))) == is_stored


def test_a_stream_of_integers_stays_exact():
    x = np.int32([[2**24 + 1, -3, 0, 7]])
    assert stream(6, "int32", "s{i} = Abs(x{i})")(x).tolist() == [[(2**24 + 1) * 64, 0, 0, 7 * 64]]


@pytest.mark.tuned
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_storing_changes_no_value(dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 41, 1 / 3, jnp.finfo(dtype).max], dtype)
    assert repr(jax.jit(computed_once)(x).tolist()) == repr(x.tolist())


@pytest.mark.tuned
def test_the_program_grows_in_proportion_to_the_depth():
    def additions(depth):
        model = stream(depth)
        gradient = jax.jit(jax.grad(lambda params, x: model.apply(params, x).sum(), 1))
        return gradient.lower(model.params, normal(8, 4)).compile().as_text().count(" add(")

    assert additions(24) < 3.6 * additions(8)
