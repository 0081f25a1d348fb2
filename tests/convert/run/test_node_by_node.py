"""A compiled model gives what running its nodes one by one does, but where an exporter's spelling is NaN."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, parse, run_onnxruntime

pytestmark = pytest.mark.tuned

LITERALS = {"zero": 0, "one": 1, "two": 2, "tiny": 1e-10, "lowest": -3.4e38, "d": 41, "pi": np.pi}
STORED = {name: np.float32(value) for name, value in LITERALS.items()} | {"ax": [0], "first": np.int64(0)}


def graph(nodes, **stored):
    return parse(f"g (float[N] a, float[N] b) => (float[] y) {{ {nodes} }}", **STORED, **stored)


@pytest.mark.sweep_except(12)
@pytest.mark.parametrize("size", [2, 4096])
@pytest.mark.parametrize(
    ("nodes", "a", "b"),
    [
        ("s = Sub(one, a) t = Add(s, tiny) y = Log(t)", 1, 0),
        ("s = Sub(a, ones) t = Sum(s, tinies) y = Log(t)", 1, 0),
        ("s = Mul(a, lowest) y = Mul(s, two)", 0, 0),
        ("s = Mul(a, lowest) t = Mul(s, one) y = Mul(t, two)", 0, 0),
        ("s = Div(a, d) y = Floor(s)", 41, 0),
        ("m = ReduceMax(b) s = Div(a, m) y = Floor(s)", 41, 41),
        ("m = Sqrt(b) s = Div(a, m) y = Floor(s)", 41, 41**2),
        ("s = Div(a, b) y = Div(s, b)", 0, 1e-25),
        ("s = Reciprocal(b) t = Div(a, s) y = Div(t, b)", 0, 1e25),
        ("s = Exp(a) y = Log(s)", 100, 0),
        ("s = Exp(a) t = Exp(b) y = Mul(s, t)", 100, -200),
        ("s = Exp(a) t = Exp(b) y = Div(s, t)", 100, 100),
        ("s = Mul(a, a) y = Sqrt(s)", 1e30, 0),
        ("s = Pow(a, b) y = Log(s)", 1e-30, 3),
        ("s = Greater(b, zero) t = Cast<to=1>(s) y = Mul(a, t)", np.nan, -1),
        ("s = Add(a, zero) y = Reciprocal(s)", -0.0, 0),
        ("s = Relu(a) y = ReduceMean(s)", np.nan, 0),
        ("s = Max(a, b) y = ReduceSum(s)", np.nan, 0),
        ("s = Min(b, a) y = ReduceSum(s)", np.nan, 0),
    ],
)
def test_xla_does_not_simplify_across_nodes(nodes, a, b, size):
    vectors = {"ones": np.ones(size, np.float32), "tinies": np.full(size, 1e-10, np.float32)}
    proto, feeds = (
        graph(nodes, **vectors),
        {"a": np.full(size, a, np.float32), "b": np.full(size, b, np.float32)},
    )
    model, (expected,) = jaxonnx.load(proto), run_onnxruntime(proto, feeds)
    under_jit = jax.jit(lambda *inputs: model(*inputs))  # the weights are constants here
    assert_close([model(*feeds.values()), under_jit(*feeds.values())], [expected] * 2, 1e-6, 0)


def test_operators_are_not_simplified_across_calls():
    @jax.jit
    def function(x):
        floors = jax.vmap(lambda item: ops.floor(ops.div(ops.mul(item, 41.0), 41.0)))(x)
        return ops.log(ops.add(ops.sub(1.0, x), 1e-10))[0], floors, ops.reduce_mean(x)[0]

    assert_close(function(np.ones(41, np.float32)), [np.log(np.float32(1e-10)), np.ones(41), 1.0], 1e-7, 0)
    assert function(np.ones(41, np.float32))[2] == 1


def test_division_is_linear_in_its_numerator():
    x = np.ones(2, np.float32)
    assert jax.linear_transpose(lambda x: ops.div(x, 4.0), x)(x)[0].tolist() == [0.25, 0.25]


ATAN2 = """q = Div(a, b) t = Atan(q) up = Greater(a, zero) more = Add(t, pi) less = Sub(t, pi)
    turned = Where(up, more, less) left = Less(b, zero) angle = Where(left, turned, t)"""
LOG_2 = np.log(2)


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize(
    ("nodes", "inputs", "value", "gradients"),
    [
        *(
            (
                ATAN2 + end,
                ([0, 2, 1, 3e-30, -3e30], [0, 0, -1, 3e-30, -3e30]),
                np.pi * np.array([0, 0.5, 0.75, 0.25, -0.75]),
                ([0, 0, -0.5, 1 / 6e-30, -1 / 6e30], [0, -0.5, -0.5, -1 / 6e-30, 1 / 6e30]),
            )
            for end in (" y = Identity(angle)", " bad = IsNaN(angle) y = Where(bad, zero, angle)")
        ),
        ("s = Sigmoid(a) y = Log(s)", ([-200, 0], [0, 0]), [-200, -LOG_2], ([1, 0.5], [0, 0])),
        (
            """p = Sigmoid(a) l = Log(p) q = Sub(one, p) m = Log(q) rest = Sub(one, b)
            u = Mul(b, l) v = Mul(rest, m) y = Add(u, v)""",
            ([200, 200, -200], [1, 0, 0]),
            [0, -200, 0],
            ([0, -1, 0], [200, 200, -200]),
        ),
        (
            "s = Exp(a) t = Exp(b) u = Add(s, t) y = Log(u)",
            ([500, -500], [500, 0]),
            [500 + LOG_2, 0],
            ([0.5, 0], [0.5, 1]),
        ),
        (
            "s = Pow(two, a) t = Pow(two, b) u = Add(s, t) y = Log(u)",
            ([500], [0]),
            [500 * LOG_2],
            ([LOG_2], [0]),
        ),
        (
            "m = ReduceMax(a) s = Sub(a, m) e = Exp(s) c = CumSum(e, first) l = Log(c) y = Add(l, m)",
            ([-300, 0], [0, 0]),
            [-300, 0],
            ([1, 1], [0, 0]),
        ),
        (
            "v = Mul(a, pi) at = Equal(a, zero) s = Sin(v) q = Div(s, v) y = Where(at, one, q)",
            ([0, 0.5], [0, 0]),
            [1, 2 / np.pi],
            ([0, -4 / np.pi], [0, 0]),
        ),
        (
            """bad = IsNaN(b) at = Equal(a, zero) l = Log(b) p = Mul(a, l) w = Where(bad, b, p)
            y = Where(at, zero, w)""",
            ([0, 3], [0, 2]),
            [0, 3 * LOG_2],
            ([0, LOG_2], [0, 1.5]),
        ),
    ],
    ids=[
        "atan2",
        "atan2 by dynamo",
        "logsigmoid",
        "cross entropy",
        "logaddexp",
        "logaddexp2",
        "logcumsumexp",
        "sinc",
        "xlogy",
    ],
)
def test_pytorchs_spellings_are_finite_where_their_source_is(nodes, inputs, value, gradients):
    model, inputs = jaxonnx.load(graph(nodes)), np.float32(inputs)
    assert_close(model(*inputs), np.float32(value), 1e-5, 1e-6)
    assert_close(jax.grad(lambda x: model(*x).sum())(inputs), np.float32(gradients), 1e-4, 1e-6)


def test_atan2_agrees_with_its_steps_wherever_they_are_finite():
    values = np.float32([0, -0.0, 1, -2, np.inf, -np.inf, np.nan])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    proto = graph(ATAN2 + " y = Identity(angle)")
    ours, (theirs,) = jaxonnx.load(proto)(a, b), run_onnxruntime(proto, {"a": a, "b": b})
    assert_close(np.isnan(ours), np.isnan(a) | np.isnan(b))
    assert_close(ours[np.isfinite(theirs)], theirs[np.isfinite(theirs)])


def test_an_arc_tangent_of_a_quotient_alone_is_left_as_it_is():
    assert np.isnan(jaxonnx.load(graph("q = Div(a, b) y = Atan(q)"))([0], [0]))


@pytest.mark.parametrize(("factor", "multiplies"), [("one", False), ("two", True)])
def test_a_factor_of_one_costs_nothing(factor, multiplies):
    model, x = jaxonnx.load(graph(f"s = Mul(a, {factor}) y = Add(s, b)")), np.ones(3, np.float32)
    assert (" multiply(" in jax.jit(model).lower(x, x).compile().as_text()) == multiplies
