"""How an operator is declared. Its signature names the inputs and attributes; a decorator adds the rest."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# What a stored tensor is, if it stands at an input. Without a role it is a weight, if a gradient reaches it.
ROLES = (
    "learned",  # the weights of a layer, which train even when they have a single element
    "state",  # running statistics, and quantised weights with their scales and zero points
    "fixed",  # a gradient reaches these, but what stands there is almost never learned
    "block_scales",  # buffers, which a checkpoint may also hold among its parameters
)


class ChannelsLast(NamedTuple):
    """How an operator runs on images whose channels are last, which convolutions do fastest.

    Attributes:
        run: Gets the operator's function, then its inputs and attributes. Gives the first result so too.
        any_input: Any input may be such an image, not only the first. `run` then gets a list that says
            which are, after the function.
        is_preferred: It is worth moving the channels for this operator alone.
    """

    run: Callable[..., Any]
    any_input: bool = False
    is_preferred: bool = False


class Preparation(NamedTuple):
    """Work on an operator's weights alone, which a model on a CPU does once and keeps.

    Attributes:
        positions: The inputs that it reads.
        make: Gets those and the attributes. Gives one float array, or None if there is nothing to do.
        run: Gets the operator's function, then its inputs and attributes. That array is at the first of
            `positions`.
    """

    positions: tuple[int, ...]
    make: Callable[..., Any]
    run: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Operator:
    """One function that runs an ONNX operator, from opset `since` until a later registration takes over.

    Attributes:
        function: Takes inputs by position and attributes by keyword. The converter fills the
            keywords `key` (a JAX random key), `output_count` and `context` where they are declared.
        static: Inputs that decide a shape, and attributes that are tensors. Both arrive as NumPy arrays.
        best_known: Inputs that may be traced, but give a simpler program when known. Then they arrive
            as NumPy arrays.
        metadata: Inputs of which only the shape and type are read.
        outputs: How many outputs the function returns, as a tuple if several; None if that varies.
            A node gets the registration with the fewest outputs that serve it.
        folds: Given NumPy arrays only, the function computes in NumPy, with exact int64 and strings.
        runs: A "compiled" function gets JAX arrays. The others get values as they are: "host"
            ones read them with `known`, and "graph" ones handle sequences and subgraphs.
        differentiable: Whether a gradient reaches any input.
        roles: The role of each input that has one, by position. `register` takes them as keywords.
        rearranges: It only moves or retypes its input, so what reads the result reads that.
        positions: The input that holds sampling positions, which stay float32 in half precision.
        channels_last: How it runs in that layout, if it can.
        preparation: What it does to its weights at every call, if that is worth keeping.
        hides_literals: Its constant float operands must be kept from XLA, which would merge them.
        check: Sees the arguments before they enter JAX, to refuse known indices that are out of range.
        static_derivatives: Gets the result and the inputs, and adds the derivative in static float inputs.
        is_prepared: `function` gets only a node's attributes, once, and gives the function of its inputs.
        input_names: The inputs, where the signature does not name them.
    """

    function: Callable[..., Any]
    op_type: str
    since: int = 1
    domain: str = ""
    static: tuple[str, ...] = ()
    best_known: tuple[str, ...] = ()
    metadata: tuple[str, ...] = ()
    outputs: int | None = 1
    folds: bool = False
    runs: Literal["compiled", "host", "graph"] = "compiled"
    differentiable: bool = True
    roles: Mapping[int, str] = field(default_factory=dict)
    rearranges: bool = False
    positions: str | None = None
    channels_last: ChannelsLast | None = None
    preparation: Preparation | None = None
    hides_literals: bool = False
    check: Callable[..., None] | None = None
    static_derivatives: Callable[..., Any] | None = None
    is_prepared: bool = False
    input_names: tuple[str, ...] = ()

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        parameters = self.signature.parameters.values()
        return self.input_names or tuple(p.name for p in parameters if p.kind < p.VAR_POSITIONAL)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(p.name for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY)

    @functools.cached_property
    def required(self) -> tuple[str, ...]:
        """The inputs and attributes that a node must have."""
        named = (
            p for p in self.signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
        return tuple(
            p.name for p in named if p.default is p.empty and p.name not in ("context", "output_count")
        )

    def input_name(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else f"input {position}"


REGISTRY: dict[tuple[str, str], list[Operator]] = defaultdict(list)


def register(op_type: str, **facts: Any) -> Callable[[Function], Function]:
    """Register a function for models alone. Each of `ROLES` is a keyword for input names or positions."""

    def decorate(function: Function) -> Function:
        inputs = Operator(function, op_type).inputs
        roles = {
            inputs.index(x) if isinstance(x, str) else x: role for role in ROLES for x in facts.get(role, ())
        }
        others = {name: value for name, value in facts.items() if name not in ROLES}
        return _add(Operator(function, op_type, roles=roles, **others), function)

    return decorate


def revision_of(newest: Callable[..., Any], since: int = 1, **changed: Any) -> Callable[[Function], Function]:
    """Register an older revision or another spelling, with every fact of `newest` that is not `changed`."""
    declared = declaration(newest)
    return lambda function: _add(replace(declared, function=function, since=since, **changed), function)


def _add(declared: Operator, function: Function) -> Function:
    REGISTRY[declared.domain, declared.op_type].append(declared)
    return function


def declaration(function: Callable[..., Any]) -> Operator:
    """The first registration of a function."""
    return next(o for found in REGISTRY.values() for o in found if o.function is plain(function))


def plain(function: Function) -> Function:
    """The function behind a public operator, without jit, so that NumPy inputs still fold."""
    return cast(Function, inspect.unwrap(function))


def with_arguments_of(sibling: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that a function which passes on all its arguments takes those of `sibling`."""

    def decorate(function: Function) -> Function:
        parameters = list(inspect.signature(plain(sibling)).parameters.values())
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
