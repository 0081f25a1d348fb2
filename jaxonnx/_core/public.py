"""From a declared function to the checked, jit-compiled one that users call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxonnx._core.dtypes import element_type, is_float
from jaxonnx._core.errors import OPERAND_ERRORS, InvalidError, did_you_mean, listing, located
from jaxonnx._core.exact import opaque_literal
from jaxonnx._core.recording import RECORDER
from jaxonnx._core.registry import REGISTRY, Function, Operator, register
from jaxonnx._core.sharding import with_automatic_axes
from jaxonnx._core.symbolic import is_symbolic
from jaxonnx._core.values import TYPE_ALIASES, Known, as_data, describe, is_text, known, on_host, unwrap_known
from jaxonnx._core.wide import exact_or_error, is_wide_type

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
    exactly = exact_or_error(run)
    is_compiled_node = is_node and declared.runs == "compiled"

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs.keys() <= declared.keywords:
                args, kwargs = _inputs_by_position(declared, args, kwargs)
            if declared.check:
                declared.check(*args, **kwargs)
            if is_compiled_node and (recorder := RECORDER.value):
                if "key" in declared.keywords:  # it is the exporter that refuses to draw, key or no key
                    kwargs["key"] = np.zeros(2, np.uint32)
                return recorder.operator_call(declared, jitted, *_arguments(declared, args, kwargs))
            if is_compiled_node and _needs_64_bits(declared, args, kwargs):
                with jax.ensure_compile_time_eval():
                    return exactly(*_arguments(declared, args, kwargs))
            inputs, key, attributes = _arguments(declared, args, kwargs)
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
        ours = [ours for ours in _PYTORCH_NAMES.get(name, "").split() if ours in names]
        hint = f". PyTorch's {name} is {ours[0]} here" if ours else did_you_mean(name, names)
        raise InvalidError(f"found the argument {name!r}, expected one of {listing(list(names), 20)}{hint}")
    bound = declared.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _as_result(result: Any) -> Any:
    return jax.tree.map(lambda y: as_data(y, "the result") if on_host(y) and not is_text(y) else y, result)


def _needs_64_bits(declared: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call computes 64-bit integers that JAX would wrap, from operands that are all concrete."""
    is_cast = declared.op_type in ("Cast", "CastLike")
    if not args or (not is_cast and getattr(args[0], "dtype", None) == np.float32):
        return False  # the usual case, decided quickly
    if any(map(_is_traced, jax.tree.leaves((args, kwargs)))) or is_symbolic(*args, *kwargs.values()):
        return False
    if is_cast:
        return is_wide_type(element_type(kwargs["to"]) if "to" in kwargs else _type(args[-1]))
    unread = (*declared.static, *declared.metadata)
    operands = [x for i, x in enumerate(args) if x is not None and declared.input_name(i) not in unread]
    types = [_type(x) for x in [x for x in operands if not _is_number(x)] or operands]
    if declared.rearranges or not types:
        return False
    # Beside floats an integer is an index, unless it comes first, as the base of a power does.
    return any(map(is_wide_type, types[:1] if any(map(is_float, types)) else types))


def _type(value: Any) -> np.dtype:
    return (value if hasattr(value, "dtype") else np.asarray(value)).dtype


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not on_host(value)


def _arguments(declared: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The inputs, the key and the hashable attributes, as the jitted function takes them."""
    key = {"key": kwargs.pop("key")} if "key" in kwargs else {}
    # Dropout reads its inputs only to see if it can do without a key. Each value read would compile anew.
    best_known = declared.best_known if key.get("key") is None else ()
    inputs = [_input(declared, declared.input_name(i), x, best_known) for i, x in enumerate(args)]
    return inputs, key, tuple((name, _attribute(declared, name, kwargs[name])) for name in sorted(kwargs))


def _input(declared: Operator, name: str, value: Any, best_known: tuple[str, ...]) -> Any:
    if value is None or declared.runs == "host":
        return value
    if name in declared.static or (name in best_known and not any(map(_is_traced, jax.tree.leaves(value)))):
        return Known(known(value, name))
    # Python numbers stay weakly typed, so that they take the type of the other operands.
    return value if _is_number(value) else as_data(value, name)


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
