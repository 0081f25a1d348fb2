"""What must hold whichever onnx is installed. CI runs this on the newest and the oldest supported."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import jaxonnx
from jaxonnx import ops
from jaxonnx._cli import main
from tests.support import assert_close, normal, parse, run_onnxruntime


def test_an_attribute_of_the_newest_opset_works():
    model = parse(
        "g (float[2] x) => (float[2] y) { y = MeanVarianceNormalization<axes=[0], epsilon=3.0>(x) }", 29
    )
    assert_close(jaxonnx.load(model)(np.float32([1, 3])), [-0.25, 0.25])


def test_an_attribute_that_no_opset_has_is_refused():
    with pytest.raises(jaxonnx.Error, match="found the attribute 'slope'"):
        jaxonnx.load(parse("g (float[2] x) => (float[2] y) { y = Relu<slope=1.0>(x) }", 29))


def test_an_operator_of_the_newest_opset_works():
    model = parse("g (float[2] x) => (float[2] y) { y = LogCumSumExp(x) }", 29)
    assert_close(jaxonnx.load(model)(np.zeros(2, np.float32)), [0, np.log(2)])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_narrow_weights_are_read_and_saved(dtype, tmp_path):
    text = "g (float[3] x) => (float[3] y) { wide = Cast<to=1>(w) y = Mul(x, wide) }"
    jaxonnx.load(parse(text, w=np.array([1, -2, 3], dtype))).save(tmp_path / "m.onnx")
    assert numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]).dtype == dtype
    assert_close(jaxonnx.load(tmp_path / "m.onnx")(np.ones(3, np.float32)), [1, -2, 3])


def test_two_bit_weights_are_read_or_ask_for_a_later_onnx():
    model = parse("g (float[4] x) => (float[4] y) { wide = Cast<to=1>(w) y = Mul(x, wide) }", 25)
    model.graph.initializer.append(
        TensorProto(name="w", data_type=25, dims=[4], raw_data=bytes([0b11100100]))
    )
    if "UINT2" in TensorProto.DataType.keys():  # noqa: SIM118, since it is no dict
        assert_close(jaxonnx.load(model)(np.ones(4, np.float32)), [0, 1, 2, 3])
    else:
        with pytest.raises(jaxonnx.Error, match=r"holds uint2.*Upgrade onnx"):
            jaxonnx.load(model)


def test_an_export_runs_elsewhere_and_passes_the_command_s_check(tmp_path):
    def function(x):  # an operator that ONNX has, and one that the exported opset lacks
        return ops.log_cum_sum_exp(ops.softmax(x), axis=1)

    path, x = tmp_path / "m.onnx", normal(2, 5)
    jaxonnx.export(function, ("batch", 5)).save(path)
    assert_close(run_onnxruntime(path, {"x": x}), [function(x)])
    assert [main([command, str(path)]) for command in ("inspect", "check")] == [0, 0]
