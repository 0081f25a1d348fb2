"""Pooling: `lax.reduce_window`, and the derivatives of its maximum and minimum."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.indexing import take, take_along
from jaxonnx._export.rules.nodes import emitted, may_be_empty, merged, node
from jaxonnx._export.rules.reductions import COMBINE, kind_of, neutral, reduce_by_function
from jaxonnx._export.rules.resizing import as_images
from jaxonnx._export.rules.shapes import leading_part
from jaxonnx._export.translating import Translator, rewrite
from jaxonnx._export.views import View, dense, view


class Window(NamedTuple):
    """A window along one axis. `gap` is the dilation of the array, not of the window."""

    size: Any = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[Any, Any] = (0, 0)
    gap: int = 1

    @property
    def span(self) -> Any:
        return (self.size - 1) * self.dilation + 1


def _windows(params: dict[str, Any]) -> list[Window]:
    names = ("window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation")
    ones = [1] * len(params["padding"])
    return [Window(*parts) for parts in zip(*(params.get(name, ones) for name in names))]


def _padded(x: Array, fill: Any, windows: Sequence[Window]) -> Array:
    return lax.pad(x, fill, [(*window.padding, window.gap - 1) for window in windows])


def windows_along(x: Array, axis: int, window: Window, count: Any) -> Array:
    """The first `count` windows along an axis that is padded already. A new last axis runs over each."""
    starts, steps = (lax.broadcasted_iota(np.int32, (count, window.size), i) for i in range(2))
    return jnp.moveaxis(take(x, starts * window.stride + steps * window.dilation, axis), axis + 1, -1)


def _patches(x: Array, fill: Any, windows: Sequence[Window], shape: Sequence[Any]) -> Array:
    """The elements of each window, as (*shape, elements)."""
    x = _padded(x, fill, windows)
    for axis, window in enumerate(windows):
        x = x if window[:2] == (1, 1) else windows_along(x, axis, window, shape[axis])
    return merged(x, len(shape), x.ndim)


def _pool(kind: str, x: Array, *, out: Any, **params: Any) -> Array:
    reduce, windows, fill = getattr(lax, f"reduce_{kind}"), _windows(params), neutral(kind, x.dtype)
    whole = [a for a, w in enumerate(windows) if is_symbolic(w.size) and w == Window(x.shape[a], w.stride)]
    x = lax.expand_dims(reduce(x, tuple(whole)), whole) if whole else x
    windows = [Window() if axis in whole else window for axis, window in enumerate(windows)]
    axes = [axis for axis, window in enumerate(windows) if window != Window()]
    has_node = kind in ("max", "min", "sum") and is_float(x.dtype) and x.dtype != np.float64
    if not has_node or not 0 < len(axes) <= 3 or is_symbolic([window[:3] for window in windows]):
        x = _padded(x, fill, windows)
        for axis in axes:
            x = reduce(windows_along(x, axis, windows[axis], out.shape[axis]), (x.ndim,))
        return x
    # ONNX Runtime needs at least one window. Where a free size may leave none, add one and cut it off again.
    unsure = [axis for axis in axes if may_be_empty(out.shape[axis])]
    fits = all(
        w.gap == 1 and not is_symbolic(w.padding) and 0 <= min(w.padding) <= max(w.padding) < w.size
        for w in windows
    )
    if unsure or not fits or may_be_empty(*(x.shape[axis] for axis in axes)):
        spare = [Window(padding=(0, w.span if axis in unsure else 0)) for axis, w in enumerate(windows)]
        x = _padded(_padded(x, fill, windows), fill, spare)
        windows = [window._replace(padding=(0, 0), gap=1) for window in windows]
    sizes = [
        (x.shape[a] - windows[a].span) // windows[a].stride + 1 if a in unsure else out.shape[a] for a in axes
    ]
    pool = functools.partial(_by_node, kind, [windows[axis] for axis in axes], sizes)
    return leading_part(as_images(pool, x, axes), out.shape)


for _kind in ("max", "min", "sum"):
    rewrite(f"reduce_window_{_kind}")(functools.partial(_pool, _kind))


def _by_node(kind: str, windows: Sequence[Window], sizes: Sequence[Any], x: Array) -> Array:
    """Pool (N, C, *spatial) to these spatial sizes."""
    kernel, strides, dilations, padding, _ = (np.array(column) for column in zip(*windows))
    how = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    how["pads"], shape = padding.T.ravel().tolist(), (*x.shape[:2], *sizes)
    if kind != "sum":
        return (
            node("MaxPool", x, shape=shape, **how)
            if kind == "max"
            else -node("MaxPool", -x, shape=shape, **how)
        )

    def emit(translator: Translator, x: View) -> View:
        """A Conv with ones, since AveragePool times the count would not give whole numbers back."""
        builder, groups = translator.builder, 1 if is_symbolic(shape[1]) else shape[1]
        images, batch = dense(builder, x), math.prod(shape[:2]) if is_symbolic(shape[1]) else shape[0]
        ones = builder.expand(
            builder.constant(np.ones([1] * len(shape)), x.dtype), [groups, 1, *kernel.tolist()]
        )
        planes = builder.reshape(images, (batch, groups, *x.shape[2:]))
        y = builder.reshape(
            builder.like("Conv", planes, ones, shape=(batch, groups, *sizes), group=groups, **how), shape
        )
        y.meaning = Node("WindowSum", [images], how)
        return view(y)

    return emitted(emit, x, shape=shape, dtype=x.dtype)


@rewrite("reduce_window")
def _pool_by_function(*operands: Array, out: Any, jaxpr: Any, consts: Any, **params: Any) -> list[Array]:
    """What JAX uses if it does not recognise the function, or the start is traced."""
    arrays, starts = operands[: len(out)], operands[len(out) :]
    if kind := kind_of(jaxpr):
        return [COMBINE[kind](_pool(kind, arrays[0], out=out[0], **params), starts[0])]
    patches = [_patches(x, start, _windows(params), out[0].shape) for x, start in zip(arrays, starts)]
    return reduce_by_function(*patches, *starts, jaxpr=jaxpr, consts=consts, dimensions=[out[0].ndim])


def _winners(x: Array, select_prim: Any, windows: Sequence[Window], shape: Sequence[Any]) -> Array:
    """Where in each window its maximum or minimum is, as (*shape, 1).

    JAX goes through a window and keeps its choice only while that compares as at least the next element.
    So the first of a tie wins, and a NaN drops all that came before it.
    """
    patches = _patches(x if select_prim is lax.ge_p else -x, neutral("max", x.dtype), windows, shape)
    places = lax.broadcasted_iota(np.int32, patches.shape, x.ndim)
    first = jnp.where(jnp.isnan(patches), places + 1, 0).max(-1, keepdims=True)
    best = jnp.where(places < first, -np.inf, patches).argmax(-1, keepdims=True).astype(np.int32)
    return jnp.minimum(jnp.maximum(best, first), patches.shape[-1] - 1)


@rewrite("select_and_gather_add")
def _forward_derivative(tangents: Array, x: Array, *, out: Any, select_prim: Any, **params: Any) -> Array:
    windows = _windows(params)
    patches = _patches(tangents, np.zeros((), tangents.dtype), windows, out.shape)
    return take_along(patches, _winners(x, select_prim, windows, out.shape), x.ndim)[..., 0]


@rewrite("select_and_scatter_add")
def _reverse_derivative(cotangents: Array, x: Array, *, out: Any, select_prim: Any, **params: Any) -> Array:
    windows, shape = _windows(params), cotangents.shape
    places = (lax.broadcasted_iota(np.int32, x.shape, a) * math.prod(x.shape[a + 1 :]) for a in range(x.ndim))
    patches = _patches(functools.reduce(lax.add, places), np.int32(-1), windows, shape)
    chosen = take_along(patches, _winners(x, select_prim, windows, shape), x.ndim).squeeze(-1)

    def emit(translator: Translator, *operands: View) -> View:  # JAX cannot flatten every free shape
        builder = translator.builder
        flat = (builder.reshape(dense(builder, v), [math.prod(v.shape)]) for v in operands)
        return view(builder.reshape(builder.like("ScatterElements", *flat, reduction="add"), x.shape))

    updates = jnp.where(chosen < 0, 0, cotangents)  # where the padding won
    return emitted(emit, jnp.zeros(x.shape, updates.dtype), chosen, updates, shape=x.shape, dtype=out.dtype)
