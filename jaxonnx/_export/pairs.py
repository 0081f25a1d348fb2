"""Complex numbers and random keys, which ONNX Runtime has no types for.

While translating, such an array is two real ones. In the file it is one tensor with a last axis of two:
(real, imaginary), or the key's two uint32 words.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxonnx._export.building import Builder
from jaxonnx._export.graph import Shape, Tensor, part_type
from jaxonnx._export.views import View, constant_view, dense, view


@dataclass(frozen=True, eq=False)
class Pair:
    parts: tuple[View, View]
    dtype: Any

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def known(self) -> Any:
        """A constant's value."""
        parts = np.stack([part.known() for part in self.parts], -1)
        if parts.dtype == np.uint32:
            return jax.random.wrap_key_data(jnp.asarray(parts), impl="threefry2x32")
        return np.ascontiguousarray(parts).view(self.dtype)[..., 0]


Value: TypeAlias = View | Pair


def tensors_of(*values: Value) -> list[Tensor]:
    return [part.tensor for x in values for part in (x.parts if isinstance(x, Pair) else [x])]


def constant_value(builder: Builder, value: Any, dtype: Any) -> Value:
    if part_type(dtype) is None:
        return constant_view(builder, np.asarray(value, dtype))
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        first, second = np.moveaxis(np.asarray(jax.random.key_data(value)), -1, 0)
    else:
        first, second = np.asarray(value, dtype).real, np.asarray(value, dtype).imag
    return Pair(
        (constant_view(builder, np.asarray(first)), constant_view(builder, np.asarray(second))), dtype
    )


def to_tensor(builder: Builder, x: Value) -> Tensor:
    if isinstance(x, View):
        return dense(builder, x)
    layout = [*range(len(x.shape)), None]
    return builder.concatenate([dense(builder, part, layout) for part in x.parts], len(x.shape))


def from_tensor(builder: Builder, tensor: Tensor, dtype: Any) -> Value:
    """The array of type `dtype` that a tensor holds."""
    if part_type(dtype) is None:
        return view(tensor)
    shape = tensor.shape[:-1]
    inputs, types = [tensor, builder.sizes.vector([1, 1])], [(tensor.dtype, (*shape, 1))] * 2
    first, second = (
        view(part, None, shape) for part in builder.nodes("Split", inputs, types, axis=len(shape))
    )
    return Pair((first, second), dtype)
