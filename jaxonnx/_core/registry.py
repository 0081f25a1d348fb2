"""How an operator is declared. Its signature names the inputs and attributes; a decorator adds the rest."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar, cast

import jax
import numpy as np

from jaxonnx._core.errors import OPERAND_ERRORS, InvalidError, located
from jaxonnx._core.exact import opaque_literal
from jaxonnx._core.sharding import with_automatic_axes
from jaxonnx._core.values import Known, as_data, describe, is_text, known, on_host, unwrap_known

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Operator:
    """One function that runs an ONNX operator, from opset `since` until a later registration takes over.

    Attributes:
        function: Takes inputs by position and attributes by keyword. The converter fills the
            keywords `key` (a JAX random key), `output_count` and `context` where they are declared.
        static: Inputs that decide a shape, and attributes that are tensors. Both arrive as NumPy arrays.
        helpful: Inputs that may be traced, but give a simpler program when known. Then they arrive
            as NumPy arrays.
        metadata: Inputs of which only the shape and type are read.
        outputs: How many outputs the function returns, as a tuple if several; None if that varies.
            A node gets the registration with the fewest outputs that serve it.
        folds: Given NumPy arrays only, the function computes in NumPy, with exact int64 and strings.
        kind: A "compiled" function gets JAX arrays. The others get values as they are: "host"
            ones read them with `known`, and "graph" ones handle sequences and subgraphs.
        differentiable: Whether a gradient reaches any input.
        check: Sees the arguments before they enter JAX, to refuse known indices that are out of range.
        hides_literals: Its constant float operands must be kept from XLA, which would merge them.
        static_slopes: Gets the result and the inputs, and adds the derivative in static float inputs.
        when_traced: Gets `(node, scope)` when a static input is traced, and may still give the outputs.
    """

    function: Callable[..., Any]
    op_type: str
    since: int = 1
    domain: str = ""
    static: tuple[str, ...] = ()
    helpful: tuple[str, ...] = ()
    metadata: tuple[str, ...] = ()
    outputs: int | None = 1
    folds: bool = False
    kind: Literal["compiled", "host", "graph"] = "compiled"
    differentiable: bool = True
    check: Callable[..., None] | None = None
    hides_literals: bool = False
    static_slopes: Callable[..., Any] | None = None
    when_traced: Callable[..., Any] | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        parameters = self.signature.parameters.values()
        return tuple(p.name for p in parameters if p.kind < inspect.Parameter.VAR_POSITIONAL)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        parameters = self.signature.parameters.values()
        return frozenset(p.name for p in parameters if p.kind == inspect.Parameter.KEYWORD_ONLY)

    def input_name(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else f"input {position}"


REGISTRY: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def register(op_type: str, **facts: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function for the converter alone, such as an adapter for an old revision."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        REGISTRY[facts.get("domain", ""), op_type].append(Operator(function, op_type, **facts))
        return function

    return decorate


def operator(op_type: str, **facts: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function, and turn it into the checked, jit-compiled one that users call."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        register(op_type, **facts)(function)
        return cast(Callable[P, R], _public(REGISTRY[facts.get("domain", ""), op_type][-1]))

    return decorate


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Give a function that is no ONNX operator the same treatment: data by position, static keywords."""
    return cast(Callable[P, R], _public(Operator(function, function.__name__)))


def plain(function: Callable[P, R]) -> Callable[P, R]:
    """The function behind a public operator, without jit, so that NumPy inputs still fold."""
    return cast(Callable[P, R], inspect.unwrap(function))


def _public(declared: Operator) -> Callable[..., Any]:
    function = declared.function

    def run(inputs: list[Any], key: dict[str, Any], attributes: tuple[tuple[str, Any], ...]) -> Any:
        keywords = {name: value.array if isinstance(value, Known) else value for name, value in attributes}
        if declared.kind != "compiled":
            return _as_result(function(*inputs, **keywords, **key))
        return with_automatic_axes(
            lambda x, k: _as_result(function(*unwrap_known(x), **keywords, **k)), inputs, key
        )

    run.__name__ = run.__qualname__ = function.__name__
    jitted = jax.jit(run, static_argnums=2) if declared.kind == "compiled" else run

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if not kwargs.keys() <= declared.keywords:
                bound = declared.signature.bind(*args, **kwargs)
                bound.apply_defaults()
                args, kwargs = bound.args, bound.kwargs
            if declared.check:
                declared.check(*args, **kwargs)
            inputs = [_input(declared, declared.input_name(i), value) for i, value in enumerate(args)]
            key = {"key": kwargs.pop("key")} if "key" in kwargs else {}
            attributes = tuple((name, _attribute(declared, name, kwargs[name])) for name in sorted(kwargs))
            if not any(isinstance(value, jax.core.Tracer) for value in args):
                return jitted(inputs, key, attributes)
            if declared.hides_literals:
                inputs = [
                    x if isinstance(a, jax.core.Tracer) else opaque_literal(x) for a, x in zip(args, inputs)
                ]
            result = jitted(inputs, key, attributes)
            return declared.static_slopes(result, *args) if declared.static_slopes else result
        except OPERAND_ERRORS as error:
            raise located(error, f"{function.__name__}({', '.join(map(describe, args))})") from error

    return call


def _as_result(result: Any) -> Any:
    return jax.tree.map(lambda y: as_data(y, "the result") if on_host(y) and not is_text(y) else y, result)


def _input(declared: Operator, name: str, value: Any) -> Any:
    if value is None or declared.kind != "compiled":
        return value
    leaves = jax.tree.leaves(value) if name in declared.helpful else None
    if name in declared.static or (
        leaves is not None and not any(isinstance(x, jax.core.Tracer) for x in leaves)
    ):
        return Known(known(value, name))
    # Python numbers stay weakly typed, so that they take the type of the other operands.
    return value if isinstance(value, int | float) and not on_host(value) else as_data(value, name)


def _attribute(declared: Operator, name: str, value: Any) -> Any:
    if name in declared.static and value is not None:
        return Known(known(value, name))
    if isinstance(value, jax.core.Tracer):
        raise InvalidError(f"found a traced value for the attribute {name}, expected a static one")
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_attribute(declared, name, item) for item in value)
    return value


Function = TypeVar("Function", bound=Callable[..., Any])


def with_arguments_of(sibling: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function which passes on all its arguments takes those of `sibling`."""

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(sibling).parameters.values())
        vars(function)["__signature__"] = inspect.signature(function).replace(parameters=parameters)
        return function

    return decorate


def with_attributes_of(sibling: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function's `**options` are the keyword-only arguments of `sibling`."""

    def decorate(function: Function) -> Function:
        own = inspect.signature(function)
        inputs = [p for p in own.parameters.values() if p.kind != p.VAR_KEYWORD]
        attributes = [p for p in inspect.signature(sibling).parameters.values() if p.kind == p.KEYWORD_ONLY]
        vars(function)["__signature__"] = own.replace(parameters=inputs + attributes)
        return function

    return decorate
