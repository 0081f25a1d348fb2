"""Running sums and products along an axis."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    Tensor,
    axis_of,
    flag,
    is_symbolic,
    namespace,
    operator,
    scalar,
    step_by_step,
    widened,
)
from jaxonnx._kernels import running_sums


def _running(name: str, neutral: int, x: Tensor, axis: ArrayLike, exclusive: int, reverse: int) -> Array:
    xp, along = namespace(x), axis_of(scalar(axis, "axis"), x.ndim)
    y, backwards = widened(x), flag(reverse, "reverse")
    if flag(exclusive, "exclusive"):
        before = (slice(None),) * along
        start = xp.full_like(y[(*before, slice(1))], neutral)
        parts = [y[(*before, slice(1, None))], start] if backwards else [start, y[(*before, slice(-1))]]
        y = xp.concatenate(parts, along)
    if name == "cumsum" and xp is jnp and y.dtype.kind in "fiu":
        return running_sums(y, along, backwards).astype(x.dtype)
    y = xp.flip(y, along) if backwards else y
    if name == "cumprod" and is_symbolic(y.shape[along]):
        y = step_by_step(jnp.multiply, neutral, y, along)[1]
    else:
        y = getattr(xp, name)(y, along, dtype=y.dtype)
    return (xp.flip(y, along) if backwards else y).astype(x.dtype)


@operator("CumSum", since=11, static=("axis",), folds=True)
def cum_sum(x: Tensor, axis: ArrayLike, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Running sums along `axis`. `exclusive` leaves each element out of its own; `reverse` starts last.

    The result has the shape and type of `x`. `axis` is one static integer.

    >>> cum_sum(np.array([1, 2, 3]), 0).tolist(), cum_sum(np.array([1, 2, 3]), 0, exclusive=1).tolist()
    ([1, 3, 6], [0, 1, 3])
    """
    return _running("cumsum", 0, x, axis, exclusive, reverse)


@operator("CumProd", since=26, static=("axis",), folds=True)
def cum_prod(x: Tensor, axis: ArrayLike, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Running products along `axis`, with the options of `cum_sum`.

    The result has the shape and type of `x`. `axis` is one static integer.

    >>> cum_prod(np.array([2, 3, 4]), 0, reverse=1).tolist()
    [24, 12, 4]
    """
    return _running("cumprod", 1, x, axis, exclusive, reverse)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Array:
    """`log(cum_sum(exp(x)))` along `axis`, without overflow.

    The result has the shape and type of `x`.

    >>> log_cum_sum_exp(np.array([-np.inf, 1000.0, 0.0])).tolist()
    [-inf, 1000.0, 1000.0]
    """
    axis, wide = axis_of(axis, x.ndim), widened(x)
    # Two -inf that meet have a NaN gradient. The lowest finite number adds just as little.
    present = wide != -np.inf
    terms = jnp.where(present, wide, lowest := float(jnp.finfo(wide.dtype).min))
    is_free = is_symbolic(x.shape[axis])
    y = step_by_step(jnp.logaddexp, lowest, terms, axis)[1] if is_free else lax.cumlogsumexp(terms, axis)
    return jnp.where(jnp.cumsum(present, axis, dtype=np.int32) > 0, y, -np.inf).astype(x.dtype)
