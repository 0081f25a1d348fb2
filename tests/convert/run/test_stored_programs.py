"""`load(cache=)`. Each load has plans of its own, and so stands for a later process."""

import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.special

import jaxonnx
from jaxonnx._convert.run import segments
from tests.support import assert_close, normal, parse

X, W = normal(3, 64), normal(64, 64)


def scaled(w=W, factor=2):
    text = """g (float[N,64] x, int64[1] shape) => (float[K] y) { v = Cast<to=1>(w) h = MatMul(x, v)
        s = Mul(h, factor) flat = Reshape(s, shape) keep = Greater(flat, zero) kept = Compress(flat, keep)
        y = LogSoftmax(kept) }"""
    return parse(text, w=w.astype(np.float16), factor=np.float32(factor), zero=np.float32(0))


def expected(x=X, w=W, factor=2):
    flat = (factor * x @ w.astype(np.float16).astype(np.float32)).ravel()
    return scipy.special.log_softmax(flat[flat > 0])


def entries(folder):
    return sorted(folder.glob("*.jaxonnx"))


def test_a_later_load_traces_nothing(tmp_path, monkeypatch):
    first = jaxonnx.load(scaled(), cache=tmp_path)(X, [-1])
    assert len(entries(tmp_path)) == 3  # the work on the weights, and two segments
    monkeypatch.setattr(segments, "trace_segment", None)
    monkeypatch.setattr(jaxonnx._convert.run.plan, "trace_segment", None)
    assert_close([first, jaxonnx.load(scaled(), cache=tmp_path)(X, [-1])], [expected()] * 2, 1e-4)


@pytest.mark.sweep
def test_another_process_finds_the_same_entries(tmp_path):
    (file := tmp_path / "model.onnx").write_bytes(scaled().SerializeToString())
    script = """import sys, jaxonnx, numpy
print(jaxonnx.load(sys.argv[1], cache=sys.argv[2])(numpy.ones((3, 64), "f"), [-1])[-1])"""
    own = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for seed, folder in enumerate(
        [tmp_path / "a", tmp_path / "b", tmp_path / "b"]
    ):  # JAX's cache is warm for "b"
        environment = os.environ | own | {"PYTHONHASHSEED": str(seed)}
        printed = subprocess.check_output([sys.executable, "-c", script, file, folder], env=environment)
        assert_close(float(printed), expected(np.ones((3, 64), "f"))[-1], 1e-4)
        assert len(entries(folder)) == 3


def test_nothing_else_gets_the_old_answers(tmp_path):
    model = jaxonnx.load(scaled(), cache=tmp_path)
    model(X, [-1])
    assert_close(jaxonnx.load(scaled(w=-W), cache=tmp_path)(X, [-1]), expected(w=-W), 1e-4)
    assert_close(jaxonnx.load(scaled(factor=3), cache=tmp_path)(X, [-1]), expected(factor=3), 1e-4)
    assert_close(model(X[:2], [-1]), expected(X[:2]), 1e-4)
    with pytest.raises(jaxonnx.InvalidError, match="Reshape"):
        jaxonnx.load(scaled(), cache=tmp_path)(X, [7])


def test_transformations_and_pickles_go_round_it(tmp_path):
    model = jaxonnx.load(
        parse("g (float[3] x) => (float[3] y) { y = Mul(x, w) }", w=W[0, :3]), cache=tmp_path
    )
    assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(X[0, :3]), W[0, :3])
    assert_close(pickle.loads(pickle.dumps(model))(X[0, :3]), X[0, :3] * W[0, :3])
    assert entries(tmp_path) == []


def test_a_users_own_function_is_never_stored(tmp_path):
    proto = parse("g (float x) => (float y) { y = Neg(x) }")
    results = [
        jaxonnx.load(proto, cache=tmp_path, operators={"Neg": lambda x, n=n: n * x})(1) for n in (2, 3)
    ]
    assert (results, entries(tmp_path)) == ([2, 3], [])


@pytest.mark.parametrize(
    "damage", [lambda own, other: own[: len(own) // 2], lambda own, other: b"", lambda own, other: other]
)
def test_a_damaged_or_foreign_entry_is_replaced(damage, tmp_path):
    protos = [parse(f"g (float x) => (float y) {{ y = {name}(x) }}") for name in ("Neg", "Abs")]
    assert [jaxonnx.load(proto, cache=tmp_path)(2) for proto in protos] == [-2, 2]
    contents = [entry.read_bytes() for entry in entries(tmp_path)]
    damaged = [damage(*contents), damage(*contents[::-1])]
    for entry, data in zip(entries(tmp_path), damaged):
        entry.write_bytes(data)
    assert [jaxonnx.load(proto, cache=tmp_path)(2) for proto in protos] == [-2, 2]
    assert all(entry.read_bytes() != data for entry, data in zip(entries(tmp_path), damaged))


@pytest.mark.parametrize(
    ("own", "parent", "user"), [(0o707, 0o700, 0), (0o770, 0o700, 0), (0o700, 0o707, 0), (0o700, 0o700, 1)]
)
def test_a_folder_that_others_can_change_is_refused(own, parent, user, tmp_path, monkeypatch):
    (folder := tmp_path / "above" / "cache").mkdir(parents=True)
    folder.chmod(own)
    folder.parent.chmod(parent)
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + user)
    with pytest.raises(jaxonnx.Error, match="others can change"):
        jaxonnx.load(scaled(), cache=folder)
