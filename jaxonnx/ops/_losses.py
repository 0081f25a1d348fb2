"""Classification losses, for scores of shape (N, C, ...) and class labels of shape (N, ...)."""

from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    Tensor,
    check_positions,
    converted,
    one_of,
    operator,
    plain,
    require,
    require_integers,
    widened,
)
from jaxonnx.ops._activations import log_softmax
from jaxonnx.ops._gathering import taken_along

LossReduction = Literal["none", "sum", "mean"]


def _check_labels(
    scores: Tensor, labels: Tensor, weights: Any = None, *, ignore_index: int | None = None, **_: Any
) -> None:
    shape, found = np.shape(scores), np.shape(labels)
    require(len(shape) >= 2, f"scores of shape {shape}", "(N, C, ...)")
    require(found == shape[:1] + shape[2:], f"labels of shape {found}", f"{shape[:1] + shape[2:]}")
    if weights is not None:
        require(np.shape(weights) == shape[1:2], f"weights of shape {np.shape(weights)}", f"{shape[1:2]}")
    check_positions(labels, shape[1], "label", ignore_index)


@operator("NegativeLogLikelihoodLoss", since=12, check=_check_labels, fixed=("weight",))
def negative_log_likelihood_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> Array:
    """`-x[n, c] * weight[c]` for `c = target[n]`, and 0 where that is `ignore_index`.

    `reduction` is "none", "sum" or "mean", which divides by the sum of the weights that were used. If there
    are none, it is NaN with gradient 0. A traced target out of range gives NaN. `x` holds log
    probabilities, (N, C, ...); `target` is (N, ...), and `weight` (C,), by default ones. The result is a
    scalar, or under "none" has the shape of `target`.

    >>> negative_log_likelihood_loss(np.array([[-1.0, -2.0], [-3.0, -4.0]]), np.array([0, 1])).tolist()
    2.5
    """
    one_of(reduction, "reduction", get_args(LossReduction))
    require_integers(target, "target")
    labels = converted(target, np.int64)
    possible = ignore_index is not None and abs(ignore_index) <= jnp.iinfo(labels.dtype).max
    ignored = labels == ignore_index if possible else jnp.zeros(labels.shape, bool)
    classes = jnp.where(ignored, 0, jnp.where(labels < 0, x.shape[1], labels))
    chosen = jnp.where(ignored, 0, widened(taken_along(x, classes[:, None], 1)[:, 0]))
    weights = jnp.where(ignored, 0, jnp.ones_like(chosen) if weight is None else widened(weight)[classes])
    losses = -chosen * weights
    if reduction != "mean":
        return (losses if reduction == "none" else losses.sum()).astype(x.dtype)
    total = weights.sum()
    return jnp.where(total == 0, np.nan, losses.sum() / jnp.where(total == 0, 1, total)).astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12, outputs=2, check=_check_labels, fixed=("weights",))
def softmax_cross_entropy_loss_with_log_prob(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> tuple[Array, Array]:
    """`softmax_cross_entropy_loss`, and the log probabilities.

    These are `log_softmax(scores, axis=1)`, in the shape (N, C, ...) of `scores`.

    >>> loss, logs = softmax_cross_entropy_loss_with_log_prob(np.array([[0.0, 200.0]]), np.array([0]))
    >>> loss.tolist(), logs.round().tolist()
    (200.0, [[-200.0, 0.0]])
    """
    logs = plain(log_softmax)(widened(scores), axis=1)
    loss_of = plain(negative_log_likelihood_loss)
    loss = loss_of(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(scores.dtype), logs.astype(scores.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12, check=_check_labels, fixed=("weights",))
def softmax_cross_entropy_loss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: LossReduction = "mean",
) -> Array:
    """`negative_log_likelihood_loss` of `log_softmax(scores, axis=1)`.

    `scores` are logits, (N, C, ...); `labels` is (N, ...), and `weights` (C,). The result is a scalar, or
    with `reduction="none"` has the shape of `labels`.

    >>> f"{softmax_cross_entropy_loss(np.zeros((1, 2)), np.array([0])):.3f}"  # log(2)
    '0.693'
    """
    both = plain(softmax_cross_entropy_loss_with_log_prob)
    return both(scores, labels, weights, ignore_index=ignore_index, reduction=reduction)[0]
