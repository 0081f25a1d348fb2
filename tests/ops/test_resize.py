import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, assert_matches, normal, run_onnxruntime, run_reference

IMAGE, EMPTY = normal(1, 2, 5, 10), np.zeros(0, np.float32)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [[2, 3], [0.6, 0.7], [1.5, 0.4]])
def test_revision_10(mode, scales):
    assert_matches(run_onnxruntime, "Resize", [IMAGE, np.float32([1, 1, *scales])], opset=10, mode=mode)


@pytest.mark.parametrize("transformation", ["tf_half_pixel_for_nn", "half_pixel", "asymmetric"])
def test_revision_11_with_empty_inputs(transformation):
    inputs = [IMAGE, EMPTY, EMPTY, np.array([1, 2, 8, 4])]
    assert_matches(run_onnxruntime, "Resize", inputs, opset=11, coordinate_transformation_mode=transformation)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    scales = [1.0, 1.0, 2.0, 1.5]
    assert_matches(run_onnxruntime, "Upsample", [IMAGE], opset=7, scales=scales, mode=mode)
    assert_matches(run_onnxruntime, "Upsample", [IMAGE, np.float32(scales)], opset=9, mode=mode)


def test_ties_are_exact():
    x = np.arange(10)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert_close(ops.resize(x, scales=np.float32([0.6]), **options), np.arange(6) * 10 // 6)
    assert_close(ops.resize(x, sizes=[98], **options), np.arange(98) * 10 // 98)


def test_integers_round_and_saturate():
    x = np.uint8([[0, 255, 255, 0, 7]])
    assert_matches(run_reference, "Resize", [x, None, None, np.array([1, 11])], mode="cubic")


@pytest.mark.parametrize("x", [np.int32([2**31 - 1, 2**24 + 1]), np.array([True, False]), np.float16([1, 2])])
def test_nearest_copies(x):
    y = ops.resize(x, sizes=[3])
    assert y.dtype == x.dtype
    assert_close(y, x[[0, 0, 1]])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pixel_stays_within_its_taps(bad):
    x = np.float32([0, 1, bad, 3, 4])

    def double(x):
        return ops.resize(x, sizes=[9], mode="linear", coordinate_transformation_mode="align_corners")

    y, pull = jax.vjp(double, x)
    assert_close(y, [0, 0.5, 1, bad, bad, bad, 3, 3.5, 4])
    assert_close(pull(jnp.zeros(9).at[3].set(bad))[0], [0, bad, bad, 0, 0])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_gradient_needs_no_scatter(mode):
    gradient = jax.grad(lambda x: (ops.resize(x, sizes=[1, 2, 8, 7], mode=mode) ** 2).sum())
    assert "stablehlo.scatter" not in jax.jit(gradient).lower(IMAGE).as_text()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"scales": [2.0]},
        {"scales": [1, 1, 1, 0]},
        {"scales": [1, 1, 1, np.nan]},
        {"sizes": [1, 2, 3, -1]},
        {"sizes": [1, 2, 3, 4], "scales": [1, 1, 1, 1]},
        {"sizes": [1, 2, 3, 4], "mode": "area"},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(jaxonnx.Error, match="expected"):
        ops.resize(IMAGE, **arguments)
