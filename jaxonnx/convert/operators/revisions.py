"""Old revisions of the everyday tensor operators, where their meaning or their defaults differ."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxonnx._core.checks import flag, require, scalar
from jaxonnx._core.dtypes import converted, widened
from jaxonnx._core.registry import plain, register
from jaxonnx._core.values import Array, Ints, Tensor, namespace
from jaxonnx.ops import (
    _activations,
    _attention,
    _creating,
    _normalization,
    _padding,
    _random,
    _rearranging,
    _scattering,
    _shapes,
)
from jaxonnx.ops._gathering import check_elements


def _register_flattening(op_type: str, function: Callable[..., Array]) -> None:
    @register(op_type)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Array:
        """Before opset 13, all the axes from `axis` on make one row."""
        if axis in (-1, x.ndim - 1):
            return plain(function)(x)
        return plain(function)(plain(_shapes.flatten)(x, axis=axis)).reshape(x.shape)


_register_flattening("Softmax", _activations.softmax)
_register_flattening("LogSoftmax", _activations.log_softmax)
_register_flattening("Hardmax", _activations.hardmax)


def _register_attention(function: Callable[..., Any], outputs: int) -> None:
    register("Attention", since=24, outputs=outputs)(function)

    @register("Attention", since=23, outputs=outputs)
    @_attention.with_arguments_of(function)
    def with_broadcast_mask(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor = None,
        past_key: Tensor = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """Before opset 24, a mask of width 1 applies to every key, instead of hiding all but the first."""
        if mask is not None and mask.shape[-1:] == (1,):
            keys = k.shape[-2] + (0 if past_key is None else past_key.shape[-2])
            mask = jnp.repeat(widened(mask), keys, -1)
        return function(q, k, v, mask, past_key, *rest, **options)


_register_attention(plain(_attention.attention), 1)
_register_attention(plain(_attention.attention_with_cache), 3)
_register_attention(plain(_attention.attention_with_scores), 4)


@register("Squeeze", static=("axes",), folds=True)
def squeeze_all_if_no_axes(data: Tensor, axes: Ints | None = None) -> Array:
    """In a file, an empty list of axes is the same as none, as it is in ONNX Runtime."""
    return plain(_shapes.squeeze)(data, axes if axes is not None and np.size(axes) else None)


@register("Split", since=2, static=("split",), outputs=None, folds=True)
def split_by_outputs(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    """Before opset 18, the node's outputs give the number of parts, which must then be equal."""
    if split is not None and np.size(split):
        require(np.size(split) == output_count, f"{np.size(split)} sizes", f"{output_count}, one an output")
        return plain(_rearranging.split)(x, split, axis=axis)
    parts = plain(_rearranging.split)(x, axis=axis, num_outputs=output_count)
    require(parts[0].shape == parts[-1].shape, f"{x.shape[axis]} elements", f"a multiple of {output_count}")
    return parts


@register("Pad", since=2, static=("pads",), folds=True)
def pad_with_value(data: Tensor, pads: Ints, *, mode: str = "constant", value: float = 0.0) -> Array:
    return plain(_padding.pad)(data, pads, np.array(value).astype(data.dtype), mode=mode)


@register("OneHot", since=9, static=("depth",), folds=True)
def one_hot_without_wrapping(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Array:
    """Before opset 11, a negative index marks no class."""
    whole = converted(indices, np.int64)
    outside = namespace(indices).where(whole < 0, int(scalar(depth, "depth")), whole)
    return plain(_creating.one_hot)(outside, depth, values, axis=axis)


@register("GroupNormalization", since=18)
def group_normalization_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """Before opset 21, `scale` and `bias` have one value for each group."""
    size = _normalization.group_size(x, num_groups)
    shapes = f"scale and bias of shapes {scale.shape} and {bias.shape}"
    require(scale.shape == bias.shape == (num_groups,), shapes, f"({num_groups},)")
    normalise = plain(_normalization.group_normalization)
    return normalise(
        x, *(widened(p).repeat(size) for p in (scale, bias)), num_groups=num_groups, epsilon=epsilon
    )


def _as_channels(x: Tensor, parameters: tuple[Tensor, ...], spatial: int) -> list[Tensor]:
    """With `spatial=0`, every position has statistics of its own, as if it were a channel."""
    if flag(spatial, "spatial"):
        return [x, *parameters]
    return [plain(_shapes.flatten)(x), *(parameter.ravel() for parameter in parameters)]


@register("BatchNormalization", since=7)
def batch_normalization_for_inference(
    x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1
) -> Array:
    normalise = plain(_normalization.batch_normalization)
    return normalise(*_as_channels(x, parameters, spatial), epsilon=epsilon).reshape(x.shape)


@register("BatchNormalization", since=7, outputs=5)
def batch_normalization_for_training(
    x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1
) -> tuple[Array, ...]:
    """Before opset 14, several outputs mean training. The last two are the batch's own statistics."""
    inputs = _as_channels(x, parameters, spatial)
    normalise = plain(_normalization.batch_normalization_with_statistics)
    y, *running = normalise(*inputs, epsilon=epsilon, momentum=momentum, training_mode=1)
    statistics = (*running, *_normalization.batch_moments(inputs[0]))
    return y.reshape(x.shape), *(value.astype(x.dtype).reshape(parameters[-1].shape) for value in statistics)


@register("Scatter", since=9, folds=True, check=check_elements)
def scatter(data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0) -> Array:
    return plain(_scattering.scatter_elements)(data, indices, updates, axis=axis)


register("Dropout", since=7)(plain(_random.dropout))


@register("Dropout", since=7, outputs=2)
def dropout_with_numeric_mask(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """Before opset 10, the mask has the type of `data`."""
    y, mask = plain(_random.dropout_with_mask)(data, ratio, training_mode, key=key)
    return y, mask.astype(data.dtype)
