"""Activations that another operator names in an attribute, in any case."""

import functools
from collections.abc import Callable, Iterator

from jaxonnx._core.checks import one_of
from jaxonnx._core.registry import REGISTRY
from jaxonnx._core.values import Array

_NAMES = ("Relu", "Sigmoid", "Tanh", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu")
ACTIVATIONS = {name.lower(): name for name in (*_NAMES, "HardSigmoid", "HardSwish", "Affine", "ScaledTanh")}

Activation = Callable[[Array], Array]


def named_activation(name: str, **supplies: Iterator[float]) -> Activation:
    """Each of the activation's parameters takes the next value of its supply, if any."""
    one_of(name.lower(), "the activation", ACTIVATIONS)
    function = REGISTRY["", ACTIVATIONS[name.lower()]][0].function
    defaults = function.__kwdefaults__ or {}
    return functools.partial(
        function, **{p: next(supplies.get(p, iter(())), value) for p, value in defaults.items()}
    )
