"""`jaxonnx.export`: trace the function, translate its jaxpr, fuse, and write the file's graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxonnx._export.rules  # noqa: F401
from jaxonnx._core import (
    UnsupportedError,
    canonical,
    describe,
    printable,
    require,
)
from jaxonnx._export.building import Builder
from jaxonnx._export.fusions import fuse
from jaxonnx._export.graph import Node, Tensor, running_order
from jaxonnx._export.opsets import OPSETS
from jaxonnx._export.signature import input_names_for, input_types, output_names_for
from jaxonnx._export.tracing import trace
from jaxonnx._export.translating import RANDOM, Translator
from jaxonnx._export.views import dense, view
from jaxonnx._export.weights import TRAINING_REMEDY, Weights
from jaxonnx._export.writing import write
from jaxonnx.model import Model, load


def export(
    function: Callable[..., Any],
    *inputs: Any,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int = 22,
) -> Model:
    """Turn a JAX function, a Flax NNX module or an Equinox module into a model that saves as standard ONNX.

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
        opset: The file's version of ai.onnx, from 17 on.
    """
    require(callable(function), describe(function), "a function or a module to export")
    is_valid = isinstance(opset, int | np.integer) and opset in OPSETS
    require(is_valid, f"opset={opset!r}", f"{OPSETS[0]} to {OPSETS[-1]}")
    types = input_types(inputs)
    names = input_names_for(function, types, input_names)
    weights = Weights(function)
    jaxpr, results = trace(function, types, weights)
    require(bool(jaxpr.out_avals), "a function that gives no array", "at least one output")
    result_names = output_names_for(function, results, output_names, names)

    tensors = [Tensor(t.dtype, t.shape, name) for t, name in zip(jax.tree.leaves(types), names)]
    builder = Builder(int(opset), tensors)
    views = Translator(builder, weights).jaxpr(
        jaxpr, [view(builder.cast(x, canonical(x.dtype))) for x in tensors]
    )
    outputs = builder.scopes[0].outputs = [dense(builder, y) for y in views]
    _require_complete(running_order(outputs))
    fuse(builder, outputs)
    used = weights.named([*outputs, *(x for node in running_order(outputs) for x in node.reads)])
    return load(write(builder, result_names, used))


def _require_complete(nodes: Sequence[Node]) -> None:
    reasons: dict[str, dict[str, None]] = defaultdict(dict)
    for line, reason in filter(None, (node.refusal for node in nodes)):
        reasons[line][reason] = None
    if not reasons:
        return
    entries = []
    for line, found in reasons.items():
        # What turns random bits into numbers has no ONNX form either, but is not the cause.
        for reason in (
            [f"{RANDOM}. If a module is in training mode: {TRAINING_REMEDY}"] if RANDOM in found else found
        ):
            entries.append(f"\n- {reason}" + f"\n    {printable(line)}" * bool(line))
    raise UnsupportedError("cannot export the function:" + "".join(entries))
