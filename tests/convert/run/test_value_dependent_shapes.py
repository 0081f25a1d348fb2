import tracemalloc

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.run.segments import Segments
from tests.support import assert_close, count_compilations, normal, parse, run_onnxruntime

POSITIVES = parse(
    """g (float[N,2] x) => (float[K] y) {
    scaled = Mul(x, w) positive = Greater(scaled, zero)
    [finder] where = NonZero(positive)
    pairs = Transpose(where) picked = GatherND(scaled, pairs) y = Mul(picked, picked) }""",
    w=np.float32([1, 2]),
    zero=np.float32(0),
)


def test_a_plain_call_just_works():
    model = jaxonnx.load(POSITIVES)
    for x in (normal(3, 2), normal(5, 2), -np.ones((3, 2), np.float32)):
        assert_close([model(x)], run_onnxruntime(POSITIVES, {"x": x}))


def test_new_values_of_the_same_shapes_compile_nothing():
    model = jaxonnx.load(POSITIVES)
    model([[1, -1], [-1, 2]])
    with count_compilations() as count:
        assert model([[-1, 3], [4, -2]]).tolist() == [36, 16]
    assert count == []


@pytest.mark.parametrize(
    ("type_", "nodes"),
    [
        ("float", "keep = Greater(x, z) y = Compress(x, keep)"),
        ("int64", "keep = Greater(x, z) y = Compress(x, keep)"),
        ("int64", "at = ArgMin(x) y = Slice(x, ax, at)"),
        ("float", "s = Sign(x) t = ReduceMax(s) n = Cast<to=7>(t) y = Tile(x, n)"),
    ],
)
def test_new_values_of_a_short_input_compile_nothing(type_, nodes):
    text = f"g ({type_}[N] x) => ({type_}[K] y) {{ z = CastLike(ax, x) {nodes} }}"
    proto, x = parse(text, ax=[0]), np.array([1, 2, -1], np.float32 if type_ == "float" else np.int64)
    model = jaxonnx.load(proto)
    model(x)
    with count_compilations() as count:
        assert_close([model(3 * x)], run_onnxruntime(proto, {"x": 3 * x}))
    assert count == []
    assert_close([jax.jit(lambda: model(x))()], run_onnxruntime(proto, {"x": x}))


def test_a_few_long_rows_are_not_padded_to_many():
    text = """g (float[2,512,512] maps, bool[2] keep) => (float[K,512,512] y) {
        kept = Compress<axis=0>(maps, keep) y = Softmax<axis=-1>(kept) }"""
    maps = np.zeros((2, 512, 512), np.float32)
    tracemalloc.start()
    try:
        y, peak = jaxonnx.load(parse(text))(maps, [True, False]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (y.shape, y[0, 0, 0], peak < 8 * maps.nbytes) == ((1, 512, 512), 1 / 512, True)


def test_gradients_pass_outside_jit():
    model = jaxonnx.load(POSITIVES)
    assert jax.grad(lambda p: model.apply(p, [[3, -1], [-1, 2]]).sum())(model.params)["w"].tolist() == [
        18,
        16,
    ]


def test_under_jit_the_error_names_the_node_and_the_way_out():
    with pytest.raises(jaxonnx.Error, match=r"'finder' \(NonZero\).*outside jit"):
        jax.jit(jaxonnx.load(POSITIVES))(normal(3, 2))


def test_a_range_and_a_reshape_on_a_computed_length():
    text = """g (float[1,N] durations) => (float[1,L] y) {
        total = ReduceSum<keepdims=0>(durations) steps = Range(zero, total, one)
        length = Cast<to=7>(total) list = Unsqueeze(length, axes) shape = Concat<axis=0>(rows, list)
        y = Reshape(steps, shape) }"""
    model = jaxonnx.load(parse(text, zero=np.float32(0), one=np.float32(1), axes=[0], rows=[1]))
    assert [model(x).tolist() for x in ([[1, 2]], [[1, 1]])] == [[[0, 1, 2]], [[0, 1]]]


def test_shape_arithmetic_compiles_nothing_of_its_own():
    text = """g (float[N,2,3] x) => (float[N,6] y) { shape = Shape(x) n = Gather(shape, first)
        target = Concat<axis=0>(n, rest) y = Reshape(x, target) }"""
    model, x = jaxonnx.load(parse(text, first=[0], rest=[-1])), normal(4, 2, 3)
    with count_compilations() as count:
        assert_close(model(x), x.reshape(4, 6))
    assert len(count) == 1


def test_an_input_that_decides_a_shape_is_static_by_itself():
    model = jaxonnx.load(parse("g (float[6] x, int64[2] shape) => (float[A,B] y) { y = Reshape(x, shape) }"))
    assert model(normal(6), jax.numpy.array([3, 2])).shape == (3, 2)
    assert jax.jit(lambda x: model(x, [2, 3]))(normal(6)).shape == (2, 3)
    with pytest.raises(jaxonnx.Error, match=r"\(Reshape\).*'shape'.*static"):
        jax.jit(model)(normal(6), np.array([2, 3]))


def test_a_rare_operator_folds_where_a_shape_needs_it():
    text = """g (float[N,M] x) => (float[K] y) { shape = Shape(x) products = CumProd(shape, axis)
        size = Gather(products, last) y = Reshape(x, size) }"""
    assert jax.jit(jaxonnx.load(parse(text, 26, axis=0, last=[-1])))(normal(2, 3)).shape == (6,)


def test_strings_meet_computed_indices_on_the_host():
    text = (
        "g (float[N,2] x) => (string[N] y) { best = ArgMax<axis=1, keepdims=0>(x) y = Gather(labels, best) }"
    )
    model = jaxonnx.load(parse(text, labels=np.array(["cat", "dog"], object)))
    assert model([[0, 1], [1, 0]]).tolist() == ["dog", "cat"]


def test_a_float_that_decides_a_shape_keeps_its_gradient():
    text = """g (float[N] x) => (float[] y) {
        total = ReduceSum<keepdims=0>(x) step = Div(total, seven) steps = Range(step, total, step)
        y = Div(steps, total) z = Mul(y, total) }"""
    model = jaxonnx.load(parse(text, seven=np.float32(3.5)))
    for size in (2, 100):  # on each side of the size at which an input turns static
        x = np.full(size, 7 / size, np.float32)
        # z is total * (1, 2, 3) / 3.5, and y does not depend on the total.
        by_z, by_y = (
            jax.grad(lambda x, name=name: model.run({"x": x}, outputs=[name])[name].sum())(x) for name in "zy"
        )
        assert_close([by_z, by_y], [np.full(size, 6 / 3.5), np.zeros(size)])


def test_range_has_a_gradient_in_its_start_and_step():
    gradients = jax.grad(lambda *bounds: jaxonnx.ops.range(*bounds).sum(), (0, 1, 2))(1.0, 7.5, 2.0)
    assert_close(gradients, [4.0, 0.0, 6.0])


def test_one_unusual_call_does_not_slow_the_next(monkeypatch):
    text = """g (float[N] x) => (float[K] y) {
        s = ArgMax(x) e = Add(s, w) count = Size(x) big = Greater(count, many)
        y = If(big) <then_branch = a () => (float[K] t) { t = Slice(x, s, e) },
                     else_branch = b () => (float[K] u) { u = Neg(x) }> }"""
    model = jaxonnx.load(parse(text, w=[2], many=np.int64(80)))
    assert model(np.arange(100, dtype=np.float32)).tolist() == [99]
    monkeypatch.setattr(Segments, "run", None)
    assert model(np.ones(70, np.float32)).tolist() == [-1] * 70
