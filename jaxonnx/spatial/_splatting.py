"""Writing to pixel positions: forward warping."""

import jax
import jax.numpy as jnp

from jaxonnx._core import Array, Ints, Tensor, compiled, flag, is_float, require, varying_like, working_type
from jaxonnx._kernels.sampler import Sampling, interpolate
from jaxonnx.spatial._coordinates import as_coordinates, common_batch, grid_shape


@compiled
def splat(values: Tensor, points: Tensor, *, shape: Ints, channels_last: bool = False) -> Array:
    """Add each value to the pixels around its point, by linear weights: the transpose of `sample`.

    What falls outside is dropped. Divide by the splat of ones for a mean where points overlap.

    Args:
        values: (N, C, *points).
        points: (N, *points, rank), in pixels, ordered (x, y, z). A batch of 1, here or in `values`, serves
            every item of the other.
        shape: The result's (H, W) or (D, H, W). Static.
        channels_last: `values` is (N, *points, C), and the result (N, *shape, C). Static.

    Returns:
        (N, C, *shape), in the type of `values`, or float32 for integers.

    >>> splat(np.array([[[8.0]]]), np.array([[[0.25, 0.0]]]), shape=(1, 3)).tolist()
    [[[[6.0, 2.0, 0.0]]]]
    """
    sizes, (points,) = grid_shape(shape), as_coordinates(points)
    channels, layout = (-1, "*points, C") if flag(channels_last, "channels_last") else (1, "C, *points")
    each_channel = values.shape[1:-1] if channels_last else values.shape[2:]
    fits = min(values.ndim, points.ndim) >= 2 and points.shape[1:] == (*each_channel, len(sizes))
    found = f"values of shape {values.shape} and points of shape {points.shape}"
    require(fits, found, f"(N, {layout}) and (N, *points, {len(sizes)}) for shape={sizes}")
    require(values.dtype.kind != "c", f"values of type {values.dtype}", "real numbers")
    values = jnp.moveaxis(values, channels, 1)
    batch, dtype = common_batch(values=values, points=points), working_type(values.dtype, points.dtype)
    weights, points = (jnp.broadcast_to(x.astype(dtype), (batch, *x.shape[1:])) for x in (values, points))
    blank, weights, points = varying_like((jnp.zeros((*weights.shape[:2], *sizes), dtype), weights, points))
    _, transposed = jax.vjp(lambda x: interpolate(x, jnp.unstack(points, axis=-1)[::-1], Sampling()), blank)
    y = jnp.moveaxis(transposed(weights)[0], 1, channels)
    return y.astype(values.dtype if is_float(values.dtype) else dtype)
