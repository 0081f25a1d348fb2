"""Random operators.

Each draws from the JAX `key` that it is given. A `seed` is folded into the key, or stands for it. With
neither, an operator that must draw raises an error. The numbers are not those of any other runtime.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    ElementType,
    Ints,
    InvalidError,
    Tensor,
    canonical,
    element_type,
    is_float,
    on_host,
    one_element,
    one_of,
    operator,
    plain,
    require,
    require_rank,
    revision_of,
    sizes_of,
    type_of,
    varying_like,
    widened,
    working_type,
)


def _seeded_key(key: Array | None, seed: float | None) -> Array:
    if key is None and seed is None:
        raise InvalidError(
            "random numbers are needed here, but the call has no key. Pass key=jax.random.key(...), "
            "and a new one for each draw or training step"
        )
    key = jax.random.key(0) if key is None else key
    for word in () if seed is None else np.array([seed], "<f8").view("<u4"):
        key = jax.random.fold_in(key, word)
    return key


def _float_type(dtype: ElementType | None, like: Tensor | None = None) -> np.dtype:
    result = canonical(like.dtype if dtype is None and like is not None else element_type(dtype))
    require(is_float(result), f"the result type {result}", "a dtype that is floating-point")
    return result


def _normal(key: Array, shape: tuple[int, ...], dtype: np.dtype, mean: float, scale: float) -> Array:
    return (mean + scale * jax.random.normal(key, shape, working_type(dtype))).astype(dtype)


def _uniform(key: Array, shape: tuple[int, ...], dtype: np.dtype, low: float, high: float) -> Array:
    require(low <= high, f"low={low} and high={high}", "low <= high")
    draws = jax.random.uniform(key, shape, working_type(dtype), low, high).astype(dtype)
    # Rounding must not reach `high` itself.
    return jnp.minimum(draws, np.nextafter(np.array(high, dtype), np.array(low, dtype)))


@operator("RandomNormal", differentiable=False)
def random_normal(
    *,
    shape: Ints,
    dtype: ElementType = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """Normal draws of the given `shape`, with the `mean` and the standard deviation `scale`.

    `dtype` is a float type, by default float32. The draws come from `key` and `seed`, of which one is
    needed.

    >>> random_normal(shape=[2, 3], key=jax.random.key(1)).shape
    (2, 3)
    """
    return _normal(_seeded_key(key, seed), sizes_of(shape, "shape"), _float_type(dtype), mean, scale)


@operator("RandomNormalLike", metadata=("x",), differentiable=False)
def random_normal_like(
    x: Tensor,
    *,
    dtype: ElementType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """`random_normal` in the shape, and by default the type, of `x`.

    The values of `x` are not read. The draws come from `key` and `seed`, of which one is needed.

    >>> random_normal_like(np.zeros((2, 3)), key=jax.random.key(1)).shape
    (2, 3)
    """
    return _normal(_seeded_key(key, seed), x.shape, _float_type(dtype, x), mean, scale)


@operator("RandomUniform", differentiable=False)
def random_uniform(
    *,
    shape: Ints,
    dtype: ElementType = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """Uniform draws of the given `shape` from `[low, high)`.

    `dtype` is a float type, by default float32. The draws come from `key` and `seed`, of which one is
    needed.

    >>> jnp.floor(random_uniform(shape=[3], low=4.0, high=5.0, key=jax.random.key(1))).tolist()
    [4.0, 4.0, 4.0]
    """
    return _uniform(_seeded_key(key, seed), sizes_of(shape, "shape"), _float_type(dtype), low, high)


@operator("RandomUniformLike", metadata=("x",), differentiable=False)
def random_uniform_like(
    x: Tensor,
    *,
    dtype: ElementType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """`random_uniform` in the shape, and by default the type, of `x`.

    The values of `x` are not read. The draws come from `key` and `seed`, of which one is needed.

    >>> random_uniform_like(np.zeros((2, 3)), key=jax.random.key(1)).shape
    (2, 3)
    """
    return _uniform(_seeded_key(key, seed), x.shape, _float_type(dtype, x), low, high)


@operator("Bernoulli", since=15, differentiable=False)
def bernoulli(
    x: ArrayLike, *, dtype: ElementType | None = None, seed: float | None = None, key: Array | None = None
) -> Array:
    """1 with the probability `x`, and otherwise 0; by default in the type of `x`.

    The result has the shape of `x`. The draws come from `key` and `seed`, of which one is needed.

    >>> bernoulli(np.array([0.0, 1.0]), key=jax.random.key(1)).tolist()
    [0.0, 1.0]
    """
    draws = jax.random.bernoulli(_seeded_key(key, seed), widened(x))
    return draws.astype(canonical(type_of(x) if dtype is None else element_type(dtype)))


@operator("Multinomial", since=7, differentiable=False)
def multinomial(
    x: Tensor,
    *,
    dtype: ElementType = 6,
    sample_size: int = 1,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """Draw classes, with replacement, from unnormalised log probabilities: (N, C) -> (N, sample_size).

    Row n is drawn from `softmax(x[n])`. `dtype` is int32, the default, or int64. The draws come from `key`
    and `seed`, of which one is needed.

    >>> multinomial(np.array([[-np.inf, 0.0]]), sample_size=3, key=jax.random.key(1)).tolist()
    [[1, 1, 1]]
    """
    require_rank(x, "x", 2)
    require(x.shape[1], f"x of shape {x.shape}", "at least one class")
    one_of(element_type(dtype).name, "dtype", ("int32", "int64"))
    shape = (x.shape[0], *sizes_of([sample_size], "sample_size"))
    # Inverting the distribution function costs C + sample_size a row, where Gumbel noise costs their product.
    totals = jnp.cumsum(jax.nn.softmax(widened(x)), 1)
    draws = (1 - jax.random.uniform(_seeded_key(key, seed), shape, totals.dtype)) * totals[:, -1:]
    classes = jax.vmap(lambda *row: jnp.searchsorted(*row, method="scan_unrolled"))(totals, draws)
    return classes.astype(canonical(element_type(dtype)))


def _check_ratio(data: Tensor, ratio: Any = None, training_mode: Any = None, **_: Any) -> None:
    if all(on_host(value) or isinstance(value, int | float) for value in (ratio, training_mode)):
        valid = not np.any(training_mode) or np.all((ratio >= 0) & (ratio <= 1))
        require(valid, f"ratio={ratio}", "0 to 1")


def _is_known_zero(value: Any) -> bool:
    return value is not None and not isinstance(value, jax.Array) and not np.any(value)


_DROPOUT = {"check": _check_ratio, "fixed": ("ratio",), "best_known": ("ratio", "training_mode")}


@operator("Dropout", since=10, **_DROPOUT)
def dropout(
    data: Tensor,
    ratio: ArrayLike | None = None,
    training_mode: ArrayLike | None = None,
    *,
    seed: int | None = None,
    key: Array | None = None,
) -> Array:
    """In `training_mode`, zero each element with the probability `ratio`, by default 0.5.

    The others are divided by `1 - ratio`. Outside training, the result is `data` itself. `ratio` and
    `training_mode` are one element each, and may be traced. The draws come from `key` and `seed`, of which
    one is needed.

    >>> sorted(set(dropout(np.ones(100), 0.5, True, key=jax.random.key(1)).tolist()))
    [0.0, 2.0]
    """
    return plain(dropout_with_mask)(data, ratio, training_mode, seed=seed, key=key)[0]


revision_of(dropout, since=7, check=None)(plain(dropout))


@operator("Dropout", since=10, outputs=2, **_DROPOUT)
def dropout_with_mask(
    data: Tensor,
    ratio: ArrayLike | None = None,
    training_mode: ArrayLike | None = None,
    *,
    seed: int | None = None,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """`dropout`, and which elements it kept.

    Both have the shape of `data`. The mask is bool, and all true outside training. The draws come from
    `key` and `seed`, of which one is needed.

    >>> y, mask = dropout_with_mask(np.ones(100), 0.5, True, key=jax.random.key(1))
    >>> y.tolist() == jnp.where(mask, 2.0, 0.0).tolist()
    True
    """
    everything = jnp.ones(data.shape, bool)
    if training_mode is None or _is_known_zero(training_mode) or _is_known_zero(ratio):
        return cast(Array, data), everything
    key, wide = _seeded_key(key, seed), widened(data)
    share = jnp.asarray(0.5 if ratio is None else one_element(ratio, "ratio")).astype(wide.dtype)
    data, wide, share, is_training = varying_like(
        (data, wide, share, jnp.asarray(one_element(training_mode, "training_mode"))), key
    )

    def drop() -> tuple[Array, Array]:
        mask = jax.random.uniform(key, data.shape, np.float32) >= share.astype(np.float32)
        return jnp.where(mask, wide / jnp.where(share == 1, 1, 1 - share), 0).astype(data.dtype), mask

    return lax.cond(
        is_training, lambda: varying_like(drop(), wide), lambda: varying_like((data, everything), wide)
    )


@revision_of(dropout_with_mask, since=7, check=None)
def dropout_with_numeric_mask(
    data: Tensor, ratio: Any = None, training_mode: Any = None, *, key: Array | None = None
) -> tuple[Array, Array]:
    """Before opset 10, the mask has the type of `data`."""
    y, mask = plain(dropout_with_mask)(data, ratio, training_mode, key=key)
    return y, mask.astype(data.dtype)
