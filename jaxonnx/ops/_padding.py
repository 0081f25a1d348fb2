"""Operators that add to, or take from, the ends of axes."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    axes_of,
    ints,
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
from jaxonnx._kernels import PADDING


def blank(x: Tensor) -> np.ndarray:
    """Zero, False or the empty string, to go with `x`."""
    return np.array("" if is_text(x) else 0, x.dtype)


def _cropped(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    return x[(*(slice(max(-lo, 0), max(n + min(hi, 0), 0)) for n, (lo, hi) in zip(x.shape, widths)), ...)]


def _padded(data: Tensor, by_axis: dict[int, tuple[int, int]], mode: str, value: Tensor | None) -> Tensor:
    xp = namespace(data, value)
    widths = [by_axis.get(axis, (0, 0)) for axis in range(data.ndim)]
    shape = tuple(n + lo + hi for n, (lo, hi) in zip(data.shape, widths))
    require(min(shape, default=0) >= 0, f"pads {widths}", f"no more cut off than the shape {data.shape} has")
    if shape == data.shape and not np.any(widths):
        return data
    require_feasible(shape, data.shape)
    added = [(max(lo, 0), max(hi, 0)) for lo, hi in widths]
    if mode == "constant":
        # Some exporters write an empty tensor for an input that they mean to leave out.
        fill = blank(data) if value is None or value.size == 0 else one_element(value, "constant_value")
        if xp is np:
            return _cropped(np.pad(data, added, constant_values=fill.astype(data.dtype)), widths)
        # A traced value's cotangent is a sum over all the padding.
        wide = data if on_host(fill) else widened(data)
        return lax.pad(wide, fill.astype(wide.dtype), [(lo, hi, 0) for lo, hi in widths]).astype(data.dtype)
    if 0 in shape:
        return xp.zeros(shape, data.dtype)
    kept = _cropped(data, widths)
    require(kept.size, f"mode={mode!r} with {kept.shape} left to pad", "an element to copy")
    if xp is np:
        return xp.pad(kept, added, mode)
    return _with_copies(widened(kept), added, mode).astype(data.dtype)


def _with_copies(x: Array, widths: Sequence[tuple[int, int]], mode: str) -> Array:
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
    constant_value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """Pad `axes`, by default all, in the `mode` "constant", "reflect", "edge" or "wrap".

    `pads` lists the widths before each axis and then those after. A negative width crops, and
    what is cropped is not copied into the padding at the other end.

    >>> pad(np.array([1, 2, 3]), [2, -1], mode="wrap").tolist()
    [1, 2, 1, 2]
    """
    one_of(mode, "mode", ("constant", "reflect", "edge", "wrap"))
    chosen, widths = range(data.ndim) if axes is None else axes_of(axes, data.ndim), ints(pads, "pads")
    require(len(widths) == 2 * len(chosen), f"pads={list(widths)}", f"{2 * len(chosen)} integers")
    return _padded(data, dict(zip(chosen, zip(widths, widths[len(chosen) :]))), mode, constant_value)


@operator("CenterCropPad", since=18, static=("shape",), folds=True)
def center_crop_pad(data: Tensor, shape: Ints, *, axes: Ints | None = None) -> Array:
    """Crop or zero-pad `axes`, by default all, to `shape`. An odd element comes or goes at the far end."""
    chosen, sizes = range(data.ndim) if axes is None else axes_of(axes, data.ndim), sizes_of(shape, "shape")
    require(len(sizes) == len(chosen), f"shape={list(sizes)}", f"{len(chosen)} integers")
    changes = {axis: size - data.shape[axis] for axis, size in zip(chosen, sizes)}
    return _padded(
        data, {axis: (int(n / 2), n - int(n / 2)) for axis, n in changes.items()}, "constant", None
    )


@revision_of(pad, since=2)
def pad_with_value(data: Tensor, pads: Ints, *, mode: str = "constant", value: float = 0.0) -> Array:
    return plain(pad)(data, pads, np.array(value).astype(data.dtype), mode=mode)
