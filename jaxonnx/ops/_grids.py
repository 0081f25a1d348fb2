"""The spatial transformer's two halves: AffineGrid and GridSample."""

from typing import Literal, cast, get_args

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    divided,
    flag,
    ints,
    is_float,
    is_symbolic,
    one_of,
    operator,
    plain,
    require,
    require_rank,
    revision_of,
    working_type,
)
from jaxonnx._kernels.sampler import Mode, Sampling, interpolate, require_countable

GridMode = Literal[Mode, "bilinear", "bicubic"]  # opset 16 has the longer names
GridPadding = Literal["zeros", "border", "reflection"]
# Up to this many pixel centres are a table in the program, which spares each point a division.
_LONGEST_TABLE = 2**14


@operator("GridSample", since=16, fixed=("grid",), positions="grid")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: GridMode = "linear",
    padding_mode: GridPadding = "zeros",
    align_corners: int = 0,
) -> Array:
    """Read `x` at the positions in `grid`, which run from -1 to 1 across the image.

    On an axis of `size` pixels, `g` is the pixel position `(g + 1) * size / 2 - 0.5`, or with `align_corners`
    `(g + 1) * (size - 1) / 2`. The result is the weighted sum of the 1, 2 or 4 pixels around it on each
    axis. Gradients reach `x` and, unless the mode is "nearest", `grid`. The keywords are static.

    Args:
        x: (N, C, *spatial), with any number of spatial axes. Integers are interpolated as floats,
            then truncated and saturated. A flat patch keeps its level exactly.
        grid: (N, *output, rank). The last axis is ordered (x, y, ...): innermost spatial axis first.
        mode: "linear", "nearest" or "cubic"; "bilinear" and "bicubic" mean the same.
        padding_mode: What lies outside: "zeros", "border" or "reflection".
        align_corners: -1 and 1 are the centres of the outer pixels, not their outer edges.

    Returns:
        (N, C, *output), in the type of `x`.

    >>> grid_sample(np.array([[[0.0, 10.0]]]), np.array([[[0.0], [0.5]]])).tolist()
    [[[5.0, 10.0]]]
    """
    one_of(mode, "mode", get_args(GridMode))
    one_of(padding_mode, "padding_mode", get_args(GridPadding))
    aligned = flag(align_corners, "align_corners")
    require_rank(x, "x", 3, or_more=True)
    rank = x.ndim - 2
    fits = grid.ndim == x.ndim and grid.shape[0] == x.shape[0] and grid.shape[-1] == rank
    expected = f"({x.shape[0]}, {'*, ' * rank}{rank}) for x of shape {x.shape}"
    require(fits, f"a grid of shape {grid.shape}", expected)
    require(is_float(grid.dtype), f"a grid of type {grid.dtype}", "floats")
    axes = jnp.unstack(grid.astype(working_type(x.dtype, grid.dtype)), axis=-1)[::-1]
    how = Sampling(cast(Mode, mode.removeprefix("bi")), padding_mode, aligned)
    return interpolate(jnp.asarray(x), [_to_pixels(c, n, aligned) for c, n in zip(axes, x.shape[2:])], how)


def _to_pixels(c: Array, size: int, aligned: bool) -> Array:
    if not aligned:
        return (c + 1) * (size / 2) - 0.5
    # On an axis of one pixel every position is that pixel; infinity times 0 would be NaN.
    if is_symbolic(size):
        c = jnp.where((jnp.asarray(size) > 1) | jnp.isnan(c), c, 0)
    return (c + 1) * ((size - 1) / 2) if size not in (0, 1) else jnp.where(jnp.isnan(c), c, 0)


@operator("AffineGrid", since=20, static=("size",))
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Array:
    """The grid that makes `grid_sample` apply the affine maps `theta`.

    `grid[n, i, j] = theta[n] @ (x[j], y[i], 1)`, where `x` and `y` are the output's pixel centres on a
    scale from -1 to 1.

    Args:
        theta: (N, 2, 3) or (N, 3, 4), mapping output positions to input positions.
        size: The output image's shape, (N, C, H, W) or (N, C, D, H, W). Static; its sizes may be symbolic.
        align_corners: As for `grid_sample`; give both the same. Static.

    Returns:
        (N, H, W, 2) or (N, D, H, W, 3), in float32, or in float64 if `theta` is. Half precision could not
        tell the pixels of a large image apart.

    >>> affine_grid(np.eye(2, 3)[None], [1, 1, 1, 2]).tolist()
    [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    shape = ints(size, "size")
    fits = len(shape) in (4, 5) and all(is_symbolic(n) or n >= 0 for n in shape)
    require(fits, f"size={list(shape)}", "(N, C, H, W) or (N, C, D, H, W)")
    require_countable((shape[0], *shape[2:]), "a grid")
    rank = len(shape) - 2
    expected = (shape[0], rank, rank + 1)
    require(theta.shape == expected, f"theta of shape {theta.shape}", f"{expected} for size={list(shape)}")
    require(is_float(theta.dtype), f"theta of type {theta.dtype}", "floats")
    aligned = flag(align_corners, "align_corners")
    matrix = theta.astype(working_type(theta.dtype)).reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    # Products and sums, not a matmul, which GPUs and TPUs round to fewer bits than a pixel needs.
    # Each coordinate is built by itself, so that XLA can hand it to the sampler without interleaving.
    coordinates = []
    for row in jnp.unstack(matrix, axis=-2):
        c = row[..., rank]
        for axis, count in enumerate(shape[2:]):
            centres = _centres(count, aligned, c.dtype).reshape(count, *[1] * (rank - 1 - axis))
            c = c + row[..., rank - 1 - axis] * centres
        coordinates.append(c)
    return jnp.stack(coordinates, -1)


@revision_of(affine_grid, since=20)
def affine_grid_in_model(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Array:
    """A node gives the type that the file declares. On the way to a sampler, `theta` arrives in float32."""
    return plain(affine_grid)(theta, size, align_corners=align_corners).astype(theta.dtype)


def _centres(count: int, aligned: bool, dtype: np.dtype) -> Tensor:
    span = max_dim(count - int(aligned), 1)
    if not is_symbolic(count) and count <= _LONGEST_TABLE:
        return ((2 * np.arange(count) - (count - 1)) / span).astype(dtype)
    return divided((2 * jnp.arange(count, dtype=np.int32) - (count - 1)).astype(dtype), span)
