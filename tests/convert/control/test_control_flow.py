import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxonnx
from tests.support import assert_close, normal, parse, run_onnxruntime

ONE, TRUE = np.int64([1]), np.array(True)

BRANCHES = """g (float[3] x) => (float[3] y) {
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[3] t) { t = Mul(x, w) },
        else_branch = b () => (float[3] t) { t = Neg(x) }>
}"""


def test_a_traced_condition_compiles_batches_and_differentiates():
    model = jaxonnx.load(parse(BRANCHES, zero=np.float32(0), w=np.float32([1, 2, 3])))
    x = np.float32([[1, 1, 2], [-1, -1, -2]])
    assert_close(jax.jit(jax.vmap(model))(x), np.float32([[1, 2, 6], [1, 1, 2]]))
    assert_close(jax.jit(jax.grad(lambda p, x: model.apply(p, x).sum()))(model.params, x[0])["w"], x[0])


SQUEEZE_IF_ONE = """g (float[N,2] x) => (float y) {
    rows = Shape<end=1>(x)
    lone = Equal(rows, one)
    y = If(lone) <
        then_branch = a () => (float[2] t) { t = Squeeze(x) },
        else_branch = b () => (float[N,2] t) { t = Identity(x) }>
}"""


def test_a_condition_on_shapes_picks_between_ranks_under_jit():
    function = jax.jit(jaxonnx.load(parse(SQUEEZE_IF_ONE, one=ONE)))
    assert (function(normal(1, 2)).shape, function(normal(3, 2)).shape) == ((2,), (3, 2))


def test_a_flag_picks_between_shapes():
    text = """g (bool flag, float[2,2] x) => (float y) { y = If(flag) <
        then_branch = a () => (float[1,4] t) { t = Flatten<axis=0>(x) },
        else_branch = b () => (float[2,2] t) { t = Identity(x) }> }"""
    model = jaxonnx.load(parse(text))
    assert model(True, normal(2, 2)).shape == (1, 4)
    assert jax.jit(lambda x: model(False, x))(normal(2, 2)).shape == (2, 2)
    with pytest.raises(jaxonnx.Error, match=r"\(If\).*outside jit"):
        jax.jit(model)(True, normal(2, 2))


RECURRENCE = """g (float[T,3] x, float[3] h0) => (float[3] h, float[T,3] all, float[T,3] joined) {
    shape = Shape<end=1>(x)
    steps = Squeeze(shape)
    empty = SequenceEmpty()
    h, list, all = Loop(steps, yes, h0, empty)
        <body = b (int64 i, bool go, float[3] old, seq(float[3]) before)
            => (bool still, float[3] new, seq(float[3]) after, float[3] row) {
        next = Add(i, step)
        start = Unsqueeze(i, axes)
        end = Unsqueeze(next, axes)
        window = Slice(x, start, end, axes)
        item = Squeeze(window, axes)
        mixed = MatMul(old, w)
        sum = Add(mixed, item)
        new = Tanh(sum)
        row = Neg(new)
        after = SequenceInsert(before, new)
        still = Identity(go)
    }>
    joined = ConcatFromSequence<axis=0, new_axis=1>(list)
}"""


@pytest.fixture(scope="module")
def recurrence():
    return parse(RECURRENCE, yes=TRUE, step=np.int64(1), axes=np.int64([0]), w=normal(3, 3))


def test_a_loop_with_captured_weights_slices_and_a_growing_sequence(recurrence):
    model, x, h0 = jaxonnx.load(recurrence), normal(5, 3), normal(3)
    assert_close(jax.jit(model)(x, h0), run_onnxruntime(recurrence, {"x": x, "h0": h0}))

    def by_hand(w):
        h, total = h0, 0
        for row in x:
            h = jnp.tanh(h @ w + row)
            total += h.sum()
        return total

    gradient = jax.jit(jax.grad(lambda p: model.apply(p, x, h0)[2].sum()))(model.params)
    assert_close(gradient["w"], jax.grad(by_hand)(model.params["w"]))


def test_the_program_does_not_grow_with_the_trip_count(recurrence):
    function = jax.jit(jaxonnx.load(recurrence))
    assert len({function.lower(normal(n, 3), normal(3)).as_text().count("\n") for n in (4, 400)}) == 1


def test_a_loop_of_no_iterations():
    text = """g (int64 n, float[2] x) => (float[2] y, float[N,2] rows) {
        y, rows = Loop(n, "", x)
            <body = b (int64 i, bool go, float[2] a) => (bool still, float[2] b, float[2] c) {
            still = Identity(go) b = Neg(a) c = Identity(a) }> }"""
    y, rows = jaxonnx.load(parse(text))(0, [1, 2])
    assert (y.tolist(), rows.shape) == ([1, 2], (0, 2))


def doubling(trips='""', rows=False):
    """Doubles x until it passes 100."""
    text = f"""g (float x) => (float y {", float[N] rows" * rows}) {{
        y {", rows" * rows} = Loop({trips}, yes, x) <body = b (int64 i, bool go, float old)
                => (bool still, float new {", float row" * rows}) {{
            new = Add(old, old) still = Less(new, limit) row = Identity(old) }}> }}"""
    return parse(text, yes=TRUE, limit=np.float32(100), three=np.int64(3), forever=np.int64(2**63 - 1))


@pytest.mark.parametrize("trips", ['""', "forever"])
def test_an_unbounded_loop_runs_and_asks_for_a_limit_to_differentiate(trips):
    model = jaxonnx.load(doubling(trips))
    assert jax.jit(jax.vmap(model))(np.float32([1, 30])).tolist() == [128, 120]
    assert jax.jvp(model, (1.0,), (1.0,))[1] == 128
    with pytest.raises(jaxonnx.Error, match="max_loop_iterations"):
        jax.grad(model)(1.0)
    assert jax.jit(jax.grad(jaxonnx.load(doubling(trips), max_loop_iterations=7)))(1.0) == 128


def test_a_limit_that_is_too_low_is_never_silent():
    model = jaxonnx.load(doubling(), max_loop_iterations=6)
    with pytest.raises(jaxonnx.Error, match="still running after max_loop_iterations=6"):
        model(1.0)
    assert np.isnan(jax.jit(jax.value_and_grad(model))(1.0)).all()


def test_a_bounded_loop_that_stops_early_differentiates():
    gradient = jax.jit(jax.grad(jaxonnx.load(doubling("three"))))
    assert (gradient(1.0), gradient(30.0)) == (8, 4)


def test_scan_outputs_whose_length_depends_on_values():
    model = jaxonnx.load(doubling(rows=True))
    assert [model(x)[1].tolist() for x in (20.0, 60.0)] == [[20, 40, 80], [60]]
    with pytest.raises(jaxonnx.Error, match=r"\(Loop\).*outside jit"):
        jax.jit(model)(1.0)


def test_a_loop_whose_state_changes_shape_unrolls():
    text = """g (float[N] x) => (float[M] y) {
        y = Loop(three, yes, x) <body = b (int64 i, bool go, float[K] a) => (bool still, float[L] b) {
            still = Identity(go) b = Concat<axis=0>(a, x) }> }"""
    model = jaxonnx.load(parse(text, three=np.int64(3), yes=TRUE))
    assert jax.jit(jax.grad(lambda x: model(x).sum()))(normal(2)).tolist() == [4, 4]


def test_scan_with_axes_directions_and_captured_weights():
    text = """g (float[2] h, float[2,T] x) => (float[2] last, float[2,T] ys) {
        last, ys = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[2] old, float[2] item) => (float[2] new, float[2] y) {
                scaled = Mul(old, w) new = Add(scaled, item) y = Identity(new) }> }"""
    proto, feeds = (
        parse(text, w=np.float32([2, 3])),
        {"h": np.ones(2, np.float32), "x": np.zeros((2, 3), np.float32)},
    )
    model = jaxonnx.load(proto)
    assert_close(model(*feeds.values()), run_onnxruntime(proto, feeds))
    assert jax.grad(lambda p: model.apply(p, *feeds.values())[0].sum())(model.params)["w"].tolist() == [
        12,
        27,
    ]


def test_a_traced_slice_start_under_jit():
    text = """g (float[6] x, int64[1] i) => (float[2] y) { start = Mul(i, two) next = Add(i, one)
        end = Mul(next, two) y = Slice(x, start, end) }"""
    model, x = jaxonnx.load(parse(text, one=ONE, two=2 * ONE)), np.arange(6, dtype=np.float32)
    assert jax.jit(jax.vmap(model, (None, 0)))(x, np.array([[2], [-2]])).tolist() == [[4, 5], [2, 3]]
    assert model(x, [3]).shape == (0,)
    assert np.isnan(jax.jit(model)(x, np.array([3]))).all()


def test_sequences_go_in_and_out_as_lists():
    text = """g (seq(float[N]) xs, float[4] x) => (seq(float[N]) ys, seq(float[1]) parts) {
        ys = SequenceInsert(xs, x) parts = SplitToSequence(x) }"""
    ys, parts = jaxonnx.load(parse(text))([[1.0], [2.0, 3.0]], [4, 5, 6, 7])
    assert [y.tolist() for y in ys] == [[1], [2, 3], [4, 5, 6, 7]]
    assert isinstance(parts, list)
    assert [part.tolist() for part in parts] == [[4], [5], [6], [7]]


def test_local_functions_use_their_own_opset_and_attributes():
    text = """g (float[1,2,2] x) => (float[1,2,2] y) { t = local.Old<slope=0.5>(x) y = local.Old(t) }
        <domain: "local", opset_import: ["" : 11]>
        Old <slope: float = 0.25> (a) => (b) {
            t = Softmax(a) n = Neg(t) b = LeakyRelu<alpha: float = @slope>(n) }"""
    assert_close(jaxonnx.load(parse(text))(np.zeros((1, 2, 2))), np.full((1, 2, 2), -0.0625))


@pytest.mark.parametrize("count", [256, 257, 600_000_000])
def test_a_loop_that_stops_early_does_not_run_its_whole_count(count):
    """All 600 million steps would take minutes under `vmap`, and gigabytes for the gradient."""
    text = """g (float x) => (float y) { y = Loop(count, yes, x) <body = b (int64 i, bool c, float value)
        => (bool going, float next) { next = Mul(value, two) going = Less(next, enough) }> }"""
    model = jaxonnx.load(
        parse(text, count=np.int64(count), yes=TRUE, two=np.float32(2), enough=np.float32(100))
    )
    found = jax.jit(jax.vmap(jax.value_and_grad(model)))(np.float32([1, 30]))
    assert [y.tolist() for y in found] == [[128, 120], [128, 4]]


def test_a_long_loop_that_could_stop_early_runs_exactly_its_count():
    text = """g (float x) => (float y) { y = Loop(count, yes, x) <body = b (int64 i, bool c, float value)
        => (bool going, float next) { next = Add(value, x) going = Greater(next, x) }> }"""
    model = jaxonnx.load(parse(text, count=np.int64(700), yes=TRUE))
    assert [y.item() for y in jax.value_and_grad(model)(2.0)] == [1402, 701]


def test_each_iteration_draws_anew():
    text = """g (float[4] x) => (float[3,4] rows) { rows = Loop(three, yes) <body = b (int64 i, bool go)
        => (bool still, float[4] row) { still = Identity(go) row = RandomNormalLike(x) }> }"""
    model = jaxonnx.load(parse(text, three=np.int64(3), yes=TRUE))
    rows = model(normal(4))
    assert len(np.unique(rows)) == 12
    assert not np.any(model(normal(4)) == rows)
    keyed = [model.apply({}, normal(4), key=jax.random.key(seed)) for seed in (1, 1, 2)]
    assert_close(keyed[0], keyed[1], 0, 0)
    assert not np.any(keyed[0] == keyed[2])


@pytest.mark.parametrize(
    "nodes",
    [
        """y = If(go) <then_branch = a () => (float[3] t) { t = Mul(x, w) },
            else_branch = b () => (float[3] u) { u = Neg(w) }>""",
        """y = Loop(three, go, w) <body = b (int64 i, bool c, float[3] old) => (bool d, float[3] new) {
            product = Mul(old, w) new = Add(product, x)
            top = ReduceMax<keepdims=0>(new) d = Less(top, five) }>""",
        """y = Scan(w, x) <num_scan_inputs=1,
            body = b (float[3] old, float item) => (float[3] new) { new = Mul(old, item) }>""",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_devices_take_their_own_ways_under_shard_map(nodes):
    text = f"""g (float[3] x) => (float[3] y) {{
        total = ReduceSum<keepdims=0>(x) go = Less(total, five) {nodes} }}"""
    proto = parse(text, w=np.float32([1, 2, 0.5]), five=np.float32(5), three=np.int64(3))
    model, rows = (
        jaxonnx.load(proto, trainable=["w"]),
        np.float32([[1, 0, 1], [4, 4, 4], [0, 3, 0], [-1, -2, 1]]),
    )
    gradient = jax.grad(lambda params, x: model.apply(params, x[0]).sum())
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    sharded = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P())
    expected = sum(gradient(model.params, row[None])["w"] for row in rows)
    assert_close(jax.jit(sharded)(model.params, rows)["w"], expected)
