"""The entry point: `interpolate` settles sizes and types, and `sample_tuned` chooses the formulations."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic, require, snapped, surely, with_vjp, working_type
from jaxonnx._kernels.sampler import accelerators, backward, forward, many_taps
from jaxonnx._kernels.sampler.definition import TAP_COUNT, Sampling, fold_point, sample_plainly
from jaxonnx._kernels.sampler.spline import spline_coefficients

_MOST_TAPS = 1024  # for a point; each is a gather of its own in the program
_MOST_UNROLLED_READS, _MOST_UNROLLED_CHANNELS = 64, 4
_FEWEST_IN_A_VECTOR = 8  # channels that are worth reading as one vector
_MOST_COPIES_A_POINT = 4  # pixels for each point, past which copying the image costs more than it saves
_MOST_CHANNELS_BY_CELL = 3


def require_countable(shape: Sequence[int], what: str) -> None:
    """Refuse a result's shape that attributes make absurdly large, before any work is done on it."""
    expected = "at most 2**26 along an axis, and fewer than 2**31 in all"
    fixed = [size for size in shape if not is_symbolic(size)]
    require(
        max(fixed, default=0) <= 2**26 and math.prod(fixed) < 2**31,
        f"{what} of shape {tuple(shape)}",
        expected,
    )


@functools.partial(jax.jit, static_argnames="how")  # so that layers of one shape are traced once
def interpolate(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Read `x`, which is (N, C, *spatial), at pixel positions, giving (N, C, *points).

    `coordinates` has one (N, *points) array for each spatial axis, in the order of those axes.
    0 is the centre of the first pixel. A NaN coordinate gives NaN at its own point only.
    """
    shape, sizes = x.shape[:2] + coordinates[0].shape[1:], x.shape[2:]
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    require(
        not surely(lambda: math.prod(sizes) >= 2**31),
        f"an image of shape {x.shape}",
        "fewer than 2**31 pixels",
    )
    taps = TAP_COUNT[how.mode] ** len(sizes)
    require(taps <= _MOST_TAPS, f"{taps} {how.mode} taps for x of shape {x.shape}", f"at most {_MOST_TAPS}")
    if x.dtype.kind == "c":
        return lax.complex(interpolate(x.real, coordinates, how), interpolate(x.imag, coordinates, how))
    dtype = working_type(x.dtype, coordinates[0].dtype)
    if how.mode != "nearest" and not is_float(x.dtype):
        return _interpolate_integers(x, [c.astype(dtype) for c in coordinates], how)
    result_type, coordinates = x.dtype, [c.astype(dtype) for c in coordinates]
    if how.mode == "spline" and how.prefilter:
        x, coordinates = spline_coefficients(x.astype(dtype), coordinates, how)
    axes = enumerate(zip(coordinates, x.shape[2:]))
    points = [lax.collapse(fold_point(c, size, how.along(axis)), 1) for axis, (c, size) in axes]
    points = lax.stop_gradient(points) if how.mode == "nearest" else points
    # Integers are only copied here. As floats, large ones would be rounded.
    y = sample_tuned(how, x.astype(dtype) if is_float(x.dtype) else x, *points)
    return y.reshape(shape).astype(result_type)


def _interpolate_integers(x: Array, coordinates: Sequence[Array], how: Sampling) -> Array:
    """Interpolate in floats, then truncate and saturate. A rounding error must not turn 3 into 2."""
    dtype = coordinates[0].dtype
    epsilon = float(jnp.finfo(dtype).eps)
    coordinates = [snapped(lax.stop_gradient(c), 2 * n * epsilon) for c, n in zip(coordinates, x.shape[2:])]
    y = interpolate(x.astype(dtype), coordinates, replace(how, keeps_level=True))
    if x.dtype.itemsize <= 2:
        return y.astype(x.dtype)
    nearest = interpolate(x, coordinates, replace(how, mode="nearest"))  # exact, where floats are not
    return jnp.where(y == nearest.astype(dtype), nearest, y.astype(x.dtype))


def sample_tuned(how: Sampling, x: Array, *points: Array) -> Array:
    """`sample_plainly` and its gradients, each by the formulation that suits the shapes."""
    if is_symbolic(x.shape[1:], points[0].shape[1:]):  # the tuned ones allow only the batch to be free
        return sample_plainly(how, x, *points)
    on_cpu = _formulations_on_cpu(how, x.shape, points[0].shape[1])[0]
    sample = _by_platform(functools.partial(on_cpu, how), functools.partial(accelerators.sample_stacked, how))
    if not is_float(x.dtype):
        return sample(x, *points)
    # Under vmap, more grids become more points on the same image, so that its gradient is not repeated.
    item_axes = (None, *[1] * len(points), 2)
    gradients = functools.partial(_gradients, replace(how, copies_whole=False))
    return with_vjp(sample, gradients, item_axes)(x, *points)


def _by_platform(cpu: Callable[..., Any], default: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: lax.platform_dependent(*operands, cpu=cpu, default=default)


def _gradients(how: Sampling, arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
    axes = [position - 1 for position in wanted if position]

    def by(
        scatter: Callable[..., Array], derivatives: Callable[..., list[Array]]
    ) -> Callable[..., list[Array]]:
        def gradients(dy: Array, x: Array, *points: Array) -> list[Array]:
            image = [scatter(how, x.shape[2:], points, dy).reshape(x.shape)] if 0 in wanted else []
            return image + (derivatives(how, x, points, axes, dy) if axes else [])

        return gradients

    default = by(accelerators.scatter_at_once, accelerators.point_gradients_by_axis)
    derivatives = _formulations_on_cpu(how, arguments[0].shape, dy.shape[2])[1]
    return _by_platform(by(_scatter_on_cpu, derivatives), default)(dy, *arguments)


def _formulations_on_cpu(how: Sampling, shape: tuple[int, ...], count: int) -> tuple[Callable[..., Any], ...]:
    """The forward pass and the points' gradient, for `count` points on each image."""
    channels, *sizes = shape[1:]
    if TAP_COUNT[how.mode] == 4 and len(sizes) > 1:
        if channels >= _FEWEST_IN_A_VECTOR and math.prod(sizes) <= _MOST_COPIES_A_POINT * count:
            return many_taps.blend_vectors, many_taps.point_gradients_of_vectors
        pixels = math.prod(size + 2 * many_taps.MARGIN for size in sizes)
        wraps = any(how.along(axis).padding == "wrap" for axis in range(len(sizes)))
        fits = len(sizes) == 2 and max(sizes) < 2**24 and pixels < 2**31 and not (wraps or how.keeps_level)
        if fits and pixels <= _MOST_COPIES_A_POINT * count:
            return many_taps.blend_row_pairs, many_taps.point_gradients_of_row_pairs
    return forward.copy_nearest if how.mode == "nearest" else forward.blend_unfused, _point_gradients_on_cpu


def _point_gradients_on_cpu(
    how: Sampling, x: Array, points: Sequence[Array], axes: list[int], dy: Array
) -> list[Array]:
    if math.prod(x.shape[1:]) >= 2**31:  # too many for one flat index
        return accelerators.point_gradients_by_axis(how, x, points, axes, dy)
    most = max(min(_MOST_UNROLLED_READS // TAP_COUNT[how.mode] ** len(points), _MOST_UNROLLED_CHANNELS), 1)
    step = max(n for n in range(1, most + 1) if x.shape[1] % n == 0)
    return backward.point_gradients_in_steps(step, how, x, points, axes, dy)


def _scatter_on_cpu(how: Sampling, sizes: tuple[int, ...], points: Sequence[Array], dy: Array) -> Array:
    (_, channels, count), pixels = dy.shape, math.prod(sizes)
    if 2 * count * TAP_COUNT[how.mode] ** len(sizes) <= pixels:
        # With so few points, transposing the image costs more than a scatter for each channel.
        points, dy = [jnp.repeat(c, channels, 0) for c in points], dy.reshape(-1, 1, count)
    if forward.has_cells(how, sizes) and dy.shape[1] <= _MOST_CHANNELS_BY_CELL and pixels < 2**29:
        return backward.scatter_by_cell(sizes, points, dy).mT
    return backward.scatter_by_tap(how, sizes, points, dy).mT
