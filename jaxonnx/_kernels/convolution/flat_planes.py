"""Each plane of (N, C, *spatial) flattened to a vector, of which each tap reads one contiguous slice.

XLA vectorises only a loop's innermost axis, and ends each pass over it in scalar steps, so one long axis is
faster than many short rows.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, in_call
from jaxonnx._kernels import Window

_MOST_PHASES = 16


def suits_flat_planes(window: Window) -> bool:
    """Whether the strides are short, and at least half of what is computed lies in the output."""
    is_short = math.prod(window.strides) <= _MOST_PHASES
    return is_short and math.prod(_grid(window)[1:]) <= 2 * math.prod(window.output[1:])


def _grid(window: Window) -> tuple[int, ...]:
    return tuple(max(-(-n // s), o) for n, s, o in zip(window.size, window.strides, window.output))


class FlatPlanes:
    """A window's flattened planes, with zeros at both ends.

    With strides, a plane first splits into phases: the pixels whose positions leave the same remainders.

    Attributes:
        grid: The spatial shape of a phase, before it is flattened.
        row: How long one step along the first spatial axis is.
        phases: How many phases a plane has.
        starts: For each tap, the phase and the place that it reads in the first window: (taps, 2).
        shifts: For each tap, how far that is from the grid's corner: (taps, rank).
    """

    def __init__(self, window: Window) -> None:
        self.window, self.grid, self.phases = window, _grid(window), math.prod(window.strides)
        self._steps = [math.prod(self.grid[axis + 1 :]) for axis in range(window.rank)]
        self.row = self._steps[0]
        self.shifts, rests = np.divmod(window.tap_offsets() - [lo for lo, _ in window.pads], window.strides)
        offsets = self.shifts @ self._steps
        self._ends = (max(-int(offsets.min()), 0), max(int(offsets.max()), 0))
        self.starts = np.stack(
            [np.ravel_multi_index(tuple(rests.T), window.strides), self._ends[0] + offsets], 1
        )

    def of(self, x: Array) -> Array:
        """`x` flattened, as (N, C * phases, length)."""
        window, count = self.window, x.shape[1] * self.phases

        def split(x: Array) -> Array:  # in a call, which keeps divisions out of the next loop's addresses
            x = resized(x, [n * s for n, s in zip(self.grid, window.strides)])
            x = x.reshape(*x.shape[:2], *(n for pair in zip(self.grid, window.strides) for n in pair))
            x = jnp.moveaxis(x, range(3, x.ndim, 2), range(2, window.rank + 2))
            return x.reshape(x.shape[0], count, *self.grid)

        x = x if self.grid == window.size and self.phases == 1 else in_call(split, x)
        return jnp.pad(lax.collapse(x, 2), [(0, 0), (0, 0), self._ends])

    def inside(self, shifts: Tensor, pixels: int) -> Array:
        """Which reads do not wrap round into another row: (..., pixels), for `shifts` of (..., rank)."""
        result = jnp.ones((*shifts.shape[:-1], pixels), bool)
        for axis in range(1, self.window.rank):
            step, size = np.int32(self._steps[axis]), np.int32(self.grid[axis])
            position = lax.rem(
                lax.div(lax.broadcasted_iota(np.int32, result.shape, result.ndim - 1), step), size
            )
            shift = shifts[..., axis, None].astype(np.int32)
            result &= (position >= -shift) & (position < np.minimum(size - shift, self.window.output[axis]))
        return result

    def to_image(self, y: Array) -> Array:
        """From (A, B, whole rows of the grid) to (A, B, rows, *the rest of the output)."""
        y = y.reshape(*y.shape[:2], y.shape[2] // self.row, *self.grid[1:])
        return resized(y, (y.shape[2], *self.window.output[1:]))


def resized(x: Array, size: Sequence[int]) -> Array:
    """`x`, with the far end of each spatial axis cropped, or padded with zeros."""
    ends = [(0, wanted - n, 0) for wanted, n in zip(size, x.shape[2:])]
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *ends])


def in_groups(x: Array, group: int, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], group, x.shape[axis] // group, *x.shape[axis + 1 :])
