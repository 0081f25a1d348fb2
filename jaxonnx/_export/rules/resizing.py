"""`jax.image.resize` as Resize, and a pixel shuffle as DepthToSpace, where those give the same."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxonnx._core import Array, is_float, is_symbolic, surely
from jaxonnx._export.building import Builder
from jaxonnx._export.rules.nodes import emitted, may_be_empty
from jaxonnx._export.translating import Translator
from jaxonnx._export.views import View, dense, view

# JAX's methods, as Resize's attributes. JAX leaves out the weights of pixels beyond the image.
_METHODS: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest"},
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
}


def as_images(function: Callable[[Array], Array], x: Array, axes: Sequence[int]) -> Array:
    """Apply a function of (N, C, *spatial) along these axes. The other axes become N and C."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order, kept = [*others, *axes], [x.shape[axis] for axis in others]
    split = 1 if not may_be_empty(*kept[1:]) else len(kept)  # ONNX Runtime takes an empty N, but no empty C
    leading = math.prod(kept[:split]), math.prod(kept[split:])
    y = function(x.transpose(order).reshape(*leading, *(x.shape[axis] for axis in axes)))
    return y.reshape((*kept, *y.shape[2:])).transpose(np.argsort(order).tolist())


def as_resize(translator: Translator, jaxpr: Any, x: Any, *others: Any) -> View | None:
    """The result of a call named as JAX names its resizing, if Resize can give it."""
    dtype = jaxpr.out_avals[0].dtype
    has_kernel = dtype.name in ("float32", "float16", "bfloat16", "int8", "uint8", "int32", "bool")
    if others or not isinstance(x, View) or not has_kernel or not (call := _recognised(jaxpr)):
        return None
    method, antialias, shape, order = call
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if not 0 < len(axes) <= 3 or may_be_empty(*x.shape, *shape):
        return None
    how = _attributes(method, antialias, [(x.shape[axis], shape[axis]) for axis in axes])
    if not how or (how.get("antialias") and translator.builder.opset < 18):
        return None
    resize = functools.partial(_resized, [shape[axis] for axis in axes], how)
    return translator.call(lambda x: as_images(resize, x.astype(dtype), axes).transpose(order), x)[0]


def _recognised(jaxpr: Any) -> tuple[str, bool, Sequence[Any], list[int]] | None:
    """The call's `method`, `antialias` and new shape, and the order in which it gives the result's axes.

    A jaxpr does not name those, so compare it with each that it could be, also under `vmap`.
    """

    def text(jaxpr: Any) -> str:
        return re.sub(r"precision=(\(.*?\)|\S+)|\s", "", str(jaxpr))

    (x,), out, wanted = jaxpr.in_avals, jaxpr.out_avals[0].shape, text(jaxpr)
    items = [(*out[:axis], *out[axis + 1 :]) for axis in range(len(out)) if x.shape[:1] == (out[axis],)]
    methods = list(_METHODS)[1:] if "dot_general" in wanted else ["nearest"]
    for method, antialias, shape in itertools.product(
        methods, (True, False), [out, *items] if x.ndim == len(out) else []
    ):
        resize: Any = functools.partial(jax.image.resize, shape=shape, method=method, antialias=antialias)
        type_ = jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
        candidate = jax.make_jaxpr(resize if shape is out else jax.vmap(resize))(type_)
        call, *after = candidate.eqns
        if text(call.params["jaxpr"]) == wanted:
            order = after[0].params.get("permutation") if after else None  # `vmap` moves its axis back
            return (
                method,
                antialias,
                candidate.out_avals[0].shape,
                np.argsort(order or range(x.ndim)).tolist(),
            )
    return None


def _attributes(method: str, antialias: bool, lengths: Sequence[tuple[Any, Any]]) -> dict[str, Any] | None:
    """Resize's attributes for each axis's (old, new) length, if it gives the same."""
    how = _METHODS[method]
    if method == "nearest":
        if all(_whole_factor(*pair) for pair in lengths):
            return how | {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return (
            how | {"nearest_mode": "round_prefer_ceil"} if all(_rounds_alike(*p) for p in lengths) else None
        )
    shrinks = not surely(lambda: all(new >= old for old, new in lengths))
    # ONNX Runtime has no cubic volumes, and fails if the height shrinks while a free width happens not to.
    if method == "cubic" and (len(lengths) > 2 or (shrinks and not antialias and is_symbolic(lengths))):
        return None
    return how | {"antialias": 1, "exclude_outside": 1} if antialias and shrinks else how


def _whole_factor(old: Any, new: Any) -> int | None:
    return new // old if new % old == 0 and not is_symbolic(new // old) else None


def _rounds_alike(old: Any, new: Any) -> bool:
    """Whether no new pixel's centre lies so near an edge between old ones that rounding decides its pixel."""
    if is_symbolic(old, new):
        return False
    common = math.gcd(old, new)
    is_exact = new == common and (old // new).bit_count() == 1  # halving, quartering and so on
    return old * new < 2**19 * common and (is_exact or old // common % 2 == 1)


def _resized(sizes: Sequence[Any], how: dict[str, Any], x: Array) -> Array:
    if x.ndim == 3:  # runtimes resize no lines
        return _resized([1, *sizes], how, x[:, :, None])[:, :, 0]
    shape, factors = (*x.shape[:2], *sizes), list(map(_whole_factor, x.shape[2:], sizes))

    def emit(translator: Translator, x: View) -> View:
        builder = translator.builder
        target = (
            [builder.constant([1, 1, *factors], np.float32)]
            if all(factors)
            else [None, builder.sizes.vector(shape)]
        )
        return view(builder.like("Resize", dense(builder, x), None, *target, shape=shape, **how))

    return emitted(emit, x, shape=shape, dtype=x.dtype)


def as_depth_to_space(builder: Builder, x: View, shape: Sequence[Any]) -> View | None:
    """`x` reshaped, if that is the last step of a pixel shuffle.

    In one, a reshape splits the channels into (channels, r, r) or (r, r, channels), a transpose puts each r
    after a spatial axis, and this reshape merges them with those.
    """
    source = x.tensor
    is_split = source.node and source.node.op_type == "Reshape" and len(source.shape) == len(x.shape) == 6
    if not (is_split and len(shape) == 4 and (is_float(x.dtype) or x.dtype == np.uint8)) or None in x.axes:
        return None
    order: list[Any] = list(x.axes)
    for row in range(5):  # the tensor's axis of the first r
        size, (i, j) = source.shape[row], (order.index(row), order.index(row + 1))
        if is_symbolic(size) or not 1 < size == source.shape[row + 1] or 0 in (i, j) or abs(i - j) < 2:
            continue
        height, width = order[i - 1], order[j - 1]
        kept = [axis for axis in order if axis not in (row, row + 1)]
        channel = next((a for a in (row + 2, row - 1) if a in kept and a not in (height, width)), None)
        grown = [source.shape[a] * (size if a in (height, width) else 1) for a in kept]
        if channel is None or grown != list(shape):
            continue
        (batch,) = set(kept) - {channel, height, width}
        axes, in_tensor = [batch, channel, height, width], sorted(kept)
        packed = builder.reshape(
            source, [source.shape[a] * (size**2 if a == channel else 1) for a in in_tensor]
        )
        images, layout = (
            builder.transpose(packed, list(map(in_tensor.index, axes))),
            list(map(kept.index, axes)),
        )
        how = {"blocksize": size, "mode": "DCR" if channel > row else "CRD"}
        return view(
            builder.like("DepthToSpace", images, shape=[shape[a] for a in layout], **how), layout, shape
        )
    return None
