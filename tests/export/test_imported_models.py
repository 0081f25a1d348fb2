"""An imported model inside an exported function: its own nodes, at the new file's opset."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
import jaxonnx.equinox
from tests.export.checking import OPSETS, assert_exports, assert_same, in_onnxruntime, integers, op_types
from tests.support import assert_close, node_model, normal, parse, run_onnxruntime

DEMO = Path(__file__).parents[2] / "examples/spatial_transformer.onnx"
IMAGE = normal(2, 3, 4, 5)


def small(opset=13):
    text = """g (float[N, 3] x) => (float[N, 2] y) {
        h = MatMul(x, w)
        n = BatchNormalization(h, scale, bias, mean, variance)
        y = Relu(n)
    }"""
    statistics = {
        name: np.abs(normal(2, seed=i)) for i, name in enumerate(("scale", "bias", "mean", "variance"))
    }
    return jaxonnx.load(parse(text, opset, w=normal(3, 2), **statistics))


def test_a_backbone_between_a_transformer_and_a_new_head():
    from flax import nnx

    from jaxonnx.flax import OnnxModule, SpatialTransformer

    backbone = OnnxModule(jaxonnx.load(DEMO, frozen=["localiser.*"]))
    transformer = SpatialTransformer(lambda x: x[:, 0, 0, :3], 3, channels_last=False)
    transformer.bias[...] = normal(6) / 9
    backbone.params["classifier.9.bias"][...] += normal(10)
    network = nnx.Sequential(transformer, backbone, nnx.Linear(10, 2, rngs=nnx.Rngs(0)))
    model = assert_exports(network, ("batch", 1, 42, 42), opsets=[20, 22], tolerance=1e-4)
    assert op_types(model).count("GridSample") == 2
    assert model.buffers.keys() == {f"layers.1.buffers.{name}" for name in backbone.buffers}
    inner = {f"layers.1.params.{name}" for name in backbone.params}
    assert model.params.keys() == inner | {
        "layers.0.weight",
        "layers.0.bias",
        "layers.2.kernel",
        "layers.2.bias",
    }
    with pytest.raises(jaxonnx.UnsupportedError, match=r"no AffineGrid at opset 17\. Export with opset=20"):
        jaxonnx.export(network, ("batch", 1, 42, 42), opset=17)


def test_a_model_by_itself_keeps_its_names():
    source = small()
    model = assert_exports(source, ("batch", 3))
    assert (model.input_names, model.output_names) == (("x",), ("y",))
    assert (model.params.keys(), model.buffers.keys()) == (source.params.keys(), source.buffers.keys())
    assert op_types(model) == op_types(source)


def test_other_weights_intermediates_and_transformations():
    source = small()
    module, state = eqx.nn.make_with_state(jaxonnx.equinox.OnnxModule)(source)

    def function(x):
        doubled = jax.tree.map(lambda w: 2 * w, source.params)
        return (
            (source.apply(doubled, x), module(x, state=state)[0], source(np.ones((1, 3)))),
            (source.run({"x": x}, outputs=["h", "n"]), source.run({"n": x[:, :2]})),
            (jax.vmap(lambda row: source(row[None])[0])(x), jax.grad(lambda x: source(x).sum())(x)),
        )

    model = assert_exports(function, ("batch", 3))
    assert len(model.params) == 2 * 3  # the layer trains apart from the model that it was made from
    assert {name.rpartition(".")[2] for name in model.buffers} == {"mean", "variance"}


def test_int64_functions_and_subgraphs():
    text = """g (int64[N] ids, float[N, 2] x) => (float[N, 2] y, int64[N] best) {
        rows = Gather(table, ids)
        count = Constant<value = int64 {3}>()
        y = Loop(count, , x) <body = b (int64 i, bool go, float[N, 2] s) => (bool on, float[N, 2] t)
        <float[2] inner = {0.5, -2}> {
            on = Identity(go)
            u = local.Mixed(s, rows)
            t = Mul(u, inner)
        }>
        best = ArgMax<axis = 1, keepdims = 0>(y)
    }
    <domain: "local", opset_import: ["" : 13]>
    Mixed (a, b) => (c) { m = ReduceMean<axes = [1]>(a) c = Add(m, b) }"""
    source = jaxonnx.load(parse(text, 13, table=normal(20, 2)))
    source = source.replace(params=jax.tree.map(lambda w: w + 1, source.params))
    model = assert_exports(lambda ids, x: source(ids, x * 2), integers("n", dtype=np.int64), ("n", 2))
    assert model.params.keys() == {"table", "inner"} and model.inputs[0].dtype == np.int64


def test_a_sequence_within_a_model():
    text = """g (float[N, 2] x) => (float[N, 1] y) {
        columns = SplitToSequence<axis = 1>(x)
        last = Constant<value = int64 {1}>()
        y = SequenceAt(columns, last)
    }"""
    assert_exports(jaxonnx.load(parse(text, 17)), ("n", 2), oracle=lambda x: x[:, 1:])


def test_a_free_length_under_a_table_of_positions():
    text = """g (int64[N, T] ids) => (float[N, T, 2] y, float[N, T] misdeclared) {
        zero = Constant<value = int64[1] {0}>()
        length = Shape<start = 1>(ids)
        places = Slice(positions, zero, length)
        rows = Gather(table, ids)
        y = Add(rows, places)
        floats = Cast<to = 1>(ids)
        misdeclared = Concat<axis = 1>(floats, floats)
    }"""
    source = jaxonnx.load(parse(text, 17, table=normal(20, 2), positions=normal(9, 2)))
    tokens = integers("batch", "time")
    assert_exports(lambda ids: source.run({"ids": ids}, outputs=["y"])["y"].mean(1), tokens)
    assert_exports(
        lambda ids: source.run({"ids": ids}, outputs=["misdeclared"])["misdeclared"].mean(1), tokens
    )


SCALES, ONES = np.float32([1, 1, 0.6, 1.7]), np.ones(3, np.float32)
OLD_NODES = [
    ("Softmax", 11, [IMAGE], {"axis": 2}),
    ("LogSoftmax", 9, [IMAGE], {"axis": 3}),
    ("Hardmax", 11, [IMAGE], {}),
    ("Resize", 10, [IMAGE, SCALES], {}),
    ("Resize", 10, [IMAGE, SCALES], {"mode": "linear"}),
    ("Resize", 11, [IMAGE, SCALES[:0], SCALES[:0], np.array([2, 3, 5, 7])], {"mode": "linear"}),
    ("Upsample", 7, [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 9, [IMAGE, SCALES + np.float32([0, 0, 1, 0])], {"mode": "linear"}),
    ("Clip", 9, [IMAGE], {"max": 0.5}),
    ("Pad", 9, [IMAGE], {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0}),
    ("Slice", 9, [IMAGE], {"starts": [1], "ends": [-1], "axes": [3]}),
    ("Split", 11, [IMAGE], {"axis": 2, "outputs": 2}),
    ("Split", 11, [IMAGE], {"axis": 3, "split": [1, 4], "outputs": 2}),
    ("Split", 18, [IMAGE], {"axis": 2, "num_outputs": 2, "outputs": 2}),
    ("Unsqueeze", 11, [IMAGE], {"axes": [1]}),
    ("ReduceSum", 11, [IMAGE], {"axes": [1], "keepdims": 0}),
    ("ReduceMax", 20, [IMAGE, np.array([1])], {"noop_with_empty_axes": 0}),
    ("TopK", 9, [IMAGE], {"k": 2, "outputs": 2}),
    ("Scatter", 9, [IMAGE, np.ones((1, 3, 4, 5), int), IMAGE[:1]], {}),
    ("OneHot", 9, [np.array([-1, 2]), np.array(3), np.float32([0, 1])], {}),
    ("Dropout", 7, [IMAGE], {"ratio": 0.3}),
    ("BatchNormalization", 7, [IMAGE, ONES, ONES, ONES, ONES], {"spatial": 1}),
    ("GridSample", 16, [IMAGE, normal(2, 3, 3, 2)], {"mode": "bicubic"}),
    ("GridSample", 20, [IMAGE, normal(2, 3, 3, 2)], {"mode": "linear"}),
    ("DFT", 17, [IMAGE[..., :1]], {}),
    ("DFT", 20, [IMAGE[..., :1]], {}),
    ("AveragePool", 19, [IMAGE], {"kernel_shape": [2, 2], "dilations": [1, 1]}),
    ("BiasGelu", 1, [IMAGE, normal(5)], {"domain": "com.microsoft"}),
]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "options"), OLD_NODES, ids=[f"{n[0]}-{n[1]}" for n in OLD_NODES]
)
def test_a_node_of_another_opset_keeps_its_meaning(op_type, opset, inputs, options):
    proto, feeds = node_model(op_type, inputs, opset=opset, stored=range(1, 9), **options)
    source = jaxonnx.load(proto)
    expected = list(source.run(feeds).values()) if op_type == "OneHot" else run_onnxruntime(proto, feeds)
    for target in OPSETS:
        assert_close(in_onnxruntime(jaxonnx.export(source, inputs[0], opset=target), inputs[0]), expected)


def test_renamed_dequantised_and_half_precision_weights():
    text = """g (float[N, 3] x) => (float[N, 2] y) {
        w = DequantizeLinear(codes, step)
        ["/dense/MatMul"] h = MatMul(x, w)
        ["/next/MatMul"] y = MatMul(h, "onnx::MatMul_7")
    }"""
    stored = {
        "codes": np.int8([[1, 2], [-3, 4], [5, 127]]),
        "step": np.float32(0.01),
        "onnx::MatMul_7": normal(2, 2),
    }
    source = jaxonnx.load(parse(text, 13, **stored), weight_names="modules", dequantize=True)
    source = source.replace(params=jax.tree.map(lambda w: w * 1.37, source.params))
    model = assert_exports(source, ("n", 3))
    assert list(model.params) == ["next.weight"] and "DequantizeLinear" in op_types(model)
    assert len(jaxonnx.load(model.to_proto(), dequantize=True).params) == 2
    half = small().astype(jnp.bfloat16)
    assert_exports(lambda x: half(x).astype(np.float32), ("n", 3), tolerance=3e-2)


def test_what_cannot_be_inlined():
    ones = np.ones(1, np.float32)
    proto, _ = node_model("GroupNormalization", [IMAGE, ones, ones], opset=18, stored=(1, 2), num_groups=1)
    with pytest.raises(jaxonnx.UnsupportedError, match="GroupNormalization changed between opsets 18 and 22"):
        jaxonnx.export(jaxonnx.load(proto), IMAGE)
    with pytest.raises(jaxonnx.UnsupportedError, match="your own functions for 'Relu'"):
        jaxonnx.export(jaxonnx.load(DEMO, operators={"Relu": jnp.tanh}), (1, 1, 42, 42))


def test_a_flax_module_exports_only_in_inference_mode():
    from jaxonnx.flax import OnnxModule

    module = OnnxModule(small())
    module.train()
    with pytest.raises(jaxonnx.UnsupportedError, match=r"training mode.*module.eval\(\)"):
        jaxonnx.export(module, ("batch", 3))
    module.eval()
    assert_same(jaxonnx.export(module, ("batch", 3)), [normal(2, 3)], module(normal(2, 3)))
