"""The coordinate convention: pixels, 0 at the first pixel's centre, ordered (x, y, z)."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, ArrayLike, Ints, Tensor, ints, is_symbolic, require, snapped, working_type
from jaxonnx._kernels.sampler import require_countable

Numbers = ArrayLike | Sequence[float] | Sequence[Sequence[float]]  # an array, or nested lists
# By default GPUs and TPUs round a matmul's operands to fewer bits than a position needs.
FULL_PRECISION = lax.Precision.HIGHEST


def grid_shape(shape: Ints) -> tuple[int, ...]:
    sizes = ints(shape, "shape")
    fits = len(sizes) in (2, 3) and all(is_symbolic(size) or size >= 0 for size in sizes)
    require(fits, f"shape={sizes}", "(H, W) or (D, H, W)")
    require_countable(sizes, "a grid")
    return sizes


def extents(shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """The sizes as floats, ordered (x, y, z). They stay on the host unless one is symbolic."""
    if is_symbolic(shape):
        return jnp.stack([jnp.asarray(size, dtype) for size in shape[::-1]])
    return np.array(shape[::-1], dtype)


def as_coordinates(*values: Numbers) -> list[Array]:
    """The values in one float type: float32, unless one is an array of float64."""
    arrays = [jnp.asarray(value) for value in values]
    for array in arrays:
        require(array.dtype.kind != "c", f"coordinates of type {array.dtype}", "real numbers")
    dtype = working_type(*(array.dtype for array in arrays if not array.weak_type))
    return [array.astype(dtype) for array in arrays]


def pixel_sizes(spacing: Numbers | None, name: str, rank: int, dtype: np.dtype) -> Tensor:
    """A `spacing`, which is in array order, as (N or 1, rank) in the order (x, y, z). None is all ones."""
    if spacing is None:
        return np.ones((1, rank), dtype)
    (sizes,) = as_coordinates(spacing)
    fits = sizes.ndim <= 2 and sizes.shape[-1:] in ((), (rank,))
    require(fits, f"{name} of shape {sizes.shape}", f"a number, ({rank},) or (N, {rank}), in array order")
    sizes = lax.broadcast_to_rank(sizes.astype(dtype), 2)
    return jnp.broadcast_to(sizes, (sizes.shape[0], rank))[:, ::-1]


def over_points(vectors: Tensor, rank: int) -> Array:
    """(N, K) with `rank` axes of length 1 between the two, so that it broadcasts against a grid."""
    return jnp.expand_dims(vectors, range(1, rank + 1))


def without_gradient_unless(is_kept: Array, x: Array) -> Array:
    """`x`, broadcast to the batch of `is_kept`, (N,). Its other items pass back no gradient, not even NaN."""
    return jnp.where(lax.expand_dims(is_kept, range(1, x.ndim)), x, lax.stop_gradient(x))


def exact_matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=FULL_PRECISION)


def pixel_centres(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Every pixel's own position, (1, *shape, rank)."""
    full = (1, *shape, len(shape))
    *along, coordinate = (lax.broadcasted_iota(np.int32, full, axis) for axis in range(1, len(full)))
    return lax.select_n(coordinate, *along[::-1]).astype(dtype)  # unlike a stack, this fuses with its reader


def with_exact_quarter_turns(matrices: Array, rounding: Array) -> Array:
    """Round each of (N, rows, columns) whose entries are all within `rounding`, (N,), of whole numbers.

    No float equals pi / 2, so a quarter turn would otherwise read just outside the image.
    """
    return snapped(matrices, jnp.minimum(4 * rounding, 1e-5)[:, None, None], together=(1, 2))


def common_batch(**arrays: Tensor) -> int:
    """The length of the first axis, to which a length of 1 broadcasts."""
    lengths = {array.shape[0] for array in arrays.values()} - {1}
    found = ", ".join(f"{array.shape[0]} for {name}" for name, array in arrays.items())
    require(len(lengths) <= 1, f"batch sizes {found}", "equal sizes, or 1")
    return lengths.pop() if lengths else 1


def require_points(points: Tensor, rank: int) -> None:
    fits = points.ndim >= 2 and points.shape[-1] == rank
    require(fits, f"points of shape {points.shape}", f"(N, ..., {rank})")


def require_field(field: Tensor, name: str) -> None:
    fits = jnp.ndim(field) >= 3 and field.shape[-1] == field.ndim - 2
    require(fits, f"{name} of shape {jnp.shape(field)}", "(N, H, W, 2) or (N, D, H, W, 3)")


def central_difference(field: Array, axis: int) -> Array:
    """The derivative along an axis. It is one-sided at the ends, and 0 on an axis of one pixel."""
    size, place = field.shape[axis], lax.broadcasted_iota(np.int32, field.shape, axis)
    shifts = ([(step, -step, 0) if i == axis else (0, 0, 0) for i in range(field.ndim)] for step in (1, -1))
    before, after = (lax.pad(field, field.dtype.type(0), shift) for shift in shifts)
    is_first, is_last = place == 0, place == size - 1
    change = jnp.where(is_last, field, after) - jnp.where(is_first, field, before)
    return jnp.where(is_first | is_last, change, change / 2)
