"""Reductions, running totals and sorting. ONNX leaves NaN's place in an order open, so it is spelled out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_float
from jaxonnx._export.building import Builder, kernel_type
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.elementwise import cast, elementwise
from jaxonnx._export.rules.indexing import take_along
from jaxonnx._export.rules.nodes import emitted
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense, in_layout, view

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_RUNNING: dict[str, Any] = {"cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
_RUNNING["cumlogsumexp"] = jnp.logaddexp


def _layout_with(x: View, axes: Sequence[int]) -> list[int | None]:
    """A layout that has these axes, and all that are longer than 1."""
    needed = {*axes, *(axis for axis, size in enumerate(x.shape) if size != 1)}
    return x.layout if needed <= set(x.layout) else x.full_layout


def _reduced(builder: Builder, op_type: str, x: View, axes: Sequence[int], **attributes: Any) -> View:
    """The axes stay in the tensor with size 1, so broadcasting the result against `x` needs no node."""
    layout, kept = _layout_with(x, axes), [axis for axis in range(len(x.shape)) if axis not in axes]
    data = builder.cast(dense(builder, x, layout), kernel_type(op_type, x.dtype))
    places = sorted(map(layout.index, axes))
    shape = tuple(1 if place in places else size for place, size in enumerate(data.shape))
    if op_type.startswith("Arg"):
        y = builder.node(op_type, [data], np.int64, shape, axis=places[0])
    else:
        y = builder.cast(builder.node(op_type, [data], data.dtype, shape, axes=places), x.dtype)
    y.meaning = Node(op_type, [data], {"axes": places})
    return view(
        y, [kept.index(axis) if axis in kept else None for axis in layout], [x.shape[a] for a in kept]
    )


def _has_nan(builder: Builder, x: View, axes: Sequence[int]) -> View:
    return elementwise(builder, "IsNaN", _reduced(builder, "ReduceL1", x, axes))


def _reduce(name: str, translator: Translator, x: View, *, out: Any, axes: Sequence[int], **_: Any) -> View:
    builder, op_type = translator.builder, f"Reduce{_REDUCTIONS[name]}"
    if name in ("or", "and") and x.dtype != np.bool_:
        raise NotImplementedError("ONNX has no bitwise reductions")
    if all(x.shape[axis] == 1 for axis in axes):
        return x.with_axes([axis for axis in range(len(x.shape)) if axis not in axes], out.shape)
    y = _reduced(builder, op_type, x, axes)
    if name in ("max", "min") and is_float(x.dtype):
        nan, meaning = view(builder.constant(np.nan, x.dtype)), y.tensor.meaning
        y = elementwise(builder, "Where", _has_nan(builder, x, axes), nan, y)
        y.tensor.meaning = meaning
    return y


for _name in _REDUCTIONS:
    rule(f"reduce_{_name}")(functools.partial(_reduce, _name))


def _position(
    op_type: str, translator: Translator, x: View, *, out: Any, axes: Sequence[int], **_: Any
) -> View:
    builder = translator.builder
    y = _reduced(builder, op_type, x, axes)
    if is_float(x.dtype):
        first_nan = _reduced(builder, "ArgMax", elementwise(builder, "IsNaN", x), axes)
        y = elementwise(builder, "Where", _has_nan(builder, x, axes), first_nan, y)
    return cast(builder, y, out.dtype)


rule("argmax")(functools.partial(_position, "ArgMax"))
rule("argmin")(functools.partial(_position, "ArgMin"))


@rule("cumsum")
def _running_sum(translator: Translator, x: View, *, out: Any, axis: int, reverse: bool) -> View:
    builder, layout = translator.builder, _layout_with(x, [axis])
    place = builder.constant(layout.index(axis), np.int64)
    return view(
        builder.like("CumSum", dense(builder, x, layout), place, reverse=int(reverse)), layout, out.shape
    )


def _running(combine: Callable[..., Array], x: Array, *, out: Any, axis: int, reverse: bool) -> Array:
    def step(total: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        total = jnp.where(item[0], item[1], combine(total, item[1]))
        return total, total

    items = jnp.moveaxis(x, axis, 0)
    is_first = jnp.arange(items.shape[0]) == (items.shape[0] - 1 if reverse else 0)
    totals = lax.scan(step, jnp.zeros(items.shape[1:], x.dtype), (is_first, items), reverse=reverse)[1]
    return jnp.moveaxis(totals, 0, axis)


for _name, _combine in _RUNNING.items():
    rewrite(_name)(functools.partial(_running, _combine))


def _ranked(x: Array, count: Any, axis: int, largest: bool) -> Array:
    """The positions of the `count` first in order. As in JAX, the earlier of two equals comes first."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])

    def emit(translator: Translator, x: View) -> View:
        builder, layout = translator.builder, _layout_with(x, [axis])
        data = builder.cast(dense(builder, x, layout), kernel_type("TopK", x.dtype))
        types = [(dtype, tuple(in_layout(shape, layout))) for dtype in (data.dtype, np.int64)]
        inputs = [data, builder.sizes.vector([count])]
        _, order = builder.nodes("TopK", inputs, types, axis=layout.index(axis), largest=int(largest))
        return view(builder.cast(order, np.int32), layout, shape)

    return emitted(emit, x, shape=shape, dtype=np.int32)


def _without_nan(key: Array) -> list[Array]:
    """Keys that give the same order, the most significant first."""
    return [jnp.where(jnp.isnan(key), np.inf, key), jnp.isnan(key)] if is_float(key.dtype) else [key]


@rewrite("sort")
def _sort(*operands: Array, out: Any, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    *keys, last = (part for key in operands[:num_keys] for part in _without_nan(key))
    rank = functools.partial(_ranked, count=last.shape[dimension], axis=dimension, largest=False)
    order = rank(last)
    for key in reversed(keys):
        order = take_along(order, rank(take_along(key, order, dimension)), dimension)
    return [take_along(x, order, dimension) for x in operands]


@rewrite("top_k")
def _top_k(x: Array, *, out: Any, k: Any, axis: int = -1, **_: Any) -> list[Array]:
    order = _ranked(_without_nan(x)[0], k, axis % x.ndim, largest=True)
    return [take_along(x, order, axis % x.ndim), order.astype(out[1].dtype)]
