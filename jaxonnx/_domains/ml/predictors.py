"""What the operators of ai.onnx.ml share. They keep their models in attributes, which can be very long."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, Tensor, as_data, is_text, known, one_of, require, working_type

ML = "ai.onnx.ml"
# Built once for each node: one that meets strings runs anew at every call, outside the compiled code.
PREDICTOR: dict[str, Any] = {"domain": ML, "is_prepared": True, "input_names": ("x",)}
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

FloatList = tuple[float, ...]
IntList = tuple[int, ...]
StringList = tuple[str, ...]
Predictor = Callable[[Any], Any]


def table(what: str, **choices: Any) -> np.ndarray:
    """The one attribute that is given among `choices`, with the type that its name ends in."""
    given = [name for name, values in choices.items() if values is not None and np.size(values[:1])]
    require(len(given) == 1, f"{len(given)} lists of {what}", f"one of {', '.join(choices)}")
    types = {"strings": object, "floats": np.float32, "int64s": np.int64, "ints": np.int64}
    return np.asarray(choices[given[0]], types.get(given[0].rpartition("_")[2])).ravel()


def matrix(values: FloatList, rows: int, name: str) -> np.ndarray:
    fits = rows > 0 and len(values) and len(values) % rows == 0
    require(fits, f"{len(values)} {name}", f"{rows} rows of equal length")
    return np.array(values, np.float32).reshape(rows, -1)


def samples(x: Tensor, features: int | None = None) -> Array:
    """`x` as a float matrix with one sample in each row."""
    require(x.ndim in (1, 2), f"x of shape {x.shape}", "(N, features) or (features,)")
    require(features in (None, x.shape[-1]), f"{x.shape[-1]} features", str(features))
    return jnp.atleast_2d(x).astype(working_type(x.dtype))


def transformed(scores: Array, post_transform: str) -> Array:
    one_of(post_transform, "post_transform", TRANSFORMS)
    match post_transform:
        case "SOFTMAX":
            return jax.nn.softmax(scores)
        case "LOGISTIC":
            return jax.nn.sigmoid(scores)
        case "SOFTMAX_ZERO":
            counted = abs(scores) > 1e-7
            return jax.nn.softmax(scores, where=counted | ~counted.any(-1, keepdims=True))
        case "PROBIT":
            return jax.scipy.special.ndtri(scores)
    return scores


def both_classes(score: Array, post_transform: str, is_probability: bool) -> Array:
    """Two columns from the second class's one. A probability is complemented, and a margin negated."""
    complements = post_transform == "PROBIT" or (is_probability and post_transform == "NONE")
    return jnp.concatenate([1 - score if complements else -score, score], -1)


def regressor(score: Callable[[Array], Array], post_transform: str) -> Predictor:
    return lambda x: transformed(score(x), post_transform).astype(np.float32)


def classifier(
    decide: Callable[[Array], tuple[Array, Array]], labels: np.ndarray, post_transform: str
) -> Predictor:
    """`decide` gives the position of each sample's label, and the scores."""

    @jax.jit
    def run(x: Array) -> tuple[Array, Array]:
        position, scores = decide(x)
        return position.astype(np.int32), transformed(scores, post_transform).astype(np.float32)

    def predict(x: Array) -> tuple[Tensor, Array]:
        position, scores = run(x)
        if is_text(labels):
            return labels[known(position, "a class whose label is a string")], scores
        return as_data(labels, "the labels")[position], scores

    return predict
