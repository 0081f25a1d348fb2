"""The border between values known on the host (NumPy) and data (JAX)."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxonnx._core.errors import InvalidError, NotKnownError, UnsupportedError
from jaxonnx._core.symbolic import holds_sizes, is_symbolic, type_of

Array: TypeAlias = jax.Array
Tensor: TypeAlias = jax.Array | np.ndarray  # data, or a value that is known on the host
ArrayLike: TypeAlias = jax.Array | np.ndarray | np.generic | float  # an input that is often one number
Ints: TypeAlias = Sequence[int] | np.ndarray | jax.Array
Floats: TypeAlias = Sequence[float] | np.ndarray | jax.Array
Strings: TypeAlias = str | Sequence[str] | np.ndarray
ElementType: TypeAlias = int | str | type | np.dtype  # an ONNX type code, or what `np.dtype` takes
# Each before those that are part of it.
TYPE_ALIASES = {"ArrayLike": ArrayLike, "Ints": Ints, "Floats": Floats, "Strings": Strings}
TYPE_ALIASES |= {"Tensor": Tensor, "ElementType": ElementType}


def on_host(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def is_text(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSU" and not holds_sizes(value)


def namespace(*values: object) -> Any:
    """NumPy if every value is on the host, else jax.numpy: one definition then both folds and compiles."""
    return np if all(value is None or on_host(value) for value in values) else jnp


def is_readable(tree: Any) -> bool:
    """Whether `known` can read these values. It can under `jax.grad`, but not under `jit` or `vmap`."""
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return all(tracer.to_concrete_value() is not None for tracer in tracers)


def known(value: Any, what: str) -> np.ndarray:
    """Read `value` on the host, or raise an error that names it as `what`."""

    def read(leaf: object) -> object:
        concrete = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
        if concrete is None:
            raise NotKnownError(
                f"the value of {what} is needed to go on, but it is being traced. Call this outside "
                "jit, vmap and scan, or keep what decides it static: a list or NumPy array that the "
                "traced function closes over"
            )
        return concrete

    return np.asarray(jax.tree.map(read, value))


def as_data(value: Any, what: str = "an input") -> Array:
    """Bring a value into JAX. Every int64 enters here, because JAX's 32-bit mode would wrap it silently."""
    if isinstance(value, jax.Array):
        return value
    if not on_host(value) and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if is_symbolic(array):
        dtype = jax.dtypes.canonicalize_dtype(type_of(array))
        return jnp.stack([jnp.asarray(size, dtype) for size in array.flat]).reshape(array.shape)
    if is_text(array):
        raise InvalidError(f"{what} holds strings or objects, expected numbers")
    if array.size > 1 and 0 in array.strides:
        # A broadcast on the host stays one in XLA, instead of becoming a large constant.
        return jnp.broadcast_to(jax.device_put(narrowed(compact(array), what)), array.shape)
    return jax.device_put(narrowed(array, what))


def compact(array: np.ndarray) -> np.ndarray:
    """What a broadcast array repeats."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def narrowed(array: np.ndarray, what: str) -> np.ndarray:
    """Give a host array the type that JAX's current mode would, refusing integers that do not fit."""
    if array.dtype in (ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn):
        raise UnsupportedError(f"{what} is of type {array.dtype}, which XLA cannot hold. Store it as float8")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if dtype.kind in "iu" and (lost := array[result != array]).size:
        raise InvalidError(
            f"{what} holds {lost[0]}, which does not fit the {dtype} of JAX's 32-bit mode. "
            "Load and run under `with jax.enable_x64():`"
        )
    return result


@jax.tree_util.register_static
class Known:
    """A host array that passes through `jit` as a static argument, compared by content."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.array(array)  # jit keeps it as a cache key, so the caller must not be able to edit it
        content = tuple(array.flat) if array.dtype == object else array.tobytes()
        self._key = (array.dtype, array.shape, content)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key


def unwrap_known(tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: leaf.array if isinstance(leaf, Known) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, Known),
    )


def describe(value: object) -> str:
    """Type and shape for a message, such as `float32[2,3]`."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{'string' if is_text(value) else type_of(value)}[{','.join(map(str, value.shape))}]"
    return "None" if value is None else type(value).__name__


class HostMap(dict[Any, Any]):
    """A map value. JAX takes a subclass of dict as one leaf, so it stays whole and on the host."""
