"""Passes give graphs of registered operators, and those for speed change no result."""

import re

import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.graph import printed
from jaxonnx._convert.passes import Mode, pipeline, rewritten
from jaxonnx._convert.run import file_graph
from tests.support import assert_close, called_at_free_sizes, normal, parse

SPEED = list(pipeline.PIPELINE["speed"])
STORED = {"w": normal(3, 3, 3, 3) / 4, "v": normal(3, 1, 1), "basis": normal(3, 1, 1, 1) / 2}
STORED |= {"zero": np.float32(0), "one": [1], "two": [2], "four": np.int64(4), "half": np.float32(0.5)}


def lines_of(model, mode=Mode()):  # noqa: B008
    return printed(rewritten(*file_graph(model._program, model.input_names, model.output_names, mode)))


def test_the_printed_graph_shows_the_channels_last():
    text = "g (float[1,3,4,4] x) => (float[] y) { c = Conv<group=1>(x, w) y = Add(c, v) }"
    assert lines_of(jaxonnx.load(parse(text, **STORED))) == [
        "x[with channels last] = jaxonnx::ToChannelsLast(x)",
        "c[with channels last] = jaxonnx::ConvChannelsLast<group=1>(x[with channels last], w)",
        "y[with channels last] = jaxonnx::AddChannelsLast<moved=(True, False)>(c[with channels last], v)",
        "y = jaxonnx::ToChannelsFirst(y[with channels last])",
    ]


def test_the_printed_graph_shows_subgraphs_and_keeps_names_as_text():
    text = """g (float x) => (float y) { y = Loop(four, "", x) <body = b (int64 i, bool c, float a)
        => (bool c, float n) { n = Neg(a) }> }"""
    proto = parse(text, **STORED)
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "\x1b[2J"
    assert lines_of(jaxonnx.load(proto)) == [
        "\\x1b[2J = Loop(four, , x)",
        "  body(i, c, a) -> c, n:",
        "    n = Neg(a)",
    ]


def test_a_quantised_graph_gets_float_nodes_only_if_it_may_be_differentiated():
    text = "g (float[2] x) => (float[2] y) { q = QuantizeLinear(x, half) y = DequantizeLinear(q, half) }"
    model = jaxonnx.load(parse(text, **STORED))
    assert lines_of(model, Mode(may_be_differentiated=False)) == [
        "q = QuantizeLinear(x, half)",
        "y = DequantizeLinear(q, half)",
    ]
    assert lines_of(model) == [
        "q[before rounding] = jaxonnx::QuantizeLinearOnFloats(x, half)",
        "q = QuantizeLinear(x, half)",
        "q[as floats] = jaxonnx::StraightThrough<saturates=True>(q, q[before rounding])",
        "y = DequantizeLinear(q[as floats], half)",
    ]


def test_no_file_can_call_an_internal_operator():
    proto = parse("g (float[2] x) => (float[2] y) { y = jaxonnx.LogSigmoid(x) }")
    proto.opset_import.add(domain="jaxonnx", version=1)
    with pytest.raises(jaxonnx.UnsupportedError, match="jaxonnx::LogSigmoid"):
        jaxonnx.load(proto)


# Each makes the image `y` from the images `a` and `b`. Names that end in "_" are its own.
STEPS = [
    "y = Conv<pads=[1,1,1,1]>(a, w)",
    "y = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(a)",
    "c_ = Concat<axis=1>(a, b) l_, r_ = Split<axis=1, num_outputs=2>(c_) y = Max(l_, r_)",
    "m_ = GlobalAveragePool(a) s_ = Sigmoid(m_) y = Mul(b, s_)",
    "t_ = Mul(a, v) y = Relu(t_)",
    "s_ = Sigmoid(a) y = Mul(s_, a)",
    "u_ = Unsqueeze(a, one) e_ = Mul(basis, v) p_ = Mul(u_, e_) y = ReduceSum<keepdims=0>(p_, two)",
    "p_ = Mul(a, v) s_ = ReduceSum(p_, one) y = Add(b, s_)",
    "s_ = Shape(a) p_ = Mul(s_, two) t_ = ReduceSum(p_) f_ = Cast<to=1>(t_) y = Div(b, f_)",
    "r0_ = Add(a, b) "
    + " ".join(f"t{i}_ = Tanh(r{i}_) r{i + 1}_ = Add(r{i}_, t{i}_)" for i in range(4))
    + " y = Mul(r4_, half)",
]
MASKED = """m_ = Greater(a, zero) i_ = NonZero(m_) t_ = Transpose(i_) p_ = GatherND(a, t_) q_ = Sqrt(p_)
    y = ScatterND(a, t_, q_)"""


def random_model(seed, steps):
    rng, lines = np.random.default_rng(seed), []
    chosen = [STEPS[0], *(steps[i] for i in rng.permutation(len(steps)))]
    for index, step in enumerate(chosen):
        names = {"a": f"x{index}", "b": f"x{rng.integers(index + 1)}", "y": f"x{index + 1}"}
        lines.append(re.sub(r"\b[aby]\b|\w+_\b", lambda m: names.get(m[0], f"{m[0]}{index}"), step))  # noqa: B023
    return parse(f"g (float[N,3,H,4] x0) => (float[] x{len(chosen)}) {{ {' '.join(lines)} }}", **STORED)


@pytest.mark.sweep_except("-0")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("left_out", SPEED, ids=lambda rewrite: rewrite.__name__)
def test_a_speed_pass_changes_no_result(left_out, seed, monkeypatch):
    has_masks = left_out.__name__ in (
        "dense_masks",
        "host_nodes_late",
    )  # without the first, they need the host
    proto, x = random_model(seed, [*STEPS, MASKED] if has_masks else STEPS), normal(3, 3, 5, 4, seed=seed)
    x[1, 0, 0, 0] = np.nan

    def results():
        model = jaxonnx.load(proto)
        # Through a new function, as `jit` takes two loads of one file for the same.
        free = (
            [] if has_masks else called_at_free_sizes(lambda x: model(x), ["n, 3, h, 4"], [(x,)], ["h >= 2"])
        )
        return lines_of(model), [model(x), *free]

    lines, with_it = results()
    monkeypatch.setitem(pipeline.PIPELINE, "speed", [rewrite for rewrite in SPEED if rewrite is not left_out])
    other_lines, without_it = results()
    assert lines != other_lines or left_out.__name__ == "host_nodes_late"
    assert np.isfinite(with_it[0][0]).all()
    assert_close(with_it, without_it)
