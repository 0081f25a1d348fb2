"""Operators whose result has a shape that depends on values.

They read those values on the host, so they work under `jax.grad` but not under `jit` or `vmap`. Those named
`_with_count` pad their result to a fixed size instead, and work everywhere.
"""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    OutOfRangeError,
    Tensor,
    as_data,
    axis_of,
    compiled,
    converted,
    flag,
    is_float,
    is_readable,
    is_symbolic,
    is_text,
    known,
    namespace,
    on_host,
    operator,
    plain,
    require,
    require_rank,
    scalar,
    widened,
)
from jaxonnx._kernels import select_boxes, select_boxes_padded


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` as an array, flattened if there is no axis.

    A tracer stays one, so that gradients reach it. The rest goes to the host, where a result of a new size
    compiles nothing.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    x = as_data(x) if is_traced else np.asarray(x)
    return (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))


@operator("NonZero", since=9, runs="host", best_known=("x",), differentiable=False)
def non_zero(x: Tensor) -> Array:
    """The indices of the elements that are not zero, in row-major order: (rank, count).

    `x` has any shape. The values of `x` decide the result's shape, so under `jit` or `vmap` use
    `non_zero_with_count`.

    >>> non_zero(np.array([[0, 4], [5, 6]])).tolist()
    [[0, 1, 1], [1, 0, 1]]
    """
    values = known(x, "x")
    return cast(Array, np.argwhere(values != ("" if is_text(values) else 0)).T.astype(np.int64))


@compiled
def non_zero_with_count(x: Tensor, *, size: int) -> tuple[Array, Array]:
    """`non_zero` with a result of fixed size, which runs under `jit` and `vmap`.

    Gives the first `size` indices as (rank, size), padded with -1, and how many there are in all.

    >>> [y.tolist() for y in non_zero_with_count(np.array([[0, 4], [5, 0]]), size=3)]
    [[[0, 1, -1], [1, 0, -1]], 2]
    """
    x = jnp.asarray(x)
    mask, empty = _is_not_zero(x).ravel(), jnp.full((x.ndim, _size(size)), -1, int)
    if x.ndim == 0 or x.size == 0:
        return empty, mask.sum(dtype=int)
    flat = jnp.nonzero(mask, size=size, fill_value=-1)[0]
    return jnp.where(flat < 0, empty, jnp.stack(jnp.unravel_index(flat, x.shape))), mask.sum(dtype=int)


def _is_not_zero(x: Array) -> Array:
    """Floats are told by their bits, since XLA compares a subnormal one as 0."""
    if not is_float(x.dtype):
        return x.astype(bool)
    x = widened(x)
    return lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}") << 1 != 0


@operator("Compress", since=9, runs="host", best_known=("condition",))
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Array:
    """The slices of `x` along `axis`, or without one its elements, for which `condition` holds.

    `condition` is a vector, and may be shorter than the axis. Only it must be known; `x` may be traced.

    >>> compress(np.array([[1, 2], [3, 4]]), np.array([False, True]), axis=1).tolist()
    [[2], [4]]
    """
    x, axis = _along(x, axis)
    mask = known(condition, "condition")
    require_rank(mask, "condition", 1)
    if mask[x.shape[axis] :].any():
        raise OutOfRangeError(f"found a condition that holds past the {x.shape[axis]} slices of the input")
    return namespace(x).take(x, np.flatnonzero(mask), axis)


@operator("Unique", since=11, runs="host", outputs=4)
def unique_with_indices(
    x: Tensor, *, axis: int | None = None, sorted: int = 1
) -> tuple[Array, Array, Array, Array]:
    """`unique`, where each result first occurs in `x`, which result each item of `x` is, and the counts.

    The last three are vectors, with one integer for each result, each item and each result. The values of
    `x` decide the result's shape, so this does not run under `jit` or `vmap`.

    >>> [y.tolist() for y in unique_with_indices(np.array([7, 4, 7]))]
    [[4, 7], [1, 0], [1, 0, 1], [1, 2]]
    """
    x, along = _along(x, axis)
    values = known(x, "x")
    # Ranks stand in for the values, since NumPy cannot compare slices of strings.
    _, ranks = np.unique(widened(values), return_inverse=True)
    if values.ndim > 1:
        _, ranks = np.unique(ranks.reshape(values.shape), return_inverse=True, axis=along)
    _, first, inverse, counts = np.unique(ranks.ravel(), True, True, True)
    if not flag(sorted, "sorted"):
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return namespace(x).take(x, first, along), *cast(tuple[Array, Array, Array], (first, inverse, counts))


@operator("Unique", since=11, runs="host")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Array:
    """The distinct slices along `axis`, or elements: ascending if `sorted`, else as they first occur.

    All NaNs count as one value. The gradient goes to the first occurrence. Without an `axis` the result is
    a vector. The values of `x` decide the result's shape, so this does not run under `jit` or `vmap`.

    >>> unique(np.array([7, 4, 7]), sorted=0).tolist()
    [7, 4]
    """
    return plain(unique_with_indices)(x, axis=axis, sorted=sorted)[0]


def _optional_scalar(value: ArrayLike | None, name: str, default: float | None) -> Any:
    given = None if value is None else known(value, name)
    return default if given is None or given.size == 0 else scalar(given, name)


def _corners(boxes: Tensor, scores: Tensor, center_point_box: int) -> Any:
    """(4, N, M): the two coordinates of each box's low corner, then those of its high one."""
    require_rank(scores, "scores", 3)
    expected = (scores.shape[0], scores.shape[2], 4)
    require(boxes.shape == expected, f"boxes of shape {boxes.shape}", f"{expected}")
    xp = namespace(boxes)
    rows = boxes.transpose(2, 0, 1).copy()
    a, b = rows[:2], rows[2:]
    if flag(center_point_box, "center_point_box"):
        a, b = a - b / 2, a + b / 2
    return xp.concatenate([xp.minimum(a, b), xp.maximum(a, b)])


def _as_floats(x: Tensor) -> Any:
    if not is_float(x.dtype):
        return converted(x, np.float64)
    return widened(x) if x.itemsize < 4 else x


@operator("NonMaxSuppression", since=10, runs="host", differentiable=False)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: ArrayLike | None = None,
    iou_threshold: ArrayLike | None = None,
    score_threshold: ArrayLike | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """Keep the best boxes of each class that overlap no better one by more than `iou_threshold`.

    `boxes` (N, M, 4) are two opposite corners, or with `center_point_box` a centre and a size. `scores`
    (N, C, M) must exceed `score_threshold`. Each row of the result is (batch, class, box). The overlap is
    intersection over union. The three limits are one element each, and `max_output_boxes_per_class` is by
    default 0, which keeps nothing. Every input must be known; under `jit` or `vmap`, use
    `non_max_suppression_with_count`.

    >>> boxes = np.array([[[0.0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
    >>> non_max_suppression(boxes, np.array([[[0.8, 0.9, 0.7]]]), 10, 0.5).tolist()
    [[0, 0, 1], [0, 0, 2]]
    """
    boxes, scores = _as_floats(known(boxes, "boxes")), _as_floats(known(scores, "scores"))
    most = _optional_scalar(max_output_boxes_per_class, "max_output_boxes_per_class", 0)
    least = _optional_scalar(score_threshold, "score_threshold", None)
    limit = _overlap_limit(iou_threshold)
    with np.errstate(all="ignore"):
        corners = _corners(boxes, scores, center_point_box)
        return cast(Array, select_boxes(corners, scores, _box_limit(most), limit, least))


def _overlap_limit(iou_threshold: ArrayLike | None) -> float:
    limit = _optional_scalar(iou_threshold, "iou_threshold", 0)
    require(0 <= limit <= 1, f"iou_threshold={limit}", "0 to 1")
    return limit


def _box_limit(most: float) -> int:
    """Exporters write INT64_MAX for no limit."""
    return math.ceil(min(max(most, 0), 2**31 - 1))


def _as_scalar(value: ArrayLike | None, name: str, dtype: Any, default: Any) -> Any:
    """A limit that may be traced, in the type that it is compared in."""
    if value is None or np.size(value) == 0:
        return default
    require(np.size(value) == 1, f"{name} of shape {np.shape(value)}", "one element")
    return jnp.asarray(value).reshape(()).astype(dtype)


def _size(size: int) -> int:
    is_valid = is_symbolic(size) or (isinstance(size, int) and size >= 0)
    require(is_valid, f"size={size!r}", "an integer that is not negative")
    return size


def _check_overlap_limit(*inputs: Any, **_: Any) -> None:
    if inputs[3:] and is_readable(inputs[3]):
        _overlap_limit(inputs[3])


@functools.partial(compiled, best_known=("max_output_boxes_per_class",), check=_check_overlap_limit)
def non_max_suppression_with_count(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: ArrayLike | None = None,
    iou_threshold: ArrayLike | None = None,
    score_threshold: ArrayLike | None = None,
    *,
    size: int,
    center_point_box: int = 0,
) -> tuple[Array, Array]:
    """`non_max_suppression` with a result of fixed size, which runs under `jit` and `vmap`.

    Gives the first `size` rows (batch, class, box), padded with -1, and how many rows there are in all. A
    count past `size` means that the last classes were cut off. The three limits may be traced.

    >>> boxes = np.array([[[0.0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
    >>> scores = np.array([[[0.8, 0.9, 0.7]]])
    >>> [y.tolist() for y in non_max_suppression_with_count(boxes, scores, 10, 0.5, size=3)]
    [[[0, 0, 1], [0, 0, 2], [-1, -1, -1]], 2]
    """
    boxes, scores = (_as_floats(lax.stop_gradient(jnp.asarray(x))) for x in (boxes, scores))
    most: Any = max_output_boxes_per_class
    if on_host(most):
        most = _box_limit(_optional_scalar(most, "max_output_boxes_per_class", 0))
    return select_boxes_padded(
        _corners(boxes, scores, center_point_box),
        scores,
        _as_scalar(most, "max_output_boxes_per_class", int, 0),
        _as_scalar(iou_threshold, "iou_threshold", boxes.dtype, 0),
        _as_scalar(score_threshold, "score_threshold", scores.dtype, None),
        _size(size),
    )
