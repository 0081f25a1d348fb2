"""Resizing, pixel shuffles, and the derivatives of pooling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxonnx
from jaxonnx import ops
from tests.export.checking import assert_exports, assert_same, op_types
from tests.support import normal


@pytest.mark.sweep_except("linear-True")
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_resizing_is_one_node(method, antialias):
    def function(x):
        larger = jax.vmap(lambda image: jax.image.resize(image, (12, 16, 3), method, antialias))(x)
        return larger, jax.image.resize(x, (x.shape[0], 2, 4, 3), method, antialias)

    found = op_types(assert_exports(function, ("n", 6, 8, 3), opsets=[22], sizes=[2]))
    assert found.count("Resize") == 2 and not {"MatMul", "Gather"} & set(found)


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_resizing_an_image_of_any_size(method):
    def function(x):
        return jax.image.resize(x, (2, 2 * x.shape[1], 3 * x.shape[2]), method)

    assert "Resize" in op_types(assert_exports(function, (2, "height", "w"), opsets=[17]))


@pytest.mark.parametrize("order", [(0, 1, 3, 2, 4, 5), (0, 1, 4, 2, 5, 3)])
def test_a_pixel_shuffle_with_channels_last(order):
    def function(x):
        return x.reshape(-1, 3, 5, 2, 2, 2).transpose(order).reshape(-1, 6, 10, 2)

    assert op_types(assert_exports(function, ("n", 3, 5, 8))) == ["Transpose", "DepthToSpace", "Transpose"]


def test_the_gradient_of_max_pooling_with_ties_and_nan():
    def gradient(x):
        return jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 3), (2, 2), "SAME").sum())(x)

    x = normal(7, 6).round()
    x[2, 2], x[4:, :3] = np.nan, -np.inf
    assert_same(jaxonnx.export(gradient, ("height", "width")), [x], gradient(x))


@pytest.mark.sweep
def test_other_windows_and_their_derivatives():
    def function(x):
        def lowest(x):
            return lax.reduce_window(x, np.inf, lax.min, (1, 1, 2, 2), (1, 1, 1, 2), "VALID")

        def highest(x):
            return ops.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

        return (
            [
                (jax.grad(lambda x, f=f: (f(x) ** 2).sum())(x), jax.jvp(f, [x], [jnp.cos(x)]))
                for f in (lowest, highest)
            ],
            lax.reduce_window(x, -np.inf, jnp.logaddexp, (2, 1, 1, 3), (1, 1, 1, 2), "SAME"),
            lax.reduce((x, -x), (-np.inf, 0.0), lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]), (0, 2)),
        )

    assert_exports(function, ("n", 2, 5, 6), opsets=[22], sizes=[3])
