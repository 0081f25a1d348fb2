"""The geometry of a sliding window, shared by pooling and convolution."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from jaxonnx._core import Array, Ints, flag, ints, is_symbolic, one_of, require, surely

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
# One slice for each tap of a larger kernel would make too long a program.
MOST_UNROLLED_TAPS = 64
# Size limits apply once padding makes an image this many times larger: a few bytes can ask for any size.
_MOSTLY_PADDING = 64
_MOST_PADDED_PIXELS = 2**26
_MOST_PADDED_READS = 2**34


@dataclass(frozen=True)
class Window:
    """A window over the spatial axes. Every field has one entry for each axis.

    Under `jax.export`, `size`, `pads` and `output` may be symbolic. The NumPy tables need numbers.
    """

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    output: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def reach(self) -> tuple[tuple[int, int], ...]:
        """How far the windows pass each end. With `ceil_mode` that can be further than `pads`."""
        axes = zip(self.size, self.kernel, self.strides, self.dilations, self.pads, self.output)
        return tuple(
            (lo, max_dim(0, (o - 1) * s + (k - 1) * d + 1 - lo - n)) for n, k, s, d, (lo, _), o in axes
        )

    @property
    def padded_size(self) -> tuple[int, ...]:
        return tuple(n + sum(ends) for n, ends in zip(self.size, self.reach))

    @property
    def transposed_pads(self) -> tuple[tuple[int, int], ...]:
        """The pads of the transposed convolution, which leads from the output back to `size`."""
        axes = zip(self.size, self.kernel, self.strides, self.dilations, self.pads, self.output)
        return tuple(((k - 1) * d - lo, n + lo - (o - 1) * s - 1) for n, k, s, d, (lo, _), o in axes)

    @property
    def transposed(self) -> "Window":
        """With strides of 1, the mirrored kernel's window from the output back to `size`."""
        return replace(self, size=self.output, pads=self.transposed_pads, output=self.size)

    def on_axes(self, axes: slice) -> "Window":
        return Window(*(field[axes] for field in vars(self).values()))

    def positions(self, axis: int) -> np.ndarray:
        """The unpadded position that each tap of each window reads along `axis`: (output, kernel)."""
        starts = np.arange(self.output[axis]) * self.strides[axis] - self.pads[axis][0]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]

    def taps_between(self, axis: int, start: int, stop: int) -> np.ndarray:
        """How many taps of each window read a position from `start` up to `stop` along `axis`."""
        starts = np.arange(self.output[axis]) * self.strides[axis] - self.pads[axis][0]

        def taps_before(position: int) -> np.ndarray:
            return np.clip(-((starts - position) // self.dilations[axis]), 0, self.kernel[axis])

        return taps_before(stop) - taps_before(start)

    def tap_offsets(self) -> np.ndarray:
        """Where each tap, in row-major order, lies in its window: (taps, rank)."""
        return (np.indices(self.kernel).reshape(self.rank, -1).T * self.dilations).astype(np.int32)

    def pad(self, x: Array, value: float, first_axis: int = 2) -> Array:
        config = [(0, 0, 0)] * x.ndim
        config[first_axis : first_axis + self.rank] = [(lo, hi, 0) for lo, hi in self.reach]
        return lax.pad(x, np.array(value, x.dtype), config)

    def pad_exactly(self, x: Array, first_axis: int) -> Array:
        """Pad `x` with zeros, or crop it, to end where the last window does. There is at least one."""
        axes = zip(self.size, self.kernel, self.strides, self.dilations, self.pads, self.output)
        config = [(0, 0, 0)] * x.ndim
        for axis, (n, k, s, d, (lo, _), o) in enumerate(axes, first_axis):
            config[axis] = (lo, (max_dim(o, 1) - 1) * s + (k - 1) * d + 1 - lo - n, 0)
        return lax.pad(x, np.zeros((), x.dtype), config)

    def shifted(self, padded: Array, axis: int, tap: int, first_axis: int = 2) -> Array:
        """What one tap reads in every window along one spatial axis."""
        start, stride = tap * self.dilations[axis], self.strides[axis]
        stop = start + (self.output[axis] - 1) * stride + 1
        return lax.slice_in_dim(padded, start, stop, stride, first_axis + axis)

    def taps(self, padded: Array, first_axis: int = 2) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each tap of the kernel, in row-major order, with what it reads in every window."""
        spatial = slice(first_axis, first_axis + self.rank)
        start, stop, steps = [0] * padded.ndim, list(padded.shape), [1] * padded.ndim
        steps[spatial] = self.strides
        for tap in itertools.product(*map(range, self.kernel)):
            start[spatial] = [k * d for k, d in zip(tap, self.dilations)]
            stop[spatial] = [
                i + (o - 1) * s + 1 for i, o, s in zip(start[spatial], self.output, self.strides)
            ]
            yield tap, lax.slice(padded, start, stop, steps)

    def stacked_taps(self, padded: Array, first_axis: int, *, last: bool) -> Array:
        """What all taps read, with the kernel's axes first or `last`.

        It goes axis by axis, since XLA compiles a loop for each operand of a stack of more than eight.
        """
        for axis in range(self.rank) if last else reversed(range(self.rank)):
            views = [self.shifted(padded, axis, tap, first_axis) for tap in range(self.kernel[axis])]
            padded, first_axis = jnp.stack(views, -1 if last else 0), first_axis + (not last)
        return padded


def per_axis(values: Ints | None, name: str, rank: int, default: int = 1) -> tuple[int, ...]:
    """An attribute with one entry for each spatial axis, none of them below `default`."""
    result = (() if values is None else ints(values, name)) or (default,) * rank
    fits = len(result) == rank and all(is_symbolic(value) or value >= default for value in result)
    require(fits, f"{name}={list(result)}", f"{rank} integers of at least {default}")
    return result


def pad_pairs(pads: Ints | None, rank: int) -> tuple[tuple[int, int], ...]:
    """ONNX lists all the starts and then all the ends; pair them up."""
    flat = per_axis(pads, "pads", 2 * rank, 0)
    return tuple(zip(flat[:rank], flat[rank:]))


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Share out padding between the two ends. Only SAME_UPPER puts the odd one last."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def sliding_window(
    size: tuple[int, ...],
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """Check ONNX's window attributes against the spatial shape `size`, and work out the output's."""
    rank = len(size)
    one_of(auto_pad, "auto_pad", get_args(AutoPad))
    require(ints(kernel_shape, "kernel_shape"), "an empty kernel_shape", f"{rank} integers")
    kernel = per_axis(kernel_shape, "kernel_shape", rank)
    steps, spacing = per_axis(strides, "strides", rank), per_axis(dilations, "dilations", rank)
    pairs = list(pad_pairs(pads, rank))
    require(
        auto_pad == "NOTSET" or set(pairs) <= {(0, 0)}, f"pads with auto_pad={auto_pad!r}", "only one of them"
    )
    rounds_up = flag(ceil_mode, "ceil_mode") and auto_pad == "NOTSET"
    output = []
    for axis, (n, k, s, d) in enumerate(zip(size, kernel, steps, spacing)):
        span = (k - 1) * d + 1
        if auto_pad.startswith("SAME"):
            pairs[axis] = split_padding(max_dim(0, (n - 1) // s * s + span - n), auto_pad)
        padded = n + sum(pairs[axis])
        count = (padded - span + (s - 1 if rounds_up else 0)) // s + 1
        if rounds_up:  # less the last window, if it would start in the padding
            count = max_dim(count - 1, min_dim(count, (n + pairs[axis][0] - 1) // s + 1))
        fits = n == 0 or not surely(lambda: count <= 0)  # noqa: B023
        require(fits, f"a window of {span} on spatial axis {axis}", f"at most {padded}")
        output.append(max_dim(count, 0))
    window = Window(tuple(size), kernel, steps, spacing, tuple(pairs), tuple(output))
    if not is_symbolic(size, kernel, pairs):
        _check_padding(window)
    return window


def _check_padding(window: Window) -> None:
    pixels, reads = math.prod(window.padded_size), math.prod(window.output + window.kernel)
    if pixels > _MOSTLY_PADDING * math.prod(window.size):
        require(
            pixels <= _MOST_PADDED_PIXELS and reads <= _MOST_PADDED_READS,
            f"an image of {window.size} padded to {window.padded_size}, under a kernel of {window.kernel}",
            "at most 2**26 pixels and 2**34 reads of them, since nearly all are padding",
        )
