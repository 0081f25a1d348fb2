"""Slices whose bounds are traced. A plain call is always exact, and so is jit where the bounds are known."""

import jax
import numpy as np
import pytest

import jaxonnx
from tests.support import (
    assert_close,
    called_at_free_sizes,
    count_compilations,
    normal,
    parse,
    run_onnxruntime,
)

NUMBERS = {"ax": [0], "one": [1], "four": [4], "back": [-1], "zeros": np.zeros(3, np.float32), "yes": True}


def summing(bounds, count, state="", inputs=""):
    """Sums x[s:e] times its size over a loop. `u` is the iteration; `at` starts at 0 and becomes `next`."""
    text = f"""g (float[N,3] x {inputs}) => (float[3] y) {{
        y, last = Loop(count, yes, zeros, ax) <body = b (int64 i, bool c, float[3] old, int64[1] at)
            => (bool d, float[3] new, int64[1] next) {{
            d = Identity(c) u = Unsqueeze(i, ax) {state or "next = Identity(at)"} {bounds}
            part = Slice(x, s, e, ax, step) sum = ReduceSum<keepdims=0>(part, ax)
            size = Size(part) weight = Cast<to=1>(size) term = Mul(sum, weight) new = Add(old, term) }}> }}"""
    step = [-1] if "back" in bounds else [1]
    return parse(text, count=np.int64(count), step=step, cuts=[0, 2, 6, 7, 12], **NUMBERS)


KNOWN_BOUNDS = {
    "a short last chunk": ("s = Mul(u, four) e = Add(s, four)", 3, ""),
    "chunks past the end": ("s = Mul(u, four) e = Add(s, four)", 5, ""),
    "sliding off the end": ("s = Identity(u) e = Add(s, four)", 10, ""),
    "across zero": ("s = Sub(u, four) e = Add(s, one)", 8, ""),
    "backwards": ("s = Mul(u, four) t = Mul(four, back) e = Add(s, t)", 4, ""),
    "a carried start": ("s = Identity(at) e = Add(s, four)", 3, "next = Add(at, four)"),
    "a table": ("v = Add(u, one) s = Gather(cuts, u) e = Gather(cuts, v)", 4, ""),
    "growing": ("s = Identity(ax) e = Mul(u, one)", 20, ""),
}


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("name", KNOWN_BOUNDS)
def test_known_bounds_are_exact_under_jit_too(name):
    proto, x = summing(*KNOWN_BOUNDS[name]), normal(25 if name == "growing" else 10, 3)
    model, (expected,) = jaxonnx.load(proto), run_onnxruntime(proto, {"x": x})
    assert_close([model(x), jax.jit(model)(x)], [expected, expected], 1e-4)
    # The result is linear in x.
    assert_close((jax.jit(jax.grad(lambda x: model(x).sum()))(x) * x).sum(), expected.sum(), 1e-4, 1e-3)


@pytest.mark.parametrize("name", ["a short last chunk", "a carried start"])
def test_a_short_last_chunk_does_not_unroll_the_loop(name):
    bounds, _, state = KNOWN_BOUNDS[name]
    lengths = set()
    for count in (5, 3000):
        function, x = jax.jit(jaxonnx.load(summing(bounds, count, state))), np.ones((4 * count - 2, 3), "f")
        lengths.add(function.lower(x).as_text().count("\n"))
        assert function(x).tolist() == [48 * (count - 1) + 12] * 3
    assert len(lengths) == 1


def in_chunks(going="Identity(c)", start="Mul(u, four)"):
    text = f"""g (float[N] x) => (float[1] y) {{ size = Shape(x) above = Add(size, three)
        chunks = Div(above, four)
        y, last = Loop(chunks, yes, zero, ax) <body = b (int64 i, bool c, float[1] old, int64[1] at)
            => (bool d, float[1] new, int64[1] next) {{ u = Unsqueeze(i, ax) s = {start} e = Add(s, four)
            part = Slice(x, s, e) sum = ReduceSum(part) new = Add(old, sum) next = Add(at, four)
            d = {going} }}> }}"""
    return jaxonnx.load(parse(text, three=[3], zero=np.float32([0]), enough=np.float32([20]), **NUMBERS))


def test_a_short_last_chunk_is_exact_in_a_loop_that_may_stop_early():
    model = in_chunks(going="Less(new, enough)")
    assert [jax.jit(model)(np.full(10, x, np.float32)).item() for x in (1, 3)] == [10, 24]
    assert jax.jit(jax.grad(lambda x: model(x).sum()))(np.ones(10, np.float32)).tolist() == [1] * 10


@pytest.mark.parametrize("start", ["Mul(u, four)", "Identity(at)"])
def test_chunks_of_a_free_axis_are_exact_or_refused(start):
    model, x = in_chunks(start=start), np.arange(12, dtype=np.float32)
    assert called_at_free_sizes(model, ["4 * n"], [(x,)])[0].item() == 66
    with pytest.raises(jaxonnx.NotKnownError, match="multiple of the window"):
        called_at_free_sizes(model, ["n"], [(x[:10],)])


def test_nested_loops_tile_an_image_with_short_edges():
    text = """g (float[H,W] x) => (float y) {
        y = Loop(three, yes, zero) <body = b (int64 i, bool c, float a) => (bool d, float total) {
            d = Identity(c) u = Unsqueeze(i, ax)
            total = Loop(three, yes, a) <body = b2 (int64 j, bool c2, float old) => (bool d2, float new) {
                d2 = Identity(c2) v = Unsqueeze(j, ax) both = Concat<axis=0>(u, v)
                s = Mul(both, four) e = Add(s, four) tile = Slice(x, s, e)
                mean = ReduceMean<keepdims=0>(tile) new = Add(old, mean) }> }> }"""
    proto, x = parse(text, three=np.int64(3), zero=np.float32(0), **NUMBERS), normal(10, 9)
    assert_close([jax.jit(jaxonnx.load(proto))(x)], run_onnxruntime(proto, {"x": x}))


def test_a_scan_over_known_starts():
    text = """g (float[10] x) => (float[K,1] y) { y = Scan(starts) <num_scan_inputs=1,
        body = b (int64[1] s) => (float[1] m) {
            e = Add(s, four) part = Slice(x, s, e) m = ReduceMean(part) }> }"""
    for starts in ([[0], [6]], [[0], [8]]):
        proto = parse(text, starts=starts, four=[4])
        assert_close([jax.jit(jaxonnx.load(proto))(normal(10))], run_onnxruntime(proto, {"x": normal(10)}))


@pytest.mark.parametrize("count", [4, 70])
def test_boundaries_that_the_users_jit_closes_over(count):
    proto = summing("v = Add(u, one) s = Gather(given, u) e = Gather(given, v)", 4, inputs=", int64[K] given")
    model, x, cuts = jaxonnx.load(proto), normal(10, 3), np.resize([0, 2, 6, 7, 12], count + 1)
    (expected,) = run_onnxruntime(proto, {"x": x, "given": cuts})
    assert_close([model(x, cuts), jax.jit(lambda x: model(x, cuts))(x)], [expected, expected], 1e-4)


AT_THE_PEAK = parse(
    """g (float[1,N] x) => (float[1,K] y) {
        s = ArgMax<axis=1, keepdims=0>(x) e = Add(s, four) y = Slice(x, s, e, one) }""",
    **NUMBERS,
)


def peaked(position):
    return np.where(np.arange(100) == position, 500, np.arange(100)).astype(np.float32)[None]


def test_a_start_that_is_data_is_exact_in_a_plain_call_and_compiles_once_for_each_length():
    model = jaxonnx.load(AT_THE_PEAK)
    assert [model(peaked(at)).tolist() for at in (98, 3)] == [[[500, 99]], [[500, 4, 5, 6]]]
    x = jax.device_put(peaked(50))
    with count_compilations() as count:
        y = model(x)
    assert (y.tolist(), count) == ([[500, 51, 52, 53]], [])
    assert jax.grad(lambda x: model(x).sum())(peaked(98)).sum() == 2


def test_under_jit_a_start_that_is_data_reads_nan_past_the_end():
    function = jax.jit(jaxonnx.load(AT_THE_PEAK))
    assert function(peaked(3)).tolist() == [[500, 4, 5, 6]]
    assert_close(function(peaked(98)), np.float32([[500, 99, np.nan, np.nan]]))


def test_a_start_that_is_data_inside_a_loop():
    proto = summing("column = Gather<axis=1>(x, u) s = ArgMax<keepdims=0>(column) e = Add(s, four)", 3)
    model, x = jaxonnx.load(proto), normal(30, 3)
    for peaks in ([1, 7, 20], [1, 28, 29]):
        x[peaks, range(3)] = x.max() + 1
        assert_close([model(x)], run_onnxruntime(proto, {"x": x}), 1e-4)
        assert np.isnan(jax.jit(model)(x)).all() == (max(peaks) > 26)


@pytest.mark.parametrize("index", ["Gather(x, i)", "GatherND(x, u)", "Squeeze(x, ax)"])
@pytest.mark.parametrize("count", ["Shape<end=1>(x)", "ArgMax<keepdims=0>(mask)"])
def test_a_loop_that_never_runs_may_index_an_empty_tensor(index, count):
    text = f"""g (float[N,3] x, float[100,1] mask) => (float[3] y) {{ list = {count} n = Squeeze(list)
        y = Loop(n, yes, zeros) <body = b (int64 i, bool c, float[3] old) => (bool d, float[3] new) {{
            d = Identity(c) u = Unsqueeze(i, ax) row = {index} new = Add(old, row) }}> }}"""
    model, inputs = jaxonnx.load(parse(text, **NUMBERS)), (normal(0, 3), np.zeros((100, 1), np.float32))
    assert model(*inputs).tolist() == [0, 0, 0]
    if "Shape" in count or "Gather" in index:
        assert jax.jit(model)(*inputs).tolist() == [0, 0, 0]
