"""The gradients of named tensors, from one backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxonnx._convert.passes import Mode, offset_of
from jaxonnx._convert.program import Program
from jaxonnx._convert.run import checked_input, plan_for, require_values
from jaxonnx._core import InvalidError, NotKnownError, as_data, describe, is_float, require

Tensors = Mapping[str, Any]


def loss_value(loss: Callable[[Any], Any], outputs: Sequence[Any]) -> jax.Array:
    """`loss` of the outputs, which it gets as a call of the model gives them."""
    require(callable(loss), f"loss={describe(loss)}", "a function from the outputs to one number")
    value = loss(outputs[0] if len(outputs) == 1 else tuple(outputs))
    is_number = getattr(value, "shape", None) == () and is_float(value.dtype)
    require(is_number, f"a loss that gives {describe(value)}", "one float")
    return value


def gradients_of(
    program: Program,
    params: Tensors,
    buffers: Tensors,
    feeds: Tensors,
    loss: Callable[[Any], Any],
    wrt: Sequence[str],
    key: Any,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    graph, tensors = program.contents.graph, _tensors_called(program, wrt)

    def run(params: Tensors, feeds: Tensors, outputs: tuple[str, ...]) -> list[Any]:
        return plan_for(program, params, buffers, feeds, outputs, Mode()).run(params, buffers, feeds, key)

    inner = tuple(name for name in dict.fromkeys(tensors.values()) if name in graph.producers)
    try:
        like = jax.eval_shape(lambda: run(params, feeds, inner)) if inner else []
    except NotKnownError:  # their shapes depend on values
        like = run(params, feeds, inner)
    given = {**program.contents.constants, **params, **buffers, **dict(zip(inner, like))}
    types = program.contents.input_types
    given |= {name: checked_input(name, x, types[name], None) for name, x in feeds.items() if name in wrt}

    points: dict[str, jax.Array] = {}  # by the names that they are fed under
    for name in tensors.values():
        x: Any = given.get(name)
        if not (hasattr(x, "dtype") and is_float(x.dtype)):
            raise InvalidError(f"wrt: {name!r} is {describe(x)}, and only a float tensor has a gradient")
        if name in inner:
            points[offset_of(name)] = jnp.full(x.shape, -0.0, x.dtype)  # adding it changes no bit
        else:
            points[name] = as_data(x)

    def objective(points: Tensors) -> jax.Array:
        own = {name: points.get(name, x) for name, x in params.items()}
        fed = {name: x for name, x in points.items() if name not in params}
        return loss_value(loss, run(own, {**feeds, **fed}, graph.outputs))

    value, found = jax.value_and_grad(objective)(points)
    return value, {
        asked: found[offset_of(name) if name in inner else name] for asked, name in tensors.items()
    }


def _tensors_called(program: Program, names: Sequence[str]) -> dict[str, str]:
    """The tensor behind each name: itself, a weight by its name in the file, or a node's first result."""
    graph = program.contents.graph
    own = {*graph.inputs, *graph.captures, *(name for node in graph.nodes for name in node.outputs)}
    others = {node.name: node.outputs[0] for node in graph.nodes if node.name} | dict(program.renamed)
    others |= {alias: name for name, aliases in program.contents.aliases.items() for alias in aliases}
    tensors = {name: name if name in own else others.get(name, name) for name in names}
    for name in tensors.values():
        if name in graph.producers and name not in own:
            raise InvalidError(f"wrt: {name!r} is inside control flow, expected a tensor of the main graph")
    require_values(program, tuple(tensors.values()))
    return tensors
