"""Old revisions of the everyday operators."""

import numpy as np
import pytest

import jaxonnx
from tests.support import assert_close, assert_matches, node_model, normal, run_onnxruntime, run_ours

X, IMAGE = normal(2, 4, 3), normal(2, 3, 5, 6)
STATISTICS = [normal(4), normal(4, seed=1), normal(4, seed=2), normal(4, seed=3) ** 2]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "options"),
    [
        *((name, 11, [X], {}) for name in ("Softmax", "LogSoftmax", "Hardmax")),
        ("Softmax", 7, [X], {"axis": 0}),
        ("Softmax", 12, [X], {"axis": -1}),
        ("Softmax", 13, [X], {"axis": 1}),
        ("Clip", 7, [X], {"min": -0.5}),
        ("Clip", 10, [X], {"max": 0.5}),
        ("Clip", 11, [X, None, np.float32(0.5)], {}),
        ("Pad", 7, [X], {"pads": [0, 1, -1, 0, 0, 2], "value": 2.5}),
        ("Pad", 10, [X], {"pads": [0, 1, 1, 0, 0, 2], "mode": "reflect"}),
        ("Split", 7, [X], {"axis": 1, "outputs": 2}),
        ("Split", 11, [X], {"axis": -1, "split": [1, 2], "outputs": 2}),
        ("Split", 13, [X, [0, 2]], {"outputs": 2}),
        ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
        ("TopK", 10, [X, [2]], {"outputs": 2}),
        ("ReduceSum", 11, [X], {"axes": [0, -1], "keepdims": 0}),
        ("ReduceMean", 17, [X], {"axes": [1]}),
        ("ReduceMax", 7, [X], {}),
        ("ArgMin", 7, [X], {"axis": 1}),
        ("Gemm", 7, [X[0], X[1], normal(4)], {"transB": 1, "beta": 0.5}),
        ("PRelu", 7, [X, normal(4, 1)], {}),
        ("Mean", 7, [X, X * X], {}),
        ("DepthToSpace", 7, [normal(1, 8, 2, 3)], {"blocksize": 2}),
        ("Scatter", 9, [X[0], [[1, 0, 3]], normal(1, 3)], {}),
        ("OneHot", 9, [[0, 2, 5], np.float32(3), normal(2)], {"axis": 0}),
        ("Dropout", 7, [X], {"ratio": 0.3}),
        ("Dropout", 10, [X], {}),
        ("BatchNormalization", 9, [X, *STATISTICS], {}),
        ("BatchNormalization", 7, [X, *(np.stack([s, 2 * s, s], 1) for s in STATISTICS)], {"spatial": 0}),
        ("MeanVarianceNormalization", 9, [X], {"axes": [0, 2]}),
        ("MeanVarianceNormalization", 8, [IMAGE], {}),
        ("MeanVarianceNormalization", 8, [IMAGE], {"across_channels": 1}),
        ("MeanVarianceNormalization", 8, [IMAGE], {"normalize_variance": 0}),
        ("ImageScaler", 8, [IMAGE], {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
        ("Affine", 8, [X], {"alpha": 2.0, "beta": -1.0}),
        ("Scale", 8, [X], {"scale": 2.5}),
        ("ScaledTanh", 8, [X], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", 8, [X], {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", 8, [X], {"alpha": 0.5}),
        ("Crop", 8, [IMAGE], {"border": [1, 2, 0, 1]}),
        ("Crop", 8, [IMAGE], {"border": [1, 2, 0, 1], "scale": [2, 3]}),
        ("DynamicSlice", 9, [X, [1, -2], [3, 9], [1, 2]], {}),
    ],
)
def test_matches_onnxruntime(op_type, opset, inputs, options):
    assert_matches(run_onnxruntime, op_type, inputs, opset=opset, **options)


def test_several_outputs_put_batch_normalization_in_training():
    scale, bias, old_mean, old_variance = STATISTICS
    mean, variance = X.mean((0, 2)), X.var((0, 2))
    y = (X - mean[:, None]) * (scale / np.sqrt(variance + 1e-5))[:, None] + bias[:, None]
    running = [0.75 * old_mean + 0.25 * mean, 0.75 * old_variance + 0.25 * variance]
    model = node_model("BatchNormalization", [X, *STATISTICS], opset=9, outputs=5, momentum=0.75)
    assert_close(run_ours(*model), [y, *running, mean, variance])


def test_group_normalization_18_scales_by_group():
    scale, bias = normal(2), normal(2, seed=1)
    old = node_model("GroupNormalization", [X, scale, bias], opset=18, num_groups=2)
    new = node_model("GroupNormalization", [X, scale.repeat(2), bias.repeat(2)], opset=21, num_groups=2)
    assert_close(run_ours(*old), run_onnxruntime(*new))


def test_one_hot_9_marks_no_class_for_a_negative_index():
    (y,) = run_ours(*node_model("OneHot", [[-1, 1], 2, [0, 1]], opset=9))
    assert y.tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, bool)])
def test_the_dropout_mask_became_boolean_at_opset_10(opset, dtype):
    _, mask = run_ours(*node_model("Dropout", [X], opset=opset, outputs=2))
    assert mask.dtype == dtype
    assert mask.all()


def test_split_13_refuses_unequal_parts():
    with pytest.raises(jaxonnx.Error, match="a multiple of 2"):
        run_ours(*node_model("Split", [X], opset=13, outputs=2, axis=2))
