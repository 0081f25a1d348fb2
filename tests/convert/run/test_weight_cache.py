"""`model(x)` does the work on its weights once, and never gives a stale result."""

import gc
import pickle

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx._convert.run import weight_cache, weight_work
from tests.support import assert_close, count_compilations, node_model, normal, parse, run_onnxruntime

X, W = normal(3, 64), normal(64, 64)
CODES = (W * 30).astype(np.int8)
HALF = np.float16
PACKED = CODES.view(np.uint8).reshape(128, 2, 16)


def scaled(w=W):
    text = "g (float[N,64] x) => (float[N,M] y) { e = Tanh(w) t = Transpose(e) y = MatMul(x, t) }"
    return jaxonnx.load(parse(text, w=w))


def kept_shapes(model):
    return (
        sorted(y.shape for y in weight_cache._CACHE[model].results.values())
        if model in weight_cache._CACHE
        else []
    )


CASES = {
    "MatMul": ([X.astype(HALF), W.astype(HALF) / 8], {}, (64, 64)),
    "Gemm": ([X.astype(HALF), W.astype(HALF) / 8, W[0].astype(HALF)], {"transB": 1, "alpha": 0.5}, (64, 64)),
    "Conv": ([normal(1, 16, 5, 5, dtype=HALF), W.reshape(64, 16, 2, 2).astype(HALF) / 8], {}, (64, 16, 2, 2)),
    "MatMulNBits": (
        [X, PACKED, normal(256) / 50, None, None, normal(128)],
        {"domain": "com.microsoft", "opset": 1, "K": 64, "N": 128, "block_size": 32, "bits": 4},
        (128, 64),
    ),
}


@pytest.mark.parametrize("op_type", CASES)
def test_prepared_weights_give_onnx_runtimes_result(op_type):
    inputs, options, shape = CASES[op_type]
    proto, feeds = node_model(op_type, inputs, stored=range(1, 6), **options)
    model, (expected,) = jaxonnx.load(proto), run_onnxruntime(proto, feeds)
    y, tolerance = model(inputs[0]), 4 * np.finfo(expected.dtype).eps + 1e-5
    assert y.dtype == expected.dtype and kept_shapes(model) == [shape]
    assert_close(y, expected, tolerance, tolerance)


def test_dequantised_weights_are_kept_and_a_second_call_compiles_nothing():
    text = "g (float[3,64] x) => (float[3,64] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    model = jaxonnx.load(parse(text, q=CODES, s=np.float32(0.25)))
    assert_close(model(X), X @ (CODES / 4), 1e-4, 1e-4)
    first = weight_cache._CACHE[model].results["w"]
    with count_compilations() as seen:
        assert_close(model.run({"x": X})["y"], X @ (CODES / 4), 1e-4, 1e-4)
    assert not seen and weight_cache._CACHE[model].results["w"] is first


@pytest.mark.parametrize(
    ("rows", "most_bytes", "is_kept"), [(64, 2**14, True), (63, 2**14, False), (65, 2**14, False)]
)
def test_only_results_between_the_limits_are_kept(rows, most_bytes, is_kept, monkeypatch):
    monkeypatch.setattr(weight_work, "MOST_KEPT_BYTES", most_bytes)
    model = scaled(w := normal(rows, 64))
    assert_close(model(X), X @ np.tanh(w).T)
    assert kept_shapes(model) == [(rows, 64)] * is_kept


def test_changed_weights_are_never_stale():
    model = scaled()
    assert_close(model(X), X @ np.tanh(W).T)
    assert_close(model.replace(params={"w": W * 2})(X), X @ np.tanh(W * 2).T)
    assert_close(model.run({"x": X, "w": -W})["y"], X @ np.tanh(-W).T)
    assert_close(model.run({"x": X, "e": W})["y"], X @ W.T)
    model.params["w"] = model.params["w"] / 2
    assert_close(model(X), X @ np.tanh(W / 2).T)
    model.params["w"] = mutable = W.copy()
    jax.block_until_ready(model(X))
    mutable *= 3
    assert_close(model(X), X @ np.tanh(W * 3).T)


def test_transformations_keep_no_tracer_and_lose_no_gradient():
    model = scaled()
    assert_close(jax.jit(lambda: model(X))(), X @ np.tanh(W).T)
    assert_close(model(X), X @ np.tanh(W).T)
    assert_close(jax.grad(lambda m: m(X).sum())(model).params["w"], X.sum(0) * (1 - np.tanh(W) ** 2), 1e-4)
    assert_close(jax.grad(lambda x: model(x).sum())(X), np.ones((3, 64)) @ np.tanh(W), 1e-4)


def test_what_is_kept_stays_out_of_pickles_and_goes_with_the_model():
    model = scaled()
    before = len(pickle.dumps(model))
    model(X)
    assert len(pickle.dumps(model)) == before and kept_shapes(model) == [(64, 64)]
    gc.collect()
    count = len(weight_cache._CACHE)
    del model
    gc.collect()
    assert len(weight_cache._CACHE) == count - 1


def test_layers_that_share_weights_share_their_float32_form():
    text = "g (float16[3,64] x) => (float16[3,64] y) { h = MatMul(x, w) y = MatMul(h, w) }"
    model = jaxonnx.load(parse(text, w=np.eye(64, dtype=HALF) * 2))
    assert_close(model(X.astype(HALF)), X.astype(HALF) * 4, 0, 0)
    assert kept_shapes(model) == [(64, 64)]


def test_a_model_without_such_work_shares_its_compilation_with_apply():
    model = jaxonnx.load(node_model("MatMul", [X, W], stored=[1])[0])
    model(X)
    with count_compilations() as seen:
        assert_close(model.apply(model.params, X), X @ W, 1e-4, 1e-4)
    assert not seen
