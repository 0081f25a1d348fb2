"""Sparse linear maps along one axis, worked out on the host, and applied by gathers alone.

The gradient of a gather is a scatter, which XLA runs slowly on a CPU. But the transposed map is known
too, so the gradient can be a gather with that map.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxonnx._core import Array, unfused, with_vjp

# With more taps than this, one read and one sum make a shorter program.
_MOST_UNROLLED = 32
# Rows are padded to the longest. If that makes the transposed map this many times larger, it is scattered.
_MOST_INFLATION = 16
# Padding that copies a pixel more often than this would make every pixel's gradient gather as many terms.
_MOST_COPIES = 2


@dataclass(frozen=True, eq=False)
class AxisMap:
    """`y[i] = sum(weight[i] * x[index[i]])` for an `x` of length `size`. A weight of 0 reads nothing."""

    index: np.ndarray
    weight: np.ndarray
    size: int

    @classmethod
    def of_entries(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "AxisMap":
        """The map of a matrix given by its entries, which broadcast. Those in one place add up."""
        rows, columns, values = np.broadcast_arrays(rows, columns, values)
        used = values != 0
        places = rows[used].astype(np.int64) * shape[1] + columns[used]
        order = np.argsort(places, kind="stable")  # the quickest for what is nearly sorted
        is_new = np.diff(places[order], prepend=-1) != 0
        rows, columns = np.divmod(places[order[is_new]], shape[1])
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        index = np.zeros((shape[0], slots.max(initial=0) + 1), np.int32)
        weight = np.zeros(index.shape)
        index[rows, slots], weight[rows, slots] = (
            columns,
            np.bincount(is_new.cumsum() - 1, values[used][order]),
        )
        return cls(index, weight, shape[1])

    def is_lopsided(self) -> bool:
        """Whether a few pixels have most of the readers, as where a tiny crop is enlarged."""
        most_readers = np.bincount(self.index[self.weight != 0]).max(initial=0)
        return bool(most_readers * self.size > _MOST_INFLATION * (self.index.size + self.size))

    def transposed(self) -> "AxisMap":
        count = len(self.index)
        return self.of_entries(self.index, np.arange(count)[:, None], self.weight, (self.size, count))


def apply_maps(x: Array, maps: Mapping[int, AxisMap]) -> Array:
    """Apply each axis's map, in the order given."""
    for axis, taps in maps.items():
        x = _apply(x, taps, axis)
    return x


def _read(x: Array, index: np.ndarray, axis: int) -> Array:
    size = x.shape[axis]
    if index.ndim == 1:
        count, step = len(index), int(index[1] - index[0]) if len(index) > 1 else 1
        if step > 0 and (np.diff(index) == step).all():
            return lax.slice_in_dim(x, int(index[0]), int(index[-1]) + 1, step, axis)
        if count % size == 0 and (index == np.arange(count) // (count // size)).all():
            return jnp.repeat(x, count // size, axis)
    return read_along(x, index, axis)


@functools.partial(jax.jit, static_argnames="axis")  # the taps of an axis trace once
def read_along(x: Array, index: Any, axis: int) -> Array:
    """`jnp.take`, for an `index` that is in bounds."""

    def take(x: Array, index: Array, axis: int = 0) -> Array:
        return x.at[(*[slice(None)] * axis, index)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def in_batches(x: Array, index: Array) -> Array:
        # The leading axes are batching dimensions. Otherwise a CPU would move `axis` to the front.
        batched = take
        for _ in range(axis):
            batched = jax.vmap(batched)
        return batched(x, jnp.broadcast_to(index, x.shape[:axis] + index.shape))

    if not axis:
        return take(x, index)
    return lax.platform_dependent(x, index, cpu=in_batches, default=functools.partial(take, axis=axis))


def read_beyond(x: Array, index: Array, mode: str, axis: int) -> Array:
    """`jnp.take` from an axis that goes on as in a `mode` of `jnp.pad`, which takes no symbolic sizes."""
    size = x.shape[axis]
    if mode in ("reflect", "symmetric"):
        doubled = int(mode == "symmetric")  # whether the outer elements come twice
        period = max_dim(2 * (size - 1 + doubled), 1)
        index = jnp.minimum(index % period, period - doubled - index % period)
    return read_along(x, index % size if mode == "wrap" else jnp.clip(index, 0, size - 1), axis)


def pad_by_reading(
    x: Array, widths: Sequence[tuple[int, int]], mode: Any, plainly: Callable[[Array], Array]
) -> Array:
    """Tuned: what `plainly` gives, which pads in a `mode` of `np.pad`, in one loop for all the axes."""
    sources = {
        axis: np.pad(np.arange(size, dtype=np.int32), ends, mode)
        for axis, (size, ends) in enumerate(zip(x.shape, widths))
        if any(ends)
    }

    def forward(x: Array) -> Array:
        for axis, index in sources.items():
            x = read_along(x, index, axis)
        return x

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
        if max(np.bincount(index).max() for index in sources.values()) > _MOST_COPIES:
            return list(jax.vjp(plainly, *arguments)[1](dy))
        maps = {a: AxisMap(i[:, None], np.ones((len(i), 1)), x.shape[a]) for a, i in sources.items()}
        return [apply_maps(dy, {axis: taps.transposed() for axis, taps in maps.items()})]

    return with_vjp(forward, vjp, None)(x) if jnp.issubdtype(x.dtype, jnp.inexact) else forward(x)


def _weighted(x: Array, index: np.ndarray, weight: np.ndarray, axis: int) -> Array:
    values = _read(x, index, axis)
    if (weight == 1).all():
        return values
    weight = np.expand_dims(weight, (*range(axis), *range(axis + weight.ndim, values.ndim)))
    if not weight.all():
        values = jnp.where(weight != 0, values, jnp.zeros((), x.dtype))  # 0 times NaN would spread it
    return values if np.isin(weight, (0, 1)).all() else values * weight.astype(x.dtype)


def _product(x: Array, taps: AxisMap, axis: int) -> Array:
    if taps.index.shape[1] > _MOST_UNROLLED:
        return _weighted(x, taps.index.T, taps.weight.T, axis).sum(axis, dtype=x.dtype)
    return functools.reduce(jnp.add, (_weighted(x, *tap, axis) for tap in zip(taps.index.T, taps.weight.T)))


def _apply(x: Array, taps: AxisMap, axis: int) -> Array:
    def forward(x: Array) -> Array:
        product = functools.partial(_product, taps=taps, axis=axis)
        # Fused, two maps would read the product of their tap counts.
        return unfused(product, x) if taps.index.shape[1] > 1 else product(x)

    def vjp(arguments: Sequence[Array], wanted: tuple[int, ...], dy: Array) -> list[Array]:
        if taps.is_lopsided():
            return list(jax.vjp(forward, *arguments)[1](dy))
        return [_apply(dy, taps.transposed(), axis)]

    return with_vjp(forward, vjp, None)(x) if jnp.issubdtype(x.dtype, jnp.inexact) else forward(x)
