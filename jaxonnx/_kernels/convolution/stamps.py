"""Keeping a NaN or infinity within its stamp in a convolution's image gradient, which ConvTranspose is too.

The fast formulations multiply by zeros that are no part of the sum: between strides, around the border,
and in place of missing taps. Times a NaN or infinity those give NaN, so such operands go tap by tap.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core import Array, Tensor, varying_like
from jaxonnx._kernels import Window

Product = Callable[[Array, Array], Array]


def tap_by_tap(dy: Array, filters: Array, window: Window, first_axis: int, through_tap: Product) -> Array:
    """The plain image gradient: `through_tap(dy, filters[tap])` is added where that tap has read."""
    spatial = slice(first_axis, first_axis + window.rank)
    gaps = [(0, 0, 0)] * dy.ndim
    gaps[spatial] = [(0, 0, stride - 1) for stride in window.strides]

    def add_tap(image: Array, tap: tuple[Tensor, Array]) -> tuple[Array, None]:
        offsets, weights = tap
        stamp = lax.pad(through_tap(dy, weights), np.zeros((), dy.dtype), gaps)
        corner: list[Any] = [np.int32(0)] * dy.ndim
        corner[spatial] = jnp.unstack(offsets)
        total = lax.dynamic_slice(image, corner, stamp.shape) + stamp
        return lax.dynamic_update_slice(image, total, corner), None

    taps = lax.collapse(filters, 0, window.rank)
    shape = list(jax.eval_shape(through_tap, dy, taps[0]).shape)
    shape[spatial] = window.padded_size
    blank = varying_like(jnp.zeros(shape, dy.dtype), dy, filters)
    padded = lax.scan(add_tap, blank, (window.tap_offsets(), taps))[0]
    inside = (slice(before, before + n) for n, (before, _) in zip(window.size, window.pads))
    return padded[(*[slice(None)] * first_axis, *inside)]


@dataclass(frozen=True, eq=False)
class _Choice:
    fast: Product
    plain: Product
    pads_filters: bool


def within_stamps(fast: Product, plain: Product, dy: Array, filters: Array, *, pads_filters: bool) -> Array:
    """`fast(dy, filters)` if the filters are finite, else `plain`. With `pads_filters`, so must `dy` be."""
    return _bind(_Choice(fast, plain, pads_filters), dy, filters)


def _bind(choice: _Choice, *operands: Array) -> Array:
    return _choice.bind(*varying_like(operands), choice=choice)


def _choose(dy: Array, filters: Array, *, choice: _Choice) -> Array:
    # A sum is the quickest test. If it overflows, that costs only time.
    total = filters.sum() + dy.sum() if choice.pads_filters else filters.sum()
    return lax.cond(jnp.isfinite(total), choice.fast, choice.plain, dy, filters)


def _type_of_result(*types: Any, choice: _Choice) -> Any:
    shapes = (jax.ShapeDtypeStruct(type_.shape, type_.dtype) for type_ in types)
    return types[0].update(shape=jax.eval_shape(choice.fast, *shapes).shape)


def _transpose(cotangent: Any, *operands: Any, choice: _Choice) -> list[Array | None]:
    unknown = [ad.is_undefined_primal(operand) for operand in operands]
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    point = [jnp.zeros(x.aval.shape, x.aval.dtype) if free else x for x, free in zip(operands, unknown)]
    results = jax.vjp(choice.fast, *varying_like(point, cotangent))[1](cotangent)
    return [result if free else None for result, free in zip(results, unknown)]


def _batch(operands: Sequence[Array], dims: Sequence[int | None], *, choice: _Choice) -> tuple[Array, int]:
    """One choice for the whole batch, or `cond` would run both formulations."""
    fronted = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    over_batch = functools.partial(jax.vmap, in_axes=tuple(None if dim is None else 0 for dim in dims))
    plain = over_batch(choice.plain)
    # XLA has no convolution of zero groups.
    fast = over_batch(choice.fast) if all(x.size for x in fronted) else plain
    return _bind(replace(choice, fast=fast, plain=plain), *fronted), 0


# A primitive, so that transformations see a product, which is linear in each operand, and not the test.
_choice = Primitive("jaxonnx_within_stamps")
_choice.def_impl(_choose)
_choice.def_abstract_eval(_type_of_result)
mlir.register_lowering(_choice, mlir.lower_fun(_choose, multiple_results=False))
ad.defjvp(
    _choice,
    lambda tangent, dy, filters, choice: _bind(choice, tangent, filters),
    lambda tangent, dy, filters, choice: _bind(choice, dy, tangent),
)
ad.primitive_transposes[_choice] = _transpose
batching.primitive_batchers[_choice] = _batch
