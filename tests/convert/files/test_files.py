"""Files as people really have them, and files that are broken."""

import contextlib
import copy
import itertools
import random

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import jaxonnx
from tests.convert.control.test_control_flow import BRANCHES, RECURRENCE
from tests.support import assert_close, node_model, normal, parse
from tests.test_model import FIXTURES

W, X = normal(4, 4), normal(1, 4)
TEXT = "g (float[1,4] x) => (float[1,4] y) { h = MatMul(x, w) y = Neg(h) }"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 64\n"


def with_external_data(folder, location="weights.bin", **fields):
    proto = parse(TEXT, w=W)
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def refused(source, message):
    with pytest.raises(jaxonnx.Error, match=message) as caught:
        jaxonnx.load(source)
    return caught.value


def test_external_data(tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(8) + W.tobytes() + bytes(8))
    path = with_external_data(tmp_path, offset=8, length=64)
    with path.open("rb") as file:
        assert_close([jaxonnx.load(path)(X), jaxonnx.load(file)(X)], [-X @ W] * 2)
    refused(path.read_bytes(), "Load the model by its path")


def test_the_layout_of_the_hugging_face_cache(tmp_path):
    with_external_data(tmp_path / "blobs").rename(tmp_path / "blobs/1a")
    (tmp_path / "blobs/2b").write_bytes(W.tobytes())
    (snapshot := tmp_path / "snapshots/main").mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/1a")
    (snapshot / "weights.bin").symlink_to("../../blobs/2b")
    assert_close(jaxonnx.load(snapshot / "m.onnx")(X), -X @ W)


def test_a_weights_path_may_not_leave_the_folder(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(W.tobytes())
    for location in ("../outside.bin", outside):
        refused(with_external_data(tmp_path / "model", location), "leaves the model's folder")
    (tmp_path / "model/weights.bin").symlink_to(outside)
    refused(with_external_data(tmp_path / "model"), "leaves the model's folder")


def test_broken_external_data(tmp_path):
    assert isinstance(refused(with_external_data(tmp_path), r"'w'.*weights\.bin"), FileNotFoundError)
    (tmp_path / "weights.bin").write_bytes(W.tobytes()[:60])
    refused(with_external_data(tmp_path), "holds 60 bytes")
    refused(with_external_data(tmp_path, length=2**50), "claims 1125899906842624 bytes.*has 60")
    (tmp_path / "weights.bin").write_bytes(LFS_POINTER)
    refused(with_external_data(tmp_path), "git lfs pull")


def test_files_that_are_no_model(tmp_path):
    data = parse(TEXT, w=W).SerializeToString()
    refused(b"", "empty")
    refused(LFS_POINTER, "git lfs pull")
    refused(b"<!DOCTYPE html><html>Not found</html>", "not a binary ONNX model")
    refused(tmp_path, "cannot read")
    refused(42, "found a int")
    assert isinstance(refused(tmp_path / "absent.onnx", "absent"), FileNotFoundError)
    for length in range(1, len(data) - 40, 7):
        refused(data[:length], "cut off")


@pytest.mark.parametrize("data_type", [TensorProto.FLOAT, TensorProto.INT4, TensorProto.STRING])
def test_a_tensor_that_claims_more_than_it_has(data_type):
    proto = parse(TEXT, w=W)
    proto.graph.initializer[0].dims[:] = [2**20, 2**20]
    proto.graph.initializer[0].data_type = data_type
    refused(proto, r"'w' claims the shape \[1048576, 1048576\]")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(y) y = Add(a, x)", "cycle"),
        ("y = Add(x, ghost)", "'ghost'.*undefined"),
        ("a = Neg(x)", "'y'.*undefined"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("y = Relu<alpha=1.0>(x)", "attribute 'alpha'"),
        ("y = Softmax<axis=1.0>(x)", "'axis' of type FLOAT, expected INT"),
        ("y = MaxPool(x)", "no 'kernel_shape'"),
        ("y = Add(x)", "found 1 inputs"),
    ],
)
def test_broken_graphs(nodes, message):
    refused(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"), message)


def test_an_opset_from_the_future():
    refused(parse(TEXT, 99, w=W), r"MatMul \(opset 99\)")


def with_functions(bodies):
    header = '<domain: "local", opset_import: ["" : 22, "local" : 1]>'
    functions = "".join(f"{header} F{i} (a) => (b) {{ {body} }}\n" for i, body in enumerate(bodies))
    return parse("g (float[2] x) => (float[2] y) { y = local.F0(x) }\n" + functions)


def test_limits_on_functions():
    refused(with_functions(["b = local.F1(a)", "b = local.F0(a)"]), "recursive")
    refused(
        with_functions([f"b = local.F{i + 1}(a)" for i in range(30)] + ["b = Neg(a)"]), "more than 24 deep"
    )
    doubling = [f"t = local.F{i + 1}(a) b = local.F{i + 1}(t)" for i in range(22)]
    refused(with_functions([*doubling, "b = Neg(a)"]), "more than 1,000,000 nodes")


@pytest.mark.parametrize("depth", [24, 25, 60])
def test_the_limit_on_nested_subgraphs(depth):
    proto = parse("g (float[2] x) => (float[2] y0) { }", yes=True)
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["yes"], output=[f"y{level}"])
        other, graph = (node.attribute.add(name=name, type=5).g for name in ("else_branch", "then_branch"))
        other.output.add(name="x")
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    if depth <= 24:
        assert jaxonnx.load(proto)([1, 2]).tolist() == [-1, -2]
    else:
        refused(proto, "nested")


@pytest.mark.sweep
def test_a_shuffled_chain_of_50_000_nodes():
    proto, _ = node_model("Neg", [np.float32([1, 2])])
    names = ["out0", *map(str, range(50_000))]
    nodes = [
        helper.make_node("Identity" if i % 1000 else "Neg", [a], [b])
        for i, (a, b) in enumerate(itertools.pairwise(names))
    ]
    random.Random(0).shuffle(nodes)
    proto.graph.node.extend(nodes)
    proto.graph.output[0].name = names[-1]
    assert jaxonnx.load(proto)([1, 2]).tolist() == [-1, -2]


def mutate(proto, rng):
    graph = proto.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    names = [
        "",
        "ghost",
        *(name for n in graph.node for name in n.output),
        *(t.name for t in graph.initializer),
    ]
    numbers = [-(2**63), -3, -1, 0, 1, 2, 7, 2**31, 2**62]
    match rng.randrange(8):
        case 0 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 1:
            node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
        case 2 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i = rng.choice(numbers)
            attribute.ints[:] = [rng.choice([n, *numbers]) for n in attribute.ints]
        case 3:
            tensor.data_type = rng.randrange(31)
        case 4:
            tensor.dims[:] = [rng.choice(numbers) for _ in range(rng.randrange(3))]
        case 5:
            proto.opset_import[0].version = rng.choice([*numbers, 9, 13])
        case 6:
            node.ClearField(rng.choice(["input", "output", "attribute"]))
        case _:
            data = bytearray(proto.SerializeToString())
            data[rng.randrange(len(data))] = rng.randrange(256)
            return bytes(data)
    return proto


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::jaxonnx.ModelWarning")
def test_a_mutated_model_gives_a_result_or_our_error(seeds=range(400)):
    originals = [
        (onnx.load(FIXTURES / "torchscript.onnx"), [normal(2, 1, 12, 12)]),
        (parse(BRANCHES, zero=np.float32(0), w=normal(3)), [normal(3)]),
        (parse(RECURRENCE, yes=True, step=1, axes=[0], w=normal(3, 3)), [normal(2, 3), normal(3)]),
    ]
    results = 0
    for seed in seeds:
        rng = random.Random(seed)
        proto, inputs = rng.choice(originals)
        with contextlib.suppress(jaxonnx.Error), jax.numpy_dtype_promotion("standard"):
            jax.block_until_ready(jaxonnx.load(mutate(copy.deepcopy(proto), rng))(*inputs))
            results += 1
    assert 0 < results < len(seeds) / 2
