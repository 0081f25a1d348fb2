import jax
import numpy as np

import jaxonnx
from tests.inspect.networks import residual_network
from tests.support import count_compilations, parse


def test_a_row_for_each_module_and_nothing_is_compiled():
    model = jaxonnx.load(residual_network(2), frozen=["blocks.0.up.*"])
    with count_compilations() as compiled:
        summary = model.summary(np.zeros((5, 4), np.float32))
    assert not compiled
    assert [" ".join(line.split()) for line in str(summary).splitlines()] == [
        "module operators output parameters trains buffers",
        "blocks.0 Tanh, Reshape, Add float32[5,4] 16 yes 16",
        "blocks.0.up MatMul float32[5,4] no 16",
        "blocks.0.down MatMul float32[5,4] 16 yes",
        "blocks.1 Tanh, Reshape, Add float32[5,4] 32 yes",
        "blocks.1.up MatMul float32[5,4] 16 yes",
        "blocks.1.down MatMul float32[5,4] 16 yes",
        "/Reshape Reshape float32[5,4]",
        "head MatMul float32[5,2] 8 yes",
        "total 56 yes 16",
    ]
    assert [row.module for row in summary.to_depth(1).rows] == ["blocks.0", "blocks.1", "/Reshape", "head"]
    assert model.summary(jax.ShapeDtypeStruct((10**6, 4), np.float32)).rows[-1].output == "float32[1000000,2]"
    assert model.summary().rows[-1].output == "?"


def test_shapes_that_depend_on_values_are_left_open():
    model = jaxonnx.load(parse("net (float[3] x) => (y) { a = Neg(x) b = NonZero(a) y = Neg(b) }"))
    for summary in (model.summary(), model.summary(np.float32([1, 0, 1]))):
        assert [(row.module, row.output) for row in summary.rows] == [
            ("a", "float32[3]"),
            ("b", "?"),
            ("y", "?"),
        ]


def test_names_stay_text():
    proto = parse("net (float[3] x) => (y) { y = Neg(x) }")
    proto.graph.node[0].name = "<img src=a onerror='b'>\x1b[2J\n"
    summary = jaxonnx.load(proto).summary()
    assert "&lt;img" in summary._repr_html_() and "<img" not in summary._repr_html_()
    assert "\x1b" not in str(summary) and len(str(summary).splitlines()) == 3
