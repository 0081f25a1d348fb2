"""Every function under JAX's transformations, in each of its arguments."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxonnx import spatial
from tests.support import assert_close, normal

partial = functools.partial
CASES = {
    "sample": (partial(spatial.sample, padding_mode="constant"), [(1, 2, 3, 4, 3), (1, 5, 3), (2,)]),
    "antialias": (
        lambda x, points: spatial.sample(x, points * 9, padding_mode="wrap", antialias=True),
        [(1, 1, 9, 13), (1, 3, 3, 2)],
    ),
    "warp": (partial(spatial.warp, padding_mode="wrap", channels_last=True), [(2, 3, 4, 2), (2, 3, 4, 2)]),
    "affine_2d": (partial(spatial.affine_grid, shape=(2, 3)), [(2,), (2,), (), (2, 2), (2,)]),
    "affine_3d": (partial(spatial.affine_grid, shape=(2, 3, 2)), [(3,)] * 5),
    "perspective": (partial(spatial.perspective_grid, shape=(2, 3)), [(2, 3, 3)]),
    "thin_plate": (partial(spatial.thin_plate_grid, shape=(2, 3)), [(5, 2), (2, 5, 2), ()]),
    "bspline": (partial(spatial.bspline_grid, shape=(2, 3)), [(1, 4, 5, 2)]),
    "compose": (spatial.compose, [(1, 3, 4, 2), (1, 3, 4, 2)]),
    "integrate_velocity": (partial(spatial.integrate_velocity, steps=3), [(1, 3, 4, 2)]),
    "jacobian_determinant": (spatial.jacobian_determinant, [(1, 2, 3, 2, 3)]),
    "corners": (partial(spatial.jacobian_determinant, differences="corners"), [(1, 3, 4, 2)]),
    "spline": (
        partial(spatial.sample, mode="spline", padding_mode=("mirror", "zeros")),
        [(1, 1, 3, 4), (1, 5, 2)],
    ),
    "affine_matrix": (
        partial(spatial.affine_matrix, shape=(2, 3), input_shape=(4, 4)),
        [(2,), (2,), (), (2,)],
    ),
    "fit_matrix": (lambda a, b, w: spatial.fit_matrix(a, b, w**2, kind="similarity"), [(5, 3), (5, 3), (5,)]),
    "transform_points": (spatial.transform_points, [(2, 3, 3), (1, 4, 2)]),
    "crop_and_resize": (partial(spatial.crop_and_resize, shape=(2, 3)), [(1, 1, 3, 4), (1, 2, 4)]),
    "resize_flow": (partial(spatial.resize_flow, shape=(4, 3)), [(1, 3, 4, 2)]),
    "invert_flow": (lambda flow: spatial.invert_flow(flow / 8), [(1, 3, 4, 2)]),
    "splat": (partial(spatial.splat, shape=(2, 3)), [(1, 2, 5), (1, 5, 2)]),
}


def as_scalar_function(name, dtype):
    function, shapes = CASES[name]
    start, unravel = ravel_pytree([normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)])
    return lambda flat: jnp.tanh(function(*unravel(flat)) / 3).sum(), start


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("name", CASES)
def test_two_orders_of_derivative_match_finite_differences_under_vmap(name):
    with jax.enable_x64():
        total, start = as_scalar_function(name, np.float64)
        direction, step = normal(start.size, dtype=np.float64), 1e-6
        derivatives = jax.vmap(lambda at: jax.jvp(jax.value_and_grad(total), (at,), (direction,)))
        points = np.asarray(start) + step * np.outer([-1, 0, 1], direction)
        (values, gradients), (derivatives, curvatures) = jax.device_get(jax.jit(derivatives)(points))
    assert_close(derivatives[1], (values[2] - values[0]) / (2 * step))
    assert_close(derivatives[1], gradients[1] @ direction)
    assert_close(curvatures[1], (gradients[2] - gradients[0]) / (2 * step), 1e-4, 1e-4)


@pytest.mark.sweep_except(6)
@pytest.mark.parametrize("name", CASES)
def test_no_product_is_left_at_the_default_precision(name):
    total, start = as_scalar_function(name, np.float32)
    with jax.default_matmul_precision(None):
        program = jax.jit(jax.value_and_grad(total)).trace(start).lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", program)
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []


@pytest.mark.parametrize("name", CASES)
def test_narrow_floats_give_coordinates_in_float32_and_images_in_their_own_type(name):
    function, shapes = CASES[name]
    result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))
    is_image = name in ("sample", "antialias", "warp", "spline", "crop_and_resize", "splat")
    assert result.dtype == (jnp.bfloat16 if is_image else np.float32)
