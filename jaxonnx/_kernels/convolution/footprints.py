"""Keeping a NaN or infinity from spreading in ConvTranspose, and in a convolution and its gradients.

It should reach only its footprint: the pixels that its input contributes to. But the fast formulations
multiply by zeros that are no part of the sum: between strides, around the border, and in place of missing
taps. Times a NaN or infinity those give NaN, so such a result is computed again, tap by tap.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core import Array, varying_like
from jaxonnx._kernels import Window

Product = Callable[[Array, Array], Array]


def spread_out(dy: Array, window: Window, first_axis: int) -> Array:
    """`dy` with zeros between and around its pixels, so that the mirrored kernel gives the image's size."""
    config = [(0, 0, 0)] * dy.ndim
    for axis, (pads, stride) in enumerate(zip(window.transposed_pads, window.strides), first_axis):
        config[axis] = (*pads, stride - 1)
    return lax.pad(dy, np.zeros((), dy.dtype), config)


@dataclass(frozen=True, eq=False)
class _Choice:
    fast: Product
    add_tap: Callable[[Array, Array, Array, Array], Array]
    taps: int


def within_footprints(
    fast: Product, through_tap: Product, dy: Array, w: Array, window: Window, first_axis: int
) -> Array:
    """`fast(dy, w)`. If that holds a NaN, the sum of `through_tap(dy, w[..., tap])`, shifted for each tap."""

    def add_tap(tap: Array, image: Array, dy: Array, w: Array) -> Array:
        weights = lax.dynamic_index_in_dim(lax.collapse(w, -window.rank), tap, -1, keepdims=False)
        footprint = spread_out(through_tap(dy, weights), window, first_axis)
        starts = jnp.asarray(window.tap_offsets()[::-1])[tap]
        for axis, start in enumerate(jnp.unstack(starts), first_axis):
            footprint = lax.dynamic_slice_in_dim(footprint, start, image.shape[axis], axis)
        return lax.select(tap == 0, footprint, image + footprint)

    return unless_nan(fast, add_tap, window, dy, w)


def unless_nan(fast: Product, add_tap: Callable[..., Array], window: Window, a: Array, b: Array) -> Array:
    """`fast(a, b)`. If that holds a NaN, `add_tap(tap, result, a, b)` for each tap overwrites it."""
    return _bind(_Choice(jax.jit(fast), add_tap, math.prod(window.kernel)), a, b)


def _bind(choice: _Choice, *operands: Array) -> Array:
    return _choice.bind(*varying_like(operands), choice=choice)


def _choose(dy: Array, w: Array, *, choice: _Choice) -> Array:
    # A sum finds the NaN, and a loop of no steps stands for a branch: both compile quickly.
    image = choice.fast(dy, w)
    steps = jnp.isnan(image.sum()).astype(np.int32) * choice.taps
    return lax.fori_loop(np.int32(0), steps, lambda tap, image: choice.add_tap(tap, image, dy, w), image)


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
    """One choice for the whole batch."""
    fronted = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    axes = tuple(None if dim is None else 0 for dim in dims)
    if not all(x.size for x in fronted):  # XLA has no convolution of zero groups
        one = (jax.ShapeDtypeStruct(x.shape[axis is not None :], x.dtype) for x, axis in zip(fronted, axes))
        return jnp.zeros_like(fronted[0], shape=(0, *jax.eval_shape(choice.fast, *one).shape)), 0
    batched = _Choice(jax.vmap(choice.fast, axes), jax.vmap(choice.add_tap, (None, 0, *axes)), choice.taps)
    return _bind(batched, *fronted), 0


# A primitive, so that transformations see a product, which is linear in each operand, and not the test.
_choice = Primitive("jaxonnx_within_footprints")
_choice.def_impl(_choose)
_choice.def_abstract_eval(_type_of_result)
mlir.register_lowering(_choice, mlir.lower_fun(_choose, multiple_results=False))
ad.defjvp(
    _choice,
    lambda tangent, dy, w, choice: _bind(choice, tangent, w),
    lambda tangent, dy, w, choice: _bind(choice, dy, tangent),
)
ad.primitive_transposes[_choice] = _transpose
batching.primitive_batchers[_choice] = _batch
