import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxonnx
from jaxonnx import ops, spatial
from tests.spatial import zone_plate
from tests.support import assert_close, normal

SCIPY_MODES = {
    "zeros": "grid-constant",
    "constant": "grid-constant",
    "border": "nearest",
    "reflection": "reflect",
    "wrap": "grid-wrap",
}


def padding(name, fill=2.5):
    return {"padding_mode": name} | ({"fill_value": fill} if name == "constant" else {})


@pytest.mark.sweep_except(4)
@pytest.mark.parametrize("name", SCIPY_MODES)
@pytest.mark.parametrize(("shape", "mode"), [((5, 7), "linear"), ((5, 7), "nearest"), ((3, 1, 6), "linear")])
def test_sample_matches_scipy(shape, mode, name):
    x, points = normal(2, 2, *shape), normal(2, 200, len(shape)) * 5 + 2
    options = {"order": int(mode == "linear"), "mode": SCIPY_MODES[name], "cval": 2.5 * (name == "constant")}
    expected = [
        [ndimage.map_coordinates(c, p.T[::-1], **options) for c in item] for item, p in zip(x, points)
    ]
    assert_close(spatial.sample(x, points, mode=mode, **padding(name)), np.array(expected))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(("name", "numpy_mode"), [("wrap", "wrap"), ("constant", "constant")])
def test_cubic_matches_grid_sample_on_a_padded_image(name, numpy_mode):
    x, points = normal(1, 2, 6, 6), np.clip(normal(1, 9, 9, 2) * 3 + 2, -7, 12)
    fill = {"constant_values": 2.5} if name == "constant" else {}
    padded = np.pad(x, [(0, 0), (0, 0), (10, 10), (10, 10)], numpy_mode, **fill)
    expected = ops.grid_sample(padded, (points + 10.5) / 13 - 1, mode="cubic")
    assert_close(spatial.sample(x, points, mode="cubic", **padding(name)), expected, atol=1e-4)


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("name", SCIPY_MODES)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_whole_positions_return_the_input_bit_for_bit(mode, name):
    x = normal(1, 2, 5, 1001) * 1e6
    x[0, 0, 2, 3:6] = np.nan, np.inf, -np.inf
    x[0, 1, 2, 3:6] = -0.0, 1e-40, -0.0
    y = spatial.warp(x, np.zeros((1, 5, 1001, 2)), mode=mode, **padding(name, np.nan))
    assert np.asarray(y).tobytes() == x.tobytes()


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.uint8, np.int32, np.bool_])
def test_a_whole_shift_is_a_roll_in_every_type(dtype):
    x = (
        np.random.default_rng(0)
        .integers(0, 2**30 if dtype == np.int32 else 200, (1, 1, 3, 600))
        .astype(dtype)
    )
    flow = np.broadcast_to(np.array([2, -1], jnp.bfloat16), (1, 3, 600, 2))
    y = np.asarray(spatial.warp(x, flow, mode="linear", padding_mode="wrap"))
    assert y.dtype == dtype
    assert y.tobytes() == np.roll(x, (1, -2), (2, 3)).tobytes()


def test_integers_round_and_saturate():
    x = np.array([[[0, 0, 255, 255]]], np.uint8)
    assert spatial.sample(x, [[[1.25], [1.75]]]).tolist() == [[[64, 191]]]
    assert spatial.sample(x, [[[0.5], [2.5]]], mode="cubic", padding_mode="border").tolist() == [[[0, 255]]]


def test_channels_last_with_a_fill_for_each_channel_and_one_grid_for_the_batch():
    x, flow, fill = normal(2, 4, 5, 3), np.broadcast_to([1.5, 0], (1, 4, 5, 2)), np.array([1.0, 2.0, 3.0])
    y = spatial.warp(x, flow, fill, padding_mode="constant", channels_last=True)
    extended = np.concatenate([x, np.broadcast_to(fill, (2, 4, 2, 3))], axis=2)
    assert_close(y, (extended[:, :, 1:-1] + extended[:, :, 2:]) / 2)


def test_the_gradient_of_the_fill_is_the_weight_outside():
    def read(fill):
        return spatial.sample(
            normal(1, 1, 4), [[[-9.0], [-0.25], [0.0], [1.3], [3.5]]], fill, padding_mode="constant"
        )

    assert jax.jacrev(read)(0.0).tolist() == [[[1, 0.25, 0, 0, 0.5]]]


@pytest.mark.sweep
@pytest.mark.parametrize("antialias", [False, True])
def test_a_nan_fill_marks_the_outside_and_stays_out_of_gradients(antialias):
    def read(x, points):
        return spatial.sample(x, points, np.nan, padding_mode="constant", antialias=antialias)

    x, points = normal(1, 1, 4), np.array([[[-0.5], [0.0], [1.0], [2.0], [3.0], [3.5]]], np.float32)
    assert_close(read(x, points), np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=np.nan))
    gradients = jax.grad(lambda *args: jnp.nansum(read(*args)), (0, 1))(x, points)
    assert_close(gradients[0], np.ones_like(x))
    assert_close(gradients[1][0, 1:4, 0], np.diff(x[0, 0]))
    assert np.isfinite(gradients[1]).all()


@pytest.mark.parametrize("antialias", [False, True])
def test_empty_batches_and_grids(antialias):
    assert spatial.sample(normal(0, 2, 4, 4), normal(1, 3, 3, 2), antialias=antialias).shape == (0, 2, 3, 3)
    assert spatial.sample(normal(1, 2, 4, 4), normal(1, 0, 3, 2), antialias=antialias).shape == (1, 2, 0, 3)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("name", zone_plate.WARPS)
def test_antialiasing_has_under_a_quarter_of_the_error_on_a_zone_plate(name):
    linear, smooth, reference = zone_plate.compare(*zone_plate.WARPS[name])
    assert zone_plate.error(smooth, reference) <= zone_plate.error(linear, reference) / 4


@pytest.mark.sweep
def test_antialiasing_a_volume_approaches_the_block_mean():
    x = np.cos(np.pi * ((np.indices((50, 50, 50)) - 24.5) ** 2).sum(0) / 50)
    blocks = x.reshape(10, 5, 10, 5, 10, 5).mean((1, 3, 5))
    grid = spatial.affine_grid(scale=5, center=-0.5, shape=(10, 10, 10))
    linear, smooth = (spatial.sample(x[None, None], grid, antialias=on)[0, 0] for on in (False, True))
    assert zone_plate.error(np.asarray(smooth), blocks) <= zone_plate.error(np.asarray(linear), blocks) / 4


@pytest.mark.sweep
def test_antialiasing_changes_nothing_that_does_not_shrink():
    x = normal(1, 2, 20, 20)
    grid = jnp.concatenate([spatial.identity_grid((20, 20)), spatial.affine_grid(0.3, 0.7, shape=(20, 20))])
    np.testing.assert_array_equal(spatial.sample(x, grid, antialias=True)[0], x[0])
    assert_close(spatial.sample(x, grid, antialias=True), spatial.sample(x, grid), atol=1e-6)


def test_antialiasing_keeps_brightness_to_the_edge_and_fills_beyond_it():
    grid = spatial.affine_grid(scale=32, center=-0.5, shape=(2, 3))
    y = spatial.sample(np.ones((1, 1, 64, 64)), grid, 3.0, padding_mode="constant", antialias=True)
    assert_close(y[0, 0], np.array([[1.0, 1, 3], [1, 1, 3]]), atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, p: spatial.sample(x, p, mode="area"), "mode='area'"),
        (lambda x, p: spatial.sample(x, p, padding_mode="edge"), "padding_mode='edge'"),
        (lambda x, p: spatial.sample(x, p, fill_value=1.0), "'zeros' with a fill_value"),
        (lambda x, p: spatial.sample(x, p, padding_mode="constant"), "without a fill_value"),
        (lambda x, p: spatial.sample(x, p, [1.0, 2.0], padding_mode="constant"), "fill_value of shape"),
        (lambda x, p: spatial.sample(x, p[..., :1]), "points of shape"),
        (lambda x, p: spatial.sample(x, np.concatenate([p, p])), "batch sizes 2 for x, 4 for points"),
        (lambda x, p: spatial.sample(x * 1j, p), "real numbers"),
        (lambda x, p: spatial.sample(x, p[:, 0], antialias=True), "a grid"),
        (lambda x, p: spatial.sample(x, p, mode="cubic", antialias=True), "'linear' with antialias"),
        (lambda x, p: spatial.warp(x, p, channels_last=True), "the image's spatial shape"),
        (lambda x, p: spatial.warp(x, np.moveaxis(p, -1, 1)), "flow of shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jaxonnx.Error, match=message):
        call(normal(2, 3, 4, 5), normal(2, 4, 5, 2))
