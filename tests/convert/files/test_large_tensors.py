"""A file whose large tensors bypass protobuf loads as its bytes do."""

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest

import jaxonnx
from jaxonnx._convert.files import large_tensors, read_model
from tests.support import assert_close, normal, parse

SIZE = large_tensors.SMALLEST
STORED = {
    "w": normal(SIZE // 16, 4),
    "smaller": normal(SIZE // 4 - 1),
    "half": normal(SIZE).astype(ml_dtypes.bfloat16),
    "doubles": normal(SIZE, dtype=np.float64),
    "indices": np.arange(SIZE) % 3,
    "bytes": (np.arange(SIZE) % 256).astype(np.uint8),
    "scale": np.float32(0.5),
}
TEXT = """g (float[4] x) => (float[] y, float[] a, bfloat16[] b, double[] c, float[] d, float[] e) {
    y = MatMul(w, x) a = Neg(smaller) b = Neg(half) c = Neg(doubles) d = Gather(x, indices)
    e = DequantizeLinear(bytes, scale)
}"""


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_file_loads_and_saves_as_its_bytes_do(is_external, dequantize, tmp_path):
    data, path = parse(TEXT, **STORED).SerializeToString(), tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(data), path, save_as_external_data=is_external)
    proto, large = read_model(path)
    assert [t.name for t in proto.graph.initializer if not t.raw_data] == ["w", "half", "bytes"]
    for tensor in proto.graph.initializer:
        assert large.decode(tensor).tobytes() == STORED[tensor.name].tobytes()
    model, expected = (jaxonnx.load(source, dequantize=dequantize) for source in (path, data))
    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for name, one in {"model": model, "expected": expected}.items():
        one.save(tmp_path / f"{name}.onnx")
    assert path.read_bytes() == (tmp_path / "expected.onnx").read_bytes()


def test_weights_can_be_donated_and_outlive_their_file(tmp_path):
    w, path = STORED["w"], tmp_path / "model.onnx"
    onnx.save(
        parse("g (float[4] x) => (float[] y) { v = Identity(w) s = Add(w, v) y = MatMul(s, x) }", w=w), path
    )
    params = jaxonnx.load(path).params
    path.write_bytes(bytes(path.stat().st_size))
    doubled = jax.jit(lambda w: w * 2, donate_argnums=0)(params.pop("w"))
    assert_close([doubled, params["v"]], [w * 2, w], 0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_file_is_judged_as_its_bytes_are(seed, tmp_path):
    whole = parse("g (float[4] x) => (float[] y) { y = MatMul(w, x) }", w=STORED["w"]).SerializeToString()
    rng, path = np.random.default_rng(seed), tmp_path / "model.onnx"

    def outcome(source):
        try:
            return {name: np.asarray(x).tobytes() for name, x in jaxonnx.load(source).params.items()}
        except (jaxonnx.InvalidError, jaxonnx.UnsupportedError) as error:
            return type(error)

    for place in rng.integers(-50, 90, 25):
        data = bytearray(whole[: -rng.integers(1, 99)] if place % 5 == 0 else whole)
        data[place] = rng.integers(256)
        path.write_bytes(data)
        assert outcome(path) == outcome(data)
