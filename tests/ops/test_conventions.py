"""The documented rules for values, gradients and errors of the core operators."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxonnx
from jaxonnx import ops
from tests.support import assert_close, node_model, normal, run_ours, run_reference

LINE = np.array([[[0.0, 1.0, 4.0, 9.0, 16.0]]], np.float32)


def derivative(position, **options):
    """The derivative along LINE per pixel, at a position in pixels."""
    return jax.grad(
        lambda p: ops.grid_sample(LINE, p.reshape(1, 1, 1) / 2 - 1, align_corners=True, **options).sum()
    )(position)


def test_the_derivative_on_a_pixel_is_that_to_the_next():
    assert [derivative(p) for p in (0.0, 2.0, 4.0)] == [1, 5, -16]


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_the_derivative_on_the_edge_is_zero(padding):
    assert [derivative(p, padding_mode=padding) for p in (0.0, 4.0)] == [0, 0]


@pytest.mark.sweep_except(1)
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_a_tap_outside_adds_zero_whatever_the_edge_holds(mode):
    x, grid = np.full((1, 1, 3), np.inf, np.float32), np.full((1, 1, 1), 9, np.float32)
    y, gradients = jax.value_and_grad(lambda *a: ops.grid_sample(*a, mode=mode).sum(), (0, 1))(x, grid)
    assert_close([y, *gradients], [0.0, np.zeros_like(x), np.zeros_like(grid)], 0, 0)


def test_a_point_past_a_corner_reads_that_pixel_alone():
    x = np.full((1, 1, 3, 3), np.inf, np.float32)
    x[..., ::2, ::2] = [[4, 8], [12, 16]]
    grid = np.array([[[[-1.5, -1.5], [1.5, -1.5]], [[-1.5, 1.5], [1.5, 1.5]]]], np.float32)
    y, vjp = jax.vjp(functools.partial(ops.grid_sample, align_corners=True), x, grid)
    to_image, to_grid = vjp(np.array([[[[np.inf, 4], [4, 4]]]], np.float32))
    assert y[0, 0].tolist() == [[1, 2], [3, 4]]
    assert to_image[0, 0].tolist() == [[np.inf, 0, 1], [0, 0, 0], [1, 0, 1]]
    assert to_grid[0, 1].tolist() == [[24, -24], [-32, -32]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rank", "mode", "padding"),
    [
        *itertools.product([1], ["linear", "cubic"], ["zeros", "border", "reflection"]),
        *((3, "cubic", padding) for padding in ("zeros", "border", "reflection")),
        (2, "linear", "zeros"),
        (4, "linear", "reflection"),
    ],
)
def test_ranks_and_modes_that_pytorch_lacks(rank, mode, padding):
    x, grid = normal(2, 2, *(4, 3, 5, 2)[:rank]), 0.8 * normal(2, *[1] * (rank - 1), 5, rank)
    inputs, options = [x, grid], {"mode": mode, "padding_mode": padding}
    if (mode, padding) == ("cubic", "border"):
        # onnx.reference clamps the point, not each tap, so give it an image with the border drawn in.
        sizes = np.float32(x.shape[:1:-1])
        inputs = [np.pad(x, [(0, 0)] * 2 + [(9, 9)] * rank, "edge"), grid * sizes / (sizes + 18)]
    (expected,) = run_reference(*node_model("GridSample", inputs, **options))
    assert_close(ops.grid_sample(x, grid, **options), expected, atol=2e-5)
    with jax.enable_x64():
        inputs = [x.astype(float), grid.astype(float)]
        directions = [normal(*a.shape, seed=1, dtype=float) for a in inputs]

        def loss(inputs):
            return jnp.sin(ops.grid_sample(*inputs, **options)).sum()

        def value_and_derivative(t):
            value, gradients = jax.value_and_grad(loss)([a + t * d for a, d in zip(inputs, directions)])
            return jnp.stack([value, sum(map(jnp.vdot, gradients, directions))])

        # Forward over reverse, in one program: both orders of derivative, against finite differences.
        both = jax.jit(
            lambda t: jax.jvp(value_and_derivative, (t,), (1.0,)) if rank < 3 else [value_and_derivative(t)]
        )
        before, here, after = (np.array(both(t)) for t in (-1e-6, 0.0, 1e-6))
    differences = (after[0] - before[0]) / 2e-6
    assert_close(here[0, 1], differences[0])
    if rank < 3:
        assert_close(here[1], differences)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_images_keep_float32_coordinates(dtype):
    x = (np.arange(4096) % 2).astype(dtype).reshape(1, 1, -1)
    y = ops.grid_sample(x, np.float32([[[(2 * 3001.25 + 1) / 4096 - 1]]]))
    chex.assert_type(y, dtype)
    assert y.item() == 0.75


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_half_precision_theta_gives_a_float32_grid_but_a_node_keeps_its_type(dtype):
    theta, size = normal(1, 2, 3).astype(dtype), [1, 1, 3, 1024]
    expected = ops.affine_grid(theta.astype(np.float32), size)
    chex.assert_trees_all_equal(ops.affine_grid(theta, size), expected, strict=True)
    (in_model,) = run_ours(*node_model("AffineGrid", [theta, size], stored=[1]))
    chex.assert_trees_all_equal(in_model, expected.astype(dtype), strict=True)


def test_affine_grid_uses_no_matmul():
    assert "dot_general" not in str(
        jax.make_jaxpr(lambda t: ops.affine_grid(t, [1, 1, 4, 4]))(normal(1, 2, 3))
    )


def test_integer_images_are_cast_at_the_end():
    y = ops.grid_sample(np.uint8([[[200, 255]]]), np.float32([[[0.0]]]))
    assert (y.dtype, y.item()) == (np.uint8, 227)
    assert (
        ops.grid_sample(np.int32([[[2**30 + 1]]]), np.float32([[[0.0]]]), mode="nearest").item() == 2**30 + 1
    )


@pytest.mark.parametrize(
    ("x", "grid"), [((0, 2, 3, 3), (0, 4, 4, 2)), ((1, 2, 3, 3), (1, 0, 4, 2)), ((1, 0, 3, 3), (1, 2, 4, 2))]
)
def test_empty_samples(x, grid):
    assert ops.grid_sample(normal(*x), normal(*grid)).shape == x[:2] + grid[1:3]


@pytest.mark.parametrize("kernel", [4, 100])
@pytest.mark.parametrize(
    ("row", "winner"),
    [([2, 7, 7, 1], 1), ([9, np.nan, 5, 6], 1), ([np.nan, 1, np.nan, 9], 2), ([-np.inf] * 4, 0)],
)
def test_one_element_takes_a_window_s_index_and_gradient(row, winner, kernel):
    x, options = np.float32([[row]]), {"kernel_shape": [kernel], "pads": [kernel - 4, 0]}
    y, where = ops.max_pool_with_indices(x, **options)
    assert_close([y, ops.max_pool(x, **options), where], [x[..., [winner]]] * 2 + [np.array([[[winner]]])])
    assert (
        jax.grad(lambda x: ops.max_pool(x, **options).sum())(x).ravel().tolist() == np.eye(4)[winner].tolist()
    )


def test_relu_has_derivative_zero_at_zero():
    assert jax.grad(ops.relu)(0.0) == 0


def test_an_index_out_of_range_is_an_error_when_known_and_nan_when_traced():
    data = normal(3, 2)
    with pytest.raises(IndexError, match="index 3, expected -3 to 2") as caught:
        ops.gather_nd(data, [[3]])
    assert isinstance(caught.value, jaxonnx.Error)
    assert np.isnan(jax.jit(ops.gather_nd)(data, np.array([[3], [-4]]))).all()


def test_an_int64_never_wraps():
    with pytest.raises(jaxonnx.Error, match="4294967297, which does not fit"):
        ops.add(np.array([2**32 + 1]), np.array([1]))


def test_lists_tuples_and_arrays_are_alike():
    x = normal(1, 1, 4, 4)
    results = [
        ops.max_pool(x, kernel_shape=k, strides=k)
        for k in ([2, 2], (2, 2), np.array([2, 2]), jnp.array([2, 2]))
    ]
    chex.assert_trees_all_equal(*results)
    assert_close(ops.slice(x, starts=np.array([1]), ends=(3,), axes=[-1]), x[..., 1:3])


IMAGE = normal(2, 1, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.grid_sample(IMAGE, normal(2, 4, 4, 3)), r"\(2, 4, 4, 3\), expected \(2, \*, \*, 2\)"),
        (lambda: ops.grid_sample(IMAGE, normal(1, 4, 4, 2)), r"expected \(2, "),
        (lambda: ops.grid_sample(IMAGE[0, 0], normal(4, 4)), "rank 3 or more"),
        (lambda: ops.grid_sample(IMAGE, normal(2, 4, 4, 2), mode="area"), "'area', expected one of 'linear'"),
        (lambda: ops.grid_sample(IMAGE, normal(2, 4, 4, 2), align_corners=2), "align_corners=2"),
        (lambda: ops.grid_sample(IMAGE, normal(2, 4, 4, 2), padding="zeros"), "'padding'"),
        (lambda: ops.affine_grid(normal(2, 2, 3), [3, 1, 4, 4]), r"\(2, 2, 3\), expected \(3, 2, 3\)"),
        (lambda: ops.affine_grid(normal(2, 2, 3), [2, 1, 4, 4, 4]), r"expected \(2, 3, 4\)"),
        (lambda: jax.jit(ops.affine_grid)(normal(2, 2, 3), np.array([2, 1, 4, 4])), "size.*being traced"),
        (lambda: ops.max_pool(IMAGE, kernel_shape=[2]), r"\[2\], expected 2 integers"),
        (lambda: ops.max_pool(IMAGE, kernel_shape=[2, 2], strides=[0, 1]), "at least 1"),
        (lambda: ops.max_pool(IMAGE, kernel_shape=[5, 5]), "window of 5.*at most 4"),
        (lambda: ops.max_pool(IMAGE, kernel_shape=[2, 2], auto_pad="SAME"), "'SAME', expected one of"),
        (lambda: ops.gather_nd(IMAGE, np.zeros((3, 1), int), batch_dims=1), r"batch axes \(2,\)"),
        (lambda: ops.gather_nd(IMAGE, np.zeros((5,), int)), "length 5, expected 1 to 4"),
        (lambda: ops.slice(IMAGE, [0], [1], [4]), "axes=4, expected -4 to 3"),
        (lambda: ops.slice(IMAGE, [0], [1], [0], [0]), "no step of 0"),
        (lambda: ops.slice(IMAGE, [0, 0], [1]), "equal lengths"),
    ],
)
def test_errors_say_what_was_found_and_expected(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, jaxonnx.Error)
