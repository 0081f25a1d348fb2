"""Choosing weights by their modules, and replacing single nodes."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jaxonnx
from tests.copies import COPIES
from tests.support import assert_close, normal, parse, run_onnxruntime

FIXTURES = Path(__file__).parents[2] / "fixtures"
X = normal(2, 4)


def chain(*steps, producer="pytorch"):
    """A model from (node's name, operator, names of its weights), each node reading the one before."""
    nodes, weights = [], {}
    for index, (label, op_type, *names) in enumerate(steps):
        inputs = [f"h{index - 1}" if index else "x", *names]
        nodes.append(onnx.helper.make_node(op_type, inputs, [f"h{index}"], label))
        for position, name in enumerate(names):
            shape = (4, 4) if op_type in ("MatMul", "Gemm") and not position else (4,)
            weights[name] = abs(normal(*shape, seed=len(weights)))
    proto = parse(f"g (float[2,4] x) => (float[2,4] h{len(steps) - 1}) {{ }}", **weights)
    proto.graph.node.extend(nodes)
    proto.producer_name = producer
    return proto


ENCODER = chain(
    ("/layer.0/query/MatMul", "MatMul", "onnx::MatMul_7"),
    ("/layer.0/query/Add", "Add", "layer.0.query.bias"),
    ("/layer.0/Relu", "Relu"),
    ("/layer.1/query/MatMul", "MatMul", "onnx::MatMul_8"),
    ("/layer.1/query/Add", "Add", "layer.1.query.bias"),
    ("/layer.1/norm/BatchNormalization", "BatchNormalization", "11", "12", "13", "14"),
    ("/layer.1/Relu", "Relu"),
)
STATISTICS = ["weight", "bias", "running_mean", "running_var"]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo", "dynamo_unoptimized"])
def test_each_of_pytorch_s_exporters_gives_its_names_and_keeps_the_file_s(exporter):
    path = FIXTURES / f"{exporter}.onnx"
    model, plain = jaxonnx.load(path, weight_names="modules"), jaxonnx.load(path)
    layers = {
        f"{module}.{leaf}" for module in ("conv", "theta", "rows", "head") for leaf in ("weight", "bias")
    }
    assert layers - {"head.bias"} <= model.params.keys()
    assert_close(list(model.params.values()), list(plain.params.values()), 0, 0)
    assert model.to_proto() == onnx.load(path)


@pytest.mark.parametrize(
    ("proto", "expected"),
    [
        (ENCODER, [f"layer.{i}.query.{leaf}" for i in "01" for leaf in ("weight", "bias")]
         + [f"layer.1.norm.{leaf}" for leaf in STATISTICS]),
        (chain(("/body/head/head.1/Gemm", "Gemm", "onnx::Gemm_3", "onnx::Gemm_4")),
         ["body.head.1.weight", "body.head.1.bias"]),
        (chain(("MatMul_0", "MatMul", "57"), ("Add_1", "Add", "a.fc.bias")), ["a.fc.weight", "a.fc.bias"]),
        (chain(("/attn/MatMul", "MatMul", "onnx::MatMul_1"), ("/attn/Add", "Add", "attn.in_proj_bias")),
         ["attn.in_proj_weight", "attn.in_proj_bias"]),
        (chain(("/cls/out/MatMul", "MatMul", "onnx::MatMul_1"), ("/cls/Add", "Add", "cls.bias")),
         ["cls.out.weight", "cls.bias"]),
        (chain(("/fc/MatMul", "MatMul", "onnx::MatMul_1"), ("/fc/MatMul_1", "MatMul", "onnx::MatMul_2"),
               ("/fc/Mul", "Mul", "gain"), ("", "MatMul", "onnx::MatMul_3")),
         ["fc.weight", "fc.weight#2", "gain", "onnx::MatMul_3"]),
        (chain(("StatefulPartitionedCall/net/dense_1/Tensordot/MatMul", "MatMul", "const_fold_opt__9"),
               ("Add__12", "Add", "net/dense_1/BiasAdd/ReadVariableOp:0"),
               ("net/bn/batchnorm/mul_1", "Mul", "net/bn/batchnorm/mul:0"), producer="tf2onnx"),
         ["net.dense_1.weight", "net.dense_1.bias", "net.bn.weight"]),
        (chain(("p2o.MatMul.0", "MatMul", "linear_7.w_0"), ("p2o.Add.0", "Add", "linear_7.b_0"),
               ("p2o.BN.0", "BatchNormalization", "bn_2.w_0", "bn_2.b_0", "bn_2.w_1", "bn_2.w_2"),
               producer=""),
         ["linear_7.weight", "linear_7.bias", *(f"bn_2.{leaf}" for leaf in STATISTICS)]),
    ],
    ids=["scopes", "Sequential", "no scopes", "attention", "a parent's", "leftovers", "tf2onnx", "Paddle"],
)  # fmt: skip
def test_weights_are_named_by_their_modules(proto, expected):
    model = jaxonnx.load(proto, weight_names="modules")
    assert [*model.params, *model.buffers] == expected
    assert model.to_proto() == proto


def test_the_default_exporter_s_scopes_name_a_layer_without_a_bias():
    proto = chain(("node_linear", "MatMul", "val_3"))
    proto.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'a', 'a.up', 'linear']"
    )
    assert list(jaxonnx.load(proto, weight_names="modules").params) == ["a.up.weight"]


def test_codes_and_their_ranges_follow_their_weight():
    text = """g (float[2,4] x) => (float[2,4] y) { w = DequantizeLinear(val_1_quantized, val_1_scale)
        ["/fc/MatMul"] y = MatMul(x, w) }"""
    proto = parse(text, val_1_quantized=np.ones((4, 4), np.int8), val_1_scale=np.float32(2))
    assert list(jaxonnx.load(proto, weight_names="modules").buffers) == [
        "fc.weight_quantized",
        "fc.weight_scale",
    ]
    model = jaxonnx.load(proto, weight_names="modules", dequantize=True, trainable=["fc.*"])
    assert (list(model.params), list(model.buffers)) == (["fc.weight"], ["fc.weight_scale"])
    assert model.cut().params.keys() == {"fc.weight"}
    assert model.to_proto() == proto


def test_a_merged_parameter_that_trains_apart_is_saved_under_the_file_s_name():
    proto = chain(("/a/Add", "Add", "onnx::Add_1"), ("/b/Add", "Add", "onnx::Add_2"))
    del proto.graph.initializer[1]
    proto.graph.node.insert(0, onnx.helper.make_node("Identity", ["onnx::Add_1"], ["onnx::Add_2"]))
    model = jaxonnx.load(proto, weight_names="modules")
    saved = model.replace(params={"a.bias": X[0], "b.bias": X[1]}).to_proto()
    assert_close(jaxonnx.load(saved).params, {"onnx::Add_1": X[0], "onnx::Add_2": X[1]})


@pytest.mark.parametrize("copied", COPIES)
def test_the_names_hold_wherever_the_model_goes(copied):
    model = jaxonnx.load(ENCODER, weight_names="modules", frozen=["*"], trainable=["layer.1.[qn]*[tsn]"])
    assert model.params.keys() == {
        f"layer.1.{m}.{leaf}" for m in ("query", "norm") for leaf in STATISTICS[:2]
    }
    assert model.nodes[3].inputs == ("h2", "layer.1.query.weight")
    gradients = jax.jit(jax.grad(lambda p: model.apply(p, X).sum()))(model.params)
    _, buffers = model.apply_training(model.params, model.buffers, X)
    tuned = model.replace(params=gradients, buffers=buffers)
    assert not np.allclose(buffers["layer.1.norm.running_mean"], model.buffers["layer.1.norm.running_mean"])
    (expected,) = run_onnxruntime(tuned.to_proto(), {"x": X})
    part = tuned.cut(["h4"])
    assert part.params.keys() == {"layer.1.query.weight", "layer.1.query.bias"}
    assert {t.name for t in part.to_proto().graph.initializer} >= {"onnx::MatMul_7", "onnx::MatMul_8"}
    assert_close(tuned.cut(inputs=["h4"])(part(X)), expected, 1e-4)
    copy = copied(tuned)
    assert copy.params.keys() == tuned.params.keys()
    assert_close(copy(X), expected, 1e-4)


@pytest.mark.parametrize("weight_names", ["file", "modules"])
@pytest.mark.parametrize("pattern", ["layer.1.q*", "*1.query.weight", "onnx::MatMul_8", "layer/1/query/*"])
def test_a_pattern_matches_a_weight_by_either_of_its_names(pattern, weight_names):
    matrix = "onnx::MatMul_8" if weight_names == "file" else "layer.1.query.weight"
    thawed = jaxonnx.load(ENCODER, weight_names=weight_names, frozen=["*"], trainable=[pattern])
    assert thawed.params.keys() - {"layer.1.query.bias"} == {matrix}
    assert matrix in jaxonnx.load(ENCODER, weight_names=weight_names, frozen=[pattern]).buffers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["layer.1.quer.weight"]}, "matches nothing.*Did you mean 'layer.1.query.weight'"),
        ({"frozen": None}, "frozen=None, expected a name, or a list of names"),
        ({"stop_gradient": [3]}, "expected a name, or a list of names"),
        ({"operators": [abs]}, "expected a dict of functions"),
        ({"checkpoint_format": 3}, "checkpoint_format"),
        ({"weight_names": "module"}, "weight_names.*'modules'"),
        ({"dequantize": "no"}, "True or False"),
    ],
)
def test_a_wrong_option_names_the_right_one(options, message):
    with pytest.raises(jaxonnx.InvalidError, match=message):
        jaxonnx.load(ENCODER, **options)


SIGNS = parse("""g (float[2,4] x) => (float[2,4] a, float[2,4] b, float[2,4] c, float[2,4] d) {
    ["/layer[0]/Neg"] a = Neg(x) ["/layer.1/Neg"] b = Neg(x) ["/head/Neg"] c = Neg(x) d = Neg(x) }""")


@pytest.mark.parametrize(
    ("operators", "expected"),
    [
        ({"node:/layer[0]/Neg": jnp.abs}, [abs(X), -X, -X, -X]),
        ({"node:d": jnp.abs}, [-X, -X, -X, abs(X)]),
        ({"Neg": jnp.sin, "node:/*": jnp.cos, "node:/layer*": jnp.exp, "node:/layer.1/Neg": jnp.abs},
         [np.exp(X), abs(X), np.cos(X), np.sin(X)]),
    ],
)  # fmt: skip
def test_the_most_specific_key_replaces_a_node(operators, expected):
    model = jaxonnx.load(SIGNS, operators=operators)
    assert_close(model(X), expected)
    assert model.to_proto() == SIGNS


def doubled(x):
    return 2 * x


def test_a_replaced_node_stays_so_in_parts_and_pickles():
    model = jaxonnx.load(SIGNS, operators={"node:/head/Neg": doubled})
    assert_close(pickle.loads(pickle.dumps(model.cut(["c", "d"])))(X), [2 * X, -X])


def test_a_key_that_matches_no_node_warns():
    with pytest.warns(jaxonnx.ModelWarning, match=r"matches no node.*nearest node is 'node:/head/Neg'"):
        jaxonnx.load(SIGNS, operators={"node:/heads/Neg": jnp.abs})
