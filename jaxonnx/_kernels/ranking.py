"""Where the largest or smallest elements of each row lie. Ties go to the earlier; NaN is largest."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic

_BLOCK = 32  # the most that XLA reduces in one loop
_FEWEST_BLOCKS = 8  # a row needs this many blocks for each element that is wanted
_FEWEST_ELEMENTS = 2**18


def leading_plainly(x: Array, count: int, descending: bool) -> Array:
    """The definition."""
    return lax.top_k(_keys(x, descending), count)[1]


def _keys(x: Array, descending: bool) -> Array:
    if not is_float(x.dtype):
        return x if descending else ~x
    # XLA orders by bit pattern, which tells apart the signs of zero and of NaN.
    nan = np.copysign(np.nan, 1 if descending else -1).astype(x.dtype)
    return jnp.where(jnp.isnan(x), nan, jnp.where(x == 0, 0, x if descending else -x))


def leading_as_float32(x: Array, count: int, descending: bool) -> Array:
    """Tuned: XLA selects among float32 keys, but sorts whole rows of any other type."""
    return _highest(_ranks(x, descending), count)


def leading_by_block(x: Array, count: int, descending: bool) -> Array:
    """Tuned: search only the blocks with the highest maxima, which are quick to find among integers."""
    *rows, length = x.shape
    lowest, take = np.int32(-(2**31)), functools.partial(jnp.take_along_axis, axis=-1, mode="clip")
    ranks = lax.pad(_ranks(x, descending), lowest, [(0, 0, 0)] * len(rows) + [(0, -length % _BLOCK, 0)])
    best = _highest(ranks.reshape(*rows, -1, _BLOCK).max(-1), count)
    best = lax.sort(best, is_stable=False)  # so that ties still go to the earlier
    places = best[..., None] * _BLOCK + lax.broadcast(lax.iota(np.int32, _BLOCK), best.shape)
    places = places.reshape(*rows, -1)
    return take(
        places, _highest(jnp.where(places < length, _ranks(take(x, places), descending), lowest), count)
    )


def _ranks(x: Array, descending: bool) -> Array:
    """32-bit integers in the order of the keys."""
    if is_float(x.dtype):
        return _negatives_reversed(
            lax.bitcast_convert_type(_keys(x.astype(np.float32), descending), np.int32)
        )
    return _keys((x ^ np.uint32(2**31) if x.dtype == np.uint32 else x).astype(np.int32), descending)


def _highest(ranks: Array, count: int) -> Array:
    return lax.top_k(lax.bitcast_convert_type(_negatives_reversed(ranks), np.float32), count)[1]


def _negatives_reversed(bits: Array) -> Array:
    """From the order of a float's bits to that of an integer's, and back."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def leading_places(x: Array, count: int, descending: bool) -> Array:
    """`leading_plainly` along the last axis, by the formulation that suits the shape and type."""
    plainly = functools.partial(leading_plainly, count=count, descending=descending)
    if x.itemsize > 4 or is_symbolic(x.shape, count) or count == 0:
        return plainly(x)
    is_sparse = x.size >= _FEWEST_ELEMENTS and x.shape[-1] >= _FEWEST_BLOCKS * _BLOCK * count
    if x.dtype == np.float32 and not is_sparse:
        return plainly(x)
    on_cpu = leading_by_block if is_sparse else leading_as_float32
    return lax.platform_dependent(x, cpu=lambda x: on_cpu(x, count, descending), default=plainly)
