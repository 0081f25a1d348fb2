"""Element types: ONNX's codes, and the precision that arithmetic runs in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxonnx._core.errors import InvalidError
from jaxonnx._core.values import Array, on_host

# In the order of TensorProto.DataType, which starts at 1.
_TYPES = (
    *(np.float32, np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64, object, np.bool_),
    *(np.float16, np.float64, np.uint32, np.uint64, np.complex64, np.complex128, ml_dtypes.bfloat16),
    *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
    *(ml_dtypes.uint4, ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu),
    *(ml_dtypes.uint2, ml_dtypes.int2, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn),
)


def element_type(code: Any) -> np.dtype:
    """The NumPy type for an ONNX type code, or for anything that `np.dtype` takes."""
    if not isinstance(code, int | np.integer):
        return np.dtype(code)
    if not 1 <= code <= len(_TYPES):
        raise InvalidError(f"found the element type code {code}, expected 1 to {len(_TYPES)}")
    return np.dtype(_TYPES[code - 1])


def canonical(dtype: Any) -> np.dtype:
    """`dtype` as JAX's current mode holds it: 64-bit types narrow unless x64 is on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def index_type() -> np.dtype:
    """The type of an output that ONNX declares as int64."""
    return canonical(np.int64)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def working_type(*dtypes: Any) -> np.dtype:
    """The type to interpolate and accumulate in: float32, unless an operand is float64."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def widened(x: Any) -> Array:
    """Raise a float narrower than float32 to float32; leave the rest."""
    return x.astype(working_type(x.dtype)) if is_float(x.dtype) else x


def is_half(value: object) -> bool:
    """Whether `value` is a JAX array of float16 or bfloat16."""
    return isinstance(value, jax.Array) and value.dtype in (jnp.float16, jnp.bfloat16)


def in_float32(function: Callable[..., Any], *operands: Any) -> Array:
    """`function(*operands)`, with half-precision operands widened on the way in.

    Broadcasting, gathering and `vmap` all sum cotangents, and in bfloat16 a sum of ones stalls at 256.
    """
    if not any(map(is_half, operands)):
        return function(*operands)
    dtype = jnp.result_type(*operands)
    return function(*(x.astype(working_type(dtype)) for x in operands)).astype(dtype)


def converted(x: Any, dtype: Any) -> Array:
    """`x.astype(dtype)`, keeping 64 bits on the host and JAX's current width elsewhere."""
    return x.astype(dtype if on_host(x) else canonical(dtype))


def bit_width(dtype: Any) -> int:
    if is_float(dtype):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if is_integer(dtype) else 8 * np.dtype(dtype).itemsize
