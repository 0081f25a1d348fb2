"""Running sums and products along an axis."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, axis_of, flag, namespace, operator, scalar, widened


def _running(name: str, neutral: int, x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    xp, along = namespace(x), axis_of(scalar(axis, "axis"), x.ndim)
    y = xp.flip(widened(x), along) if flag(reverse, "reverse") else widened(x)
    if flag(exclusive, "exclusive"):
        before = (slice(None),) * along
        y = xp.concatenate([xp.full_like(y[(*before, slice(1))], neutral), y[(*before, slice(-1))]], along)
    y = getattr(xp, name)(y, along, dtype=y.dtype).astype(x.dtype)
    return xp.flip(y, along) if reverse else y


@operator("CumSum", since=11, static=("axis",), folds=True)
def cum_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Running sums along `axis`. `exclusive` leaves each element out of its own; `reverse` starts last."""
    return _running("cumsum", 0, x, axis, exclusive, reverse)


@operator("CumProd", since=26, static=("axis",), folds=True)
def cum_prod(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Array:
    """Running products along `axis`, with the options of `cum_sum`."""
    return _running("cumprod", 1, x, axis, exclusive, reverse)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Array:
    """`log(cum_sum(exp(x)))` along `axis`, without overflow."""
    axis, wide = axis_of(axis, x.ndim), widened(x)
    # Two -inf that meet have a NaN gradient. The lowest finite number adds just as little.
    present = wide != -np.inf
    y = lax.cumlogsumexp(jnp.where(present, wide, jnp.finfo(wide.dtype).min), axis)
    return jnp.where(jnp.cumsum(present, axis, dtype=np.int32) > 0, y, -np.inf).astype(x.dtype)
