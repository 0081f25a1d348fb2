"""Operators that add to, or take from, the ends of axes."""

import functools
from collections.abc import Sequence
from typing import Literal, cast, get_args

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import (
    Array,
    ArrayLike,
    Ints,
    Tensor,
    as_data,
    axes_of,
    ints,
    is_symbolic,
    is_text,
    namespace,
    on_host,
    one_element,
    one_of,
    operator,
    plain,
    require,
    require_feasible,
    revision_of,
    sizes_of,
    widened,
)
from jaxonnx._kernels import PADDING, pad_by_reading, read_beyond

PadMode = Literal["constant", "reflect", "edge", "wrap"]
_LONGEST_TABLE = 2**14  # of the positions that a padded axis reads


def blank(x: Tensor) -> np.ndarray:
    """Zero, False or the empty string, to go with `x`."""
    return np.array("" if is_text(x) else 0, x.dtype)


def _cropped(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    kept = [slice(max_dim(-lo, 0), max_dim(n - max_dim(-hi, 0), 0)) for n, (lo, hi) in zip(x.shape, widths)]
    return x[tuple(kept)] if kept else x


def _padded(
    data: Tensor, by_axis: dict[int, tuple[int, int]], mode: PadMode, value: ArrayLike | None
) -> Array:
    widths = [by_axis.get(axis, (0, 0)) for axis in range(data.ndim)]
    data = as_data(data, "data") if is_symbolic(widths) else data
    xp = namespace(data, value)
    shape = tuple(n + lo + hi for n, (lo, hi) in zip(data.shape, widths))
    fits = all(size >= 0 for size in shape)
    require(fits, f"pads {widths}", f"no more cut off than the shape {data.shape} has")
    if set(widths) <= {(0, 0)}:
        return cast(Array, data)
    require_feasible(shape, data.shape)
    added = [(max_dim(lo, 0), max_dim(hi, 0)) for lo, hi in widths]
    if mode == "constant":
        # Some exporters write an empty tensor for an input that they mean to leave out.
        fill = blank(data) if value is None or np.size(value) == 0 else one_element(value, "constant_value")
        if xp is np:
            return cast(Array, _cropped(np.pad(data, added, constant_values=fill.astype(data.dtype)), widths))
        # A traced value's cotangent is a sum over all the padding.
        wide = data if on_host(fill) else widened(data)
        return lax.pad(wide, fill.astype(wide.dtype), [(lo, hi, 0) for lo, hi in widths]).astype(data.dtype)
    if 0 in shape:
        return xp.zeros(shape, data.dtype)
    kept = _cropped(data, widths)
    has_element = all(size > 0 for size in kept.shape)
    require(has_element, f"mode={mode!r} with {kept.shape} left to pad", "an element to copy")
    if xp is np:
        return xp.pad(kept, added, mode)
    return _with_copies(widened(kept), added, mode).astype(data.dtype)


def _with_copies(x: Array, widths: Sequence[tuple[int, int]], mode: PadMode) -> Array:
    if is_symbolic(x.shape, widths):
        for axis, (before, after) in enumerate(widths):
            if (before, after) != (0, 0):
                x = read_beyond(x, jnp.arange(before + x.shape[axis] + after) - before, mode, axis)
        return x
    plainly = functools.partial(_by_concatenation, widths=widths, mode=mode)
    lengths = [size + sum(ends) for size, ends in zip(x.shape, widths) if any(ends)]
    if len(lengths) < 2 or max(lengths) > _LONGEST_TABLE:
        return plainly(x)
    return lax.platform_dependent(x, cpu=lambda x: pad_by_reading(x, widths, mode, plainly), default=plainly)


def _by_concatenation(x: Array, widths: Sequence[tuple[int, int]], mode: PadMode) -> Array:
    """`jnp.pad` alone would write out every repetition of an axis that is shorter than its pads."""
    narrow = list(widths)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths)):
        if mode == "edge" or max(before, after) < size:
            continue
        period, narrow[axis] = x, (0, 0)
        if mode == "reflect" and size > 2:
            period = jnp.concatenate([x, jnp.flip(lax.slice_in_dim(x, 1, -1, axis=axis), axis)], axis)
        start, length = -before % period.shape[axis], before + size + after
        copies = [1] * x.ndim
        copies[axis] = -(-(start + length) // period.shape[axis])
        x = lax.slice_in_dim(jnp.tile(period, copies), start, start + length, axis=axis)
    return jnp.pad(x, narrow, mode)


@operator(
    "Pad",
    since=11,
    static=("pads", "axes"),
    folds=True,
    fixed=("constant_value",),
    rearranges=True,
    channels_last=PADDING,
)
def pad(
    data: Tensor,
    pads: Ints,
    constant_value: ArrayLike | None = None,
    axes: Ints | None = None,
    *,
    mode: PadMode = "constant",
) -> Array:
    """Add to the ends of axes, or cut from them: an axis of `n` elements gets `before + n + after`.

    Args:
        data: Any rank.
        pads: The widths before each of `axes`, and then those after. A negative width crops, and what is
            cropped is not copied into the padding at the other end. Static.
        constant_value: One element, by default 0, for the mode "constant". It has a gradient.
        axes: By default all. Static.
        mode: "constant"; "reflect", about the outer elements and as often as needed; "edge", which repeats
            them; or "wrap". Static.

    >>> pad(np.array([1, 2, 3]), [2, -1], mode="wrap").tolist()
    [1, 2, 1, 2]
    """
    one_of(mode, "mode", get_args(PadMode))
    chosen, widths = range(data.ndim) if axes is None else axes_of(axes, data.ndim), ints(pads, "pads")
    require(len(widths) == 2 * len(chosen), f"pads={list(widths)}", f"{2 * len(chosen)} integers")
    return _padded(data, dict(zip(chosen, zip(widths, widths[len(chosen) :]))), mode, constant_value)


@operator("CenterCropPad", since=18, static=("shape",), folds=True)
def center_crop_pad(data: Tensor, shape: Ints, *, axes: Ints | None = None) -> Array:
    """Crop or zero-pad `axes`, by default all, to `shape`. An odd element comes or goes at the far end.

    `shape` has one length for each of `axes`. Both are static.

    >>> center_crop_pad(np.array([[1, 2, 3, 4]]), [2, 2]).tolist()
    [[2, 3], [0, 0]]
    """
    chosen, sizes = range(data.ndim) if axes is None else axes_of(axes, data.ndim), sizes_of(shape, "shape")
    require(len(sizes) == len(chosen), f"shape={list(sizes)}", f"{len(chosen)} integers")
    changes = {axis: size - data.shape[axis] for axis, size in zip(chosen, sizes)}
    halves = {axis: max_dim(n, 0) // 2 - max_dim(-n, 0) // 2 for axis, n in changes.items()}
    return _padded(
        data, {axis: (half, changes[axis] - half) for axis, half in halves.items()}, "constant", None
    )


@revision_of(pad, since=2)
def pad_with_value(data: Tensor, pads: Ints, *, mode: PadMode = "constant", value: float = 0.0) -> Array:
    return plain(pad)(data, pads, np.array(value).astype(data.dtype), mode=mode)
