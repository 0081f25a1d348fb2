"""Activations that another operator names in an attribute."""

import functools
from collections.abc import Callable, Iterator

from jaxonnx._core.checks import one_of
from jaxonnx._core.registry import plain
from jaxonnx._core.values import Array
from jaxonnx.ops import _activations as known
from jaxonnx.ops._elementary import tanh

Activation = Callable[[Array], Array]


def _affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


def _scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * plain(tanh)(beta * x)


_FUNCTIONS = (
    known.relu,
    known.sigmoid,
    tanh,
    known.softsign,
    known.softplus,
    known.leaky_relu,
    known.thresholded_relu,
    known.elu,
    known.selu,
    known.hard_sigmoid,
    known.hard_swish,
    _affine,
    _scaled_tanh,
)
ACTIVATIONS: dict[str, Callable[..., Array]] = {f.__name__.replace("_", ""): plain(f) for f in _FUNCTIONS}


def named_activation(name: str, **supplies: Iterator[float]) -> Activation:
    """The activation `name`, in any case. Each parameter takes the next value of its supply, if any."""
    one_of(name.lower(), "the activation", ACTIVATIONS)
    function = ACTIVATIONS[name.lower()]
    defaults = function.__kwdefaults__ or {}
    return functools.partial(
        function, **{p: next(supplies.get(p, iter(())), value) for p, value in defaults.items()}
    )
