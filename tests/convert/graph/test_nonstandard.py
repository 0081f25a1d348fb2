"""Unusual files that ONNX Runtime runs, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import jaxonnx
from jaxonnx._convert.files import writing as saving
from tests.support import assert_close, assert_matches, node_model, normal, parse, run_onnxruntime, run_ours

FUNCTION = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'
IMAGE, FILTERS, COLUMN = normal(1, 2, 5, 5), normal(2, 2, 3, 3), normal(1, 5, 1)
FEEDS = {"x": np.float32([1, 2]), "c": np.array(True)}


def compare(proto, feeds):
    assert_close(run_ours(proto, feeds), run_onnxruntime(proto, feeds))


def sparse_pair():
    values, indices = numpy_helper.from_array(np.float32([7]), "v"), numpy_helper.from_array(np.array([1]))
    return helper.make_sparse_tensor(values, indices, [2])


def constant_from_a_call(form, value, by_default):
    proto = parse(f"""g (float[2] x) => (y) {{ y = local.Outer(x) }}
        {FUNCTION} Outer (a) => (b) {{ b = local.Inner(a) }}
        {FUNCTION} Inner <inner> (a) => (b) {{ k = Constant() b = Identity(k) }}""")
    (outer, inner), given = proto.functions, helper.make_attribute("outer", value)
    outer.node[0].attribute.add(name="inner", ref_attr_name="outer", type=given.type)
    inner.node[0].attribute.add(name=form, ref_attr_name="inner", type=given.type)
    (outer.attribute_proto if by_default else proto.graph.node[0].attribute).append(given)
    outer.attribute.extend([] if by_default else ["outer"])
    return proto


@pytest.mark.parametrize("by_default", [False, True])
@pytest.mark.parametrize(
    ("form", "value", "expected"),
    [
        ("value_float", 2.5, np.float32(2.5)),
        ("value_floats", [2.5, 1.0], np.float32([2.5, 1])),
        ("value_int", 3, np.int32(3)),
        ("value_ints", [3, 4], np.int32([3, 4])),
        ("value_string", "a", np.array("a", object)),
        ("value_strings", ["a", "b"], np.array(["a", "b"], object)),
        ("value", numpy_helper.from_array(np.int8([1, 2])), np.int8([1, 2])),
        ("sparse_value", sparse_pair(), np.float32([0, 7])),
    ],
)
def test_a_constant_takes_its_value_from_the_call(form, value, expected, by_default):
    y = jaxonnx.load(constant_from_a_call(form, value, by_default))([1, 2])
    assert y.dtype == expected.dtype
    assert_close(y, expected)


def test_a_graph_as_the_attribute_of_a_call_reads_the_callers_values():
    text = f"""g (float[2] x, bool c) => (float[2] y) {{ y = local.Scaled<factor = 3.0>(x, c) }}
    {FUNCTION} Scaled <factor> (v, flag) => (r) {{ r = local.Choose<branch = t () => (float[2] o)
        {{ k = Constant<value_float: float = @factor>() o = Mul(v, k) }}>(v, flag) }}
    {FUNCTION} Choose <branch> (a, p) => (b) {{ b = If<then_branch: graph = @branch,
        else_branch = e () => (float[2] n) {{ n = Neg(a) }}>(p) }}"""
    model = jaxonnx.load(parse(text))
    assert [model([1, 2], flag).tolist() for flag in (True, False)] == [[3, 6], [-1, -2]]


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (
            9,
            """y = If<then_branch = t (float[2] w = {3, 4}) => (float[2] o) { o = Add(x, w) },
            else_branch = e () => (float[2] n) { n = Neg(x) }>(c)""",
        ),
        (
            9,
            """n = Constant<value = int64 {3}>() y = Loop<body = b (int64 i, bool p, float[2] v,
            float[2] w = {3, 4}) => (bool q, float[2] o) { q = Identity(p) o = Mul(v, w) }>(n, c, x)""",
        ),
        (
            9,
            """y = Scan<num_scan_inputs = 1,
            body = b (float v, float w = {3}) => (float o) { o = Mul(v, w) }>(x)""",
        ),
        (
            8,
            """r = Unsqueeze<axes = [0]>(x) s = Scan<num_scan_inputs = 1,
            body = b (float v, float w = {3}) => (float o) { o = Mul(v, w) }>("", r) y = Squeeze(s)""",
        ),
    ],
)
def test_ir3_subgraphs_list_their_initializers_as_inputs(opset, nodes):
    proto = parse(f"g (float[2] x, bool c) => (float[2] y) {{ {nodes} }}", opset)
    proto.ir_version = 3
    compare(proto, FEEDS)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        *(
            (name, [IMAGE], {"kernel_shape": [3, 3], "auto_pad": auto_pad, "pads": [2, 0, 1, 2]})
            for name in ("MaxPool", "AveragePool", "LpPool")
            for auto_pad in ("", "SAME_UPPER", "VALID")
        ),
        ("Conv", [IMAGE, FILTERS], {"auto_pad": "", "pads": [2, 0, 1, 2]}),
        ("ConvTranspose", [IMAGE, FILTERS], {"auto_pad": ""}),
        ("FusedConv", [IMAGE, FILTERS], {"auto_pad": "", "domain": "com.microsoft", "opset": 1}),
        ("Squeeze", [COLUMN, np.int64([])], {}),
        ("LayerNormalization", [IMAGE, normal(5)], {"stash_type": 0}),
        ("SimplifiedLayerNormalization", [IMAGE, normal(5)], {"stash_type": 0, "opset": 14}),
        ("RMSNormalization", [IMAGE, normal(5)], {"stash_type": 0, "opset": 23}),
        ("Range", list(np.float32([0, 3, 1])), {"stash_type": 0, "opset": 27}),
    ],
)
def test_attributes_that_onnxruntime_ignores(op_type, inputs, options):
    assert_matches(run_onnxruntime, op_type, inputs, **options)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs"),
    [
        *((name, 11, [COLUMN]) for name in ("Squeeze", "Unsqueeze", "ReduceMean")),
        ("Resize", 19, [COLUMN, None, np.float32([1, 2, 1])]),
    ],
)
def test_an_empty_axes_attribute(op_type, opset, inputs):
    proto, feeds = node_model(op_type, inputs, opset=opset)
    proto.graph.node[0].attribute.add(name="axes", type=AttributeProto.INTS)
    compare(proto, feeds)


@pytest.mark.parametrize("nodes", ["y = Add(x, x)", "y = Relu<consumed_inputs = [0]>(x)"])
def test_an_opset_below_7_names_the_converter(nodes):
    with pytest.raises(jaxonnx.Error, match=r"opset 5.*opset 7 and later.*onnx\.version_converter"):
        jaxonnx.load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", 5))


def test_an_opset_below_7_loads_if_its_operators_are_unchanged():
    assert_matches(run_onnxruntime, "Relu", [COLUMN], opset=6)


def moved_out(tensor, file):
    """Put the tensor's data at the end of `file`, and give no length."""
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="data")
    tensor.external_data.add(key="offset", value=str(file.tell()))
    file.write(tensor.raw_data)
    tensor.ClearField("raw_data")


def with_tensors_everywhere():
    """A model, and each tensor in it."""
    proto = constant_from_a_call("value", numpy_helper.from_array(np.float32([1, 2])), by_default=True)
    graph, dense = proto.graph, numpy_helper.from_array(np.array([1, -2, 3], ml_dtypes.int4), "packed")
    graph.initializer.append(dense)
    graph.node.append(helper.make_node("Constant", [], ["k"], sparse_value=sparse_pair()))
    inner = helper.make_graph([], "inner", [], [], [dense], sparse_initializer=[sparse_pair()])
    lists = {"dense": [dense], "graphs": [inner], "sparse": [sparse_pair()]}
    graph.node.append(helper.make_node("Keep", ["x"], ["kept"], domain="local", **lists))
    info = proto.training_info.add(initialization=inner, algorithm=inner)
    tensors, graphs, sparse = graph.node[-1].attribute
    inners = [graphs.graphs[0], info.initialization, info.algorithm]
    sparse = [graph.node[1].attribute[0].sparse_tensor, sparse.sparse_tensors[0]]
    sparse += [inner.sparse_initializer[0] for inner in inners]
    return proto, [
        proto.functions[0].attribute_proto[0].t,
        tensors.tensors[0],
        *(g.initializer[0] for g in (graph, *inners)),
        *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
    ]


def test_external_data_in_every_place(tmp_path, monkeypatch):
    def load(name):
        return jaxonnx.load(tmp_path / name, operators={"Keep": print})

    proto, tensors = with_tensors_everywhere()
    with (tmp_path / "data").open("wb") as file:
        for tensor in tensors:
            moved_out(tensor, file)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    model = load("m.onnx")
    assert model([0, 0]).tolist() == [1, 2]
    with monkeypatch.context() as patch:
        patch.setattr(saving, "MAX_INLINE_BYTES", 0)
        patch.setattr(saving, "_SMALLEST_EXTERNAL", 1)
        model.save(tmp_path / "apart.onnx")
    assert (tmp_path / "apart.onnx").read_bytes().count(b"location") == len(tensors)
    load("apart.onnx").save(tmp_path / "whole.onnx")
    assert onnx.load(tmp_path / "whole.onnx", load_external_data=False) == with_tensors_everywhere()[0]


def test_tied_weights_may_share_external_data(tmp_path):
    proto = parse(
        "g (float[2] x) => (float[2] y) { y = Sum(x, a, b, c) }", **dict.fromkeys("abc", FEEDS["x"])
    )
    for tensor in proto.graph.initializer:
        with (tmp_path / "data").open("wb") as file:
            moved_out(tensor, file)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert jaxonnx.load(tmp_path / "m.onnx")([0, 0]).tolist() == [3, 6]
