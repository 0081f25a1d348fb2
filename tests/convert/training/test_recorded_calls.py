"""Where a file records its source's call, the gradient is that call's, here worked out by hand."""

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import parse

STORED = {"zero": np.float32(0), "six": np.float32(6), "axes": [0], "ids": [3, 1, 3, 0]}


def gradient(nodes, calls, x, **options):
    """`calls` has, for each node, the function and the arguments that PyTorch's exporter would record."""
    proto = parse(f"g (float[] x) => (float[] y) {{ {nodes} }}", **STORED)
    for node, (function, arguments) in zip(proto.graph.node, calls):
        call = f"%{node.output[0]} : [num_users=1] = call_function[target=torch.ops.aten.{function}]"
        node.metadata_props.add(
            key="pkg.torch.onnx.fx_node", value=f"{call}(args = ({arguments}), kwargs = {{}})"
        )
    model = jaxonnx.load(proto, **options)
    return jax.grad(lambda x: model(x).sum())(np.float32(x)).ravel().tolist()


@pytest.mark.parametrize(
    ("nodes", "call", "x", "expected"),
    [
        ("y = Clip(x, zero, six)", ("relu6.default", "%x,"), [0, 1, 6], [0, 1, 0]),
        ("y = Clip(x, zero, six)", ("hardtanh.default", "%x, 0.0, 6.0"), [0, 1, 6], [0, 1, 0]),
        ("y = Clip(x, zero, six)", ("clamp.default", "%x, 0, 6"), [0, 6, 7], [1, 1, 0]),
        ("y = Max(x, zero)", ("clamp.Tensor", "%x, %scalar_tensor"), [-1, 0], [0, 1]),
        ("y = Min(x, six)", ("clamp_max.default", "%x, 6"), [6, 7], [1, 0]),
        ("y = Max(x, zero)", ("maximum.default", "%x, %other"), [-1, 0], [0, 0.5]),
        ("y = ReduceMax(x, axes)", ("max.dim", "%x, 0, True"), [1, 3, 3], [0, 1, 0]),
        ("y = ReduceMin<keepdims=0>(x, axes)", ("min.dim", "%x, -1"), [1, 1, 3], [1, 0, 0]),
        ("y = ReduceMax(x, axes)", ("amax.default", "%x, [0]"), [1, 3, 3], [0, 0.5, 0.5]),
        ("y = Gather(x, ids)", ("embedding.default", "%x, %ids, 1"), [[0]] * 4, [1, 0, 0, 2]),
        ("y = Gather(x, ids)", ("embedding.default", "%x, %ids, -1, True"), [[0]] * 4, [1, 1, 0, 1]),
        ("y = Identity(x)", ("detach.default", "%x,"), [3], [0]),
        ("y = Mul(x, x)", ("mul.Tensor", "%x, %detach"), [3], [3]),
        ("y = Sub(x, x)", ("sub.Tensor", "%detach_2, %x"), [3], [-1]),
        ("y = Concat<axis=0>(x, x, x)", ("cat.default", "[%detach, %x, %detach_1], 0"), [3], [1]),
        ("y = Sub(six, x)", ("rsub.Scalar", "%detach, 6"), [3], [0]),
    ],
)
def test_one_call(nodes, call, x, expected):
    assert gradient(nodes, [call], x) == expected


def test_a_detach_that_a_call_of_several_nodes_reads():
    nodes = "s = Sigmoid(x) silu = Mul(x, s) y = Add(silu, x)"
    proto = parse(f"g (float[1] x) => (float[1] y) {{ {nodes} }}")
    for node in proto.graph.node[:2]:
        call = "%silu : [num_users=1] = call_function[target=torch.ops.aten.silu.default]"
        call += "(args = (%detach,), kwargs = {})"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    model = jaxonnx.load(proto)
    assert jax.grad(lambda x: model(x).sum())(np.float32([2])).tolist() == [1]


@pytest.mark.parametrize(("pattern", "expected"), [("square", 9), ("/inner/*", 9), ("x", 0), ("y", 0)])
def test_stop_gradient_names_a_tensor_or_a_node(pattern, expected):
    nodes = '["/inner/Mul"] square = Mul(x, x) y = Mul(square, x)'
    assert gradient(nodes, [], [3], stop_gradient=[pattern]) == [expected]


def test_a_stop_gradient_that_matches_nothing_is_an_error():
    with pytest.raises(jaxonnx.InvalidError, match="stop_gradient: 'z' matches nothing"):
        gradient("y = Neg(x)", [], [3], stop_gradient="z")
