import ast
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._cli import main
from tests.inspect.networks import residual_network
from tests.inspect.written import of_model, value_and_gradients, written
from tests.support import assert_close, normal, parse, run_onnxruntime

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {
    "angle": np.float64(1e9 / 7),
    "filters": np.uint8([[[3], [200], [7], [90]], [[128], [1], [50], [60]]]),
    **{name: np.int64(i) for i, name in enumerate(("i0", "i1", "i2", "i3"))},
    **{"first": [0], "second": [1], "third": [2], "rest": [-1], "end": [2**63 - 1], "yes": True},
    **{
        "zero": np.float32(0),
        "one": np.float32(1),
        "tenth": np.float32(0.1),
        "w": normal(4),
        "big": np.int64(2**31 + 11),
    },
    **{"q": np.uint8([[3, 200], [7, 90], [128, 1], [50, 60]]), "middle": np.uint8(120)},
}


def model_of(nodes, opset=18, inputs="float[N, 4] x", **options):
    used = {name: x for name, x in STORED.items() if re.search(rf"\b{name}\b", nodes)}
    return jaxonnx.load(parse(f"net ({inputs}) => (y) {{ {nodes} }}", opset, **used), **options)


def assert_same(model, folder, *calls, **options):
    source = written(model, folder)
    for inputs in calls:
        actual = value_and_gradients(lambda *a: source.apply(*a, **options), source.load_weights(), inputs)
        assert_close(actual, of_model(model, inputs, **options))
    return source


def loop(body, count='i3, ""', going="Identity(go)", ends="last", results="", then="y = Neg(last)"):
    return f"""{ends} = Loop({count}, x) <body = step (int64 i, bool go, s) => (on, next{results}) {{
        {body} on = {going} }}> {then}"""


SIZE = "s = Shape(x) n = Gather(s, i0)"
GRAPHS = {
    "sizes": f"""{SIZE} twice = Mul(n, i2) less = Sub(i1, twice) half = Div(less, i2) back = Sub(i1, half)
        size = Unsqueeze(back, first) shape = Concat<axis = 0>(size, rest) y = Reshape(x, shape)""",
    "sizes in floats": f"""{SIZE} f = Cast<to = 1>(n) g = Div(f, tenth) h = Floor(g)
        m = Cast<to = 7>(h)
        r = Range(i0, m, i1) c = Cast<to = 1>(r)
        u = Unsqueeze(c, second) v = Unsqueeze(u, third) y = Mul(v, x)""",
    "sizes on the host": "s = Shape(x) c = CumSum(s, i0) z = Expand(one, c) t = ReduceSum(x) y = Mul(z, t)",
    "finite functions": """a = Mul(x, w) b = Exp(a) d = Div(b, tenth) e = Neg(d) p = Sigmoid(e) l = Log(p)
        m = Max(l, w) u = Exp(m) v = Exp(x) t = Add(u, v) y = Log(t)""",
    "quantised": "a = QuantizeLinear(x, tenth, middle) b = DequantizeLinear(a, tenth, middle) y = Mul(b, w)",
    "integer product": """a, s, z = DynamicQuantizeLinear(x) b = MatMulInteger(a, q, z, middle)
        c = Cast<to = 1>(b)
        d = Mul(s, tenth) y = Mul(c, d)""",
    "quantised product": """a = QuantizeLinear(x, tenth, middle)
        b = QLinearMatMul(a, tenth, middle, q, tenth, middle, one, middle)
        y = DequantizeLinear(b, tenth, middle)""",
    "guarded functions": """a = Relu(x) b = Sub(a, a) q1 = Div(a, b) t = Atan(q1) low = Less(b, zero)
        u = Where(low, a, t) s = Sin(a) r = Div(s, a) none = Equal(a, zero) v = Where(none, one, r)
        l = Log(a) m = Mul(a, l) z = Where(none, zero, m) y = Sum(u, v, z)""",
    "quantised convolution": """u = Unsqueeze(x, third) a = QuantizeLinear(u, tenth, middle)
        b = QLinearConv(a, tenth, middle, filters, tenth, middle, one, middle)
        y = DequantizeLinear(b, tenth, middle)""",
    "a table in float64": f"""{SIZE} r = Range(i0, n, i1) d = Cast<to = 11>(r) e = Mul(d, angle) f = Sin(e)
        g = Cast<to = 1>(f) y = MatMul(g, x)""",
    "unsigned": """a = Abs(x) b = Cast<to = 12>(a) c = BitwiseNot(b) d = Cast<to = 7>(c) e = Mod(d, i3)
        y = Gather(w, e)""",
    "fused": "a = com.microsoft.BiasGelu(x, w) y = com.microsoft.QuickGelu(a)",
    "if": """t = ReduceSum(x) c = Greater(t, zero)
        y = If(c) <then_branch = a () => (u) { u = Mul(x, w) }, else_branch = b () => (v) { v = Sin(x) }>""",
    "if on a size": f"""{SIZE} c = Equal(n, i1)
        y = If(c) <then_branch = a () => (u) {{ u = Squeeze(x, first) }},
                   else_branch = b () => (v) {{ v = Sin(x) }}>""",
    "for": loop(
        "f = Cast<to = 1>(i) a = Mul(s, w) next = Add(a, f) row = Sin(s)",
        ends="last, rows",
        results=", row",
        then="y = Add(rows, last)",
    ),
    "while": loop(
        "next = Mul(s, tenth) a = Abs(next) t = ReduceMax<keepdims = 0>(a)", '"", yes', "Greater(t, tenth)"
    ),
    "counter in a shape": loop(
        "e = Add(i, second) p = Slice(x, first, e, second) t = ReduceSum(p) next = Mul(s, t)"
    ),
    "growing state": loop("next = Concat<axis = 1>(s, x)"),
    "scan": """last, rows = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = step (s, item) => (next, row) { a = Tanh(s) next = Add(a, item) row = Mul(next, w) }>(w, x)
        y = MatMul(last, rows)""",
    "sequence": """parts = SplitToSequence<axis = 1>(x, i3) p = SequenceAt(parts, i0)
        more = SequenceInsert(parts, p)
        y = ConcatFromSequence<axis = 1>(more)""",
    "64 bits": """f = Div(x, tenth) a = Cast<to = 7>(f) b = Mul(a, big) c = CumSum(b, i1)
        d = Mod(c, i3) e = Gather(w, d)
        t = ReduceSum(b) u = Div(t, big) v = Cast<to = 1>(u) y = Mul(e, v)""",
}


@pytest.mark.sweep_except("sizes", "quantised", "if", "for", "64 bits")
@pytest.mark.parametrize("name", GRAPHS)
def test_outputs_and_gradients_at_two_sizes(name, tmp_path):
    model = model_of(GRAPHS[name], max_loop_iterations=8)
    assert_same(model, tmp_path, [normal(1, 4)], [-abs(normal(2, 4)) if name == "if" else normal(2, 4)])


def test_old_opsets_keep_their_meanings(tmp_path):
    nodes = """u = Unsqueeze<axes = [0]>(x) p = Pad<pads = [0, 1, 0, 0, 0, 1], value = 2.0>(u) s = Softmax(p)
        c = Clip<max = 0.1>(s) a, b = Split<axis = 2, split = [2, 3]>(c) y = Squeeze(b)"""
    model, x = model_of(nodes, opset=9), normal(2, 4)
    source = assert_same(model, tmp_path, [x])
    assert_close([source.apply({}, x)], run_onnxruntime(model.to_proto(), {"x": x}))


def test_buffers_and_stopped_tensors_pass_no_gradient(tmp_path):
    model = model_of("a = Mul(x, w) b = Sin(x) y = Mul(a, b)", frozen=["w"], stop_gradient=["b"])
    source, x = written(model, tmp_path), normal(2, 4)
    of_weights, of_x = jax.grad(lambda *a: source.apply(*a).sum(), (0, 1))(source.load_weights(), x)
    assert_close([of_weights["w"], of_x], [np.zeros(4), np.sin(x) * STORED["w"]])


@pytest.mark.parametrize(
    ("nodes", "call", "expected"),
    [
        ("y = Clip(x, zero, one)", "clamp.default](args = (%x, 0, 1)", [1, 1, 1, 0]),
        ("y = Clip(x, zero, one)", "hardtanh.default](args = (%x, 0, 1)", [0, 0, 0, 0]),
        ("y = ReduceMin(x, second)", "min.dim](args = (%x, 1)", [1, 0, 0, 0]),
    ],
)
def test_bounds_and_ties_have_the_gradient_of_the_recorded_call(nodes, call, expected, tmp_path):
    proto = model_of(nodes).to_proto()
    record = f"%y : [num_users=1] = call_function[target=torch.ops.aten.{call}, kwargs = {{}})"
    proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.fx_node", value=record)
    source = written(jaxonnx.load(proto), tmp_path)
    assert jax.grad(lambda x: source.apply({}, x).sum())(np.float32([[0, 0, 1, 2]])).tolist() == [expected]


def test_random_numbers_follow_the_key(tmp_path):
    model = model_of("a = RandomNormalLike(x) b = Dropout(x, tenth, yes) y = Add(a, b)")
    assert_same(model, tmp_path, [normal(2, 4)], key=jax.random.key(3))


@pytest.mark.sweep_except("language_model_module")
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("training/*.onnx")), ids=lambda path: path.stem)
def test_files_from_pytorch_keep_their_ties_and_recorded_gradients(path, tmp_path):
    model, rng = jaxonnx.load(path, weight_names="modules").for_inference(), np.random.default_rng(0)
    shapes = [[n if isinstance(n, int) else 2 for n in x.shape] for x in model.inputs]
    inputs = [
        rng.integers(0, 4, s) if x.dtype.kind == "i" else normal(*s) for x, s in zip(model.inputs, shapes)
    ]
    source = written(model, tmp_path)
    actual = value_and_gradients(source.apply, source.load_weights(), inputs)
    assert_close(actual, of_model(model, inputs), rtol=1e-3, atol=1e-3)


def test_a_block_that_repeats_is_one_function_in_a_loop(tmp_path):
    source = assert_same(jaxonnx.load(residual_network(5)), tmp_path, [normal(3, 4)])
    assert source.text.count("ops.tanh(") == 1
    assert "ops.shape" not in source.text and "in range(" in source.text
    assert 'up = ops.matmul(x, w["up.weight"])' in source.text


def test_the_example_needs_nothing_but_ops(tmp_path):
    model = jaxonnx.load(FIXTURES.parents[1] / "examples" / "spatial_transformer.onnx")
    text = written(model, tmp_path).text
    assert "ops.affine_grid(" in text and "onnx_node" not in text


def test_repeats_are_found_without_the_names_of_modules(tmp_path):
    source = assert_same(jaxonnx.load(residual_network(9, named=False)), tmp_path, [normal(3, 4)])
    assert source.text.count("ops.tanh(") == 1


@pytest.mark.parametrize(
    "name",
    [
        'a"\'\n\\{b}"""\0\u202e',
        "lambda",
        "ops",
        "0",
        "weights",
        '"]);import os;os._exit(3)#',
        "x.npy",
        "\U0001f600",
    ],
)
def test_any_name_is_only_a_name(name, tmp_path):
    proto = residual_network(2)
    graph = proto.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = name if value.name in ("x0",) else f"{value.name}{name}"
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    for node in graph.node:
        node.name = node.name.replace("blocks", name).replace("up", name)
        for names in (node.input, node.output):
            names[:] = [name if x == "x0" else f"{x}{name}" for x in names]
    model, x = jaxonnx.load(proto), normal(3, 4)
    source = written(model, tmp_path)
    assert_close(source.apply(source.load_weights(), x), model(x))
    imports = [node for node in ast.walk(ast.parse(source.text)) if isinstance(node, ast.Import)]
    assert {alias.name for node in imports for alias in node.names} <= {"jax", "numpy"}


def test_written_files_import_only_public_names():
    helpers = (Path(jaxonnx.__file__).parent / "_source" / "helpers.py").read_text()
    assert not re.search(r"import.*\b_|\._[a-z]", helpers)


def test_float64_is_written_only_in_64_bit_mode(tmp_path):
    def model():
        return model_of("[square] a = Mul(x, x) b = Cast<to = 11>(tenth) y = Add(a, b)", inputs="double[1] x")

    with pytest.raises(jaxonnx.UnsupportedError, match=r"float64, from node 'square'"):
        model().write_source(tmp_path)
    with jax.enable_x64(True):
        source = written(model(), tmp_path)
        assert source.apply({}, np.array([1 / 3])).item() == 1 / 9 + np.float32(0.1).item()
    with pytest.raises(RuntimeError, match="enable_x64"):
        source.apply({}, np.ones(1))


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        ("[culprit] a = NonZero(x) y = Neg(a)", {}),
        ("a = ArgMax(x) b = Squeeze(a) [culprit] y = Expand(one, b)", {}),
        ("[culprit] y = Relu(x)", {"operators": {"Relu": abs}}),
        (GRAPHS["if"].replace("y = If", "[culprit] y = If").replace("Sin", "Transpose"), {}),
    ],
)
def test_a_refusal_names_the_nodes_and_writes_nothing(nodes, options, tmp_path):
    with pytest.raises(jaxonnx.UnsupportedError, match="node 'culprit'"):
        model_of(nodes, **options).write_source(tmp_path / "new")
    assert not [*tmp_path.iterdir()]


def test_the_command_never_overwrites(tmp_path, capsys):
    arguments = ["source", str(FIXTURES / "dynamo.onnx"), str(tmp_path)]
    assert main(arguments) == 0
    (tmp_path / "model.py").write_text("edited")
    assert main(arguments) == 2
    assert "never overwritten" in capsys.readouterr().err and (tmp_path / "model.py").read_text() == "edited"
