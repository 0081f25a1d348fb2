"""The cases of ONNX's suite that are expected to fail, each with its error and its reason."""

import onnx

_RANDOM = [
    *(f"test_bernoulli{kind}{form}" for kind in ("", "_double", "_seed") for form in ("", "_expanded")),
    *(f"test_training_dropout{kind}{mask}" for kind in ("", "_default") for mask in ("", "_mask")),
]

FAULTY_CASES = {
    **dict.fromkeys(
        _RANDOM, (AssertionError, "stores draws from NumPy's generator, which the operator text does not fix")
    ),
    "test_loop16_seq_none": (
        TypeError,
        "the suite's comparison raises on the scalar in its own expected output",
    ),
    "test_attention_4d_causal_fp16_expanded": (
        AssertionError,
        "stores the rounding of NumPy's float16 steps, at a tolerance of one unit in the last place",
    ),
    **dict.fromkeys(
        ["test_gradient_of_add", "test_gradient_of_add_and_mul"],
        (NotImplementedError, "a Gradient node; jax.grad takes its place"),
    ),
}
if onnx.defs.onnx_opset_version() < 29:
    FAULTY_CASES |= dict.fromkeys(
        (f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")),
        (AssertionError, "stores values that onnx 1.24 has changed"),
    )
    FAULTY_CASES["test_maxunpool_export_with_output_shape"] = (
        AssertionError,
        "its indices do not count in output_shape, as those of ONNX Runtime and onnx 1.24 do",
    )
else:
    FAULTY_CASES["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"] = (
        AssertionError,
        "counts the overhang of ceil_mode as padding, which ONNX Runtime and PyTorch do not",
    )

NEEDS_64_BITS = {"test_bitcast_float64_to_int64": (ValueError, "its result does not fit 32 bits")}
