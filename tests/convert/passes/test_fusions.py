"""A decomposed layer becomes one node, with the values and derivatives of its steps."""

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.graph import printed
from jaxonnx._convert.passes import Mode, pipeline, rewritten
from jaxonnx._convert.run import file_graph
from tests.support import assert_close, normal, parse, run_onnxruntime

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "tiny": 1e-3, "root": 2**0.5}
NUMBERS |= {
    "inverse_root": 0.5**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "deep_half": [[[[0.5]]]],
}
STORED = {name: np.float32(x) for name, x in NUMBERS.items()} | {"last": [-1], "middle": [1]}
ERF = "d = Div(x, root) e = Erf(d) f = Add(e, one) "
TANH = """a = Mul(c, cubic) b = Add(x, a) d = Mul(slope, b) e = Tanh(d) f = Add(one, e) h = Mul(x, half)
    y = Mul(h, f)"""
NORM = """m = ReduceMean(x, {}) c = Sub(x, m) q = {} v = ReduceMean(q, {}) w = Add(v, tiny) s = Sqrt(w)
    y = Div(c, s)"""
MASKED = "s = Softmax<axis={}>(x) n = IsNaN(s) y = Where(n, zero, s)"
FUSED = [
    (ERF + "p = Mul(x, f) y = Mul(p, half)", "Gelu"),
    (ERF + "p = Mul(half, f) y = Mul(x, p)", "Gelu"),
    ("d = Mul(x, inverse_root) e = Erf(d) f = Add(one, e) h = Mul(x, half) y = Mul(h, f)", "Gelu"),
    ("c = Pow(x, three) " + TANH, "Gelu"),
    ("q = Mul(x, x) c = Mul(q, x) " + TANH, "Gelu"),
    ("s = Sigmoid(x) y = Mul(x, s)", "Swish"),
    (NORM.format("last", "Pow(c, two)", "last"), "Standardize"),
    (NORM.format("middle", "Mul(c, c)", "middle"), "Standardize"),
    (MASKED.format(-1), "SoftmaxWithoutNaN"),
]
LEFT = [
    ERF + "p = Mul(x, f) y = Mul(p, deep_half)",
    ERF + "p = Mul(d, f) y = Mul(p, half)",
    NORM.format("last", "Pow(c, two)", "middle"),
    NORM.format("last", "Pow(x, two)", "last"),
    MASKED.format(1),
]


def model_of(steps):
    return parse(f"g (float[2,3,4] x) => (float[] y) {{ {steps} }}", **STORED)


def lines_of(model):
    return printed(rewritten(*file_graph(model._program, ("x",), ("y",), Mode())))


@pytest.mark.parametrize(("steps", "op_type"), FUSED)
def test_a_layer_becomes_one_node(steps, op_type, monkeypatch):
    proto, x = model_of(steps), normal(2, 3, 4) * 2
    if "Softmax" in steps:
        x[0, 0] = x[1, 1, 2] = -np.inf

    def with_derivatives(model):
        gradient = jax.grad(lambda x: (model(x) ** 2 * normal(2, 3, 4, seed=1)).sum())
        return jax.jit(lambda x: [model(x), jax.jacfwd(model)(x), gradient(x), jax.jacrev(gradient)(x)])(x)

    model = jaxonnx.load(proto)
    (line,), fused = lines_of(model), with_derivatives(model)
    assert op_type in line and all(np.isfinite(y).all() for y in fused)
    assert_close(fused[:1], run_onnxruntime(proto, {"x": x}))
    monkeypatch.setitem(pipeline.PIPELINE, "speed", [])
    assert_close(fused, with_derivatives(jaxonnx.load(proto)), 1e-4, 1e-4)


@pytest.mark.parametrize("steps", LEFT)
def test_other_steps_stay_as_they_are(steps):
    proto, x = model_of(steps), normal(2, 3, 4)
    model = jaxonnx.load(proto)
    assert len(lines_of(model)) == len(proto.graph.node)
    assert_close([model(x)], run_onnxruntime(proto, {"x": x}))
