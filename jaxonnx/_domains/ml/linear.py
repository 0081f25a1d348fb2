"""Linear models and support vector machines."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, flag, one_of, register, require
from jaxonnx._domains.ml.predictors import (
    PREDICTOR,
    FloatList,
    IntList,
    Predictor,
    StringList,
    both_classes,
    classifier,
    matrix,
    regressor,
    samples,
    table,
)

# How many differences between samples and support vectors to hold at once.
TILE = 2**22


@register("LinearRegressor", **PREDICTOR)
def linear_regressor(
    *, coefficients: FloatList, intercepts: FloatList = (), post_transform: str = "NONE", targets: int = 1
) -> Predictor:
    return regressor(_affine(matrix(coefficients, targets, "coefficients"), intercepts), post_transform)


@register("LinearClassifier", outputs=2, **PREDICTOR)
def linear_classifier(
    *,
    coefficients: FloatList,
    classlabels_ints: IntList = (),
    classlabels_strings: StringList = (),
    intercepts: FloatList = (),
    multi_class: int = 0,  # says how the model was trained, and changes nothing here
    post_transform: str = "NONE",
) -> Predictor:
    labels = table("labels", classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)

    def decide(x: Array) -> tuple[Array, Array]:
        single = len(labels) == 2 and len(coefficients) == x.shape[-1]
        scores = _affine(matrix(coefficients, 1 if single else len(labels), "coefficients"), intercepts)(x)
        if single:
            return scores[:, 0] > 0, both_classes(scores, post_transform, is_probability=True)
        return scores.argmax(1), scores

    return classifier(decide, labels, post_transform)


@register("SVMRegressor", **PREDICTOR)
def svm_regressor(
    *,
    coefficients: FloatList,
    rho: FloatList,
    kernel_params: FloatList = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: FloatList = (),
) -> Predictor:
    combine = _affine(matrix(coefficients, 1, "coefficients"), rho)
    vectors = matrix(support_vectors, n_supports, "support_vectors") if n_supports else None

    def score(x: Array) -> Array:
        y = combine(x if vectors is None else _kernel(x, vectors, kernel_type, kernel_params))
        return jnp.where(y > 0, 1, -jnp.ones_like(y)) if flag(one_class, "one_class") else y

    return regressor(score, post_transform)


@register("SVMClassifier", outputs=2, **PREDICTOR)
def svm_classifier(
    *,
    coefficients: FloatList,
    rho: FloatList,
    classlabels_ints: IntList = (),
    classlabels_strings: StringList = (),
    kernel_params: FloatList = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: FloatList = (),
    prob_b: FloatList = (),
    support_vectors: FloatList = (),
    vectors_per_class: IntList = (),
) -> Predictor:
    """One machine for each pair of classes votes; without support vectors, one for each class scores."""
    labels = table("labels", classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    count = len(labels)
    if not sum(vectors_per_class):
        score = _affine(matrix(coefficients, count, "coefficients"), rho[:1] * count)
        return classifier(lambda x: ((y := score(x)).argmax(1), y), labels, post_transform)
    require(len(vectors_per_class) == count, f"vectors of {len(vectors_per_class)} classes", str(count))
    vectors = matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    duals = matrix(coefficients, count - 1, "coefficients")
    require(duals.shape[1] == len(vectors), f"{duals.size} coefficients", str(len(duals) * len(vectors)))
    first, second = np.triu_indices(count, 1)
    fits = len(prob_a) == len(prob_b) and len(prob_a) in (0, len(first))
    require(fits, f"{len(prob_a)} prob_a and {len(prob_b)} prob_b", f"none, or {len(first)} of each")
    owner = np.repeat(np.arange(count), vectors_per_class)
    pairwise = _affine(
        duals[second - 1] * (owner == first[:, None]) + duals[first] * (owner == second[:, None]), rho
    )

    def decide(x: Array) -> tuple[Array, Array]:
        margins = pairwise(_kernel(x, vectors, kernel_type, kernel_params))
        winners = jnp.where(margins > 0, first.astype(np.int32), second.astype(np.int32))
        position = jax.vmap(lambda votes: jnp.bincount(votes, length=count))(winners).argmax(1)
        if prob_a:
            slope, offset = np.array([prob_a, prob_b], margins.dtype)
            return position, _coupled(
                jnp.clip(jax.nn.sigmoid(-(margins * slope + offset)), 1e-7, 1 - 1e-7), count
            )
        return position, both_classes(
            margins, post_transform, is_probability=False
        ) if count == 2 else margins

    return classifier(decide, labels, post_transform)


def _affine(weights: np.ndarray, offsets: FloatList) -> Callable[[Array], Array]:
    require(len(offsets) in (0, len(weights)), f"{len(offsets)} intercepts", str(len(weights)))

    def apply(x: Array) -> Array:
        x = samples(x, weights.shape[1])
        return jnp.matmul(x, weights.T.astype(x.dtype), precision="highest") + np.array(offsets or 0, x.dtype)

    return apply


def _kernel(x: Array, vectors: np.ndarray, kernel_type: str, kernel_params: FloatList) -> Array:
    one_of(kernel_type, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    require(len(kernel_params) in (0, 3), f"kernel_params={list(kernel_params)}", "gamma, coef0 and degree")
    gamma, offset, degree = kernel_params or (0.0, 0.0, 0.0)
    if kernel_type == "RBF":
        # Expanding the square into a matrix product would cancel badly on features that are not scaled.
        x = samples(x, vectors.shape[1])
        distances = jax.checkpoint(lambda row: jnp.square(row - vectors.astype(x.dtype)).sum(1))
        return jnp.exp(-gamma * lax.map(distances, x, batch_size=max(TILE // vectors.size, 1)))
    products = _affine(vectors, ())(x)
    if kernel_type == "POLY":
        return (gamma * products + offset) ** (int(degree) if degree.is_integer() else degree)
    return jnp.tanh(gamma * products + offset) if kernel_type == "SIGMOID" else products


def _coupled(pairwise: Array, count: int) -> Array:
    """Class probabilities from those of each pair's first class: minimise `p Q p` with `sum(p) = 1`.

    The steps and the loose stopping rule are LIBSVM's, since the exact minimum differs in the third digit.
    """
    first, second = np.triu_indices(count, 1)
    beats = jnp.zeros((pairwise.shape[0], count, count), pairwise.dtype)
    beats = beats.at[:, first, second].set(pairwise).at[:, second, first].set(1 - pairwise)
    q = jnp.square(beats).sum(1)[:, None] * np.eye(count, dtype=beats.dtype) - beats * beats.swapaxes(1, 2)

    def excess(p: Array) -> Array:
        gradient = (q * p[:, None]).sum(2)
        return gradient - (p * gradient).sum(1, keepdims=True)

    def improve(i: Array, p: Array) -> Array:
        change = -excess(p)[:, i] / q[:, i, i]
        return p.at[:, i].add(change) / (1 + change[:, None])

    def sweep(_: Array, p: Array) -> Array:
        unsettled = abs(excess(p)).max(1, keepdims=True) >= 0.005 / count
        return lax.cond(
            unsettled.any(), lambda: jnp.where(unsettled, lax.fori_loop(0, count, improve, p), p), lambda: p
        )

    return lax.fori_loop(0, 100, jax.checkpoint(sweep), jnp.full((q.shape[0], count), 1 / count, q.dtype))
