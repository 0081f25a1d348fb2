import io
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import jaxonnx
from jaxonnx._convert.files import writing as saving
from tests.support import assert_close, normal, parse, run_onnxruntime

FIXTURES = Path(__file__).parents[2] / "fixtures"
WIDE = parse("g (float[1,40] x) => (float[1,40] y) { y = MatMul(x, w) }", w=normal(40, 40))
X = normal(1, 40)


def nudged(model):
    return model.replace(
        params={n: p + normal(*p.shape, seed=i) / 10 for i, (n, p) in enumerate(model.params.items())}
    )


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("exporter", ["dynamo", "dynamo_unoptimized", "torchscript"])
def test_only_the_weights_change(exporter, tmp_path):
    source, path, x = FIXTURES / f"{exporter}.onnx", tmp_path / "saved.onnx", normal(2, 1, 12, 12)
    model = jaxonnx.load(source)
    model.save(path)
    assert onnx.load(path) == onnx.load(source)
    (tuned := nudged(model)).save(path)
    onnx.checker.check_model(path, full_check=True)
    assert_close(run_onnxruntime(path, {"image": x}), [tuned(x)])
    assert_close(jaxonnx.load(path).params, tuned.params, 0, 0)


def test_weights_go_back_into_constant_nodes_and_subgraphs(tmp_path):
    text = """g (bool c, float[2] x) => (float[2] y) { k = Constant<value = float[2] {5, 6}>() y = If(c) <
        then_branch = a () => (float[2] t) <float[2] w = {1, 2}> { t = Mul(x, w) },
        else_branch = b () => (float[2] t) <float[2] w = {3, 4}> { u = Mul(x, w) t = Add(u, k) }> }"""
    (tuned := nudged(jaxonnx.load(parse(text)))).save(tmp_path / "m.onnx")
    assert len(tuned.params) == 3
    for flag in (True, False):
        assert_close(
            run_onnxruntime(tmp_path / "m.onnx", {"c": np.array(flag), "x": normal(2)}),
            [tuned(flag, normal(2))],
        )


def test_float64_weights_that_did_not_change_keep_every_bit(tmp_path):
    proto = parse(
        "g (double[2] x) => (double[2] y) { h = Mul(x, a) y = Add(h, b) }", a=[0.1, 0.2], b=[0.3, 0.7]
    )
    model = jaxonnx.load(proto)
    model.replace(params={**model.params, "a": np.float32([1, 2])}).save(tmp_path / "m.onnx")
    saved = [onnx.numpy_helper.to_array(t).tolist() for t in onnx.load(tmp_path / "m.onnx").graph.initializer]
    assert saved == [[1, 2], [0.3, 0.7]]


def test_large_models_use_external_data_and_can_overwrite_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    path = tmp_path / "m.onnx"
    jaxonnx.load(WIDE).save(path)
    (tuned := nudged(jaxonnx.load(path))).save(path)
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path)
    assert_close(run_onnxruntime(path, {"x": X}), [tuned(X)], 1e-4)


@pytest.mark.parametrize(("limit", "failing_call"), [(2**30, 1), (1000, 1), (1000, 2)])
def test_an_interrupted_save_leaves_the_old_model(limit, failing_call, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", limit)
    model, calls = jaxonnx.load(WIDE), []
    model.save(tmp_path / "m.onnx")
    before = {p: p.read_bytes() for p in tmp_path.iterdir()}

    def interrupt(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nudged(model).save(tmp_path / "m.onnx")
    assert {p: p.read_bytes() for p in tmp_path.iterdir()} == before


def test_saving_over_a_link_leaves_its_target_alone(tmp_path):
    onnx.save(WIDE, tmp_path / "blob")
    (tmp_path / "m.onnx").symlink_to("blob")
    nudged(jaxonnx.load(tmp_path / "m.onnx")).save(tmp_path / "m.onnx")
    assert (tmp_path / "blob").read_bytes() == WIDE.SerializeToString()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(jaxonnx.Error, match=r"cannot write.*nowhere"):
        jaxonnx.load(WIDE).save(tmp_path / "nowhere/m.onnx")


def test_a_copied_checkpoint_keeps_its_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    model, path = jaxonnx.load(WIDE), tmp_path / "last.onnx"
    model.save(path)
    copy = shutil.copy(path, tmp_path / "best.onnx")
    nudged(model).save(path)
    monkeypatch.undo()
    nudged(model).save(path)
    assert_close(jaxonnx.load(copy).params, model.params, 0, 0)


def stored_in(dtype):
    return parse("g (float[1] s) => (float[2] y) { y = DequantizeLinear(w, s) }", w=np.ones(2, dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float16, np.float32(65520)),
        (np.float16, ml_dtypes.bfloat16(-1e5)),
        (ml_dtypes.bfloat16, np.finfo(np.float32).max),
        (ml_dtypes.float8_e4m3fn, np.float32(500)),
        (ml_dtypes.float8_e4m3fn, np.float32(np.inf)),
        (ml_dtypes.float4_e2m1fn, np.float32(100)),
        (np.int8, np.int32(128)),
        (np.uint8, np.int8(-1)),
        (ml_dtypes.int4, np.int8(8)),
        (np.int8, np.float32(0.5)),
        (np.int8, np.float32(np.nan)),
        (np.int8, np.complex64(1j)),
    ],
)
def test_a_weight_that_the_files_type_cannot_hold_is_refused(dtype, value, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"before")
    model = jaxonnx.load(stored_in(dtype), frozen=["w"]).replace(buffers={"w": np.stack([value, value])})
    with pytest.raises(jaxonnx.Error, match=f"weight 'w'.*{np.dtype(dtype)} cannot hold"):
        model.save(path)
    assert {p: p.read_bytes() for p in tmp_path.iterdir()} == {path: b"before"}


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (np.float16, np.float32([65519, 1e-10]), [65504, 0]),
        (np.float16, np.float32([-np.inf, np.nan]), [-np.inf, np.nan]),
        (ml_dtypes.int4, np.float32([-8, 7]), [-8, 7]),
    ],
)
def test_a_weight_may_round(dtype, values, expected, tmp_path):
    jaxonnx.load(stored_in(dtype), frozen=["w"]).replace(buffers={"w": values}).save(tmp_path / "m.onnx")
    assert_close(
        jaxonnx.load(tmp_path / "m.onnx").buffers["w"].astype(np.float32), np.float32(expected), 0, 0
    )


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["pipe", "link", "folder", "new/", ".", "..", "", "a\0b", None])
def test_only_a_regular_file_is_replaced(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    Path("folder").mkdir()
    before = {p: p.lstat().st_mode for p in tmp_path.iterdir()}
    with pytest.raises(jaxonnx.Error, match=r"cannot write|expected the path"):
        jaxonnx.load(WIDE).save(name)
    assert {p: p.lstat().st_mode for p in tmp_path.iterdir()} == before


def test_the_proto_is_the_callers_own():
    model = nudged(jaxonnx.load(WIDE))
    model.to_proto().graph.Clear()
    assert_close(run_onnxruntime(model.to_proto(), {"x": X}), [model(X)], 1e-4)


class Trickle(io.RawIOBase):
    data = b""

    def writable(self):
        return True

    def write(self, data):
        self.data += data[:1000]
        return len(data[:1000])


def test_an_open_file_gets_the_whole_model_and_stays_open():
    model, file, trickle = jaxonnx.load(WIDE), io.BytesIO(), Trickle()
    file.write(b"head")
    model.save(file)
    model.save(trickle)
    assert file.getvalue() == b"head" + trickle.data == b"head" + WIDE.SerializeToString()


def test_an_open_file_that_cannot_take_the_model_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    model, path = jaxonnx.load(WIDE), tmp_path / "m.onnx"
    for mode, message in {"w": "'wb'", "rb": "not open for writing", "wb": "Save to a path"}.items():
        with path.open(mode) as file, pytest.raises(jaxonnx.Error, match=message):
            model.save(file)
    with pytest.raises(jaxonnx.Error, match="closed"):
        model.save(file)
    assert path.read_bytes() == b""
