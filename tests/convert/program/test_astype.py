"""`model.astype`: what goes to half precision, and what must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from tests.copies import COPIES
from tests.support import assert_close, normal, parse, run_onnxruntime

X = normal(8, 6)
NETWORK = parse(
    """g (float[N,6] x) => (float[N,6] y) {
        h = Gemm(x, w, b) n = BatchNormalization(h, gain, shift, mean, variance) y = MatMul(n, v) }""",
    13,
    **{name: normal(6, 6, seed=i) / 2 for i, name in enumerate("wv")},
    **{name: 1 + normal(6, seed=i) ** 2 for i, name in enumerate(["b", "gain", "shift", "mean", "variance"])},
)


def halves(model):
    return {name for name, value in (model.params | model.buffers).items() if value.itemsize == 2}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "float16"])
def test_layers_are_cast_frozen_or_not_and_statistics_are_not(dtype):
    model = jaxonnx.load(NETWORK, frozen=["w"])
    half = model.astype(dtype)
    assert halves(half) == {"w", "b", "gain", "shift", "v"}
    assert half(X).dtype == dtype
    assert_close([half(X)], run_onnxruntime(NETWORK, {"x": X}), 0.02, 0.05)
    assert halves(model) == set()


def test_running_statistics_take_steps_that_half_precision_would_lose():
    half = jaxonnx.load(NETWORK).astype(jnp.bfloat16)
    batch = half.run({"x": X}, outputs=["h"])["h"].astype(np.float32)
    _, buffers = half.apply_training(half.params, half.buffers, X)
    assert_close(buffers["mean"], 0.9 * np.asarray(half.buffers["mean"]) + 0.1 * np.mean(batch, 0))


FREQUENCIES = np.float32(10000 ** -(np.arange(8) / 8))
ANGLES = np.arange(1024, dtype=np.float32)[:, None] * FREQUENCIES


@pytest.mark.parametrize(
    ("nodes", "table"),
    [
        (
            """p = Cast<to=1>(at) u = Unsqueeze(p, last) f = CastLike(table, p) half = MatMul(u, f)
            a = Concat<axis=1>(half, half) c = Cos(a)""",
            FREQUENCIES[None, :4],
        ),
        ("p = Cast<to=1>(at) u = Unsqueeze(p, last) a = Mul(u, table) c = Cos(a)", FREQUENCIES),
        ("a = Gather(table, at) c = Cos(a)", ANGLES),
        ("c = Gather(table, at)", np.cos(ANGLES)),
    ],
    ids=["a product", "a vector", "a table of angles", "a table of cosines"],
)
def test_a_rotary_table_is_right_at_position_1000(nodes, table):
    text = f"""g (int64[N] ids, int64[N] at) => (float[N,8] y) {{ {nodes}
        e = Gather(words, ids) q = MatMul(e, w) turned = Mul(q, c) y = MatMul(turned, v) }}"""
    proto = parse(text, table=table, last=[1], words=normal(5, 8), w=normal(8, 8), v=normal(8, 8, seed=1))
    half, feeds = jaxonnx.load(proto).astype(jnp.bfloat16), {"ids": [1, 2, 3], "at": [999, 1000, 1001]}
    assert halves(half) == {"words", "w", "v"}
    (expected,) = run_onnxruntime(proto, feeds)
    assert_close(half(*feeds.values()), expected, 0, abs(expected).max() / 50)


def test_a_flow_that_is_learned_keeps_its_pixels():
    text = "g (float[1,1,1,512] x) => (float[] y) { h = Conv(x, w) y = GridSample(h, grid) }"
    grid = np.stack([(np.arange(512) + 0.5) / 256 - 1, np.zeros(512)], -1).astype("f")[None, None]
    model = jaxonnx.load(parse(text, w=np.ones((1, 1, 1, 1), "f"), grid=grid), trainable=["grid"])
    stripes = np.float32(np.arange(512) % 2).reshape(1, 1, 1, 512)
    assert halves(model.astype(jnp.bfloat16)) == {"w"}
    assert_close(model.astype(jnp.bfloat16)(stripes), stripes, 0, 1e-3)


def test_a_detector_adds_its_anchors_in_float32():
    text = """g (float[8,6] x) => (float[] y, float[] scores) { h = MatMul(x, w) s = Sigmoid(h)
        boxes = Add(s, anchors) scores = Mul(s, two) y = Concat<axis=1>(boxes, scores) }"""
    proto = parse(text, w=normal(6, 6), anchors=600 + normal(8, 6), two=np.float32(2))
    y, scores = jaxonnx.load(proto).astype(jnp.bfloat16)(X)
    assert_close(y, run_onnxruntime(proto, {"x": X})[0], 0, 0.03)
    assert scores.dtype == jnp.bfloat16


def test_a_norm_that_is_spelled_out_does_not_overflow_float16():
    text = """g (float[8,6] x) => (float[8,6] y) { h = MatMul(x, w) p = Pow(h, two) m = ReduceMean(p, last)
        r = Sqrt(m) n = Div(h, r) y = Mul(n, v) }"""
    proto = parse(text, w=300 * normal(6, 6), v=normal(6), two=np.float32(2), last=[1])
    y = jaxonnx.load(proto).astype(jnp.float16)(X)
    assert y.dtype == np.float16
    assert_close([y], run_onnxruntime(proto, {"x": X}), 0, 0.02)


def test_inside_a_loss_it_gives_float32_gradients():
    model = jaxonnx.load(NETWORK)

    def gradients(dtype):
        return jax.grad(lambda p: model.replace(params=p).astype(dtype)(X).astype("f").sum())(model.params)

    mixed, exact = jax.jit(lambda: (gradients(jnp.bfloat16), gradients(jnp.float32)))()
    assert {g.dtype for g in mixed.values()} == {np.dtype("f")}
    assert_close(mixed, exact, 0.03, 0.1)


@pytest.mark.parametrize("copied", COPIES)
def test_the_type_holds_wherever_the_model_goes(copied):
    model = jaxonnx.load(NETWORK)
    half = model.astype(jnp.bfloat16)
    for copy in (copied(half), half.cut(), half.replace(), model.astype(jnp.bfloat16)):
        assert halves(copy) == halves(half)
        assert_close(copy(X), half(X), 0, 0)
    back = half.astype(np.float32)
    assert jax.tree.structure(back) == jax.tree.structure(model)
    assert_close(jaxonnx.load(half.to_proto()).params, back.params, 0, 0)


def test_a_float16_file_widens():
    proto = parse("g (float16[1] x) => (float16[1] y) { y = MatMul(x, w) }", w=np.float16([[300]]))
    assert jaxonnx.load(proto).astype(np.float32)(np.float32([300])).tolist() == [90000]


def test_a_weight_past_the_type_s_range_is_named():
    model = jaxonnx.load(NETWORK)
    with pytest.warns(jaxonnx.ModelWarning, match="'b' are clipped"):
        half = model.replace(params={**model.params, "b": np.full(6, -1e9, "f")}).astype(np.float16)
    assert half.params["b"].tolist() == [-65504] * 6


@pytest.mark.parametrize("dtype", [np.int8, np.float64, jnp.float8_e4m3fn, "half precision", None])
def test_another_type_is_refused(dtype):
    with pytest.raises(jaxonnx.InvalidError, match="expected one of 'bfloat16'"):
        jaxonnx.load(NETWORK).astype(dtype)
