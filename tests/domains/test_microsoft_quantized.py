from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import jaxonnx
from tests.ops.cases.quantized import f32, random_integers, scales
from tests.support import assert_close, node_model, normal, run_onnxruntime, run_ours

microsoft_model = partial(node_model, domain="com.microsoft", opset=1)


def compare(op_type, inputs, tolerance=1e-5, **options):
    model, feeds = microsoft_model(op_type, inputs, **options)
    (actual,), (expected,) = run_ours(model, feeds), run_onnxruntime(model, feeds)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, tolerance, tolerance)


def quantized(*shape, dtype, scale):
    return [random_integers(*shape, dtype=dtype), f32(scale), dtype(3 if dtype == np.int8 else 131)]


@pytest.mark.parametrize(
    ("bits", "zero_points", "grouped", "dtype"),
    [
        *((bits, kind, False, np.float32) for bits in (2, 4, 8) for kind in (None, "packed")),
        (4, "float", False, np.float32),
        (4, None, True, np.float32),
        (4, "packed", False, np.float16),
    ],
)
def test_matmul_n_bits(bits, zero_points, grouped, dtype):
    k = 48 if grouped else 40
    zeros = {None: None, "packed": random_integers(5, -(-3 * bits // 8)), "float": normal(5, 3) + 8}[
        zero_points
    ]
    g_idx = (np.arange(k, dtype=np.int32) % 3) if grouped else None
    weights = [
        random_integers(5, 3, 2 * bits),
        scales(5, 3, dtype=dtype),
        zeros,
        g_idx,
        normal(5, dtype=dtype),
    ]
    options = {"K": k, "N": 5, "bits": bits, "block_size": 16, "stored": range(1, 6)}
    compare(
        "MatMulNBits",
        [normal(2, 3, k, dtype=dtype), *weights],
        1e-5 if dtype == np.float32 else 2e-3,
        **options,
    )


def test_matmul_n_bits_differentiates():
    inputs = [np.eye(16, dtype=np.float32), random_integers(3, 1, 8), scales(3, 1)]
    proto, feeds = microsoft_model("MatMulNBits", inputs, K=16, N=3, block_size=16, stored=(1, 2))
    model = jaxonnx.load(proto)
    assert_close(jax.grad(lambda a: model(a).sum())(inputs[0])[0], run_onnxruntime(proto, feeds)[0].sum(1))


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_from_packed_bytes(bits, with_zeros):
    zeros = random_integers(7, -(-3 * bits // 8)) if with_zeros else None
    inputs = [random_integers(7, 6 * bits), np.array([[0, -1], [3, 3]]), scales(7, 3), zeros]
    compare("GatherBlockQuantized", inputs, bits=bits, block_size=16, stored=(0, 2, 3))


@pytest.mark.parametrize("gather_axis", [0, 1, 2])
def test_gather_from_int4(gather_axis):
    data, zeros = (
        random_integers(3, 40, 4, dtype=ml_dtypes.int4),
        random_integers(3, 3, 4, dtype=ml_dtypes.int4),
    )
    inputs = [data, np.array([2, -1, 0]), scales(3, 3, 4, dtype=np.float16), zeros]
    compare("GatherBlockQuantized", inputs, 1e-3, block_size=16, gather_axis=gather_axis, stored=(0, 2, 3))


def test_gather_out_of_range_gives_zeros():
    inputs = [random_integers(2, 8), np.array([2, -3]), scales(2, 1)]
    assert not run_ours(*microsoft_model("GatherBlockQuantized", inputs, block_size=16))[0].any()


def test_products_with_float_results():
    a, b, zero = random_integers(2, 3, 300), random_integers(300, 4), random_integers(4)
    compare("MatMulIntegerToFloat", [a, b, scales(), scales(4), np.uint8(9), zero, normal(4)])
    compare("MatMulIntegerToFloat", [a, b, scales(4), scales()])
    compare("DynamicQuantizeMatMul", [normal(2, 3, 300), b, scales(4), zero, normal(4)])


@pytest.mark.parametrize("result", [[], [f32(0.3), np.uint8(100)]])
def test_qgemm(result):
    a, b = (
        quantized(50, 3, dtype=np.uint8, scale=0.02),
        [random_integers(4, 50), scales(4), random_integers(4) // 8 + 112],
    )
    bias = random_integers(4, dtype=np.int16).astype(np.int32)
    compare("QGemm", [*a, *b, bias, *result], alpha=0.7, transA=1, transB=1)


def test_convolution_with_channels_last():
    x, w = (
        quantized(2, 5, 6, 3, dtype=np.uint8, scale=0.02),
        quantized(4, 3, 2, 2, dtype=np.uint8, scale=0.01),
    )
    compare("QLinearConv", [*x, *w, f32(0.1), np.uint8(128)], channels_last=1, pads=[1, 0, 0, 1])


def test_groups_choose_zero_points_too():
    """ONNX Runtime ignores packed zero points when it is given g_idx."""
    weights = [
        np.full((1, 2, 8), 0x99, np.uint8),
        f32([[1, 10]]),
        np.uint8([[0x21]]),
        np.arange(32, dtype=np.int32) % 2,
    ]
    model = microsoft_model("MatMulNBits", [np.eye(32, dtype=np.float32), *weights], K=32, N=1, block_size=16)
    assert run_ours(*model)[0].ravel().tolist() == [8, 70] * 16


def test_quantize_and_dequantize():
    layout = [scales(3), random_integers(3, dtype=np.int16)]
    compare("QuantizeLinear", [normal(2, 3), *layout], axis=1)
    compare("DequantizeLinear", [random_integers(2, 3, dtype=np.int16), *layout], axis=1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op_type", "y_scale", "attributes"),
    [
        ("QLinearSigmoid", 1 / 200, {}),
        ("QLinearLeakyRelu", 0.0313, {"alpha": 0.2}),
        ("QLinearSoftmax", 1 / 256, {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", 1 / 256, {"opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", 0.0113, {}),
        ("QLinearGlobalAveragePool", 0.0113, {"channels_last": 1}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}),
        ("QLinearAveragePool", 0.0213, {"kernel_shape": [2, 2], "channels_last": 1}),
    ],
)
def test_functions_of_one_tensor(op_type, y_scale, attributes, dtype):
    inputs = [*quantized(2, 3, 5, 4, dtype=dtype, scale=0.0291), f32(y_scale), dtype(7)]
    attributes = dict(attributes)
    revision = attributes.pop("opset", None)
    model, feeds = microsoft_model(op_type, inputs, **attributes)
    if revision:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", revision))
    assert_close(run_ours(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_functions_of_several_tensors(dtype):
    a, b = quantized(9, 40, dtype=dtype, scale=0.02917), quantized(1, 40, dtype=dtype, scale=0.01731)
    result = [f32(0.04133), dtype(77)]
    compare("QLinearAdd", [*a, *b, *result])
    compare("QLinearMul", [*a, *b, *result])
    compare("QLinearConcat", [*result, *a, *b], axis=0)
    compare("QLinearWhere", [normal(9, 1) > 0, *a, *b, *result])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    "window", [{"pads": [1, 0, 1, 1], "strides": [2, 2], "ceil_mode": 1}, {"auto_pad": "SAME_LOWER"}]
)
def test_max_pool_with_channels_last(dtype, window):
    compare("NhwcMaxPool", [random_integers(2, 6, 5, 3, dtype=dtype)], kernel_shape=[3, 2], **window)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize("cached", [False, True])
def test_quantized_attention(per_column, cached):
    columns = (48,) * per_column
    inputs = [
        random_integers(2, 3, 16),
        random_integers(16, 48),
        normal(48),
        f32(0.01),
        scales(*columns) / 50,
    ]
    inputs += [np.int32([3, 2]), np.uint8(120), random_integers(*columns), *[normal(2, 2, 2, 2, 8)] * cached]
    model, feeds = microsoft_model(
        "QAttention", inputs, num_heads=2, unidirectional=cached, outputs=1 + cached
    )
    assert_close(run_ours(model, feeds), run_onnxruntime(model, feeds), 1e-4, 1e-4)


def lstm_model(direction, per_column, optional, **options):
    sides = 1 + (direction == "bidirectional")
    shape = (sides, 16) if per_column else (sides,)
    ranges = [(1 + normal(*shape, seed=seed) ** 2) / 500 for seed in (0, 1)]
    zero = np.full(shape, 128, np.uint8)
    inputs = [
        normal(5, 2, 3),
        random_integers(sides, 3, 16),
        random_integers(sides, 4, 16),
        normal(sides, 32),
        *optional,
    ]
    inputs += [ranges[0], zero, ranges[1], zero]
    options |= {"hidden_size": 4, "direction": direction, "outputs": 3, "stored": range(1, 12)}
    return microsoft_model("DynamicQuantizeLSTM", inputs, **options)


@pytest.mark.parametrize("per_column", [False, True])
@pytest.mark.parametrize(
    ("direction", "optional", "options"),
    [
        ("bidirectional", [None] * 4, {}),
        ("reverse", [None, normal(1, 2, 4), normal(1, 2, 4, seed=1), normal(1, 12)], {"input_forget": 1}),
    ],
)
def test_dynamically_quantized_lstm(direction, per_column, optional, options):
    model, feeds = lstm_model(direction, per_column, optional, **options)
    assert_close(run_ours(model, feeds), run_onnxruntime(model, feeds))
    assert {"in1", "in2", "in8", "in9", "in10", "in11"} <= jaxonnx.load(model).buffers.keys()


def test_dynamically_quantized_lstm_on_sequences_of_two_lengths():
    """Finished rows may widen the range of `h` differently, so the two agree to within a level."""
    model, feeds = lstm_model("bidirectional", False, [np.int32([5, 2]), None, None, None])
    assert_close(run_ours(model, feeds), run_onnxruntime(model, feeds), 0, 1 / 255)
