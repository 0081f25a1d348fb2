"""What follows a selection compiles for no new count, and the error under jit says where to cut."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import helper

import jaxonnx
from tests.support import assert_close, count_compilations, node_model, normal, parse, run_onnxruntime

CONSTANTS = {
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "pair": [0, 2],
    "most": [20],
    "five": [5],
    "zero": np.int64(0),
}
CONSTANTS |= {"overlap": np.float32([0.5]), "least": np.float32([0.6]), "one": np.float32(1)}
# Rows of (item, box, class, score), as YOLO's end-to-end exports give them.
YOLO = parse(
    """g (float[N,M,4] raw, float[N,3,M] logits) => (float[K,7] found, int64[K] labels, float[K,2] shares) {
    boxes = Mul(raw, w) scores = Sigmoid(logits)
    rows = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
    item = Gather<axis=1>(rows, at0) label = Slice(rows, at1, at2, at1) place = Gather<axis=1>(rows, pair)
    other = Tanh(boxes) kept = GatherND(other, place) grown = Exp(kept)
    score = GatherND(scores, rows) column = Unsqueeze(score, at1) a = Cast<to=1>(item) b = Cast<to=1>(label)
    found = Concat<axis=1>(a, grown, b, column) labels = Squeeze(label, at1)
    mixed = MatMul(kept, head) shares = Softmax(mixed) }""",
    **CONSTANTS,
    w=np.float32([3, 3, 1, 1]),
    head=normal(4, 2),
)
# The best of each class, then one suppression over boxes that are moved apart by class, as torchvision does.
_CLASS = """s{0} = Gather<axis=1>(scores, label{0}) m{0} = Greater(s{0}, least) i{0} = NonZero(m{0})
    t{0} = Transpose(i{0}) p{0} = GatherND(s{0}, t{0}) b{0} = GatherND(boxes, t{0}) n{0} = Shape(p{0})
    k{0} = Min(n{0}, five) best{0}, order{0} = TopK(p{0}, k{0}) box{0} = Gather(b{0}, order{0})
    l{0} = Expand(label{0}, k{0})"""
SSD = parse(
    f"""g (float[M,4] boxes, float[M,2] logits) => (float[K,4] found, float[K] score, int64[K] labels) {{
    scores = Sigmoid(logits) {_CLASS.format(0)} {_CLASS.format(1)}
    all = Concat<axis=0>(box0, box1) best = Concat<axis=0>(best0, best1) classes = Concat<axis=0>(l0, l1)
    size = Size(all) none = Equal(size, zero)
    keep = If(none) <then_branch = a () => (int64[K] nothing) {{ nothing = Identity(empty) }},
        else_branch = b () => (int64[K] some) {{
            top = ReduceMax<keepdims=0>(all) gap = Add(top, one) c = Cast<to=1>(classes) shift = Mul(c, gap)
            column = Unsqueeze(shift, at1) apart = Add(all, column) x = Unsqueeze(apart, at0)
            y = Unsqueeze(best, both) rows = NonMaxSuppression(x, y, most, overlap)
            last = Gather<axis=1>(rows, at2) some = Squeeze(last, at1) }}>
    picked = Gather(all, keep) found = Relu(picked)
    score = Gather(best, keep) labels = Gather(classes, keep) }}""",
    **CONSTANTS,
    **{"label0": np.int64(0), "label1": np.int64(1), "both": [0, 1], "empty": np.zeros(0, np.int64)},
)
SHAPES = {"yolo": (YOLO, [(2, 30, 4), (2, 3, 30)]), "ssd": (SSD, [(30, 4), (30, 2)])}


def inputs_of(name, shift=0.0):
    boxes, logits = (normal(*shape) for shape in SHAPES[name][1])
    return abs(boxes), logits + np.float32(shift)


@pytest.mark.parametrize("name", SHAPES)
def test_a_new_number_of_detections_compiles_nothing(name):
    proto, counts = SHAPES[name][0], set()
    model = jaxonnx.load(proto)
    for shift in (0, -99):  # each branch of an If compiles once
        model(*inputs_of(name, shift))
    for shift in (-0.6, -0.9, -1.2, -1.5, -9):
        inputs = inputs_of(name, shift)
        with count_compilations() as compilations:
            results = model(*inputs)
        assert compilations == []
        assert all(isinstance(y, jax.Array) for y in results)
        assert_close(results, run_onnxruntime(proto, dict(zip(model.input_names, inputs))))
        counts.add(len(results[0]))
    assert len(counts) >= 4 and 0 in counts


def test_gradients_still_pass_through_a_tail():
    model, (boxes, logits) = jaxonnx.load(SSD), inputs_of("ssd")
    gradient = np.asarray(jax.grad(lambda logits: model(boxes, logits)[1].sum())(logits))
    scores = run_onnxruntime(SSD, {"boxes": boxes, "logits": logits})[1]
    assert_close(np.sort(gradient[gradient != 0]), np.sort(scores * (1 - scores)))


def test_a_tail_keeps_the_type_that_the_weights_were_cast_to():
    text = """g (float[N] x) => (float[K] y) {
        s = Mul(x, w) m = Greater(s, one) p = Compress(s, m) y = Add(p, one) }"""
    model = jaxonnx.load(parse(text, w=np.float32([1, 2, 3]), one=np.float32(1)))
    y = model.apply({"w": model.params["w"].astype(jnp.bfloat16)}, np.ones(3, np.float32))
    assert y.dtype == jnp.bfloat16 and y.tolist() == [3, 4]


@pytest.mark.parametrize(
    "tail",
    [
        "y = Softmax<axis=0>(p)",
        "y = Gemm<transA=1>(p, p)",
        "y = Gemm(p, w, b)",
        "y = LpNormalization<axis=0>(p)",
    ],
)
def test_padding_never_reaches_a_node_that_mixes_rows(tail):
    text = f"g (float[N,2] x, bool[N] m) => (float[K,2] y) {{ p = Compress<axis=0>(x, m) {tail} }}"
    proto = parse(text, w=normal(2, 2), b=normal(40, 2))
    feeds = {"x": normal(80, 2), "m": np.arange(80) % 2 == 0}
    assert_close([jaxonnx.load(proto)(*feeds.values())], run_onnxruntime(proto, feeds))


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_ranks_on_the_host_as_it_does_in_xla(largest):
    x = np.float32([[1, np.nan, 0.0, 1, -0.0, -np.inf, np.nan, 3]]).T
    stored, _ = node_model("TopK", [x, [7]], outputs=2, stored=(0, 1), axis=0, largest=largest)
    assert_close(jaxonnx.load(stored)(), jaxonnx.ops.top_k(x, 7, axis=0, largest=largest))


def advised_cuts(model, function, *inputs):
    with pytest.raises(jaxonnx.NotKnownError) as caught:
        jax.jit(function)(*inputs)
    return [eval(call, {"model": model}) for call in re.findall(r"model\.cut\(.*?\)", str(caught.value))]


@pytest.mark.parametrize("name", SHAPES)
def test_the_error_under_jit_gives_cuts_that_work(name):
    model, inputs = jaxonnx.load(SHAPES[name][0]), inputs_of(name)
    head, rest = advised_cuts(model, model, *inputs)
    values = dict(zip(model.input_names, inputs))
    given = {name: values[name] for name in head.input_names}
    values |= jax.jit(head.run)(given)
    assert "Sigmoid" not in [node.op_type for node in rest.nodes]
    assert_close(rest(*(values[name] for name in rest.input_names)), model(*inputs))


def test_the_cuts_for_zip_map_keep_the_other_output():
    proto = parse(
        """g (float[N,2] x) => (int64[N] label) { p = Softmax(x) label = ArgMax<axis=1, keepdims=0>(p) }"""
    )
    proto.graph.node.insert(
        1, helper.make_node("ZipMap", ["p"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=[4, 7])
    )
    proto.graph.output.append(helper.make_empty_tensor_value_info("maps"))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model, x = jaxonnx.load(proto), np.float32([[0, 0]])
    head, rest = advised_cuts(model, model, x)
    assert head.output_names == ("p", "label")
    label, maps = rest(*jax.jit(head)(x))
    assert label.tolist() == [0] and maps == [{4: 0.5, 7: 0.5}]


def test_the_cuts_follow_what_is_fed_and_use_no_name_of_a_rewrite_or_a_function():
    text = """g (float[1,1,2,2] x) => (int64[4,K] y) {
        a = Neg(x) c = Conv(a, w) r = Relu(c) y = local.Find(r) }
        <domain: "local", opset_import: ["" : 22]> Find (v) => (i) { s = Sign(v) i = NonZero(s) }"""
    model, a = jaxonnx.load(parse(text, w=np.ones((1, 1, 1, 1), np.float32))), normal(1, 1, 2, 2)
    head, rest = advised_cuts(model, lambda a: model.run({"a": a}), a)
    assert_close(rest(jax.jit(head)(a)), np.argwhere(a > 0).T)


def test_no_cut_is_offered_where_nothing_comes_before():
    model = jaxonnx.load(node_model("NonZero", [normal(3)])[0])
    assert advised_cuts(model, model, normal(3)) == []
