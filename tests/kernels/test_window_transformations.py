"""Each formulation of the window families under `shard_map`, an empty `vmap` and `linear_transpose`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxonnx import ops
from tests.support import assert_close, normal


def cropped(x, roi):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "axes": [2]}
    return ops.resize(x, jnp.abs(jnp.tanh(roi)), sizes=[4], **options)


def scaled(function):
    return lambda x, factor: function(x * factor)


# A function, the shape of one item of its batch, and the shape of what the items share.
BILINEAR = {
    "patches": (ops.conv, (5, 3), (4, 5, 1)),
    "shifts": (ops.conv, (2, 6), (5, 2, 3)),
    "library": (ops.conv, (24, 9), (2, 24, 3)),
    "long depthwise": (partial(ops.conv, group=2), (2, 10, 10), (2, 1, 9, 8)),
    "groups": (partial(ops.conv, group=2), (66, 9), (2, 33, 3)),
    "bands": (partial(ops.conv, group=2), (50, 9), (6, 25, 3)),
    "lines": (partial(ops.conv, group=2), (4, 9), (4, 2, 3)),
    "depthwise lines": (partial(ops.conv, group=2, pads=[0, 1, 0, 0]), (2, 3, 4), (2, 1, 2, 2)),
    "a deep volume": (ops.conv, (5, 10, 2, 2), (5, 5, 9, 2, 1)),
    "transposed over tiles": (partial(ops.conv_transpose, strides=[2, 2]), (5, 4, 4), (5, 3, 5, 5)),
    "transposed depthwise": (partial(ops.conv_transpose, strides=[2], group=2), (2, 4), (2, 1, 3)),
    "AveragePool": (scaled(partial(ops.average_pool, kernel_shape=[9], dilations=[2])), (2, 20), ()),
    "Resize": (scaled(partial(ops.resize, sizes=[7], axes=[2], mode="cubic")), (2, 4), ()),
    "Pad": (scaled(partial(ops.pad, pads=[9, 1], axes=[1], mode="reflect")), (3,), ()),
}
CASES = {
    **BILINEAR,
    "MaxPool": (scaled(partial(ops.max_pool, kernel_shape=[3], pads=[1, 1])), (2, 6), ()),
    "a long MaxPool": (scaled(partial(ops.max_pool, kernel_shape=[65])), (1, 70), ()),
    "a traced crop": (cropped, (2, 6), (2,)),
    "Pad's value": (lambda x, value: ops.pad(x, [0, 2, 0, 1], value), (3,), ()),
    "Det": (scaled(ops.det), (4, 4), ()),
    "GroupedMatMul": (lambda x, w: ops.grouped_matmul(x, w, (x > 0).astype(np.int32)), (2,), (2, 2, 3)),
}


def gradients(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


@pytest.mark.sweep_except(2)
@pytest.mark.parametrize("name", CASES)
def test_gradients_under_shard_map_with_a_replicated_argument(name):
    function, item, shared = CASES[name]
    mesh, specs = Mesh(np.array(jax.devices()[:2]), ("batch",)), (P("batch"), P())
    x, w = normal(4, *item), normal(*shared) / 4
    sharded = jax.shard_map(gradients(function), mesh=mesh, in_specs=specs, out_specs=specs)
    assert_close(jax.jit(sharded)(x, w), jax.jit(gradients(function))(x, w), 1e-4, 1e-4)


@pytest.mark.sweep_except(5)
@pytest.mark.parametrize("name", CASES)
def test_gradients_through_an_empty_vmap(name):
    function, item, shared = CASES[name]
    x, w = normal(2, *item), normal(*shared)

    @jax.jit
    def of_the_unbatched(x, w):
        return [
            gradients(jax.vmap(function, (None, 0)))(x, w[None][:0])[0],
            gradients(jax.vmap(function, (0, None)))(x[None][:0], w)[1],
        ]

    assert_close(of_the_unbatched(x, w), [0 * x, 0 * w], 0, 0)


@pytest.mark.sweep_except(3)
@pytest.mark.parametrize("name", BILINEAR)
def test_linear_transposes_are_adjoint(name):
    function, item, shared = BILINEAR[name]

    @jax.jit
    def inner_products(x, w):
        y = function(x, w)
        dy = normal(*y.shape, seed=1)
        (dx,) = jax.linear_transpose(lambda x: function(x, w), x)(dy)
        (dw,) = jax.linear_transpose(lambda w: function(x, w), w)(dy)
        return jnp.vdot(y, dy), jnp.vdot(x, dx), jnp.vdot(w, dw)

    expected, *others = inner_products(normal(2, *item), normal(*shared))
    assert_close(others, [expected] * 2, 1e-4, 1e-4)
