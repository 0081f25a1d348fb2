"""Thin crops, large turns, markers and map coordinates among points, labels, and half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
import jaxonnx.equinox
from jaxonnx import spatial
from tests.support import assert_close, normal


def test_an_antialiased_crop_to_one_pixel_averages_its_box_and_the_zeros_beyond_the_image():
    rows, columns = np.indices((8, 8))
    x = np.float32([[rows == 2, columns == 7, rows >= 4]])
    boxes = [[-0.5, -0.5, 7.5, 7.5], [7.5, 7.5, -0.5, -0.5], [-0.5, 3.5, 7.5, 11.5]]
    means = spatial.crop_and_resize(x, [boxes], shape=(1, 1), antialias=True)[0, :, :, 0, 0]
    assert_close(means, np.array([[1, 1, 4], [1, 1, 4], [0, 0.5, 4]]) / 8, 0, 0.05)


def test_a_layer_refuses_to_antialias_a_single_row():
    layer = jaxonnx.equinox.SpatialTransformer(lambda x: x[0, 0], 4, output_shape=(1, 2), antialias=True)
    with pytest.raises(jaxonnx.InvalidError, match="2 or more"):
        jax.eval_shape(layer.__call__, normal(1, 4, 4))


def test_invert_flow_undoes_any_turn_a_mirror_and_a_swirl():
    pixels = np.arange(40) - 19.5 + 1j * (np.arange(36)[:, None] - 17.5)
    swirl = np.exp(3.2j * np.exp(-((abs(pixels) / 9) ** 2)))
    factors = [np.exp(2j), -1, 3 * np.exp(-2.6j), 0.5 * np.exp(2.8j), 12j]
    forth = [*(pixels * factor for factor in factors), -pixels.conj(), pixels * swirl]
    back = [*(pixels / factor for factor in factors), -pixels.conj(), pixels / swirl]
    flows, expected = (np.stack([z.real, z.imag], -1) for z in (forth - pixels, back - pixels))
    is_inside = (np.abs(np.real(back)) < 19.501) & (np.abs(np.imag(back)) < 17.501)
    inverse = np.asarray(spatial.invert_flow(flows))
    assert np.abs(inverse - expected)[:-1][is_inside[:-1]].max() < 1e-3
    # The swirl is read linearly between its pixels, so only its composition is exact.
    assert np.abs(np.asarray(spatial.compose(flows, inverse)))[is_inside].max() < 1e-3


SOURCE = normal(7, 2, dtype=np.float64) * 30
TURN = np.array([[0.6, -0.8], [0.8, 0.6]])
KINDS = ["similarity", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in ("affine", "perspective"))]


@pytest.mark.parametrize("kind", KINDS)
def test_markers_of_weight_zero_and_undecided_items_spoil_no_value_and_no_gradient(kind):
    source, target = np.float32(SOURCE), np.float32(SOURCE @ TURN.T + normal(7, 2, seed=1))

    @jax.jit
    @jax.value_and_grad
    def first_fit(inputs):
        return spatial.fit_matrix(*inputs, kind=kind)[0].sum()

    weights = np.float32([[1, 1, 1, 1, 1, 0, 0]] * 3)
    value, expected = first_fit((source, np.stack([target] * 3), weights))
    source[5], target[6], weights[1] = -1e30, np.finfo(np.float32).max, 0
    found, gradients = first_fit((source, np.stack([target, target, target * np.nan]), weights))
    assert_close([found, gradients[0], gradients[1][0]], [value, expected[0], expected[1][0]], 1e-3, 1e-4)
    assert_close(gradients[2][0, :5], expected[2][0, :5], 1e-3, 1e-4)


@pytest.mark.sweep
def test_an_item_without_a_spline_spoils_no_gradient():
    @jax.jit
    @jax.grad
    def gradient(shared, controls):
        return spatial.thin_plate_points(controls, *shared)[0].sum()

    shared, controls = (normal(5, 2), normal(1, 3, 2), 0.0), normal(5, 2, seed=1)
    assert_close(
        gradient(shared, np.stack([controls, controls * 0])), gradient(shared, np.stack([controls] * 2))
    )


@pytest.mark.parametrize("kind", KINDS[:2])
def test_map_coordinates_keep_their_digits_on_either_side(kind):
    on_map = SOURCE @ TURN.T / 20 + [430_000, 6_100_000]
    matrices = spatial.fit_matrix(np.stack([SOURCE, on_map]), np.stack([on_map, SOURCE]), kind=kind)
    assert_close(matrices[:, :2, :2], np.stack([TURN / 20, TURN.T * 20]), 1e-5, 0)
    assert_close(matrices[0, :2, 2], [430_000.0, 6_100_000.0], 1e-7, 0)


def by_a_layer(x, **options):
    return jaxonnx.equinox.SpatialTransformer(lambda x: x[0, 0] * 0, 3, **options)(x[0])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, **options: spatial.sample(x, points=np.zeros((1, 5, 2)), **options),
        lambda x, **options: spatial.warp(x, np.zeros((1, 2, 3, 2)), **options),
        lambda x, **options: spatial.crop_and_resize(x=x, boxes=[[[0, 0, 1, 1]]], shape=(2, 2), **options),
        by_a_layer,
    ],
    ids=["sample", "warp", "crop_and_resize", "layer"],
)
def test_wide_integers_need_a_mode(call, dtype):
    labels = np.zeros((1, 1, 2, 3), dtype)
    for run in (call, jax.jit(call)) if call is not by_a_layer else [jax.jit(call)]:
        with pytest.raises(jaxonnx.InvalidError, match='mode="nearest"'):
            run(labels)
    assert jax.eval_shape(lambda x: call(x, mode="linear"), labels).dtype.kind in "iu"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(np.float16, marks=pytest.mark.sweep)])
def test_positions_are_float32_whatever_comes_in(dtype):
    @jax.jit
    def positions(x, flow, angle):
        layer = jaxonnx.equinox.SpatialTransformer(lambda x: x, 1, transform="flow")
        layer = jax.tree.map(lambda w: w.astype(x.dtype) + 1 if isinstance(w, jax.Array) else w, layer)
        return [
            spatial.warp(x.astype(np.float32), flow),
            spatial.compose(flow, flow),
            spatial.affine_grid(angle, translation=angle, spacing=angle, shape=(2, 3000)),
            layer.grid(x[0]),
        ]

    inputs = [x.astype(dtype) for x in (normal(1, 1, 2, 3000), normal(1, 2, 3000, 2), np.array(0.1))]
    assert_close(positions(*inputs), positions(*(x.astype(np.float32) for x in inputs)), 0, 1e-3)
