"""Weights that are cast by hand get the protection that `astype` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, normal, parse, run_onnxruntime

f32 = np.float32


def by_hand(model, dtype):
    return model.replace(params=jax.tree.map(lambda p: p.astype(dtype), model.params))


each_cast = pytest.mark.parametrize("cast", [by_hand, jaxonnx.Model.astype], ids=["by hand", "astype"])


@each_cast
@pytest.mark.parametrize(
    "squares",
    [
        "p = Pow(h, two) s = ReduceMean(p, last)",
        "p = Mul(h, h) s = ReduceSum(p, last)",
        "s = ReduceSumSquare(h, last)",
        "p = Mul(h, h) s = Add(p, p)",
    ],
)
def test_a_sum_of_squares_does_not_overflow(cast, squares):
    text = f"""g (float[4,8] x) => (float[4,8] y) {{
        h = MatMul(x, w) {squares} length = Sqrt(s) unit = Div(h, length) y = MatMul(unit, v) }}"""
    proto, x = parse(text, w=normal(8, 8), v=normal(8, 8, seed=1), two=f32(2), last=[-1]), 200 * normal(4, 8)
    assert_close([cast(jaxonnx.load(proto), jnp.float16)(x)], run_onnxruntime(proto, {"x": x}), 0, 0.03)


@each_cast
def test_two_masks_give_no_nan(cast):
    text = """g (float[2,2] x, float[2] padded) => (float[2,2] y) { scores = MatMul(x, w)
        a = Add(scores, future) padding = Mul(padded, lowest) b = Add(a, padding) shares = Softmax(b)
        y = MatMul(shares, w) }"""
    lowest = np.finfo(f32).min
    proto = parse(text, w=-50 * np.eye(2, dtype=f32), lowest=lowest, future=f32([[0, lowest], [0, 0]]))
    y = cast(jaxonnx.load(proto), jnp.float16)(np.ones((2, 2), f32), f32([1, 0]))
    assert np.isfinite(y).all() and y[1].tolist() == [0, -50]


@each_cast
def test_a_flow_keeps_the_digits_of_its_positions(cast):
    text = """g (float[1,1,1,600] x) => (float[1,1,600,2] flow) { h = Conv(x, w)
        step = Transpose<perm=[0,2,3,1]>(h)
        at = Add(start, step) grid = Div(at, size) seen = GridSample(x, grid) moved = Sub(at, start)
        g = Conv(seen, w) more = Transpose<perm=[0,2,3,1]>(g) flow = Add(moved, more) }"""
    start = np.stack([np.arange(600, dtype=f32), np.zeros(600, f32)], -1)[None, None]
    proto = parse(text, w=f32([0.5, 0]).reshape(2, 1, 1, 1), start=start, size=f32(700))
    x = np.ones((1, 1, 1, 600), f32)
    assert_close(
        [cast(jaxonnx.load(proto, frozen=["start"]), jnp.bfloat16)(x)],
        run_onnxruntime(proto, {"x": x}),
        0,
        0.01,
    )


ROTARY = parse(
    """g (float[4,1] position, float[4,8] x) => (float[4,8] y) { angle = Mul(position, frequencies)
    c = Cos(angle) h = MatMul(x, w) snake = Mul(h, alpha) s = Sin(snake) r = Mul(s, c) y = MatMul(r, w) }""",
    frequencies=0.37 ** np.arange(8, dtype=f32),
    alpha=np.full(8, 0.5, f32),
    w=normal(8, 8) / 4,
)


@each_cast
def test_frequencies_are_out_of_reach_of_a_cast(cast):
    model, feeds = jaxonnx.load(ROTARY), {"position": 1000 + normal(4, 1), "x": normal(4, 8)}
    assert (set(model.params), set(model.buffers)) == ({"w", "alpha"}, {"frequencies"})
    assert_close([cast(model, jnp.bfloat16)(*feeds.values())], run_onnxruntime(ROTARY, feeds), 0, 0.02)


def test_casting_them_all_the_same_is_an_error():
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), jaxonnx.load(ROTARY))
    with pytest.raises(jaxonnx.InvalidError, match=r"'frequencies' in half precision.*astype"):
        model(normal(4, 1), normal(4, 8))
