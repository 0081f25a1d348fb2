"""Normalisations. Statistics are taken in float32 or wider, whatever the input's type."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ElementType,
    Ints,
    Tensor,
    axes_of,
    axis_of,
    canonical,
    element_type,
    flag,
    is_float,
    one_of,
    operator,
    plain,
    require,
    require_broadcast,
    require_rank,
    revision_of,
    widened,
    working_type,
)
from jaxonnx._kernels import PER_CHANNEL, centred_moments, standardized
from jaxonnx.ops._elementary import safe_sqrt
from jaxonnx.ops._reductions import l1_norm, l2_norm
from jaxonnx.ops._shapes import flatten

_BATCH = {"state": ("input_mean", "input_var"), "learned": ("scale", "b"), "channels_last": PER_CHANNEL}


def _in_stash_type(x: Tensor, stash_type: ElementType) -> Array:
    stash = element_type(stash_type)
    require(is_float(stash), f"stash_type={stash_type}", "a floating-point type")
    return cast(Array, x).astype(working_type(x.dtype, canonical(stash)))


def _per_channel(x: Array, **values: Tensor) -> list[Array]:
    """Check one value for each channel of `x`, and shape them to broadcast against it."""
    channels = x.shape[1] if x.ndim > 1 else 1
    for name, value in values.items():
        require(value.shape == (channels,), f"{name} of shape {value.shape}", f"({channels},)")
    shape = (channels,) + (1,) * (x.ndim - 2)
    return [cast(Array, value).astype(x.dtype).reshape(shape) for value in values.values()]


def batch_moments(x: Tensor) -> tuple[Array, Array]:
    """The mean and variance of each channel."""
    _, mean, variance = centred_moments(widened(x), (0, *range(2, x.ndim)))
    return mean.ravel(), variance.ravel()


@operator("BatchNormalization", since=14, **_BATCH)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + b` for each channel of x: (N, C, ...).

    The statistics are the given ones, or in `training_mode` those of the batch. The four other inputs are
    (C,). `momentum` matters only to `batch_normalization_with_statistics`.

    >>> scale, b, mean, var = np.array([[10.0], [1.0], [3.0], [4.0]])
    >>> batch_normalization(np.array([[5.0], [7.0]]), scale, b, mean, var).round().tolist()
    [[11.0], [21.0]]
    """
    require_rank(x, "x", 1, or_more=True)
    wide = widened(x)
    scale, b, mean, var = _per_channel(wide, scale=scale, b=b, input_mean=input_mean, input_var=input_var)
    if flag(training_mode, "training_mode"):
        centred, _, var = centred_moments(wide, (0, *range(2, x.ndim)))
    else:
        centred = wide - mean
    return (centred * (scale * lax.rsqrt(var + epsilon)) + b).astype(x.dtype)


@operator("BatchNormalization", since=14, outputs=3, **_BATCH)
def batch_normalization_with_statistics(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, Array, Array]:
    """`batch_normalization`, and the running mean and variance.

    In `training_mode` each becomes `momentum * given + (1 - momentum) * the batch's`, where the batch's
    variance divides by N, not by PyTorch's N - 1. Otherwise they stay as given. Both are (C,).

    >>> x, one = np.array([[2.0], [8.0]]), np.ones(1)  # mean 5, variance 9
    >>> results = batch_normalization_with_statistics(x, one, one, one, one, momentum=0.5, training_mode=1)
    >>> results[1].tolist(), results[2].tolist()
    ([3.0], [5.0])
    """
    given = cast(Array, input_mean), cast(Array, input_var)
    y = plain(batch_normalization)(x, scale, b, *given, epsilon=epsilon, training_mode=training_mode)
    if not training_mode:
        return y, *given
    mean, var = (
        (momentum * old.astype(new.dtype) + (1 - momentum) * new).astype(old.dtype)
        for old, new in zip(given, batch_moments(x))
    )
    return y, mean, var


def _as_channels(x: Tensor, parameters: tuple[Tensor, ...], spatial: int) -> list[Tensor]:
    """With `spatial=0`, every position has statistics of its own, as if it were a channel."""
    if flag(spatial, "spatial"):
        return [x, *parameters]
    return [plain(flatten)(x), *(parameter.ravel() for parameter in parameters)]


@revision_of(batch_normalization, since=7)
def batch_normalization_for_inference(
    x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1
) -> Array:
    normalise = plain(batch_normalization)
    return normalise(*_as_channels(x, parameters, spatial), epsilon=epsilon).reshape(x.shape)


@revision_of(batch_normalization, since=7, outputs=5)
def batch_normalization_for_training(
    x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1
) -> tuple[Array, ...]:
    """Before opset 14, several outputs mean training. The last two are the batch's own statistics."""
    inputs = _as_channels(x, parameters, spatial)
    normalise = plain(batch_normalization_with_statistics)
    y, *running = normalise(*inputs, epsilon=epsilon, momentum=momentum, training_mode=1)
    statistics = (*running, *batch_moments(inputs[0]))
    return y.reshape(x.shape), *(value.astype(x.dtype).reshape(parameters[-1].shape) for value in statistics)


@operator("InstanceNormalization", since=6, learned=("scale", "b"))
def instance_normalization(x: Tensor, scale: Tensor, b: Tensor, *, epsilon: float = 1e-5) -> Array:
    """Standardise each channel of each item of x: (N, C, ...), then scale it and add `b`.

    That is `(x - mean) / sqrt(variance + epsilon) * scale + b`, with statistics over the axes after C.
    `scale` and `b` are (C,).

    >>> instance_normalization(np.array([[[2.0, 8.0]]]), np.array([10.0]), np.ones(1)).round().tolist()
    [[[-9.0, 11.0]]]
    """
    require_rank(x, "x", 2, or_more=True)
    wide = widened(x)
    scale, b = _per_channel(wide, scale=scale, b=b)
    return (standardized(wide, tuple(range(2, x.ndim)), epsilon)[0] * scale + b).astype(x.dtype)


def group_size(x: Tensor, num_groups: int) -> int:
    require_rank(x, "x", 2, or_more=True)
    divides = num_groups >= 1 and x.shape[1] % num_groups == 0
    require(divides, f"num_groups={num_groups}", f"a divisor of the {x.shape[1]} channels")
    return x.shape[1] // num_groups


@operator("GroupNormalization", since=21, learned=("scale", "bias"))
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: ElementType = 1,
) -> Array:
    """Standardise each group of channels of each item of x: (N, C, ...), then scale and shift by channel.

    That is `(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over `C / num_groups`
    neighbouring channels and all later axes. `scale` and `bias` are (C,).

    >>> x = np.array([[2.0, 8.0, 50.0, 10.0]])
    >>> group_normalization(x, np.ones(4), np.zeros(4), num_groups=2).round().tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    size, wide = group_size(x, num_groups), _in_stash_type(x, stash_type)
    scale, bias = _per_channel(wide, scale=scale, bias=bias)
    groups = wide.reshape(x.shape[0], num_groups, size, *x.shape[2:])
    standard = standardized(groups, tuple(range(2, groups.ndim)), epsilon)[0]
    return (standard.reshape(x.shape) * scale + bias).astype(x.dtype)


@revision_of(group_normalization, since=18)
def group_normalization_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """Before opset 21, `scale` and `bias` have one value for each group."""
    size = group_size(x, num_groups)
    shapes = f"scale and bias of shapes {scale.shape} and {bias.shape}"
    require(scale.shape == bias.shape == (num_groups,), shapes, f"({num_groups},)")
    scale, bias = (widened(p).repeat(size) for p in (scale, bias))
    return plain(group_normalization)(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


def _scaled(x: Array, scale: Tensor) -> Array:
    require_broadcast(scale, "scale", x.shape)
    return x * scale.astype(x.dtype)


@operator("LayerNormalization", since=17, outputs=3, learned=("scale", "b"))
def layer_normalization_with_statistics(
    x: Tensor,
    scale: Tensor,
    b: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: ElementType = 1,
) -> tuple[Array, Array, Array]:
    """`layer_normalization`, with the mean and `1 / sqrt(variance + epsilon)` in `stash_type`.

    Both have the shape of `x`, with size 1 from `axis` on.

    >>> _, mean, inverse = layer_normalization_with_statistics(np.array([[1.0, 5.0]]), np.ones(2))
    >>> mean.tolist(), f"{inverse[0, 0]:.2f}"
    ([[3.0]], '0.50')
    """
    wide, stash = _in_stash_type(x, stash_type), canonical(element_type(stash_type))
    standard, mean, inverse = standardized(wide, tuple(range(axis_of(axis, x.ndim), x.ndim)), epsilon)
    y = _scaled(standard, scale)
    if b is not None:
        require_broadcast(b, "b", x.shape)
        y += b.astype(y.dtype)
    return y.astype(x.dtype), mean.astype(stash), inverse.astype(stash)


@operator("LayerNormalization", since=17, learned=("scale", "b"))
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    b: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: ElementType = 1,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + b`, with statistics over the axes from `axis` on.

    `scale` and `b` broadcast to the shape of `x`. The statistics are taken in at least float32, whatever
    `stash_type` says.

    >>> layer_normalization(np.array([[1.0, 5.0]]), np.array([10.0, 20.0])).round().tolist()
    [[-10.0, 20.0]]
    """
    normalise = plain(layer_normalization_with_statistics)
    return normalise(x, scale, b, axis=axis, epsilon=epsilon, stash_type=stash_type)[0]


# ONNX Runtime writes its own norms into the default domain, at any opset.
revision_of(layer_normalization)(plain(layer_normalization))
revision_of(layer_normalization_with_statistics)(plain(layer_normalization_with_statistics))


@operator("RMSNormalization", since=23, learned=("scale",))
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: ElementType = 1
) -> Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` in the type of `scale`, over the axes from `axis` on.

    `scale` broadcasts to the shape of `x`. The mean is taken in at least float32, whatever `stash_type`
    says.

    >>> rms_normalization(np.array([1.0, 7.0]), np.array([10.0, 10.0])).round().tolist()
    [2.0, 14.0]
    """
    wide = _in_stash_type(x, stash_type)
    power = jnp.square(wide).mean(tuple(range(axis_of(axis, x.ndim), x.ndim)), keepdims=True)
    return _scaled(wide * lax.rsqrt(power + epsilon), scale).astype(scale.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    """`(x - mean) / (sqrt(variance) + epsilon)` over `axes`. An empty list means all of them.

    The result has the shape and type of `x`. The default `axes` standardise each channel of (N, C, H, W).

    >>> mean_variance_normalization(np.array([1.0, 5.0]), axes=[0]).round().tolist()
    [-1.0, 1.0]
    """
    centred, _, variance = centred_moments(widened(x), axes_of(axes, x.ndim) or tuple(range(x.ndim)))
    return (centred / (safe_sqrt(variance) + epsilon)).astype(x.dtype)


@revision_of(mean_variance_normalization)
def normalization_by_flags(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Array:
    """Before opset 9, a flag chooses the axes."""
    require_rank(x, "x", 4)
    axes = (0, 1, 2, 3) if flag(across_channels, "across_channels") else (0, 2, 3)
    if flag(normalize_variance, "normalize_variance"):
        return plain(mean_variance_normalization)(x, axes=axes)
    return centred_moments(widened(x), axes)[0].astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Array:
    """`x` over its 1-norm or 2-norm along `axis`. A zero vector stays zero, and has gradient 0.

    The result has the shape and type of `x`. `p` chooses the norm: `sum(|x|)` or `sqrt(sum(x ** 2))`.

    >>> lp_normalization(np.array([1.0, -3.0]), p=1).tolist()
    [0.25, -0.75]
    """
    one_of(p, "p", (1, 2))
    wide = widened(x)
    norm = (l1_norm if p == 1 else l2_norm)(wide, (axis_of(axis, x.ndim),))
    return jnp.where(norm == 0, 0, wide / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@operator("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Array:
    """`x / (bias + alpha / size * s) ** beta`, where s sums the squares of `size` neighbouring channels.

    `x` is (N, C, ...). For channel c the sum runs from `c - (size - 1) // 2` to `c + size // 2`, as far as
    those exist.

    >>> y = lrn(np.array([[3.0, 4.0]]), size=3, alpha=3.0, beta=0.5, bias=0.0)
    >>> [f"{value:.2f}" for value in y[0]]
    ['0.60', '0.80']
    """
    require_rank(x, "x", 2, or_more=True)
    require(size >= 1, f"size={size}", "1 or more")
    wide, ones = widened(x), (1,) * x.ndim
    before, after = (min(n, x.shape[1]) for n in ((size - 1) // 2, size // 2))
    window, pads = (1, before + after + 1, *ones[2:]), [(0, 0), (before, after)] + [(0, 0)] * (x.ndim - 2)
    squares = lax.reduce_window(jnp.square(wide), np.zeros((), wide.dtype), lax.add, window, ones, pads)
    return (wide * (bias + alpha / size * squares) ** -beta).astype(x.dtype)
