"""From a declared function to the checked, jit-compiled one that users call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxonnx._core.errors import OPERAND_ERRORS, InvalidError, did_you_mean, listing, located
from jaxonnx._core.exact import opaque_literal
from jaxonnx._core.recording import RECORDER
from jaxonnx._core.registry import REGISTRY, Function, Operator, register
from jaxonnx._core.sharding import with_automatic_axes
from jaxonnx._core.values import TYPE_ALIASES, Known, as_data, describe, is_text, known, on_host, unwrap_known

# PyTorch's names for ONNX's arguments.
_PYTORCH_NAMES = {
    **{"kernel_size": "kernel_shape", "stride": "strides", "padding": "pads", "dilation": "dilations"},
    **{"groups": "group", "dim": "axis axes", "dims": "axes perm", "keepdim": "keepdims", "eps": "epsilon"},
    **{"size": "sizes shape", "scale_factor": "scales", "weight": "w scale", "bias": "b", "input": "x data"},
    **{"negative_slope": "alpha", "p": "ratio", "training": "training_mode", "value": "constant_value"},
}


def operator(op_type: str, **facts: Any) -> Callable[[Function], Function]:
    """`register` a function, and make it public."""

    def decorate(function: Function) -> Function:
        register(op_type, **facts)(function)
        return cast(Function, _public(REGISTRY["", op_type][-1], is_node=True))

    return decorate


def compiled(function: Function, **facts: Any) -> Function:
    """Give a function that is no ONNX operator the same treatment: data by position, static keywords."""
    return cast(Function, _public(Operator(function, function.__name__, **facts)))


def _public(declared: Operator, is_node: bool = False) -> Callable[..., Any]:
    function = declared.function

    def run(inputs: list[Any], key: dict[str, Any], attributes: tuple[tuple[str, Any], ...]) -> Any:
        keywords = {name: value.array if isinstance(value, Known) else value for name, value in attributes}
        if declared.runs == "host":
            return _as_result(function(*inputs, **keywords, **key))
        return with_automatic_axes(
            lambda x, k: _as_result(function(*unwrap_known(x), **keywords, **k)), inputs, key
        )

    run.__name__ = run.__qualname__ = function.__name__
    jitted = run if declared.runs == "host" else jax.jit(run, static_argnums=2)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs.keys() <= declared.keywords:
                args, kwargs = _inputs_by_position(declared, args, kwargs)
            if declared.check:
                declared.check(*args, **kwargs)
            inputs = [_input(declared, declared.input_name(i), value) for i, value in enumerate(args)]
            key = {"key": kwargs.pop("key")} if "key" in kwargs else {}
            attributes = tuple((name, _attribute(declared, name, kwargs[name])) for name in sorted(kwargs))
            if is_node and (recorder := RECORDER.value) and declared.runs == "compiled":
                return recorder.operator_call(declared, jitted, inputs, key, attributes)
            if not any(map(_is_traced, args)):
                return jitted(inputs, key, attributes)
            if declared.hides_literals:
                inputs = [x if _is_traced(given) else opaque_literal(x) for given, x in zip(args, inputs)]
            result = jitted(inputs, key, attributes)
            return declared.static_derivatives(result, *args) if declared.static_derivatives else result
        except OPERAND_ERRORS as error:
            raise located(error, f"{function.__name__}({', '.join(map(describe, args))})") from error

    vars(call)["__signature__"] = _readable(declared.signature)
    return call


class _Annotation(str):
    def __repr__(self) -> str:
        return self


def _readable(signature: inspect.Signature) -> inspect.Signature:
    """The signature as `help` shows it, with the long unions under their own names."""

    def short(annotation: Any) -> _Annotation:
        text = inspect.formatannotation(annotation)
        for name, union in TYPE_ALIASES.items():
            members = inspect.formatannotation(union).removeprefix("Union[").removesuffix("]")
            text = text.replace(members, name).replace(members.replace(" | ", ", "), name)
        text = re.sub(r"\b(jaxlib\._jax|jax|numpy|collections\.abc)\.", "", text)
        return _Annotation(re.sub(r"^Optional\[(.*)\]$|^Union\[(.*), NoneType\]$", r"\1\2 | None", text))

    parameters = [p.replace(annotation=short(p.annotation)) for p in signature.parameters.values()]
    return inspect.Signature(parameters, return_annotation=short(signature.return_annotation))


def _inputs_by_position(declared: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    names = declared.signature.parameters
    for name in sorted(kwargs.keys() - names.keys()):
        ours = [spelling for spelling in _PYTORCH_NAMES.get(name, "").split() if spelling in names]
        hint = f". PyTorch's {name} is {ours[0]} here" if ours else did_you_mean(name, names)
        raise InvalidError(f"found the argument {name!r}, expected one of {listing(list(names), 20)}{hint}")
    bound = declared.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _as_result(result: Any) -> Any:
    return jax.tree.map(lambda y: as_data(y, "the result") if on_host(y) and not is_text(y) else y, result)


def _input(declared: Operator, name: str, value: Any) -> Any:
    if value is None or declared.runs == "host":
        return value
    if name in declared.static or (
        name in declared.best_known and not any(map(_is_traced, jax.tree.leaves(value)))
    ):
        return Known(known(value, name))
    # Python numbers stay weakly typed, so that they take the type of the other operands.
    return value if isinstance(value, int | float) and not on_host(value) else as_data(value, name)


def _attribute(declared: Operator, name: str, value: Any) -> Any:
    if name in declared.static and value is not None:
        return Known(known(value, name))
    if _is_traced(value):
        raise InvalidError(f"found a traced value for the attribute {name}, expected a static one")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_attribute(declared, name, item) for item in value)
    return value
