"""Functions with a loop or a reverse pass of their own, under `shard_map`, empty `vmap` and transposition."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxonnx import ops, spatial
from tests.support import assert_close, normal

partial = functools.partial
IMAGE, GRID = (1, 2, 5, 6), (1, 5, 6, 2)
CORNERS = np.array([[1, 1, 4, 3]], np.float32)


def roi_align(x, moves):
    return ops.roi_align(x, CORNERS + moves / 3, [0], output_width=2)


def max_roi_pool(x, moves):
    return ops.max_roi_pool(x, jnp.pad(CORNERS + moves, [(0, 0), (1, 0)]), pooled_shape=[2, 2])


def antialiased(x, points):
    return spatial.sample(x, points * 3, antialias=True)


CASES = {
    "grid_sample": (ops.grid_sample, [(1, 5, 5, 6), GRID]),
    "conv": (ops.conv, [(1, 8, 9, 9), (5, 8, 3, 3), (5,)]),
    "conv of few channels": (ops.conv, [IMAGE, (3, 2, 2, 2)]),
    "depthwise conv": (partial(ops.conv, group=2), [IMAGE, (2, 1, 2, 2)]),
    "conv_transpose": (partial(ops.conv_transpose, strides=[2, 2]), [IMAGE, (2, 3, 3, 3)]),
    "max_pool": (partial(ops.max_pool, kernel_shape=[2, 2]), [IMAGE]),
    "resize": (partial(ops.resize, sizes=[1, 2, 7, 4], mode="linear"), [IMAGE]),
    "deform_conv": (ops.deform_conv, [IMAGE, (3, 2, 2, 1), (1, 4, 4, 6)]),
    "roi_align": (roi_align, [(1, 2, 2, 2), (1, 4)]),
    "max_roi_pool": (max_roi_pool, [IMAGE, (1, 4)]),
    "antialias": (antialiased, [(1, 1, 20), (1, 4, 1)]),
    "integrate_velocity": (partial(spatial.integrate_velocity, steps=2), [(1, 5, 1)]),
}


def with_gradients(loss, count):
    return jax.value_and_grad(loss, tuple(range(count)))


def compare_with_one_device(function, shapes, axes, *, inside):
    """On a 2x2 mesh, each argument is split over the mesh axis that `axes` gives it, or else replicated."""
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("a", "b"))
    arguments = [normal(*[2] * bool(axis), *s, seed=i) for i, (s, axis) in enumerate(zip(shapes, axes))]
    specs = tuple(PartitionSpec(axis) if axis else PartitionSpec() for axis in axes)
    used = tuple(sorted(set(filter(None, axes))))

    def loss(rows, arguments):
        return jnp.sin(function(*(x[rows[axis]] if axis else x for x, axis in zip(arguments, axes)))).sum()

    def on_one_device(*arguments):
        rows = np.array(list(itertools.product((0, 1), repeat=len(used))))
        return jax.lax.map(lambda row: loss(dict(zip(used, row)), arguments), rows).sum()

    def on_each_device(*arguments):
        return jax.lax.psum(loss({"a": 0, "b": 0}, arguments), used)

    spread = partial(jax.shard_map, mesh=mesh, in_specs=specs)
    if inside:
        sharded = spread(with_gradients(on_each_device, len(axes)), out_specs=(PartitionSpec(), specs))
    else:
        sharded = with_gradients(spread(on_each_device, out_specs=PartitionSpec()), len(axes))
    expected = jax.jit(with_gradients(on_one_device, len(axes)))(*map(jnp.asarray, arguments))
    assert_close(jax.jit(sharded)(*arguments), expected, 1e-3, 1e-3)


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize(("name", "inside"), [*zip(CASES, itertools.cycle([False, True]))])
def test_shard_map_sums_the_gradients_of_what_devices_share(name, inside):
    function, shapes = CASES[name]
    # Each of the first two arguments is split over one axis, and replicated over the other.
    compare_with_one_device(function, shapes, ["a", "b", None][: len(shapes)], inside=inside)


@pytest.mark.parametrize(("name", "mapped"), [("grid_sample", 1), ("conv", 0), ("conv", 1), ("max_pool", 0)])
def test_an_empty_vmap_has_gradients_of_zero(name, mapped):
    function, shapes = CASES[name]
    in_axes = [0 if i == mapped else None for i in range(len(shapes))]
    arguments = [normal(*[0] * (i == mapped), *shape) for i, shape in enumerate(shapes)]
    gradients = with_gradients(lambda *arguments: jax.vmap(function, in_axes)(*arguments).sum(), len(shapes))
    assert_close(jax.jit(gradients)(*arguments), (0.0, [np.zeros_like(x) for x in arguments]), 0, 0)


def assert_transposes(function, x):
    """By the definition of a transpose: `<function(x), y> == <x, transpose(y)>` for every `x`."""
    y = normal(*jax.eval_shape(function, x).shape, seed=7)
    (transposed,) = jax.jit(jax.linear_transpose(function, x))(y)
    others = normal(3, *x.shape, seed=8)
    expected = [np.vdot(function(other), y) for other in others]
    assert_close([np.vdot(other, transposed) for other in others], expected, 1e-4, 1e-4)


@pytest.mark.sweep_except(4)
@pytest.mark.parametrize(
    ("name", "position"),
    [("grid_sample", 0), ("resize", 0), *itertools.product([n for n in CASES if "conv" in n], (0, 1))],
)
def test_operators_transpose_in_their_linear_arguments(name, position):
    function, shapes = CASES[name]
    arguments = [normal(*shape, seed=i) for i, shape in enumerate(shapes[: 2 + (name == "deform_conv")])]
    before, (x, *after) = arguments[:position], arguments[position:]
    assert_transposes(lambda x: function(*before, x, *after), x)


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize(
    ("options", "padding_mode"),
    [
        ({}, "constant"),
        ({}, "wrap"),
        ({"mode": "nearest"}, "border"),
        ({"mode": "cubic"}, "reflection"),
        ({"antialias": True}, "zeros"),
    ],
)
def test_a_warp_transposes_in_the_image(options, padding_mode):
    flow = normal(2, 20, 1) * 3
    flow[0] = flow[0].round()  # whole positions are copied, not blended
    fill = 0.0 if padding_mode == "constant" else None
    warp = partial(spatial.warp, flow=flow, fill_value=fill, padding_mode=padding_mode, **options)
    assert_transposes(warp, normal(1, 2, 20))
