import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import parse

STORED = {"mask": np.float32([0, -np.inf]), "zero": np.float32(0), "three": np.int64(3), "one": np.float32(1)}


def find(nodes, x, loss=None):
    model = jaxonnx.load(parse(f"net (float[2] x) => (y) {{ {nodes} }}", **STORED))
    found = model.find_nan(np.float32(x), loss=loss)
    return found and (found.node, found.tensor, found.phase)


MASKED = "a = Add(x, mask) b = Softmax(a)"
GUARDED = "ok = Greater(x, zero) [root] a = Sqrt(x) y = Where(ok, a, zero)"


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("a = Neg(x) [log] b = Log(a) y = Tanh(b)", [-1, 1], ("log", "b")),
        ("a = Exp(x) y = Div(a, a)", [1, 100], ("a", "a")),  # the overflow, and not the NaN that follows
        ("a = Relu(x) y = Neg(a)", [1, np.nan], ("a", "a")),
        (MASKED + " c = Sub(b, one) d = Sqrt(c) y = Neg(d)", [1, 2], ("d", "d")),
        ("s = Sqrt(x) a = Add(mask, s) y = Softmax(a)", [-1, 2], ("s", "s")),
        ("a = Add(x, mask) y = Sub(a, a)", [1, 2], ("y", "y")),
        ("a = Sqrt(x) b = ArgMax(a) y = Cast<to = 1>(b)", [-1, 2], ("a", "a")),
        (MASKED + " y = Neg(b)", [1, 2], None),
        ("y = Add(x, mask)", [1, 2], None),
        ("a = Log(x) y = Softmax(a)", [1, 0], None),  # a mask that is computed
        ("y = Softmax(x)", [1, -np.inf], None),
        (GUARDED, [-1, 1], None),
    ],
)
def test_forward(nodes, x, expected):
    assert find(nodes, x) == (expected and (*expected, "forward"))


def test_backward():
    assert find("a = Mul(x, x) [root] b = Acos(a) y = Neg(b)", [1, 0], jnp.sum) == ("root", "a", "backward")
    assert find("a = Mul(x, x) y = Neg(a)", [1, 0], jnp.sum) is None
    assert find(MASKED + " y = Neg(b)", [1, 2], jnp.sum) is None
    assert find("y = Neg(x)", [0, -1], lambda y: jnp.sqrt(y).sum()) == (None, "y", "backward")
    assert find("y = Neg(x)", [1, 1], lambda y: jnp.sqrt(y).sum()) == (None, "loss", "forward")


LOOP = """last = Loop(three, "", x) <body = step (int64 i, bool go, float[2] s) => (bool on, float[2] next) {
    on = Identity(go) less = Sub(s, one) [inner] r = %s(less) kept = Mul(r, zero) next = Add(less, kept) }>
    y = Neg(last)"""
BRANCH = """top = ReduceMax<keepdims = 0>(x) high = Greater(top, one)
    y = If(high) <then_branch = a () => (u) { [taken] u = Acos(x) },
                  else_branch = b () => (v) { [other] v = Asin(x) }>"""


def test_inside_control_flow():
    model = jaxonnx.load(parse(f"net (float[2] x) => (y) {{ {LOOP % 'Log'} }}", **STORED))
    found = model.find_nan(np.float32([2.5, 9]))
    assert str(found) == "node 'inner' (Log) gives 1 NaN value in 'r', at iteration 2"
    assert find(LOOP % "Log", [5, 9]) is None
    assert find(BRANCH, [2, 0]) == ("taken", "u", "forward")
    assert find(BRANCH, [-2, 0]) == ("other", "v", "forward")
    assert find(BRANCH, [1, 0], jnp.sum) == ("other", "x", "backward")
    assert find(LOOP % "Acos", [2, 2], jnp.sum) == ("inner", "less", "backward")


def test_a_weight_that_is_not_finite_is_named():
    model = jaxonnx.load(
        parse("net (float[2] x) => (y) { a = Neg(x) y = Mul(a, w) }", w=np.float32([1, np.inf]))
    )
    assert "'w' is not finite" in str(model.find_nan(np.ones(2)))
    with pytest.raises(jaxonnx.InvalidError, match="outside jit"):
        jax.jit(model.find_nan)(jnp.ones(2))
