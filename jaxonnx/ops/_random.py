"""Random operators.

Each draws from the JAX `key` that it is given. Without one it uses a fixed key, so every call gives
the same numbers. A `seed` is folded into the key. The numbers are not those of any other runtime.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    Ints,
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
    varying_like,
    widened,
    working_type,
)


def _stream(key: Array | None, seed: float | None) -> Array:
    key = jax.random.key(0) if key is None else key
    for word in () if seed is None else np.array([seed], "<f8").view("<u4"):
        key = jax.random.fold_in(key, word)
    return key


def _float_type(dtype: Any, like: Tensor | None = None) -> np.dtype:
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
    dtype: Any = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """Normal draws with the standard deviation `scale`."""
    return _normal(_stream(key, seed), sizes_of(shape, "shape"), _float_type(dtype), mean, scale)


@operator("RandomNormalLike", metadata=("x",), differentiable=False)
def random_normal_like(
    x: Tensor,
    *,
    dtype: Any = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """`random_normal` in the shape, and by default the type, of `x`."""
    return _normal(_stream(key, seed), x.shape, _float_type(dtype, x), mean, scale)


@operator("RandomUniform", differentiable=False)
def random_uniform(
    *,
    shape: Ints,
    dtype: Any = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """Uniform draws from `[low, high)`."""
    return _uniform(_stream(key, seed), sizes_of(shape, "shape"), _float_type(dtype), low, high)


@operator("RandomUniformLike", metadata=("x",), differentiable=False)
def random_uniform_like(
    x: Tensor,
    *,
    dtype: Any = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    key: Array | None = None,
) -> Array:
    """`random_uniform` in the shape, and by default the type, of `x`."""
    return _uniform(_stream(key, seed), x.shape, _float_type(dtype, x), low, high)


@operator("Bernoulli", since=15, differentiable=False)
def bernoulli(x: Tensor, *, dtype: Any = None, seed: float | None = None, key: Array | None = None) -> Array:
    """1 with the probability `x`, and otherwise 0; by default in the type of `x`."""
    draws = jax.random.bernoulli(_stream(key, seed), widened(x))
    return draws.astype(canonical(x.dtype if dtype is None else element_type(dtype)))


@operator("Multinomial", since=7, differentiable=False)
def multinomial(
    x: Tensor, *, dtype: Any = 6, sample_size: int = 1, seed: float | None = None, key: Array | None = None
) -> Array:
    """Draw classes, with replacement, from unnormalised log probabilities: (N, C) -> (N, sample_size)."""
    require_rank(x, "x", 2)
    require(x.shape[1], f"x of shape {x.shape}", "at least one class")
    one_of(element_type(dtype).name, "dtype", ("int32", "int64"))
    shape = (len(x), *sizes_of([sample_size], "sample_size"))
    # Inverting the distribution function costs C + sample_size a row, where Gumbel noise costs their product.
    totals = jnp.cumsum(jax.nn.softmax(widened(x)), 1)
    draws = (1 - jax.random.uniform(_stream(key, seed), shape, totals.dtype)) * totals[:, -1:]
    return jax.vmap(jnp.searchsorted)(totals, draws).astype(canonical(element_type(dtype)))


def _check_ratio(data: Tensor, ratio: Tensor = None, training_mode: Tensor = None, **_: Any) -> None:
    if all(on_host(value) or isinstance(value, int | float) for value in (ratio, training_mode)):
        valid = not np.any(training_mode) or np.all((ratio >= 0) & (ratio <= 1))
        require(valid, f"ratio={ratio}", "0 to 1")


def _dropped(
    data: Array, ratio: Array | None, training_mode: Array | None, seed: int | None, key: Array | None
) -> tuple[Array, Array]:
    everything = jnp.ones(data.shape, bool)
    if training_mode is None:
        return data, everything
    wide = widened(data)
    share = jnp.asarray(0.5 if ratio is None else one_element(ratio, "ratio")).astype(wide.dtype)
    data, wide, share, is_training = varying_like(
        (data, wide, share, one_element(training_mode, "training_mode")), key
    )

    def drop() -> tuple[Array, Array]:
        mask = jax.random.uniform(_stream(key, seed), data.shape, np.float32) >= share.astype(np.float32)
        return jnp.where(mask, wide / jnp.where(share == 1, 1, 1 - share), 0).astype(data.dtype), mask

    return lax.cond(
        is_training, lambda: varying_like(drop(), wide), lambda: varying_like((data, everything), wide)
    )


@operator("Dropout", since=10, check=_check_ratio, fixed=("ratio",))
def dropout(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    key: Array | None = None,
) -> Array:
    """In `training_mode`, zero each element with the probability `ratio`, by default 0.5.

    The others are divided by `1 - ratio`. Outside training, the result is `data` itself.
    """
    return _dropped(data, ratio, training_mode, seed, key)[0]


@operator("Dropout", since=10, outputs=2, check=_check_ratio, fixed=("ratio",))
def dropout_with_mask(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """`dropout`, and which elements it kept."""
    return _dropped(data, ratio, training_mode, seed, key)


revision_of(dropout, since=7, check=None)(plain(dropout))


@revision_of(dropout_with_mask, since=7, check=None)
def dropout_with_numeric_mask(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """Before opset 10, the mask has the type of `data`."""
    y, mask = plain(dropout_with_mask)(data, ratio, training_mode, key=key)
    return y, mask.astype(data.dtype)
