"""Operators whose result has a shape that depends on values.

They read those values on the host, so they work under `jax.grad` but not under `jit` or `vmap`.
"""

from typing import Any, cast

import jax
import numpy as np

from jaxonnx._core import (
    Array,
    ArrayLike,
    OutOfRangeError,
    Tensor,
    as_data,
    axis_of,
    flag,
    is_text,
    known,
    namespace,
    operator,
    plain,
    require,
    require_rank,
    scalar,
    widened,
)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` as an array, flattened if there is no axis. A tracer stays one, so that gradients reach it."""
    x = as_data(x) if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)) else np.asarray(x)
    return (x.ravel(), 0) if axis is None else (x, axis_of(axis, x.ndim))


@operator("NonZero", since=9, runs="host", best_known=("x",), differentiable=False)
def non_zero(x: Tensor) -> Array:
    """The indices of the elements that are not zero, in row-major order: (rank, count).

    `x` has any shape. The values of `x` decide the result's shape, so this does not run under `jit` or
    `vmap`.

    >>> non_zero(np.array([[0, 4], [5, 6]])).tolist()
    [[0, 1, 1], [1, 0, 1]]
    """
    values = known(x, "x")
    return cast(Array, np.argwhere(values != ("" if is_text(values) else 0)).T.astype(np.int64))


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


def _survivors(low: np.ndarray, high: np.ndarray, ranked: np.ndarray, most: int, limit: float) -> list[int]:
    """Go through boxes from the best down, keeping each that overlaps no kept one by more than `limit`."""
    kept: list[int] = []
    areas = (high - low).prod(1)
    while ranked.size and len(kept) < most:
        best, ranked = ranked[0], ranked[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[ranked]) - np.maximum(low[best], low[ranked])
        shared = np.maximum(sides, 0).prod(1)
        ranked = ranked[~(shared / (areas[best] + areas[ranked] - shared) > limit)]
    return kept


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
    default 0, which keeps nothing. Every input must be known, so this does not run under `jit` or `vmap`.

    >>> boxes = np.array([[[0.0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]])
    >>> non_max_suppression(boxes, np.array([[[0.8, 0.9, 0.7]]]), 10, 0.5).tolist()
    [[0, 0, 1], [0, 0, 2]]
    """
    boxes, scores = (widened(known(*item)) for item in ((boxes, "boxes"), (scores, "scores")))
    require_rank(scores, "scores", 3)
    expected = (scores.shape[0], scores.shape[2], 4)
    require(boxes.shape == expected, f"boxes of shape {boxes.shape}", f"{expected}")
    most = _optional_scalar(max_output_boxes_per_class, "max_output_boxes_per_class", 0)
    limit = _optional_scalar(iou_threshold, "iou_threshold", 0)
    least = _optional_scalar(score_threshold, "score_threshold", None)
    require(0 <= limit <= 1, f"iou_threshold={limit}", "0 to 1")
    a, b = boxes[..., :2], boxes[..., 2:]
    rows = []
    with np.errstate(all="ignore"):  # two empty boxes overlap by 0 / 0, which suppresses nothing
        if flag(center_point_box, "center_point_box"):
            a, b = a - b / 2, a + b / 2
        low, high = np.minimum(a, b), np.maximum(a, b)
        for item, label in np.ndindex(scores.shape[:2]):
            row = scores[item, label]
            passed = np.arange(len(row)) if least is None else np.flatnonzero(row > least)
            ranked = passed[np.argsort(-row[passed], kind="stable")]
            rows += [(item, label, box) for box in _survivors(low[item], high[item], ranked, most, limit)]
    return cast(Array, np.array(rows, np.int64).reshape(-1, 3))
