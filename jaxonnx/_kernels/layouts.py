"""The ways in which operators run on images whose channels are last. Each names one in its registration."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, ChannelsLast, Ints, Tensor, axes_of, axis_of, ints, require
from jaxonnx._kernels.means import mean_over
from jaxonnx._kernels.windows import pad_pairs, per_axis

OperatorFunction = Callable[..., Any]


def to_channels_last(x: Tensor) -> Array:
    return jnp.moveaxis(x, 1, -1)


def to_channels_first(x: Tensor) -> Array:
    return jnp.moveaxis(x, -1, 1)


def _moved(axes: Ints | None, rank: int) -> list[int]:
    """Where the given axes, by default all, lie once the channels are last."""
    places = [0, rank - 1, *range(1, rank - 1)]
    return places if axes is None else [places[axis] for axis in axes_of(axes, rank)]


def _pool(function: OperatorFunction, x: Array, *, kernel_shape: Ints, **attributes: Any) -> Array:
    """The channels become one more spatial axis, over which the window is 1 wide."""
    rank = x.ndim - 2
    for name in ("strides", "dilations"):
        attributes[name] = (*per_axis(attributes.get(name), name, rank), 1)
    before, after = zip(*pad_pairs(attributes.get("pads"), rank))
    attributes["pads"] = (*before, 0, *after, 0)
    kernel = (*per_axis(kernel_shape, "kernel_shape", rank), 1)
    return function(x[:, None], kernel_shape=kernel, **attributes)[:, 0]


def _global_pool(function: OperatorFunction, x: Array) -> Array:
    return mean_over(x, range(1, x.ndim - 1))


def _per_channel(function: OperatorFunction, x: Array, *rest: Any, **attributes: Any) -> Any:
    """All the pixels become rows of a batch, unless each position has values of its own."""
    is_spatial = attributes.get("spatial", 1)
    result = function(jax.lax.collapse(x, 0, -1) if is_spatial else to_channels_first(x), *rest, **attributes)
    y, *others = result if isinstance(result, tuple) else (result,)
    return y.reshape(x.shape) if is_spatial else to_channels_last(y), *others


def _pad(function: OperatorFunction, x: Array, pads: Ints, *rest: Any, **attributes: Any) -> Array:
    if len(rest) == 2 and rest[1] is not None:
        return function(x, pads, rest[0], _moved(rest[1], x.ndim), **attributes)
    require(np.size(pads) == 2 * x.ndim, f"pads={list(ints(pads, 'pads'))}", f"{2 * x.ndim} integers")
    return function(
        x, np.reshape(pads, (2, -1))[:, np.argsort(_moved(None, x.ndim))].ravel(), *rest, **attributes
    )


def _on_axes(
    function: OperatorFunction, x: Array, *rest: Any, axes: Ints | None = None, **attributes: Any
) -> Array:
    return function(x, *rest, axes=_moved(axes, x.ndim), **attributes)


def _by_scales(function: OperatorFunction, x: Array, scales: np.ndarray, **attributes: Any) -> Array:
    require(np.size(scales) == x.ndim, f"{np.size(scales)} scales", str(x.ndim))
    return function(x, scales[np.argsort(_moved(None, x.ndim))], **attributes)


def _elementwise(function: OperatorFunction, moved: list[bool], *inputs: Any, **attributes: Any) -> Array:
    """Operands broadcast as they would with the channels first."""
    rank = max(x.ndim for x in inputs if x is not None)

    def aligned(x: Any, is_moved: bool) -> Any:
        if x is None or x.ndim == 0 or (is_moved and x.ndim == rank):
            return x
        return to_channels_last(jax.lax.broadcast_to_rank(to_channels_first(x) if is_moved else x, rank))

    return function(*map(aligned, inputs, moved), **attributes)


def _concat(function: OperatorFunction, moved: list[bool], *inputs: Array, axis: int) -> Array:
    parts = [x if is_moved else to_channels_last(x) for x, is_moved in zip(inputs, moved)]
    return function(*parts, axis=_moved([axis_of(axis, parts[0].ndim)], parts[0].ndim)[0])


ELEMENTWISE, CONCATENATION = (ChannelsLast(run, any_input=True) for run in (_elementwise, _concat))
POOLING, GLOBAL_MEAN, PADDING = ChannelsLast(_pool), ChannelsLast(_global_pool), ChannelsLast(_pad)
PER_CHANNEL, ON_AXES, BY_SCALES = ChannelsLast(_per_channel), ChannelsLast(_on_axes), ChannelsLast(_by_scales)
