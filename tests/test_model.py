import io
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import jaxonnx
from jaxonnx._convert.graph import lookup
from jaxonnx._convert.run import plan
from jaxonnx._core import REGISTRY, Operator
from tests.fixtures.inputs import cotangent
from tests.support import assert_close, count_compilations, node_model, normal, parse, run_onnxruntime

FIXTURES = Path(__file__).parent / "fixtures"
W, B, X = normal(3, 2), normal(2), normal(4, 3)
DENSE = parse("g (float[N,3] x) => (float[N,2] y) { h = MatMul(x, w) z = Add(h, b) y = Relu(z) }", w=W, b=B)
Y = np.maximum(X @ W + B, 0)


@pytest.fixture(scope="module")
def model():
    return jaxonnx.load(DENSE)


@pytest.mark.parametrize("exporter", ["dynamo", "dynamo_unoptimized", "torchscript"])
def test_pytorch_exports_have_pytorch_s_parameters_values_and_gradients(exporter):
    model = jaxonnx.load(FIXTURES / f"{exporter}.onnx")
    with np.load(FIXTURES / "pytorch_network.npz") as archive:
        expected = dict(archive)
    output = expected.pop("output")
    y, pull_back = jax.vjp(lambda p: model.apply(p, normal(3, 1, 12, 12)), model.params)
    if exporter != "dynamo_unoptimized":  # the exporter transposed this weight, and made up a name
        (renamed,) = model.params.keys() - expected.keys()
        expected[renamed] = expected.pop("rows.weight").T
    if exporter == "dynamo":  # it deleted an all-zero bias
        del expected["head.bias"]
    assert_close(y, output)
    assert_close(pull_back(cotangent(y.shape))[0], expected, 1e-4)
    assert list(model.buffers) == ["mean"]
    assert model(normal(7, 1, 12, 12)).shape == (7, 4)


def test_every_kind_of_source(tmp_path):
    data, path = DENSE.SerializeToString(), tmp_path / "modèle final.json"
    path.write_bytes(data)
    with path.open("rb") as file:
        for source in (path, str(path), data, io.BytesIO(data), file, DENSE):
            assert_close(jaxonnx.load(source)(X), Y)
    assert DENSE.SerializeToString() == data


def test_apply_goes_inside_every_transformation(model):
    def loss(params, x):
        return model.apply(params, x).sum()

    expected = {"w": X.T @ (Y > 0), "b": (Y > 0).sum(0) * 1.0}
    assert_close(jax.jit(jax.grad(jax.checkpoint(loss)))(model.params, X), expected)
    assert_close(jax.jacfwd(loss)(model.params, X), expected)
    assert_close(jax.vmap(model)(X[:, None])[:, 0], Y)
    assert_close(jax.lax.scan(lambda c, x: (c, model(x)), None, X[:, None])[1][:, 0], Y)


def test_the_model_is_a_pytree_that_pickles_and_shares_compiled_code(model):
    call = jax.jit(lambda m, x: m(x))
    assert_close(call(model, X), Y)
    with count_compilations() as count:
        assert_close(call(pickle.loads(pickle.dumps(model)), X), Y)
        assert_close(call(jaxonnx.load(DENSE), X), Y)
    assert count == []
    assert_close(jax.grad(lambda m: m(X).sum())(model).params["w"], X.T @ (Y > 0))


def test_new_weights_compile_nothing_and_are_never_stale():
    model = jaxonnx.load(DENSE)
    model(X)
    other = model.replace(params={"w": 2 * W, "b": 2 * B})
    with count_compilations() as count:
        assert_close(other(X), 2 * Y)
    assert count == []
    model.params.update(other.params)
    assert_close(model(X), 2 * Y)


def test_optax_takes_the_parameters_as_they_are(model):
    import optax  # here, so that the other tests run without it

    optimiser = optax.partition({"on": optax.sgd(1.0), "off": optax.set_to_zero()}, {"w": "on", "b": "off"})
    updates, _ = optimiser.update(model.params, optimiser.init(model.params))
    assert type(model.params) is dict
    assert_close(optax.apply_updates(model.params, updates), {"w": 0 * W, "b": B})


def test_run_reads_and_feeds_intermediates(model):
    assert_close(model.run({"x": X}, outputs=["h", "y"]), {"h": X @ W, "y": Y})
    assert_close(jax.grad(lambda h: model.run({"h": h})["y"].sum())(X @ W), (Y > 0) * 1.0)


def test_initializers_listed_as_inputs_are_fed_by_name_only():
    model = jaxonnx.load(parse("g (float[2] b, float[2] x) => (float[2] y) { y = Add(x, b) }", b=B))
    assert (model.input_names, list(model.params)) == (("x",), ["b"])
    assert_close(model([0, 0]), B)
    assert model.run({"x": [1, 1], "b": [1, 2]})["y"].tolist() == [2, 3]


def test_cutting_gives_a_backbone_and_a_head(model, tmp_path):
    backbone, head = model.cut(["h"]), model.cut(inputs=["h"])
    assert (list(backbone.params), list(head.params), head.input_names) == (["w"], ["b"], ("h",))
    assert_close(head(backbone(X)), Y)
    backbone.save(tmp_path / "backbone.onnx")
    onnx.checker.check_model(tmp_path / "backbone.onnx", full_check=True)
    assert_close(run_onnxruntime(tmp_path / "backbone.onnx", {"x": X}), [X @ W])


def test_computing_in_bfloat16():
    text = """g (float[N,3] x, int64[N,2] keep) => (float[N,2] y) { h = MatMul(x, w) k = Cast<to=1>(keep)
        drop = Sub(one, k) mask = Mul(drop, lowest) scores = Add(h, mask) y = Softmax(scores) }"""
    model = jaxonnx.load(parse(text, w=W, one=np.float32(1), lowest=np.finfo(np.float32).min))
    keep = [[1, 1], [1, 0], [0, 0], [0, 1]]
    y = model.apply(jax.tree.map(lambda p: p.astype(jnp.bfloat16), model.params), X, keep)
    assert y.dtype == jnp.bfloat16
    assert_close(y, model(X, keep), atol=0.02)


def test_lists_and_wide_numpy_types_are_accepted(model):
    assert_close([model(X.tolist()), model(X.astype(np.float64))], [Y, Y])
    narrow = jaxonnx.load(node_model("Neg", [np.int8([1])])[0])
    assert narrow(np.array([100])).dtype == np.int8
    with pytest.raises(jaxonnx.Error, match="cannot hold its value 300"):
        narrow(np.array([300]))
    with pytest.raises(jaxonnx.Error, match=r"cannot hold its value 1\.5"):
        narrow([1.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), r"missing input 'x': float32\[N,3\]"),
        (lambda m: m(X, X), "found 2 inputs, expected 1"),
        (lambda m: m(X.T), r"found float32\[3,4\], expected float32\[N,3\]"),
        (lambda m: m(X[0]), r"found float32\[3\]"),
        (lambda m: m({"x": X}), "use run"),
        (lambda m: m([[1, 2, 3], [4]]), "input 'x'"),
        (lambda m: m([["a", "b", "c"]]), "found string"),
        (lambda m: m.run({"image": X}), "no value 'image'.*inputs are 'x'"),
        (lambda m: m.run({"x": X}, outputs=["nope"]), "no value 'nope'"),
        (lambda m: m.apply(X), "expected a dict"),
        (lambda m: m.apply({"w": W}, X), "lacks 'b'"),
        (lambda m: m.replace(params={"w": W.T, "b": B}), r"\(2, 3\), expected \(3, 2\)"),
        (lambda m: m.replace(params={**m.params, "c": B}), "found 'c'"),
    ],
)
def test_bad_calls(model, call, message):
    with pytest.raises(jaxonnx.Error, match=message):
        call(model)


def test_an_int64_input_past_32_bits_is_refused_or_exact():
    proto, feeds = node_model("Neg", [np.array([2**40])])
    with pytest.raises(jaxonnx.Error, match=r"input 'in0' holds 1099511627776.*enable_x64"):
        jaxonnx.load(proto).run(feeds)
    (y,) = jaxonnx.backend.run_node(proto.graph.node[0], [feeds["in0"]])
    assert (type(y), y.dtype, y.tolist()) == (np.ndarray, np.int64, [-(2**40)])
    assert not jax.config.jax_enable_x64
    assert jaxonnx.backend.supports_device("CPU")
    assert not jaxonnx.backend.supports_device("ABACUS")


def test_an_error_in_the_graph_names_the_node():
    model = jaxonnx.load(parse("g (float[N] a, float[M] b) => (float[N] y) { [joiner] y = Add(a, b) }"))
    with pytest.raises(ValueError, match=r"node 'joiner' \(Add\) on \(float32\[2\], float32\[3\]\)"):
        model(normal(2), normal(3))


UNKNOWN = parse(
    "g (float[2] x) => (float[2] y) { a = local.Scale<byFactor=3.0>(x) b = Relu(a) y = Halve(b) }"
)


def test_loading_lists_every_unsupported_operator():
    with pytest.raises(NotImplementedError, match=r"Halve \(opset 22\) x1, local::Scale.*operators="):
        jaxonnx.load(UNKNOWN)


def test_plain_functions_add_and_replace_operators():
    functions = {
        "local::Scale": lambda x, by_factor: x * by_factor,
        "Halve": lambda x: x / 2,
        "Relu": jnp.square,
    }
    model = jaxonnx.load(UNKNOWN, operators=functions)
    assert jax.grad(lambda x: model(x).sum())(np.float32([-1, 2])).tolist() == [-9, 18]
    assert jaxonnx.ops.relu(-1.0) == 0


def test_sparse_initializers():
    proto = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, s) }")
    values, indices = (
        numpy_helper.from_array(np.float32([5, 7]), "s"),
        numpy_helper.from_array(np.array([1, 2])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert jaxonnx.load(proto)(np.ones((2, 2))).tolist() == [[1, 6], [8, 1]]


def test_the_summary_is_short_and_names_stay_text():
    proto = parse("g (float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=W)
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "y\x1b[2J"
    text = repr(jaxonnx.load(proto))
    assert all(part in text for part in ("x: float32[N,3]", "y\\x1b[2J", "6 in 1 tensors", "MatMul x1"))


def test_inputs_outputs_and_nodes_are_records():
    text = "g (float[N,3,?] x, int64 n) => (float[] y) { [last] y = Clip(h, , top) [first] h = Neg(x) }"
    model = jaxonnx.load(parse(text, top=np.float32(1)))
    assert [(v.name, v.dtype, v.shape) for v in (*model.inputs, *model.outputs)] == [
        ("x", np.float32, ("N", 3, None)),
        ("n", np.int64, ()),
        ("y", np.float32, None),
    ]
    assert [(n.name, n.op_type, n.inputs, n.outputs) for n in model.nodes] == [
        ("first", "Neg", ("x",), ("h",)),
        ("last", "Clip", ("h", "", "top"), ("y",)),
    ]


def test_unknown_names_get_the_nearest_known_ones():
    proto = parse("g (float[2] image) => (float[2] logits) { logits = Add(image, head_bias) }", head_bias=B)
    with pytest.raises(jaxonnx.InvalidError, match="Did you mean 'logits'"):
        jaxonnx.load(proto).run({"image": B}, outputs=["logit"])
    with pytest.raises(jaxonnx.InvalidError, match="Did you mean 'head_bias'"):
        jaxonnx.load(proto, frozen=["head.bias"])


def test_calling_and_running_by_name_share_one_compilation():
    model = jaxonnx.load(parse("g (float[2] z, float[2] a) => (float[2] y) { y = Sub(z, a) }"))
    model(B, B)
    with count_compilations() as count:
        assert_close(model.run({"a": B, "z": 3 * B})["y"], 2 * B)
    assert count == []


def test_only_the_latest_plans_are_kept(monkeypatch):
    monkeypatch.setattr(plan, "_MAX_PLANS", 2)
    model = jaxonnx.load(DENSE)
    for name in "yhyzy":
        model.run({"x": X}, outputs=[name])
    assert [outputs for _, outputs, _ in model._program.plans] == [("z",), ("y",)]


@pytest.mark.parametrize("slip", [lambda x: x.shpae, lambda x: {}[x.ndim]])
def test_our_own_bug_is_not_blamed_on_the_user(slip, monkeypatch):
    monkeypatch.setitem(REGISTRY, ("", "Slip"), [Operator(slip, "Slip")])
    with pytest.raises((AttributeError, KeyError), match="bug in jaxonnx") as caught:
        jaxonnx.load(parse("g (float[2] x) => (float[2] y) { y = Slip(x) }"))(B)
    assert not isinstance(caught.value, jaxonnx.Error)
    lookup.builtin.cache_clear()


def test_a_sequence_in_place_of_a_tensor_is_the_models_fault():
    with pytest.raises(jaxonnx.InvalidError, match="found a list as its input x, expected a tensor"):
        jaxonnx.load(parse("g (float[2] x) => (float[2] y) { s = SequenceConstruct(x) y = Relu(s) }"))(B)
