from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from jaxonnx import ops
from jaxonnx._kernels.gguf import _FORMATS
from tests.ops.cases.quantized import f32, random_integers, scales
from tests.support import assert_close, assert_matches, node_model, normal, run_onnxruntime, run_reference

assert_exact = partial(assert_matches, rtol=0, atol=0)


@pytest.mark.parametrize("stored", [(), (1, 2)])
@pytest.mark.parametrize(("opset", "shape"), [(10, ()), (13, (7,))])
def test_ties_fall_as_in_onnxruntime(opset, shape, stored):
    scale = scales(*shape)
    x = (np.arange(-140, 140, dtype=np.float32)[:, None] + 0.5) * np.broadcast_to(scale, 7)
    assert_exact(
        run_onnxruntime,
        "QuantizeLinear",
        [x, scale, random_integers(*shape, dtype=np.int8)],
        opset=opset,
        stored=stored,
    )


def test_half_floats_divide_in_the_precision_of_their_revision():
    inputs = [normal(999, dtype=np.float16), np.float16(0.013), np.uint8(128)]
    assert_exact(run_onnxruntime, "QuantizeLinear", inputs, opset=21)
    assert_exact(run_reference, "QuantizeLinear", inputs, opset=23)


@pytest.mark.parametrize("dtype", [np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
def test_blocks_with_a_short_last_one(dtype):
    layout = [scales(3, 3, 2), random_integers(3, 3, 2, dtype=dtype)]
    options = {"axis": -2, "block_size": 4, "opset": 25, "stored": (1, 2)}
    assert_exact(run_reference, "QuantizeLinear", [normal(3, 9, 2) / 9, *layout], **options)
    assert_exact(
        run_reference, "DequantizeLinear", [random_integers(3, 9, 2, dtype=dtype), *layout], **options
    )


def test_python_numbers_as_scale_and_zero_point():
    y = ops.quantize_linear(f32([-99, 1]), 0.5, 128)
    assert (y.dtype, y.tolist()) == (np.uint8, [0, 130])


def test_dynamic_quantization_matches_onnxruntime_and_has_no_gradient():
    assert_exact(run_onnxruntime, "DynamicQuantizeLinear", [normal(300, 70)], outputs=3)
    assert not jax.grad(lambda x: ops.dynamic_quantize_linear(x)[1])(normal(5)).any()


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((3, 700), (700, 4), (3,), (4,)),
        ((2, 3, 256), (256, 1), (2, 3, 1), ()),
        ((300,), (2, 300, 4), (), (2, 1, 4)),
        ((2, 0), (0, 3), (), ()),
    ],
)
def test_matmul_integer_is_exact(a, b, a_zero, b_zero):
    a, b, a_zero, b_zero = (
        random_integers(*a),
        random_integers(*b, dtype=np.int8),
        random_integers(*a_zero),
        random_integers(*b_zero, dtype=np.int8),
    )
    rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    assert_close(ops.matmul_integer(a, b, a_zero, b_zero), (a.astype(int) - rows) @ (b.astype(int) - b_zero))


@pytest.mark.parametrize("shape", [(1, 301, 3, 3), (1, 2, 17, 17)])
def test_sums_past_the_integers_of_float32(shape):
    x = np.full(shape, 255, np.uint8)
    x.flat[0] = 2
    expected = int(np.square(x.astype(int)).sum())
    assert ops.conv_integer(x, x).item() == ops.matmul_integer(x.ravel(), x.ravel()).item() == expected


def test_qlinear_matmul_matches_onnxruntime():
    a, b = (
        [random_integers(2, 30, 300), scales(), np.uint8(120)],
        [random_integers(300, 40), scales(40), random_integers(40) // 8 + 112],
    )
    assert_exact(run_onnxruntime, "QLinearMatMul", [*a, *b, f32(0.7), np.uint8(99)], opset=10)


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 70, 9, 8), (6, 35, 3, 3), {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 9, 8), (6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER"}),
        ((1, 300, 20), (6, 300, 1), {}),
    ],
)
def test_convolutions_match_onnxruntime(x, w, attributes):
    x, w, zero = random_integers(*x), random_integers(*w), np.uint8(121)
    assert_exact(run_onnxruntime, "ConvInteger", [x, w, zero, zero], **attributes)
    bias = random_integers(6, dtype=np.int16).astype(np.int32)
    inputs = [x, scales(), zero, w, scales(6), np.full(6, zero), f32(0.6), zero, bias]
    assert_exact(run_onnxruntime, "QLinearConv", inputs, **attributes)


@pytest.mark.parametrize(
    "layout",
    [
        {"bits": 1},
        {"bits": 6},
        {"bits": 8},
        *({"radix": r, "group_size": g} for r, g in [(5, 1), (5, 3), (3, 39), (255, 7)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
def test_pack_and_unpack(layout, word):
    x = (random_integers(83, 2).astype(int) % (layout.get("radix") or 2 ** layout["bits"])).astype(np.uint8)
    assert_exact(run_reference, "Pack", [x], opset=29, axis=0, output_type=word, **layout)
    assert_close(ops.unpack(ops.pack(x, axis=0, output_type=word, **layout), 83, axis=0, **layout), x)


@pytest.mark.parametrize("format", _FORMATS)
def test_gguf_formats_on_random_bytes(format):
    layout = _FORMATS[format]
    options = {"opset": 29, "format": format, "shape": [6, 4 * layout.values]}
    with np.errstate(all="ignore"):  # XLA flushes what lies below float32's normal range
        assert_matches(
            run_reference,
            "DequantizePacked",
            [random_integers(24 * layout.size)],
            rtol=0,
            atol=1e-37,
            **options,
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.quantize_linear(normal(2, 3), scales(2)), r"scale of shape \(2,\)"),
        (lambda: ops.quantize_linear(normal(2, 5), scales(2, 2), block_size=2), "blocks of 2"),
        (lambda: ops.quantize_linear(normal(2), 1.0, np.int8(0), output_dtype=np.uint8), "zero point's type"),
        (
            lambda: ops.matmul_integer(random_integers(2, 3), random_integers(3, 2), random_integers(3)),
            "each row",
        ),
        (lambda: ops.matmul_integer(random_integers(2, 3), random_integers(4, 2)), "inner sizes"),
        (lambda: ops.matmul_integer(random_integers(2, dtype=np.int16), random_integers(2)), "int8 or uint8"),
        (lambda: ops.pack(random_integers(3), bits=2, radix=3), "bits alone"),
        (lambda: ops.unpack(random_integers(3), 2, bits=2), "3 words"),
        (lambda: ops.dequantize_packed(random_integers(19), format="gguf:q4_0", shape=[32]), "18 bytes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_codebook_format_matches_the_reference():
    block, options = (
        np.r_[np.float16([0.5]).view(np.uint8), random_integers(48)],
        {"format": "gguf:iq1_s", "shape": [256]},
    )
    (expected,) = run_reference(*node_model("DequantizePacked", [block], opset=29, **options))
    assert_close(ops.dequantize_packed(block, **options), expected)
