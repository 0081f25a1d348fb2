import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, normal, parse

W, X = normal(3, 4), normal(2, 3)
NET = """net (float[N, 3] x) => (float[N, 4] y, int64[N, 1] best) {
    [product] a = MatMul(x, w)
    b = Tanh(a)
    left, right = Split<axis = 1, num_outputs = 2>(b)
    swapped = Concat<axis = 1>(right, left)
    y = Mul(swapped, a)
    best = ArgMax<axis = 1>(y)
}"""


def total(outputs):
    return outputs[0].sum()


def by_hand(x):
    a = x @ W
    of_b = np.roll(a, 2, 1)
    of_a = np.roll(np.tanh(a), 2, 1) + of_b * (1 - np.tanh(a) ** 2)
    return {
        "a": of_a,
        "b": of_b,
        "right": of_b[:, 2:],
        "y": np.ones_like(a),
        "x": of_a @ W.T,
        "w": x.T @ of_a,
    }


@pytest.mark.parametrize("frozen", [(), ["w"]])
def test_tensors_that_follow_from_each_other_each_get_their_whole_gradient(frozen):
    model, expected = jaxonnx.load(parse(NET, w=W), frozen=frozen), by_hand(X)
    value, found = model.gradients(total, X, wrt=list(expected))
    assert_close(found, expected)
    assert_close(value, (np.roll(np.tanh(X @ W), 2, 1) * (X @ W)).sum())


def test_it_goes_inside_jit_and_vmap_and_takes_a_nodes_name():
    model, xs = jaxonnx.load(parse(NET, w=W)), normal(5, 2, 3)
    function = jax.vmap(lambda model, x: model.gradients(total, x, wrt=["product", "w"])[1], (None, 0))
    found = jax.jit(function)(model, xs)
    assert_close(found["product"], np.stack([by_hand(x)["a"] for x in xs]))
    assert_close(found["w"], np.stack([by_hand(x)["w"] for x in xs]))


def test_a_tensor_between_convolutions_keeps_its_layout():
    text = "net (float[1, 2, 3, 4] x) => (y) { a = Conv(x, w) b = Relu(a) y = Conv(b, v) }"
    w, v, x = normal(5, 2, 1, 1), normal(1, 5, 1, 1), normal(1, 2, 3, 4)
    _, found = jaxonnx.load(parse(text, w=w, v=v)).gradients(jnp.sum, x, wrt=["a", "b"])
    of_b = np.broadcast_to(v, (1, 5, 3, 4))
    assert_close(found, {"a": of_b * (np.einsum("oi,nihw->nohw", w[..., 0, 0], x) > 0), "b": of_b})


def test_a_tensor_whose_shape_depends_on_values():
    text = "net (float[4] x) => (y) { keep = Greater(x, zero) a = Compress(x, keep) y = Mul(a, a) }"
    model = jaxonnx.load(parse(text, zero=np.float32(0)))
    _, found = model.gradients(jnp.sum, np.float32([1, -1, 3, 0]), wrt=["a", "x"])
    assert_close(found, {"a": np.float32([2, 6]), "x": np.float32([2, 0, 6, 0])})


@pytest.mark.parametrize(
    ("loss", "name", "message"),
    [(total, "swaped", "swapped"), (total, "best", "only a float"), (lambda y: y[0], "a", "one float")],
)
def test_mistakes_are_named(loss, name, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        jaxonnx.load(parse(NET, w=W)).gradients(loss, X, wrt=[name])


def test_a_nodes_name_shows_in_the_jaxpr_and_the_compiled_program():
    model = jaxonnx.load(parse(NET, w=W))
    assert "product" in jax.make_jaxpr(model)(X).pretty_print(name_stack=True)
    assert "/product/dot_general" in jax.jit(model).lower(X).compile().as_text()


def test_a_nodes_name_shows_in_the_traceback_of_a_nan():
    model = jaxonnx.load(parse("net (float[1] x) => (y) { a = Neg(x) [culprit] b = Log(a) y = Neg(b) }"))
    with jax.debug_nans(True), pytest.raises(jaxonnx.InvalidError, match="invalid value") as caught:
        model(jnp.ones(1))
    assert "culprit" in "".join(traceback.format_exception(caught.value))
