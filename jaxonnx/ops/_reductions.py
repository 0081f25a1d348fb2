"""Reductions over axes.

No `axes`, or an empty list, means all of them, or with `noop_with_empty_axes` none.
Floats narrower than float32 accumulate in float32.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
    Tensor,
    axes_of,
    canonical,
    flag,
    is_float,
    is_symbolic,
    on_host,
    operator,
    step_by_step,
    widened,
)
from jaxonnx._kernels import mean_over
from jaxonnx.ops._activations import below_peak, log_total
from jaxonnx.ops._arithmetic import magnitude
from jaxonnx.ops._elementary import safe_log, safe_sqrt

Axes = tuple[int, ...]


def _reduced(
    reduce: Callable[[Array, Axes], Array], data: Tensor, axes: Ints | None, keepdims: int, noop: int
) -> Array:
    """Apply `reduce`, which keeps the reduced axes."""
    chosen = () if axes is None else axes_of(axes, data.ndim)
    if not flag(noop, "noop_with_empty_axes") and not chosen:
        chosen = tuple(range(data.ndim))
    y = reduce(widened(data), chosen).astype(data.dtype)
    return y if flag(keepdims, "keepdims") else y.squeeze(chosen)


def _as_float(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(canonical(np.float64))


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, dtype=x.dtype, keepdims=True)


def _product(x: Array, axes: Axes) -> Array:
    if not is_symbolic(x.shape):
        return x.prod(axes, dtype=x.dtype, keepdims=True)
    for axis in axes:
        x = jnp.expand_dims(step_by_step(jnp.multiply, 1, x, axis)[0], axis)
    return x


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype == np.bool_:
        return False, True
    low, high = (-np.inf, np.inf) if is_float(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return dtype.type(low), dtype.type(high)


def _keeping_nan(extreme: Array, x: Array, axes: Axes) -> Array:
    """XLA's CPU kernels for long axes skip NaN."""
    if on_host(x) or not is_float(x.dtype):
        return extreme
    has_nan = lax.platform_dependent(
        jnp.isnan(x),
        cpu=lambda nans: nans.any(axes, keepdims=True),
        default=lambda _: jnp.zeros_like(extreme, bool),
    )
    return jnp.where(has_nan, np.nan, extreme)


def _max(x: Array, axes: Axes) -> Array:
    initial = None if x.size else _extremes(x.dtype)[0]
    return _keeping_nan(x.max(axes, keepdims=True, initial=initial), x, axes)


def _min(x: Array, axes: Axes) -> Array:
    initial = None if x.size else _extremes(x.dtype)[1]
    return _keeping_nan(x.min(axes, keepdims=True, initial=initial), x, axes)


def _sum_square(x: Array, axes: Axes) -> Array:
    return _sum(x * x, axes)


def l1_norm(x: Array, axes: Axes) -> Array:
    return _sum(magnitude(x), axes)


def l2_norm(x: Array, axes: Axes) -> Array:
    return safe_sqrt(_sum_square(_as_float(x), axes))


def _log_sum(x: Array, axes: Axes) -> Array:
    return safe_log(_sum(_as_float(x), axes))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    shifted, peak = below_peak(_as_float(x), axes)
    return peak + log_total(shifted, axes)


@operator("ReduceSum", static=("axes",), folds=True)
def reduce_sum(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """The sum over `axes`.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_sum(np.array([[1, 2], [3, 4]]), [1]).tolist()
    [[3], [7]]
    """
    return _reduced(_sum, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMean", static=("axes",), folds=True)
def reduce_mean(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """The mean over `axes`; of nothing, 0. That of integers is exact, and rounds towards zero.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_mean(np.array([[1.0, 2.0], [3.0, 4.0]]), [1]).tolist()
    [[1.5], [3.5]]
    """
    return _reduced(mean_over, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceProd", static=("axes",), folds=True)
def reduce_prod(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """The product over `axes`.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_prod(np.array([[1, 2], [3, 4]]), [0], keepdims=0).tolist()
    [3, 8]
    """
    return _reduced(_product, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMax", static=("axes",), folds=True)
def reduce_max(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """The maximum over `axes`; of nothing, the type's lowest value. Ties share the gradient.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_max(np.array([[1, 2], [3, 4]]), [1], keepdims=0).tolist()
    [2, 4]
    """
    return _reduced(_max, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceMin", static=("axes",), folds=True)
def reduce_min(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """The minimum over `axes`; of nothing, the type's highest value. Ties share the gradient.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_min(np.array([[1, 2], [3, 4]]), [1], keepdims=0).tolist()
    [1, 3]
    """
    return _reduced(_min, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceSumSquare", static=("axes",), folds=True)
def reduce_sum_square(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`sum(data ** 2)` over `axes`.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_sum_square(np.array([3, -4])).tolist()
    [25]
    """
    return _reduced(_sum_square, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL1", static=("axes",), folds=True)
def reduce_l1(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`sum(|data|)` over `axes`.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_l1(np.array([3, -4])).tolist()
    [7]
    """
    return _reduced(l1_norm, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceL2", static=("axes",))
def reduce_l2(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`sqrt(sum(data ** 2))` over `axes`. A norm of 0 has gradient 0.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_l2(np.array([3.0, -4.0])).tolist()
    [5.0]
    """
    return _reduced(l2_norm, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceLogSum", static=("axes",))
def reduce_log_sum(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`log(sum(data))` over `axes`.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_log_sum(np.array([0.25, 0.75])).tolist()
    [0.0]
    """
    return _reduced(_log_sum, data, axes, keepdims, noop_with_empty_axes)


@operator("ReduceLogSumExp", static=("axes",))
def reduce_log_sum_exp(
    data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """`log(sum(exp(data)))` over `axes`, without overflow. An infinite result has gradient 0.

    `axes` is static. None or an empty list means every axis, or with `noop_with_empty_axes` no axis.
    Reduced axes stay with size 1, unless `keepdims=0`.

    >>> reduce_log_sum_exp(np.array([1000.0, 0.0])).tolist()
    [1000.0]
    """
    return _reduced(_log_sum_exp, data, axes, keepdims, noop_with_empty_axes)
