"""A matrix product with weights that have a row for each result, as a Linear layer and a filter do."""

from typing import Any

import jax.numpy as jnp

from jaxonnx._core import Array, Tensor, surely, unfused

_MOST_ROWS, _FEWEST_WEIGHTS = 16, 2**19


def times_transposed(rows: Tensor, weights: Tensor, dtype: Any = None) -> Array:
    """`rows @ weights.T`. Given `weights.T` and one row, XLA would copy the weights at every call."""

    def inner(a: Tensor, b: Tensor) -> Array:
        return jnp.inner(a, b, preferred_element_type=dtype)

    is_few = rows.ndim == 2 and surely(lambda: rows.shape[0] <= _MOST_ROWS)
    if is_few and surely(lambda: weights.size >= _FEWEST_WEIGHTS):
        # A CPU's library first packs the second operand, which for few rows takes as long as the product.
        return unfused(inner, weights, rows).T
    return inner(rows, weights)
