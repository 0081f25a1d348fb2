"""Reductions, running totals and sorting. ONNX leaves NaN's place in an order open, so extra nodes fix it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_float, is_symbolic
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Node
from jaxonnx._export.rules.elementwise import cast, elementwise
from jaxonnx._export.rules.indexing import take_along
from jaxonnx._export.rules.nodes import emitted, may_be_empty, merged
from jaxonnx._export.translating import Translator, rewrite, rule
from jaxonnx._export.views import View, dense, in_layout, view

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min", "xor": ""}
COMBINE: dict[str, Callable[..., Array]] = {"sum": lax.add, "prod": lax.mul, "max": lax.max, "min": lax.min}
COMBINE |= {"or": lax.bitwise_or, "and": lax.bitwise_and, "xor": lax.bitwise_xor}
_RUNNING: dict[str, Any] = {"cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
_RUNNING["cumlogsumexp"] = jnp.logaddexp


def neutral(kind: str, dtype: np.dtype) -> np.ndarray:
    """What a reduction gives for no elements."""
    if kind not in ("max", "min"):
        return np.array({"prod": 1, "and": -1}.get(kind, 0)).astype(dtype)
    limits = (-np.inf, np.inf) if is_float(dtype) else (0, 1) if dtype.kind == "b" else None
    low, high = limits or (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return np.array(low if kind == "max" else high, dtype)


def _layout_with(x: View, axes: Sequence[int]) -> list[int | None]:
    """A layout that has these axes, and all that are longer than 1."""
    needed = {*axes, *(axis for axis, size in enumerate(x.shape) if size != 1)}
    return x.layout if needed <= set(x.layout) else x.full_layout


def _reduced(builder: Builder, op_type: str, x: View, axes: Sequence[int], **attributes: Any) -> View:
    """The axes stay in the tensor with size 1, so broadcasting the result against `x` needs no node."""
    layout, kept = _layout_with(x, axes), [axis for axis in range(len(x.shape)) if axis not in axes]
    data = dense(builder, x, layout)
    places = sorted(map(layout.index, axes))
    shape = tuple(1 if place in places else size for place, size in enumerate(data.shape))
    if op_type.startswith("Arg"):
        y = builder.node(op_type, [data], np.int64, shape, axis=places[0])
    else:
        y = builder.like(op_type, data, shape=shape, axes=places)
    y.meaning = Node(op_type, [data], {"axes": places})
    return view(
        y, [kept.index(axis) if axis in kept else None for axis in layout], [x.shape[a] for a in kept]
    )


def _has_nan(builder: Builder, x: View, axes: Sequence[int]) -> View:
    return elementwise(builder, "IsNaN", _reduced(builder, "ReduceL1", x, axes))


def _reduce(kind: str, translator: Translator, x: View, *, out: Any, axes: Sequence[int], **_: Any) -> View:
    builder = translator.builder
    if all(x.shape[axis] == 1 for axis in axes):
        return x.with_axes([axis for axis in range(len(x.shape)) if axis not in axes], out.shape)
    if not _has_exact_node(kind, x.dtype):
        return translator.call(_without_node, kind, x, axes)[0]
    unsure = [axis for axis in axes if may_be_empty(x.shape[axis])]
    if unsure and kind != "sum" and not is_float(x.dtype):
        widths = [
            (0, int(axis in unsure), 0) for axis in range(len(x.shape))
        ]  # or it would be a wider type's limit
        (x,) = translator.call(lambda x: lax.pad(x, neutral(kind, x.dtype), widths), x)
    y = _reduced(builder, f"Reduce{_REDUCTIONS[kind]}", x, axes)
    if kind in ("max", "min") and is_float(x.dtype):
        nan, meaning = view(builder.constant(np.nan, x.dtype)), y.tensor.meaning
        y = elementwise(builder, "Where", _has_nan(builder, x, axes), nan, y)
        y.tensor.meaning = meaning
    return y


for _kind in _REDUCTIONS:
    rule(f"reduce_{_kind}")(functools.partial(_reduce, _kind))


def _has_exact_node(kind: str, dtype: np.dtype) -> bool:
    """ONNX has no bitwise reductions, and ONNX Runtime adds and multiplies integers as doubles."""
    if kind in ("or", "and", "xor"):
        return kind != "xor" and dtype == np.bool_
    return is_float(dtype) or (kind != "prod" and dtype != np.uint64 and (kind, dtype) != ("sum", np.int64))


def _without_node(kind: str, x: Array, axes: Sequence[int]) -> Array:
    if kind == "sum":
        (items,) = _items([x], axes)
        return lax.cumsum(jnp.pad(items, [(1, 0)] + [(0, 0)] * (items.ndim - 1)))[-1]
    if x.dtype == np.bool_:
        return x.sum(axes) % 2 == 1
    return reduced_by(lambda a, b: [COMBINE[kind](a, b)], [x], [neutral(kind, x.dtype)], axes)[0]


def _items(operands: Sequence[Array], axes: Sequence[int]) -> list[Array]:
    """Each array with these axes merged, and first."""
    return [merged(jnp.moveaxis(x, sorted(axes), range(len(axes))), 0, len(axes)) for x in operands]


def reduced_by(
    combine: Callable[..., Sequence[Array]],
    operands: Sequence[Array],
    starts: Sequence[Any],
    axes: Sequence[int],
) -> list[Array]:
    """`lax.reduce`, where `combine(*totals, *items)` works on whole arrays."""
    items = _items(operands, axes)
    totals = [jnp.broadcast_to(start, x.shape[1:]) for start, x in zip(starts, items)]
    if is_symbolic(items[0].shape[0]):
        return lax.scan(lambda totals, item: (list(combine(*totals, *item)), None), totals, items)[0]
    while (count := len(items[0])) > 1:  # combine neighbours, which halves their number
        even = count - count % 2
        halves = combine(*(lax.slice_in_dim(x, first, even, 2) for first in (0, 1) for x in items))
        items = [jnp.concatenate([half, x[even:]]) for half, x in zip(halves, items)]
    return list(combine(*totals, *(x[0] for x in items))) if count else totals


def kind_of(jaxpr: Any) -> str | None:
    """Which of the usual reductions a function of two elements is, if any."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    match inner.eqns:
        case [step] if {*map(id, step.invars)} == {*map(id, inner.invars)} and step.outvars == inner.outvars:
            kind = {"add": "sum", "mul": "prod"}.get(step.primitive.name, step.primitive.name)
            return kind if kind in COMBINE else None
    return None


@rewrite("reduce", on="both")
def reduce_by_function(
    *operands: Array, jaxpr: Any, dimensions: Any, consts: Any = (), **_: Any
) -> list[Array]:
    """What JAX uses if it does not recognise the function, or the start is traced."""
    count = len(operands) // 2
    if kind := kind_of(jaxpr):
        return [COMBINE[kind](getattr(lax, f"reduce_{kind}")(operands[0], tuple(dimensions)), operands[1])]

    def combine(*arrays: Array) -> Sequence[Array]:
        function = functools.partial(
            jax.core.eval_jaxpr, getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", None) or consts
        )
        for _ in arrays[0].shape:
            function = jax.vmap(function)
        return function(*arrays)

    return reduced_by(combine, operands[:count], operands[count:], dimensions)


@rewrite("reduce_prod", on="pairs")
def _complex_product(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return _without_node("prod", x, axes)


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
    rewrite(_name, on="both")(functools.partial(_running, _combine))


def _ranked(x: Array, count: Any, axis: int, largest: bool) -> Array:
    """The positions of the `count` largest or smallest, in order. Of two equals the earlier is first."""
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])

    def emit(translator: Translator, x: View) -> View:
        builder, layout = translator.builder, _layout_with(x, [axis])
        data = dense(builder, x, layout)
        types = [(dtype, tuple(in_layout(shape, layout))) for dtype in (data.dtype, np.int64)]
        inputs = [data, builder.sizes.vector([count])]
        _, order = builder.nodes("TopK", inputs, types, axis=layout.index(axis), largest=int(largest))
        return view(builder.cast(order, np.int32), layout, shape)

    return emitted(emit, x, shape=shape, dtype=np.int32)


def _without_nan(key: Array) -> list[Array]:
    """Sort keys without NaN that put NaN last, the most significant first."""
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


@rewrite("approx_top_k")
def _approximate_top_k(
    x: Array, *, out: Any, reduction_dimension: int, is_max_k: bool, **_: Any
) -> list[Array]:
    """Exact, as JAX's is on a CPU."""
    axis = reduction_dimension % x.ndim
    order = _ranked(_without_nan(x)[0], out[0].shape[axis], axis, is_max_k)
    return [take_along(x, order, axis), order]
