"""`spatial` and the transformer layers under `jax.export`, with a free batch and free image sizes."""

from functools import partial

import equinox as eqx
import jax
import pytest

import jaxonnx.equinox
from jaxonnx import spatial
from jaxonnx.spatial._transformer import Transformer
from tests.free_sizes import assert_exports, restored
from tests.support import assert_close, called_at_free_sizes, normal

IMAGE, FLOW, SIZES = "n, 2, h, w", "n, h, w, 2", [(1, 1, 2), (2, 4, 3), (3, 5, 8)]


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest", "padding_mode": "constant", "fill_value": 2.0},
        {"mode": "linear", "padding_mode": "wrap"},
        {"mode": "cubic", "padding_mode": "reflection"},
    ],
    ids=lambda options: options["mode"],
)
def test_one_export_warps_signals_of_every_length(options):
    assert_exports(partial(spatial.warp, **options), ["n, 2, h", "n, h, 1"], SIZES)


@pytest.mark.sweep
@pytest.mark.parametrize("channels", [1, 5])
def test_a_free_batch_keeps_the_tuned_gradients(channels):
    assert_exports(spatial.sample, [f"n, {channels}, 3", "n, 6, 1"], SIZES[-1:])


@pytest.mark.sweep
@pytest.mark.parametrize("padding_mode", ["border", "zeros"])
def test_antialiasing_has_the_levels_that_each_size_needs(padding_mode):
    def shrink(x):
        points = jax.numpy.linspace(0.1, 0.9, 2)[None, :, None] * x.shape[2]
        return spatial.sample(x, points, antialias=True, padding_mode=padding_mode)

    call = restored(shrink, "n, 1, h")
    for x in (normal(1, 1, 9), normal(2, 1, 33), normal(1, 1, 9000)):
        assert_close(call(x), jax.jit(shrink)(x), 1e-4, 1e-4)


@pytest.mark.sweep
def test_grids_and_their_determinants_take_symbolic_shapes():
    def folding(flow, angle):
        shape = flow.shape[1:3]
        turn = spatial.affine_grid(angle, shear=angle, shape=shape) - spatial.identity_grid(shape)
        return spatial.jacobian_determinant(turn + flow)

    assert_exports(folding, [FLOW, "n"], SIZES)


def test_a_velocity_integrates_at_free_sizes():
    integrate, velocity = partial(spatial.integrate_velocity, steps=2), normal(2, 5, 1)
    assert_close(restored(integrate, "n, h, 1")(velocity), integrate(velocity))


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(
    ("transform", "output"), [("perspective", (3, 4)), ("thin_plate", None), ("bspline", None)]
)
def test_a_transformer_makes_grids_of_every_size(transform, output):
    transformer = Transformer(transform, 2, 4, output, "linear", "zeros", False, False)
    weight, bias = (normal(*part.shape) / 10 for part in transformer.initial_head(2))
    grid = partial(transformer.grid, weight=weight, bias=bias)
    assert_exports(grid, [IMAGE, "n, 2"], SIZES[-1:], tolerance=1e-3)


@pytest.mark.sweep
def test_the_equinox_layer_exports_under_vmap():
    layer = jaxonnx.equinox.SpatialTransformer(lambda x: x.mean((1, 2)), 2)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, normal(2, 6))
    assert_exports(jax.vmap(layer), [IMAGE], SIZES, tolerance=1e-3)


def test_the_flax_layer_exports():
    from jaxonnx.flax import SpatialTransformer

    layer = SpatialTransformer(lambda x: x.mean((1, 2)), 2, output_shape=(3, 3))
    layer.weight[...], x = normal(2, 6), normal(3, 5, 8, 2)
    assert_close(
        called_at_free_sizes(layer.__call__, ["n, h, w, 2"], [[x]]), [jax.jit(layer.__call__)(x)], 1e-4, 1e-4
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (partial(spatial.sample, mode="spline", padding_mode="mirror"), ["n, 1, h", "n, w, 1"]),
        (lambda a: spatial.transform_points(spatial.affine_matrix(a[:, 0], shape=(2, 3)), a), ["n, 2"]),
        *((partial(spatial.fit_matrix, kind=kind), ["n, 9, 3"] * 2) for kind in ("rigid", "perspective")),
        (lambda flow: spatial.to_normalized(flow, shape=flow.shape[1:3]), [FLOW]),
        (partial(spatial.crop_and_resize, shape=(2, 2)), [IMAGE, "n, 2, 4"]),
        (lambda x, flow: spatial.splat(x, flow, shape=x.shape[2:]), [IMAGE, FLOW]),
        (lambda flow: spatial.invert_flow(flow / 8), ["n, h, 1"]),
        (lambda flow: spatial.resize_flow(flow, shape=(2 * flow.shape[1], 3)), [FLOW]),
        (partial(spatial.jacobian_determinant, differences="corners"), [FLOW]),
    ],
)
def test_matrices_boxes_and_flows_take_free_sizes(function, shapes):
    call = restored(function, *shapes)
    sizes = {"n": 3, "h": 5, "w": 4}
    inputs = [normal(*(int(sizes.get(n, n)) for n in s.split(", ")), seed=i) for i, s in enumerate(shapes)]
    assert_close(call(*inputs), jax.jit(function)(*inputs), 1e-4, 1e-4)
