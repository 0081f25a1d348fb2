import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import jaxonnx
from jaxonnx import ops
from jaxonnx._core.registry import plain
from tests.support import assert_close, assert_matches, node_model, normal, parse, run_onnxruntime, run_ours

SMALL_FLOATS = "8_e4m3fn 8_e4m3fnuz 8_e5m2 8_e5m2fnuz 4_e2m1fn 6_e2m3fn 6_e3m2fn".split()  # noqa: SIM905
compiled_and_folded = pytest.mark.parametrize("cast", [ops.cast, plain(ops.cast)], ids=["compiled", "folded"])


@compiled_and_folded
@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_round_to_even_and_saturate(cast, name):
    dtype = getattr(ml_dtypes, f"float{name}")
    x = np.concatenate([np.arange(-512, 512) / 32, [1e9, np.inf, -np.inf]], dtype=np.float32)
    limit = float(ml_dtypes.finfo(dtype).max)
    assert_close(cast(x, to=dtype), np.clip(x, -limit, limit).astype(dtype), 0, 0)


@compiled_and_folded
@pytest.mark.parametrize(
    ("round_mode", "saturate", "expected"),
    [
        ("up", 1, [0, 127, 128, 128, 254, 254, 255]),
        ("down", 1, [0, 127, 127, 127, 254, 254, 255]),
        ("nearest", 0, [255, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_powers_of_two_follow_the_table(cast, round_mode, saturate, expected):
    x = np.array([0, 1, 1.25, 1.5, 3e38, np.inf, np.nan], np.float32)
    y = cast(x, to=TensorProto.FLOAT8E8M0, round_mode=round_mode, saturate=saturate)
    assert np.asarray(y).view(np.uint8).tolist() == expected


@compiled_and_folded
def test_integers_wrap(cast):
    x = np.array([200, -9, 7], np.int16)
    assert cast(x, to=np.int8).tolist() == [-56, -9, 7]
    assert cast(x, to=ml_dtypes.int4).tolist() == [-8, 7, 7]
    assert cast(x, to=ml_dtypes.uint2).tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (np.array([0.1, 1, -2.5e10, np.nan, -np.inf], np.float32), TensorProto.STRING),
        (np.array([[3], [-4]]), TensorProto.STRING),
        (np.array(["1e-5", "+INF", "nan", "3"], object), TensorProto.FLOAT),
        (np.array(["-12", "100.5"], object), TensorProto.INT32),
        (np.array([-1.5, 300, 0], np.float32), TensorProto.UINT8),
        (np.array([-0.0, np.nan, 0.1], np.float32), TensorProto.BOOL),
    ],
)
def test_matches_onnxruntime(x, to):
    assert_matches(run_onnxruntime, "Cast", [x], to=to, opset=9)


def test_long_integers_survive_strings():
    model, feeds = node_model("Cast", [np.array([str(2**62 + 1)], object)], to=TensorProto.INT64)
    assert jaxonnx.backend.run_model(model, feeds)[0].tolist() == [2**62 + 1]


def test_cast_like_a_traced_value_still_decides_a_shape():
    text = "g (float[2,3] x, int64[1] n) => (float[6] y) { s = CastLike(c, n) y = Reshape(x, s) }"
    model = parse(text, c=np.array([6], np.float32))
    assert run_ours(model, {"x": normal(2, 3), "n": np.array([1])})[0].shape == (6,)


def test_gradient_passes_until_a_cast_saturates():
    def total(x):
        return ops.cast(x, to=ml_dtypes.float8_e4m3fn).astype(np.float32).sum()

    assert jax.grad(total)(np.array([1.3, 900], np.float32)).tolist() == [1, 0]


def test_bit_cast_between_narrow_types():
    x = np.arange(16).astype(ml_dtypes.uint4)
    assert ops.bit_cast(x, to=ml_dtypes.int4).tolist() == [*range(8), *range(-8, 0)]


def test_bit_cast_refuses_other_widths():
    with pytest.raises(ValueError, match="32 bits"):
        ops.bit_cast(normal(2), to=np.int16)
    with pytest.raises(NotImplementedError, match="enable_x64"):
        ops.bit_cast(np.ones(2), to=np.int64)
