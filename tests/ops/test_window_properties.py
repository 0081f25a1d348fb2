"""Convolution, pooling and Resize against independent runtimes, over random attributes."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support import assert_matches, normal, run_onnxruntime, run_reference

BATCH = st.sampled_from([2, 1, 1, 1, 0])
AUTO_PAD = st.sampled_from(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


def integers(draw, count, low, high):
    return [draw(st.integers(low, high)) for _ in range(count)]


@st.composite
def windows(draw):
    """A spatial shape, and attributes that fit it and that ONNX Runtime takes."""
    rank, auto_pad = draw(st.integers(1, 3)), draw(AUTO_PAD)
    kernel, strides = integers(draw, rank, 1, 10 if rank == 1 else 4), integers(draw, rank, 1, 3)
    dilations = integers(draw, rank, 1, 1 if "SAME" in auto_pad else 2)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
    if "SAME" in auto_pad:  # ONNX Runtime pads by a negative amount where the stride is the longer
        attributes["strides"] = list(map(min, strides, kernel))
    return [(k - 1) * d + draw(st.integers(1, 6)) for k, d in zip(kernel, dilations)], attributes


@st.composite
def pools(draw):
    size, attributes = draw(windows())
    ceil_mode = draw(st.integers(0, 1)) if "pads" in attributes else 0
    return normal(draw(BATCH), 2, *size), attributes | {"ceil_mode": ceil_mode}


@given(pools(), st.integers(0, 1))
def test_average_pool(pool, count_include_pad):
    assert_matches(run_onnxruntime, "AveragePool", pool[:1], count_include_pad=count_include_pad, **pool[1])


@given(pools(), st.integers(1, 3))
def test_lp_pool(pool, p):
    assert_matches(run_onnxruntime, "LpPool", pool[:1], p=p, **pool[1])


@given(pools(), st.integers(1, 2), st.integers(0, 1), st.sampled_from([np.float32, np.int8]))
def test_max_pool(pool, outputs, order, dtype):
    x = (pool[0] * 3).astype(dtype)
    assert_matches(run_onnxruntime, "MaxPool", [x], outputs=outputs, storage_order=order, **pool[1])


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 2, 3, 4), (1, 2, 2, 1, 3), (0, 2, 3, 3)])
def test_global_pool(op_type, shape):
    assert_matches(run_onnxruntime, op_type, [normal(*shape)], opset=7)


@given(windows(), BATCH, st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.booleans())
def test_conv(window, batch, group, inputs, outputs, bias):
    size, attributes = window
    x, w = normal(batch, group * inputs, *size), normal(group * outputs, inputs, *attributes["kernel_shape"])
    assert_matches(
        run_onnxruntime, "Conv", [x, w] + [normal(len(w))] * bias, group=group, atol=1e-4, **attributes
    )


@pytest.mark.sweep
@given(windows(), BATCH, st.integers(1, 3), st.integers(1, 2), st.integers(1, 2), st.data())
def test_conv_transpose(window, batch, group, inputs, outputs, data):
    size, attributes = window
    if data.draw(st.booleans()):
        attributes["kernel_shape"] = [s * data.draw(st.integers(1, 2)) for s in attributes["strides"]]
        size = [n + 6 for n in size]
    attributes["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in attributes["strides"]]
    if attributes["auto_pad"] != "VALID" and data.draw(st.booleans()):
        axes = zip(size, attributes["strides"], attributes["kernel_shape"])
        attributes["output_shape"] = [(n - 1) * s + data.draw(st.integers(1, k)) for n, s, k in axes]
    x, w = normal(batch, group * inputs, *size), normal(group * inputs, outputs, *attributes["kernel_shape"])
    pads = attributes.get("pads", [0] * 2 * len(size))
    assume(all(n > a + b for n, a, b in zip(size, pads, pads[len(size) :])) or min(attributes["strides"]) > 1)
    assert_matches(
        run_onnxruntime,
        "ConvTranspose",
        [x, w, normal(group * outputs)],
        group=group,
        atol=1e-4,
        **attributes,
    )


TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@given(data=st.data())
def test_resize(mode, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    axes = pick([1, 2], [-1, 1], [1], [2])
    x = normal(data.draw(BATCH), *integers(data.draw, 2, 2, 9))
    attributes = {"mode": mode, "axes": axes, "coordinate_transformation_mode": pick(*TRANSFORMATIONS)}
    if mode == "nearest":
        attributes["nearest_mode"] = pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= {
            "antialias": pick(0, 1),
            "exclude_outside": pick(0, 1),
            "cubic_coeff_a": pick(-0.75, -0.5),
        }
    roi = scales = sizes = None
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        roi = np.float32([pick(*ends) for ends in ([0, 0.25, -0.375], [1, 0.75, 1.125, 0.125]) for _ in axes])
        attributes["extrapolation_value"] = 9.0
    # The reference breaks ties by rounding error, so "nearest" gets scales whose inverses are exact.
    if mode == "nearest" or pick(True, False):
        scales = np.float32(
            [pick(0.5, 1, 2, 4, *([] if mode == "nearest" else [0.625, 1.75, 3])) for _ in axes]
        )
    else:
        sizes = np.array(integers(data.draw, len(axes), 3, 14))
        attributes["keep_aspect_ratio_policy"] = pick("stretch", "not_larger", "not_smaller")
    assert_matches(run_reference, "Resize", [x, roi, scales, sizes], stored=(1, 2, 3), **attributes)
