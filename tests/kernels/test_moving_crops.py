"""Resize with a traced roi."""

import functools

import jax
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, node_model, normal, parse, run_onnxruntime

CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
IMAGE = normal(2, 3, 11, 21)
# Top, left, bottom, right. Tenths put positions exactly on pixels, between two, and on the edges.
BOXES = np.float32(
    [
        [0, 0, 1, 1],
        [0.1, 0.3, 1, 1],
        [0.13, 0.27, 0.81, 0.66],
        [-0.2, -0.1, 1.2, 1.1],
        [1, 0.9, 0, 0.3],
        [0.4, 0.7, 0.4, 0.7],
        [0.35, 0.025, 0.65, 0.925],
        [2, 2, 3, 3],
    ]
)


def of_all_axes(box):
    return np.float32([0, 0, *box[:2], 1, 1, *box[2:]])


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize(
    ("dtype", "sizes", "options"),
    [
        (np.float32, [8, 13], {"mode": "linear"}),
        (np.float32, [1, 7], {"mode": "cubic", "cubic_coeff_a": -0.6}),
        (np.float32, [8, 25], {"mode": "cubic", "exclude_outside": 1}),
        (np.float32, [4, 5], {"mode": "linear", "antialias": 1}),
        (np.float32, [4, 7], {"mode": "cubic", "antialias": 1, "exclude_outside": 1}),
        (np.float32, [8, 13], {"nearest_mode": "floor"}),
        (np.float16, [8, 13], {"nearest_mode": "ceil"}),
        (np.int32, [7, 7], {"nearest_mode": "round_prefer_floor"}),
        (np.uint8, [7, 7], {"nearest_mode": "round_prefer_ceil"}),
    ],
)
def test_a_traced_roi_agrees_with_a_known_one(dtype, sizes, options):
    x = np.abs(IMAGE * (1 if dtype == np.float32 else 50)).astype(dtype)
    crop = functools.partial(ops.resize, x, sizes=sizes, axes=[2, -1], **CROP, **options)
    traced = jax.jit(jax.vmap(crop))(BOXES)
    assert traced.dtype == dtype
    assert_close(traced, jax.jit(lambda: [crop(box) for box in BOXES])())


def test_the_least_step_past_an_edge_is_outside():
    crop = jax.jit(lambda box: ops.resize(np.ones(11, np.float32), box, sizes=[3], mode="linear", **CROP))
    past = np.nextafter(np.float32(1), np.float32(2))
    assert_close([crop(np.float32(box)) for box in [(-1e-30, 1), (0, past)]], [[7.0, 1, 1], [1.0, 1, 7]])


def test_an_integer_image_is_rounded_and_saturated():
    crop = functools.partial(ops.resize, np.uint8([0, 255, 255, 0, 8]), sizes=[5], mode="cubic", **CROP)
    # Halfway between pixels, the weights are (-3, 19, 19, -3) / 32.
    assert_close(jax.jit(crop)(np.float32([0.375, 1.375])), np.uint8([255, 127, 0, 7, 7]))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_model_under_jit_matches_onnx_runtime(mode):
    inputs = [IMAGE, of_all_axes(BOXES[0]), None, np.array([2, 3, 6, 9])]
    proto, _ = node_model("Resize", inputs, stored=[3], mode=mode, **CROP)
    run = jax.jit(jaxonnx.load(proto))
    for roi in map(of_all_axes, [BOXES[0], BOXES[2], [0.5, 0.26, 1, 1], [-0.23, 0.11, 0.9, 1.32]]):
        assert_close(run(IMAGE, roi), run_onnxruntime(proto, {"in0": IMAGE, "in1": roi})[0], 1e-4, 1e-4)


def test_a_crop_between_convolutions():
    text = """g (float[2,3,11,21] x, float[8] roi) => (float[2,3,4,5] y) { a = Conv(x, w)
        b = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(a, roi, , size)
        y = Conv(b, w) }"""
    proto, roi = parse(text, w=normal(3, 3, 1, 1), size=np.array([2, 3, 4, 5])), of_all_axes(BOXES[2])
    model = jaxonnx.load(proto)
    y, derivative = jax.jit(
        lambda roi: jax.jvp(lambda r: model(IMAGE, r), (roi,), (np.eye(8, dtype="f")[2],))
    )(roi)
    here, further = (
        run_onnxruntime(proto, {"x": IMAGE, "roi": roi + np.eye(8, dtype="f")[2] * h})[0] for h in (0, 2**-10)
    )
    assert_close(y, here, 1e-4, 1e-4)
    assert_close(derivative, (further - here) * 2**10, 1e-2, 5e-2)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "antialias": 1, "exclude_outside": 1}],
)
def test_derivatives_match_differences_of_known_crops(options):
    with jax.enable_x64():
        h = 2.0**-12  # a known roi is rounded to a simple ratio, so take those
        x, box = np.float64(IMAGE[0, 0]), np.array([57, 1111, 3347, 4759]) * h
        step, weights = np.array([1.0, -1, -1, 1]), normal(4, 5, dtype=np.float64)

        def loss(box):
            return (ops.resize(x, box, sizes=[4, 5], **CROP, **options) * weights).sum()

        before, here, after = jax.jit(lambda: [loss(box + k * h * step) for k in (-1, 0, 1)])()
        gradient, change = jax.jit(lambda box: jax.jvp(jax.grad(loss), (box,), (step,)))(box)
        assert_close(gradient @ step, (after - before) / (2 * h), 1e-4)
        assert_close(change @ step, (after - 2 * here + before) / h**2, 1e-4, 1e-4)


def test_on_a_pixel_the_derivative_is_towards_the_next():
    def first_pixel(x, box):
        return ops.resize(x, box, sizes=[3], mode="linear", **CROP)[0]

    x, box = np.float32([0, 1, 4, 9, 16]), np.float32([0.25, 0.75])
    assert_close(jax.grad(first_pixel, (0, 1))(x, box), [[0.0, 1, 0, 0, 0], [3.0 * 4, 0]])
    mixed = jax.jacrev(jax.grad(first_pixel), 1)(x, box)
    assert_close(mixed[:, 0], [0.0, -4, 4, 0, 0])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_nan_stays_in_its_own_plane(mode):
    x = IMAGE.copy()
    x[1, 1] = np.nan
    crop = jax.jit(lambda roi: ops.resize(x, roi, sizes=[2, 3, 4, 5], mode=mode, **CROP))
    assert np.isnan(crop(of_all_axes(BOXES[2]))).any((2, 3)).tolist() == [[False] * 3, [False, True, False]]
    assert np.isnan(crop(of_all_axes([0, np.nan, 1, 1]))).all()


def test_a_roi_of_the_wrong_length():
    with pytest.raises(jaxonnx.Error, match="roi of length 4, expected 8"):
        jax.jit(lambda roi: ops.resize(IMAGE, roi, sizes=[2, 3, 4, 5], **CROP))(BOXES[0])
