"""A JAX primitive that carries its own ONNX form, and keeps it through vmap, scan and remat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonnx._core import RECORDER, Array


@dataclass(frozen=True, eq=False)
class Call:
    """A call that knows its ONNX form.

    Attributes:
        emit: Gets the translator and a view of each operand, and gives the results' views.
        types: The shape and type of each result.
        function: The same in JAX, which gives a list.
        batched: Gets the operands with any mapped axis first, and which of them have one. Gives results
            with that axis first. Without it, or if it gives None, the call runs in a loop.
    """

    emit: Callable[..., Sequence[Any]]
    types: Sequence[Any]
    function: Callable[..., list[Array]] | None = None
    batched: Callable[[Sequence[Array], Sequence[bool]], Sequence[Array] | None] | None = None

    def __call__(self, *operands: Any) -> list[Array]:
        return list(recorded.bind(*operands, call=self))

    def run(self, *operands: Any) -> list[Array]:
        """The JAX form, in which nothing records itself."""
        assert self.function
        with RECORDER(None):
            return self.function(*operands)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], *, call: Call) -> tuple[Any, list[int]]:
    mapped = [dim is not None for dim in dims]
    moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    if call.batched and (results := call.batched(moved, mapped)) is not None:
        return results, [0] * len(call.types)

    def on_item(items: list[Array | None]) -> list[Array]:
        return call(*(x if item is None else item for x, item in zip(moved, items)))

    return lax.map(on_item, [x if own else None for x, own in zip(moved, mapped)]), [0] * len(call.types)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*some: Array) -> list[Array]:
        return call.run(*(dict(enumerate(operands)) | dict(zip(moving, some))).values())

    _, results = jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])
    return call(*operands), results


def _run(*operands: Array, call: Call) -> list[Array]:
    return call.run(*operands)


recorded = Primitive("jaxonnx_recorded")
recorded.multiple_results = True
recorded.def_impl(_run)
recorded.def_abstract_eval(lambda *_, call: [ShapedArray(t.shape, t.dtype) for t in call.types])
mlir.register_lowering(recorded, mlir.lower_fun(_run))
batching.primitive_batchers[recorded] = _batch
ad.primitive_jvps[recorded] = _jvp
