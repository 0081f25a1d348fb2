"""Pooling: `lax.reduce_window` with a maximum, a minimum or a sum."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, UnsupportedError, is_float, is_symbolic
from jaxonnx._export.rules.nodes import node
from jaxonnx._export.translating import rewrite

_COMBINE: dict[str, Callable[..., Array]] = {"max": jnp.maximum, "min": jnp.minimum, "sum": jnp.add}


class _Window(NamedTuple):
    size: Any
    stride: int
    dilation: int
    padding: tuple[Any, Any]


_NO_WINDOW = _Window(1, 1, 1, (0, 0))


def _pool(kind: str, x: Array, *, out: Any, base_dilation: Sequence[int], **given: Any) -> Array:
    names = ("window_dimensions", "window_strides", "window_dilation", "padding")
    windows = [_Window(*parts) for parts in zip(*(given[name] for name in names))]
    whole = [
        a
        for a, w in enumerate(windows)
        if is_symbolic(w.size) and w.size == x.shape[a] and w.padding == (0, 0)
    ]
    x = getattr(jnp, kind)(x, tuple(whole), keepdims=True).astype(x.dtype) if whole else x
    windows = [_NO_WINDOW if axis in whole else window for axis, window in enumerate(windows)]
    if is_symbolic([window[:3] for window in windows]):
        raise UnsupportedError("a pooling window must have a fixed size, or be its whole axis")
    axes = [axis for axis, window in enumerate(windows) if window != _NO_WINDOW]
    is_dilated_sum = kind == "sum" and any(window.dilation > 1 for window in windows)
    has_node = is_float(x.dtype) and x.dtype != np.float64 and 0 < len(axes) <= 3 and not is_dilated_sum
    fits = not is_symbolic(given["padding"]) and all(0 <= n < w.size for w in windows for n in w.padding)
    if not (has_node and fits and max(base_dilation, default=1) == 1):
        x = lax.pad(
            x, _neutral(kind, x.dtype), [(*w.padding, gap - 1) for w, gap in zip(windows, base_dilation)]
        )
        windows = [window._replace(padding=(0, 0)) for window in windows]
    if has_node:
        return _by_node(kind, x, {axis: windows[axis] for axis in axes}, out.shape)
    for axis in axes:
        size, stride, dilation, _ = windows[axis]
        span = (out.shape[axis] - 1) * stride + 1
        taps = (lax.slice_in_dim(x, i * dilation, i * dilation + span, stride, axis) for i in range(size))
        x = functools.reduce(_COMBINE[kind], taps)
    return x


for _kind in _COMBINE:
    rewrite(f"reduce_window_{_kind}")(functools.partial(_pool, _kind))


def _kind_of(jaxpr: Any) -> str:
    """Which of the usual reductions a function of two elements is."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    match inner.eqns:
        case [step] if {*map(id, step.invars)} == {*map(id, inner.invars)} and step.outvars == inner.outvars:
            if (kind := {"add": "sum"}.get(step.primitive.name, step.primitive.name)) in _COMBINE:
                return kind
    raise UnsupportedError("a reduction by a function other than add, max or min has no ONNX form")


@rewrite("reduce_window")
def _pool_by_function(x: Array, start: Array, *_: Array, out: Any, jaxpr: Any, **given: Any) -> list[Array]:
    """What JAX uses if it does not recognise the function, or the start is traced."""
    kind = _kind_of(jaxpr)
    return [_COMBINE[kind](_pool(kind, x, out=out[0], **given), start)]


@rewrite("reduce")
def _reduce_by_function(
    x: Array, start: Array, *_: Array, jaxpr: Any, dimensions: Any, **given: Any
) -> list[Array]:
    kind = _kind_of(jaxpr)
    return [_COMBINE[kind](getattr(jnp, kind)(x, dimensions).astype(x.dtype), start)]


def _neutral(kind: str, dtype: np.dtype) -> np.ndarray:
    limits = (-np.inf, np.inf) if is_float(dtype) else (0, 1) if dtype.kind == "b" else None
    low, high = limits or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array({"max": low, "min": high, "sum": 0}[kind], dtype)


def _by_node(kind: str, x: Array, windows: dict[int, _Window], shape: Sequence[Any]) -> Array:
    """ONNX pools (N, C, *spatial), so the axes without a window become those two."""
    others = [axis for axis in range(x.ndim) if axis not in windows]
    order = [*others, *windows]
    leading = [math.prod(x.shape[axis] for axis in group) for group in (others[:1], others[1:])]
    x = x.transpose(order).reshape(*leading, *(x.shape[axis] for axis in windows))
    sizes, strides, dilations, padding = (np.array(column) for column in zip(*windows.values()))
    pool = functools.partial(
        node,
        shape=(*leading, *(shape[axis] for axis in windows)),
        kernel_shape=sizes.tolist(),
        strides=strides.tolist(),
        dilations=dilations.tolist(),
        pads=padding.T.ravel().tolist(),
    )
    if kind == "sum":
        y = pool("AveragePool", x, count_include_pad=1) * int(sizes.prod())
    else:
        y = pool("MaxPool", x) if kind == "max" else -pool("MaxPool", -x)
    return y.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
