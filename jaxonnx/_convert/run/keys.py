"""The random key that each node draws from."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonnx._convert.graph import Node, in_file
from jaxonnx._convert.run.scope import Context


class FreshSeed(NamedTuple):
    """What a plain call passes in place of a key. A node with a `seed` of its own does not use it."""

    words: Any


def fresh_seed() -> FreshSeed:
    return FreshSeed(np.frombuffer(secrets.token_bytes(8), np.uint32))


def may_draw(node: Node, constants: Mapping[str, Any]) -> bool:
    """Whether a node needs a key from the caller."""
    if node.builtin_type == "Dropout":
        modes = node.inputs_for(["training_mode"])
        if not modes or (modes[0] in constants and not constants[modes[0]].any()):
            return False
    return "key" in node.operator.keywords and "seed" not in node.attributes


def key_for(node: Node, context: Context) -> jax.Array | None:
    """The node's own key for this iteration of any loops. With None, an operator that must draw raises."""
    key = context.key
    if "seed" in node.attributes and (key is None or isinstance(key, FreshSeed)):
        key = jax.random.key(0)  # the operator folds its seed in
    elif isinstance(key, FreshSeed):
        key = jax.random.wrap_key_data(key.words, impl="threefry2x32")
    for number in () if key is None else (context.streams.get(in_file(node.outputs[0]), 0), *context.step):
        key = jax.random.fold_in(key, number)
    return key
