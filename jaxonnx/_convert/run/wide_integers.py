"""64-bit integers in JAX's 32-bit mode.

Inside a model they keep all their bits: each node that computes with them runs with 64-bit types turned
on. They narrow only where they index floats, and where they leave the model.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import defs

from jaxonnx._convert.graph import as_in_file
from jaxonnx._convert.run.scope import Scope
from jaxonnx._core import (
    Array,
    as_data,
    canonical,
    compact,
    holds_sizes,
    is_symbolic,
    is_text,
    is_wide_type,
    narrowed,
    on_host,
    type_of,
)

_LARGEST = 2**63 - 1
# Their results are no larger than the largest of their operands, or of their first operand.
_PICK_OF_ANY = {"Concat", "Max", "Min", "Where", "Clip", "Pad", "ScatterND", "ScatterElements"}
_PICK_OF_FIRST = {"Gather", "GatherND", "GatherElements", "ReduceMax", "ReduceMin", "TopK"}
_PICK_OF_FIRST |= {"Abs", "Neg", "Div"}
_INDICES = {"ArgMax", "ArgMin", "TopK", "MaxPool", "NonZero", "Multinomial"}
_MOST_STEPS_BACK = 8


def is_wide(value: Any) -> bool:
    return is_wide_type(getattr(value, "dtype", None))


@functools.lru_cache(maxsize=1024)
def int64_outputs(domain: str, op_type: str) -> tuple[int, ...]:
    """The outputs that are indices or labels, and so int64 whatever the inputs are."""
    if not defs.has(op_type, domain):
        return ()
    schema = defs.get_schema(op_type, domain=domain)
    return tuple(
        position
        for position, output in enumerate(schema.outputs)
        if output.types - {"tensor(string)"} == {"tensor(int64)"} or op_type == "LabelEncoder"
    )


def to_data(value: Any, what: str = "a value") -> Array:
    """Bring a known value into JAX. A 64-bit integer keeps its width."""
    if not is_wide(value):
        return as_wide(as_data(value), type_of(value)) if holds_sizes(value) else as_data(value, what)
    with jax.enable_x64(True):
        return as_data(value, what)


def as_wide(value: Any, dtype: Any = np.int64) -> Any:
    """Give back its declared type to a 64-bit integer that JAX holds in 32 bits."""
    if not (isinstance(value, jax.Array) and is_wide_type(dtype) and value.dtype == canonical(dtype)):
        return value
    with jax.enable_x64(True):
        return value.astype(dtype)


def as_index(value: Any) -> Any:
    """Narrow an index or count. One that does not fit saturates, so it stays out of range."""
    if not is_wide(value):
        return value
    limits = np.iinfo(canonical(value.dtype))
    if on_host(value):
        return np.broadcast_to(
            np.clip(compact(value), limits.min, limits.max).astype(limits.dtype), value.shape
        )
    with jax.enable_x64(True):
        return jnp.clip(value, limits.min, limits.max).astype(limits.dtype)


def as_output(name: str, scope: Scope) -> Any:
    """A value as it leaves the model. A check waits for the device, so what surely fits gets none."""

    def narrow(leaf: Any) -> Any:
        if not (isinstance(leaf, jax.Array) or (on_host(leaf) and not is_text(leaf))):
            return leaf
        if isinstance(leaf, jax.Array) and leaf.dtype == np.float64:
            return leaf.astype(canonical(np.float64))
        if (
            isinstance(leaf, jax.Array)
            and is_wide(leaf)
            and _magnitude(name, scope, _MOST_STEPS_BACK) < 2**31
        ):
            return as_index(leaf)
        return as_result(leaf, f"output {as_in_file(name)}", scope.context.defer_error)

    return jax.tree.map(narrow, scope[name])


def _magnitude(name: str, scope: Scope, steps: int) -> float:
    """A bound on the absolute values of an integer tensor, from the nodes that computed it."""
    value, node = scope.find(name), scope.context.producers.get(name)
    if not hasattr(value, "dtype") or value.dtype.kind not in "biu" or not steps:
        return math.inf
    if on_host(value):
        return float(abs(compact(value).astype(np.float64)).max(initial=0))
    if value.dtype == bool:
        return 1
    if value.itemsize < 8 or node is None:  # inputs and weights arrive in 32 bits
        return np.iinfo(f"{value.dtype.kind}{min(value.itemsize, 4)}").max
    op_type = node.builtin_type
    if op_type in _INDICES and node.outputs.index(name) in int64_outputs("", op_type):
        size = getattr(scope.find(node.inputs[0]), "size", math.inf)
        return 2**31 - 1 if is_symbolic(size) else size
    is_of_first = op_type in _PICK_OF_FIRST or (node.operator.rearranges and op_type not in _PICK_OF_ANY)
    if (
        not (is_of_first or op_type in (*_PICK_OF_ANY, "Add", "Sub", "Mul", "Mod"))
        or "reduction" in node.attributes
    ):
        return math.inf
    bounds = [_magnitude(x, scope, steps - 1) for x in (node.inputs[:1] if is_of_first else node.inputs) if x]
    if op_type in ("Abs", "Neg", "Div"):
        return bounds[0] + 1  # the lowest integer has no opposite
    if op_type in ("Add", "Sub", "Mul"):
        return math.prod(b + 1 for b in bounds) if op_type == "Mul" else sum(bounds) + 1
    return bounds[-1] if op_type == "Mod" else max(bounds)


def as_result(value: Any, what: str, defer_error: Callable[[str, Any], None]) -> Array:
    """Narrow a value that leaves the model. Exporters write INT64's extremes for "no limit"; they saturate.

    Any other that does not fit is a deferred error, and becomes the lowest value.
    """
    if not is_wide(value):
        return as_data(value, what)
    if on_host(value):
        short = value.astype(canonical(value.dtype))
        if (short == value).all():  # the usual case, and far quicker
            return as_data(short)
        return as_data(narrowed(np.where(_means_no_limit(value), as_index(value), value), what))
    narrow = as_index(value)
    with jax.enable_x64(True):
        is_lost = (narrow.astype(value.dtype) != value) & ~_means_no_limit(value)
        result = jnp.where(is_lost, jnp.iinfo(narrow.dtype).min, narrow)
    defer_error(
        f"{what} holds a value that does not fit the {narrow.dtype} of JAX's 32-bit mode. "
        "Load and run under `with jax.enable_x64():`",
        is_lost.any(),
    )
    return result


def _means_no_limit(value: Any) -> Any:
    return (value.dtype == np.int64) & ((value >= _LARGEST - 1) | (value.astype(np.int64) <= -_LARGEST))
