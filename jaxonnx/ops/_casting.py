"""Changing the element type."""

import typing
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._core import (
    Array,
    ElementType,
    Tensor,
    UnsupportedError,
    bit_width,
    canonical,
    converted,
    element_type,
    flag,
    is_float,
    is_integer,
    is_text,
    known,
    namespace,
    on_host,
    one_of,
    opaque,
    operator,
    plain,
    require,
    rounded_to,
)
from jaxonnx._kernels import to_narrow_float

RoundMode = Literal["up", "down", "nearest"]


@operator("Cast", since=6, folds=True, rearranges=True)
def cast(x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    """Convert `x` to the type `to`, which is an ONNX type code or a NumPy type.

    Floats round to the nearest float, and towards zero to an integer. Integers wrap. With `saturate`, an
    8-bit float type gives its extremes for what it cannot hold, instead of NaN or infinity. `round_mode`
    ("up", "down" or "nearest") is for float8_e8m0fnu. XLA cannot compute with 6-bit floats, so they come
    back in float8_e4m3fn, which holds each of them exactly. The result has the shape of `x`.

    >>> cast(np.array([-1.7, 2.5], np.float32), to=np.int8).tolist()
    [-1, 2]
    """
    dtype, saturates = element_type(to), flag(saturate, "saturate")
    one_of(round_mode, "round_mode", get_args(RoundMode))
    if dtype.kind in "OSU":
        return typing.cast(Array, _to_text(known(x, "a tensor that is cast to strings")))
    if is_text(x):
        x = _from_text(x, dtype)
    if x.dtype == dtype:
        return converted(x, dtype)
    if bit_width(x.dtype) < 8 or (is_float(x.dtype) and x.dtype.itemsize == 1):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if is_float(dtype) and dtype.itemsize == 1:
        return typing.cast(Array, to_narrow_float(x, dtype, saturates, round_mode))
    if is_integer(dtype) and bit_width(dtype) < 32:
        return _narrow_integer(x, dtype)
    if x.dtype == np.bool_:  # XLA turns a product with a cast mask into a selection, where 0 times NaN is 0
        return opaque(converted(x, dtype))
    return rounded_to(x, dtype) if is_float(dtype) else converted(x, dtype)


@operator("CastLike", since=15, metadata=("target_type",), folds=True, rearranges=True)
def cast_like(x: Tensor, target_type: Tensor, *, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    """`cast` to the element type of `target_type`.

    The result has the shape of `x`; the shape and values of `target_type` are not read.

    >>> cast_like(np.array([1, 2]), np.zeros((), np.float32)).tolist()
    [1.0, 2.0]
    """
    return plain(cast)(x, to=target_type.dtype, saturate=saturate, round_mode=round_mode)


@operator("BitCast", since=26, folds=True, differentiable=False)
def bit_cast(x: Tensor, *, to: ElementType) -> Array:
    """Read the bits of `x` as the type `to`, which must have the same width.

    The result has the shape of `x`. 64-bit types need `jax.enable_x64()`.

    >>> bit_cast(np.array([-1], np.int8), to=np.uint8).tolist()
    [255]
    """
    dtype = element_type(to)
    require(not is_text(x) and dtype.kind not in "OSU", "strings", "numbers")
    if not on_host(x) and (canonical(dtype) != dtype or bit_width(dtype) == 6):
        advice = ". Load and run under `with jax.enable_x64():`" * (dtype.itemsize > 1)
        raise UnsupportedError(f"JAX cannot hold the bits of {dtype} here{advice}")
    width = bit_width(x.dtype)
    require(bit_width(dtype) == width, f"to={dtype}", f"a type of {width} bits, like {x.dtype}")
    if dtype == np.bool_:
        return x.view(np.uint8) != 0
    is_viewable = on_host(x) or width >= 8
    return typing.cast(Array, x.view(dtype) if is_viewable else jax.lax.bitcast_convert_type(x, dtype))


def _narrow_integer(x: Tensor, dtype: np.dtype) -> Array:
    """ONNX leaves floats out of range undefined. XLA would saturate them; this follows NumPy."""
    whole = x.astype(np.int32)
    if is_float(x.dtype) and bit_width(dtype) < 8:
        info = jnp.iinfo(dtype)
        whole = namespace(x).where((whole < int(info.min)) | (whole > int(info.max)), 0, whole)
    return typing.cast(Array, whole.astype(dtype))


def _to_text(x: np.ndarray) -> np.ndarray:
    if is_text(x):
        return x
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = (f"{float(v):.8g}" if is_float(x.dtype) else str(int(v)) for v in x.flat)
    return np.array([special.get(text, text) for text in texts], object).reshape(x.shape)


def _from_text(x: Any, dtype: np.dtype) -> np.ndarray:
    if not is_integer(dtype):
        return np.array([float(text) for text in x.flat], np.float64).reshape(x.shape)
    # Whole numbers must not pass through a float, which would round those past 2**53.
    whole = [int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in x.flat]
    return np.array(whole, np.uint64 if dtype == np.uint64 else np.int64).reshape(x.shape)
