"""Means whose sums cannot wrap round."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim

from jaxonnx._core import Array, Tensor, divided, in_64_bits, is_float, namespace, on_host, widened


def mean_over(x: Tensor, axes: Sequence[int]) -> Array:
    """The mean in the type of `x`, keeping `axes` with size 1. Of nothing it is 0, as in ONNX Runtime."""
    count = max_dim(math.prod(x.shape[axis] for axis in axes), 1)

    def add_up(terms: Array) -> Array:
        return terms.sum(tuple(axes), terms.dtype, keepdims=True)

    if not is_float(x.dtype):
        return integer_mean(add_up, [x], count)
    total = add_up(widened(x))
    return (total / count if on_host(x) else divided(total, jnp.asarray(count, total.dtype))).astype(x.dtype)


def integer_mean(
    add_up: Callable[..., Array],
    terms: Sequence[Tensor],
    count: Any,
    *others: Tensor,
    most: int = 2**30,
    floor: bool = False,
) -> Array:
    """`add_up(*terms, *others) / count`, exactly, in the type of the terms. It rounds towards zero, or down.

    `add_up` gives sums of `count` elements of the terms each. No count is above `most`.
    """
    dtype, xp = terms[0].dtype, namespace(*terms)
    # Sums in 32 bits take a third of the time, and hold those of most 8- and 16-bit images.
    is_small = (count if isinstance(count, int) else most) << 8 * dtype.itemsize <= 2**31
    wide = np.int32 if is_small else np.int64

    def mean(terms: Sequence[Any], count: Any, others: Sequence[Any]) -> Array:
        def total(parts: Sequence[Array]) -> Array:
            return add_up(*(part.astype(wide) for part in parts), *others)

        count = count.astype(wide)
        if dtype.itemsize < 8:
            whole, rest = divmod(total(terms), count)
        else:  # no type is wider, so this is long division in two digits of 32 bits
            high, carry = divmod(total([x >> 32 for x in terms]), count)
            low, rest = divmod((carry << 32) + total([x & 0xFFFFFFFF for x in terms]), count)
            whole = (high << 32) + low
        if not floor and dtype.kind != "u":
            whole = xp.where((whole < 0) & (rest != 0), whole + 1, whole)
        return whole.astype(dtype)

    operands = terms, xp.asarray(count), others
    return mean(*operands) if xp is np or is_small else in_64_bits(mean, *operands)
