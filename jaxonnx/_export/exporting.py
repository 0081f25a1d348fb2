"""`jaxonnx.export`: trace the function, translate its jaxpr, fuse, and write the file's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxonnx._export.rules  # noqa: F401
from jaxonnx._core import UnsupportedError, describe, printable, require
from jaxonnx._export.building import Builder
from jaxonnx._export.dtypes import widen
from jaxonnx._export.fusions import fuse
from jaxonnx._export.graph import Tensor, running_order, stored_type, words
from jaxonnx._export.opsets import OPSETS
from jaxonnx._export.pairs import from_tensor, to_tensor
from jaxonnx._export.signature import input_names_for, input_types, narrowed, output_names_for
from jaxonnx._export.source import users_line
from jaxonnx._export.tracing import trace
from jaxonnx._export.translating import Translator
from jaxonnx._export.weights import Weights, with_separate_arrays
from jaxonnx._export.writing import give_outputs_their_own_nodes, write
from jaxonnx.model import Model, load

_DEFAULT_OPSET = 22
# ONNX Runtime has kernels for these only up to opset 21.
_UP_TO_21 = words("""
    Bernoulli GlobalLpPool MaxRoiPool Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike RoiAlign
""")


def export(
    function: Callable[..., Any],
    *inputs: Any,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
) -> Model:
    """Turn a JAX function, or a module of Flax NNX, Equinox or Keras, into a model that saves as ONNX.

    A call of `jaxonnx.ops` becomes that node, and an imported model is inlined with its present weights.
    The float arrays that `function` holds become `params`, named by their paths. One `UnsupportedError`
    lists all that has no ONNX form, by source line.

    Args:
        function: Takes the inputs by position, and gives an array or a pytree of them. A module must be
            in inference mode.
        inputs: For each argument an array, a `jax.ShapeDtypeStruct`, the shape of a float32 array, or a
            pytree of those. A name in a shape, as in `("batch", 3)`, is an axis that stays free.
        input_names, output_names: One for each array, in the order of `jax.tree.leaves`. By default they
            follow the function's parameters and the keys of dicts.
        opset: The file's version of ai.onnx, from 17 on. By default 22, or 21 if ONNX Runtime needs that.
    """
    require(callable(function), describe(function), "a function or a module to export")
    is_valid = opset is None or (isinstance(opset, int | np.integer) and opset in OPSETS)
    require(is_valid, f"opset={opset!r}", f"{OPSETS[0]} to {OPSETS[-1]}")
    types = input_types(inputs)
    names = input_names_for(function, types, input_names)
    function = with_separate_arrays(function)
    with Weights(function) as weights:
        types, jaxpr, results = trace(function, types, weights)
    require(bool(jaxpr.out_avals), "a function that gives no array", "at least one output")
    result_names = output_names_for(function, results, output_names, names)

    named_types = dict(zip(names, jax.tree.leaves(types)))
    builder = _translated(jaxpr, named_types, weights, int(opset or _DEFAULT_OPSET))
    if not opset and any(node.op_type in _UP_TO_21 for node in running_order(builder.scopes[0].outputs)):
        builder = _translated(jaxpr, named_types, weights, 21)
    outputs = builder.scopes[0].outputs
    used = weights.named([x for node in running_order(outputs) for x in node.reads])
    return load(write(builder, result_names, used))


def _translated(jaxpr: Any, types: dict[str, Any], weights: Weights, opset: int) -> Builder:
    """The file's graph, as the first scope of a builder."""
    inputs = [Tensor(*stored_type(type_), name) for name, type_ in types.items()]
    builder = Builder(opset, inputs)
    operands = [
        from_tensor(builder, builder.cast(x, narrowed(x.dtype)), t.dtype)
        for x, t in zip(inputs, types.values())
    ]
    results = [to_tensor(builder, y) for y in Translator(builder, weights).jaxpr(jaxpr, operands)]
    fuse(builder, results)
    main = builder.scopes[0]
    main.outputs = builder.sizes.checked(results)
    give_outputs_their_own_nodes(main)
    widen(builder, main.outputs)
    _require_complete(main.outputs)
    return builder


def _require_complete(outputs: Sequence[Tensor]) -> None:
    entries = []
    for node in running_order(outputs):
        if node.refusal:
            line = users_line(node.origin)
            entries.append(f"\n- {node.refusal}" + (f"\n    {printable(line)}" if line else ""))
    if entries:
        raise UnsupportedError("cannot export the function:" + "".join(dict.fromkeys(entries)))
