"""Losses for registration. Each gives one number for each item, (N,), and smaller is better.

Images are (N, C, *spatial), or (N, *spatial, C) with `channels_last=True`. Flows are (N, *spatial, rank), in
pixels. A `mask` is (N, *spatial): booleans, or weights of 0 or more. What it leaves out may be NaN, and an
item that it leaves out entirely has a loss of 0. A batch of 1 serves every item of the other arguments.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    compiled,
    flag,
    ints,
    is_symbolic,
    require,
    unfused,
    varying_like,
    working_type,
)
from jaxonnx.spatial._coordinates import (
    Numbers,
    as_coordinates,
    common_batch,
    exact_matmul,
    over_points,
    pixel_sizes,
    require_field,
)
from jaxonnx.spatial._correlation import squared_correlations
from jaxonnx.spatial._mistakes import refusing_bad_spacing, refusing_label_maps
from jaxonnx.spatial._splines import cubic_bspline

__all__ = ["bending_energy", "dice", "local_correlation", "mutual_information", "smoothness"]

_LONGEST_WINDOW, _MOST_BINS = 63, 1024
_MOST_BIN_WEIGHTS = 2**19  # pixels times bins; a larger image is counted in parts


@compiled
def local_correlation(
    a: Tensor, b: Tensor, mask: Tensor | None = None, *, window: int | Ints = 9, channels_last: bool = False
) -> Array:
    """1 minus the mean squared correlation of two images within a window around each pixel.

    It ignores brightness and contrast, also where they drift across the image. Windows are cut off at the
    image's edge. Where either image is flat, to a millionth of its largest value, the correlation is 0.

    Args:
        a, b: (N, C, *spatial). Each channel is compared with its partner.
        mask: (N, *spatial), the weight of the window around each pixel. Windows still read the pixels that
            are masked out, and read 0 where such a pixel is not finite.
        window: An odd length up to 63, or one for each axis in array order. Static.
        channels_last: The images are (N, *spatial, C). Static.

    Returns:
        (N,), from 0 to 1.

    >>> ramp = np.arange(6.0).reshape(1, 1, 2, 3)
    >>> abs(local_correlation(ramp, 1000 - 2 * ramp, window=3).round(4)).tolist()
    [0.0]
    """
    a, b, weights = _images_and_weights(a, b, mask, channels_last)
    lengths = ints(window, "window") * (a.ndim - 2 if np.ndim(window) == 0 else 1)
    fits = all(1 <= length <= _LONGEST_WINDOW and length % 2 for length in lengths)
    expected = f"an odd length from 3 to {_LONGEST_WINDOW}, or one for each of the {a.ndim - 2} axes"
    require(fits and len(lengths) == a.ndim - 2 and max(lengths) > 1, f"window={window}", expected)
    return _mean(1 - squared_correlations(a, b, weights, lengths), weights)


@compiled
def mutual_information(
    a: Tensor,
    b: Tensor,
    mask: Tensor | None = None,
    *,
    bins: int = 32,
    value_range: Sequence[float] = (0, 1),
    channels_last: bool = False,
) -> Array:
    """Minus the mutual information of two images' values, in nats. It suits scans of different kinds.

    Each value is spread over its four nearest bins by a cubic B-spline, which makes the histogram smooth.

    Args:
        a, b: (N, C, *spatial). Each channel is compared with its partner, and the results are averaged.
        mask: (N, *spatial), the weight of each pixel.
        bins: How many divide `value_range`, from 2 to 1,024. Static.
        value_range: The lowest and highest value of both images. Those beyond count as its ends. Static.
        channels_last: The images are (N, *spatial, C). Static.

    Returns:
        (N,), 0 or less.

    >>> halves = np.array([[[0.0, 0, 1, 1]]])
    >>> round(float(mutual_information(halves, 1 - halves)[0]), 4)  # -log(2)
    -0.6931
    """
    require(isinstance(bins, int) and 2 <= bins <= _MOST_BINS, f"bins={bins!r}", f"2 to {_MOST_BINS}")
    ends = np.asarray(value_range)
    fits = ends.shape == (2,) and ends.dtype.kind in "iuf" and np.isfinite(ends).all() and ends[0] < ends[1]
    require(fits, f"value_range={value_range!r}", "(low, high), finite and with low < high")
    (low, high), (a, b, weights) = ends.tolist(), _images_and_weights(a, b, mask, channels_last)

    def in_bins(x: Array) -> Array:
        return (jnp.where(x < low, low, jnp.where(x > high, high, x)) - low) * (bins / (high - low))

    weights = jnp.broadcast_to(jnp.ones((), a.dtype) if weights is None else weights, a.shape)
    counts = _joint_histogram(bins, *(lax.collapse(x, 2) for x in (in_bins(a), in_bins(b), weights)))
    joint = _divided_unless_empty(counts, counts.sum((2, 3), keepdims=True))
    of_a, of_b = joint.sum(3, keepdims=True), joint.sum(2, keepdims=True)
    return (_entropy(joint) - _entropy(of_a) - _entropy(of_b)).mean(1)


@refusing_label_maps
@compiled
def dice(a: Tensor, b: Tensor, mask: Tensor | None = None, *, channels_last: bool = False) -> Array:
    """1 minus the mean over the channels of Dice's overlap, `2 * sum(a * b) / (sum(a) + sum(b))`.

    A channel that is empty in both counts as a perfect overlap.

    Args:
        a, b: (N, C, *spatial), from 0 to 1, with a channel for each label, as `jax.nn.one_hot` gives.
        mask: (N, *spatial), the weight of each pixel.
        channels_last: The images are (N, *spatial, C). Static.

    Returns:
        (N,), from 0 to 1.

    >>> dice(np.array([[[1, 1, 0, 0]]]), np.array([[[0, 1, 1, 0]]])).tolist()
    [0.5]
    """
    a, b, weights = _images_and_weights(a, b, mask, channels_last)
    shared, total = (_weighted(x, weights).sum(range(2, a.ndim)) for x in (2 * a * b, a + b))
    return _divided_unless_empty(total - shared, total).mean(1)


@refusing_bad_spacing
@compiled
def smoothness(flow: Tensor, mask: Tensor | None = None, spacing: Numbers | None = None) -> Array:
    """The mean squared difference between neighbouring pixels of a flow, over its axes and components.

    Args:
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).
        mask: (N, *spatial). A difference has the least weight of the pixels that it reads.
        spacing: A pixel's size along each axis in array order, (rank,) or (N, rank). The flow and the
            distances between pixels are then both measured in its units.

    Returns:
        (N,).

    >>> smoothness(np.array([[[0.0], [1.0], [4.0]]])).tolist()  # the mean of 1 and 9
    [5.0]
    """
    return _mean_squared_derivative(1, flow, mask, spacing)


@refusing_bad_spacing
@compiled
def bending_energy(flow: Tensor, mask: Tensor | None = None, spacing: Numbers | None = None) -> Array:
    """`smoothness` of the second differences, with the same arguments. It is 0 for an affine flow.

    The mean runs over every ordered pair of axes, so in 2-D it is that of `(xx**2 + 2 * xy**2 + yy**2) / 4`.

    >>> bending_energy(np.array([[[0.0], [1.0], [4.0]]])).tolist()
    [4.0]
    """
    return _mean_squared_derivative(2, flow, mask, spacing)


def _images_and_weights(
    a: Tensor, b: Tensor, mask: Tensor | None, channels_last: bool
) -> tuple[Array, Array, Array | None]:
    """Both images as (N, C, *spatial) in one float type, and the mask as (N, 1, *spatial)."""
    found = f"images of shapes {jnp.shape(a)} and {jnp.shape(b)}"
    fits = jnp.ndim(a) >= 3 and jnp.shape(a)[1:] == jnp.shape(b)[1:] and 0 not in jnp.shape(a)[1:]
    require(fits, found, "(N, C, *spatial) for both, with the same channels and sizes, and none of them 0")
    require("c" not in (a.dtype.kind, b.dtype.kind), f"images of {a.dtype} and {b.dtype}", "real numbers")
    dtype, channels = working_type(a.dtype, b.dtype), -1 if flag(channels_last, "channels_last") else 1
    # A fixed image is often a constant, and without the barrier XLA would work on it slowly while compiling.
    images = [jnp.moveaxis(lax.optimization_barrier(x), channels, 1).astype(dtype) for x in (a, b)]
    weights = None if mask is None else _weights(mask, images[0].shape[2:], dtype)[:, None]
    batch = common_batch(a=a, b=b, **({} if mask is None else {"mask": mask}))
    a, b = (_finite_where_masked(jnp.broadcast_to(x, (batch, *x.shape[1:])), weights) for x in images)
    return a, b, weights


def _weights(mask: Tensor, sizes: tuple[int, ...], dtype: np.dtype) -> Array:
    fits = jnp.shape(mask)[1:] == sizes and mask.dtype.kind != "c"
    require(
        fits, f"mask of shape {jnp.shape(mask)}", f"real numbers of shape (N, {', '.join(map(str, sizes))})"
    )
    return lax.optimization_barrier(mask).astype(dtype)


def _finite_where_masked(x: Array, weights: Array | None) -> Array:
    """A weight of 0 would not remove a NaN, from the value or from the gradient."""
    return x if weights is None else jnp.where((weights == 0) & ~jnp.isfinite(x), 0, x)


def _weighted(x: Array, weights: Array | None) -> Array:
    return x if weights is None else x * weights


def _divided_unless_empty(x: Array, total: Array) -> Array:
    return jnp.where(total == 0, 0, x / jnp.where(total == 0, 1, total))


def _mean(x: Array, weights: Array | None) -> Array:
    """The weighted mean of each item, or 0 if it has no weight. Each weight may serve a whole axis."""
    axes = range(1, x.ndim)
    if weights is None:
        return x.sum(axes) / jnp.maximum(math.prod(jnp.asarray(n, x.dtype) for n in x.shape[1:]), 1)
    return _divided_unless_empty((x * weights).sum(axes), jnp.broadcast_to(weights, x.shape).sum(axes))


def _joint_histogram(bins: int, a: Array, b: Array, weights: Array) -> Array:
    """(N, C, bins + 4, bins + 4) from (N, C, pixels). Two more bins at each end take what spreads there."""
    centres = (np.arange(-2, bins + 2) + 0.5).astype(a.dtype)[None, None, None]

    def spread(x: Array) -> Array:
        return jnp.asarray(cubic_bspline(x[..., None] - centres))

    def count(a: Array, b: Array, weights: Array) -> Array:
        return exact_matmul((spread(a) * weights[..., None]).mT, spread(b))

    pixels, step = a.shape[2], _MOST_BIN_WEIGHTS // centres.size
    if is_symbolic(pixels) or pixels <= step:
        return count(a, b, weights)
    padded = (jnp.pad(x, [(0, 0), (0, 0), (0, -pixels % step)]) for x in (a, b, weights))
    parts = [jnp.moveaxis(x.reshape(*a.shape[:2], -(-pixels // step), step), 2, 0) for x in padded]

    def add_part(total: Array, part: list[Array]) -> tuple[Array, None]:
        return total + jax.checkpoint(count)(*part), None

    blank = jnp.zeros((*a.shape[:2], centres.size, centres.size), a.dtype)
    return lax.scan(add_part, varying_like(blank, parts), parts)[0]


def _entropy(shares: Array) -> Array:
    """Of each (N, C) histogram. The tiny offset keeps the derivatives finite in empty bins."""
    return -(shares * jnp.log(shares + jnp.finfo(shares.dtype).eps ** 2)).sum((2, 3))


def _mean_squared_derivative(order: int, flow: Tensor, mask: Tensor | None, spacing: Numbers | None) -> Array:
    require_field(flow, "flow")
    (flow,), rank = as_coordinates(flow), flow.shape[-1]
    weights = None if mask is None else _weights(mask, flow.shape[1:-1], flow.dtype)[..., None]
    sizes = pixel_sizes(spacing, "spacing", rank, flow.dtype)
    common_batch(flow=flow, spacing=sizes, **({} if mask is None else {"mask": mask}))
    energy = functools.partial(_derivative_energy, order)
    # Compiled apart and computed again for the gradient, so that no difference is stored in between.
    return jax.checkpoint(functools.partial(unfused, energy))(
        flow, weights, None if spacing is None else sizes
    )


def _derivative_energy(order: int, flow: Array, weights: Array | None, sizes: Array | None) -> Array:
    flow, rank = _finite_where_masked(flow, weights), flow.shape[-1]

    def term(axes: tuple[int, ...]) -> Array:
        change, counted = flow, weights
        for axis in axes:
            before, after = _neighbours(change, axis)
            change, counted = (
                after - before,
                None if counted is None else jnp.minimum(*_neighbours(counted, axis)),
            )
        if sizes is not None:
            change *= over_points(sizes / math.prod(sizes[:, rank - axis, None] for axis in axes), rank)
        return len({*itertools.permutations(axes)}) * _mean(change**2, counted)

    terms = map(term, itertools.combinations_with_replacement(range(1, rank + 1), order))
    return functools.reduce(jnp.add, terms) / rank**order


def _neighbours(x: Array, axis: int) -> tuple[Array, Array]:
    """All but the last along an axis, and all but the first."""
    size = x.shape[axis]
    first = min_dim(size, 1)
    return lax.slice_in_dim(x, 0, size - first, axis=axis), lax.slice_in_dim(x, first, size, axis=axis)
