"""The internal operators that follow from another's declaration: its `channels_last` and `preparation`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxonnx._convert.graph.lookup import INTERNAL
from jaxonnx._core import Operator


@functools.cache
def channels_last_variant(declared: Operator) -> Operator:
    """`declared` on images whose channels are last. Where any input may be one, `moved` says which."""
    layout = declared.channels_last
    assert layout

    def run(*inputs: Any, moved: tuple[bool, ...] = (), **attributes: Any) -> Any:
        leading = (list(moved),) if layout.any_input else ()
        return layout.run(declared.function, *leading, *inputs, **attributes)

    return replace(_variant(declared, "ChannelsLast", run), folds=False, runs="compiled")


@functools.cache
def prepared_variants(declared: Operator) -> tuple[Operator, Operator]:
    """The operator that prepares the weights of `declared`, and the one that takes them prepared."""
    preparation = declared.preparation
    assert preparation
    preparing = Operator(preparation.make, f"{declared.op_type}Weights", domain=INTERNAL)
    return preparing, _variant(declared, "Prepared", functools.partial(preparation.run, declared.function))


def _variant(declared: Operator, suffix: str, function: Callable[..., Any]) -> Operator:
    function = functools.update_wrapper(function, declared.function)  # for the names of its inputs
    return replace(declared, function=function, domain=INTERNAL, op_type=declared.op_type + suffix)
