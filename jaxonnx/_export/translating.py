"""Walking a jaxpr: each equation is folded, handed to its rule, or marked as impossible."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from onnx import helper

from jaxonnx._core import OPERAND_ERRORS, UnsupportedError, is_symbolic
from jaxonnx._export.building import Builder
from jaxonnx._export.folding import folded, is_constant, is_small
from jaxonnx._export.graph import Node, Tensor, part_type, stored_type
from jaxonnx._export.pairs import Pair, Value, constant_value, from_tensor, tensors_of
from jaxonnx._export.source import is_called_from
from jaxonnx._export.views import view
from jaxonnx._export.weights import TRAINING_REMEDY, Weights

# By a primitive's name. A rule gets the translator, the operands and the parameters, and `out`: the type of
# the result, or a list of them. It gives a value, or a list of them.
RULES: dict[str, Callable[..., Any]] = {}
PAIR_RULES: dict[str, Callable[..., Any]] = {}  # for equations with complex numbers or random keys
_TABLES = {"real": [RULES], "pairs": [PAIR_RULES], "both": [RULES, PAIR_RULES]}
_NEVER_FOLDED: set[str] = set()
_HINTS = ("accuracy", "sharding", "out_sharding")  # parameters that change no result
_WIDE = ("int64", "uint64", "float64", "complex128")
_DROPOUT_LAYERS = r"(flax|equinox|keras)/.*(dropout|stochastic|attention)"
SAME_DRAW = (
    "random numbers that would be the same in every run of the file. Pass the key as an input. "
    f"If a module is in training mode: {TRAINING_REMEDY}"
)

Operands = Literal["real", "pairs", "both"]
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def rule(*names: str, folds: bool = True, on: Operands = "real") -> Decorator:
    """Register a rule. If it `folds`, JAX itself computes the result of constant operands."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for table in _TABLES[on]:
            table.update(dict.fromkeys(names, function))
        _NEVER_FOLDED.update(() if folds else names)
        return function

    return decorate


def rewrite(*names: str, known: Sequence[int] = (), on: Operands = "real") -> Decorator:
    """Register a rule that is JAX code, in simpler primitives. Constants at `known` arrive in NumPy."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def apply(translator: Translator, *operands: Any, out: Any, **params: Any) -> Any:
            given = [
                x.known() if i in known and x.tensor.group == "constant" and not is_symbolic(x.shape) else x
                for i, x in enumerate(operands)
            ]
            results = translator.call(functools.partial(function, out=out, **params), *given)
            return results if isinstance(out, list) else results[0]

        rule(*names, on=on)(apply)
        return function

    return decorate


class Translator:
    """Turns jaxprs into nodes of the builder's graph."""

    def __init__(self, builder: Builder, weights: Weights) -> None:
        self.builder = builder
        self._weights = weights
        self._in_rules = 0
        self._context = ""

    def jaxpr(self, closed: Any, operands: Sequence[Value]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = {v: self._stored(c, v.aval) for v, c in zip(jaxpr.constvars, getattr(closed, "consts", ()))}
        values.update(zip(jaxpr.invars, operands))

        def read(atom: Any) -> Value:
            return self._stored(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        live = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
        for equation in live.eqns:
            values.update(zip(equation.outvars, self._equation(equation, list(map(read, equation.invars)))))
        return list(map(read, live.outvars))

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Translate a function of our own. The arguments that are views or pairs are traced."""
        operands = [x for x in arguments if isinstance(x, Value)]

        def of_operands(*arrays: Any) -> Any:
            traced = iter(arrays)
            return function(*(next(traced) if isinstance(x, Value) else x for x in arguments))

        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            jaxpr = jax.make_jaxpr(of_operands)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))
        self._in_rules += 1
        try:
            return self.jaxpr(jaxpr, operands)
        finally:
            self._in_rules -= 1

    @contextlib.contextmanager
    def explaining(self, context: str) -> Iterator[None]:
        """Begin the reason of any refusal with `context`."""
        self._context = context
        try:
            yield
        finally:
            self._context = ""

    def _stored(self, value: Any, type_: Any) -> Value:
        if reason := _reason_against(type_) or (SAME_DRAW if self._weights.is_stream_key(value) else ""):
            return self.refused(reason, [], [type_])[0]
        if not self._in_rules and (weight := self._weights.tensor(value)):
            return from_tensor(self.builder, weight, type_.dtype)
        return constant_value(self.builder, value, type_.dtype)

    def _equation(self, equation: core.JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        types, outer = [variable.aval for variable in equation.outvars], self.builder.origin
        if not types:
            return []  # such as a print
        self.builder.origin = (*outer, equation)
        # A function may turn 64-bit types on for a while, and rules must then trace and fold in them too.
        is_wide = any(
            str(getattr(v.aval, "dtype", "")) in _WIDE for v in (*equation.invars, *equation.outvars)
        )
        try:
            with jax.enable_x64() if is_wide else contextlib.nullcontext():
                return self._results(equation, operands, types)
        except OPERAND_ERRORS as error:  # go on, so that one error can list all that is refused
            is_ours = isinstance(error, UnsupportedError)
            return self.refused(str(error) if is_ours else f"{equation.primitive}: {error}", operands, types)
        finally:
            self.builder.origin = outer

    def _results(self, equation: core.JaxprEqn, operands: list[Value], types: list[Any]) -> Sequence[Value]:
        primitive, name, builder = equation.primitive, equation.primitive.name, self.builder
        all_types: list[Any] = [*(v.aval for v in equation.invars), *types]
        pair_types = [t.dtype for t in all_types if not _reason_against(t) and part_type(t.dtype) is not None]
        rules = PAIR_RULES if pair_types else RULES
        is_fixed_draw = name == "random_bits" and all(x.is_fixed for x in tensors_of(*operands))
        if is_fixed_draw and is_called_from(builder.origin, _DROPOUT_LAYERS):
            raise UnsupportedError(SAME_DRAW)
        if name not in _NEVER_FOLDED:
            if reason := next(filter(None, map(_reason_against, all_types)), None):
                raise UnsupportedError(reason)
            if all(0 in t.shape for t in types):
                return [self.zeros(t) for t in types]
            if is_constant(equation, operands) and (name not in rules or is_small(equation, operands)):
                return [
                    constant_value(builder, y, t.dtype) for y, t in zip(folded(equation, operands), types)
                ]
        if name not in rules and name.startswith("jaxonnx_"):  # our own primitives are defined in JAX
            return self.call(functools.partial(primitive.impl, **equation.params), *operands)
        if name not in rules:
            kind = f" for {pair_types[0]}" if pair_types and name in RULES else ""
            raise UnsupportedError(
                f"the primitive {name!r} has no ONNX form{kind}. Compute it outside, and pass the result in"
            )
        params = {key: value for key, value in equation.params.items() if key not in _HINTS}
        if primitive.multiple_results:
            return rules[name](self, *operands, out=types, **params)
        return [rules[name](self, *operands, out=types[0], **params)]

    def zeros(self, type_: Any) -> Value:
        part = part_type(type_.dtype)
        zeros = view(self.builder.constant(0, type_.dtype if part is None else part), [], type_.shape)
        return zeros if part is None else Pair((zeros, zeros), type_.dtype)

    def refused(self, reason: str, operands: Sequence[Value], types: Sequence[Any]) -> list[Any]:
        """Stand-ins for results that have no ONNX form. They are an error only if an output needs them."""
        types = [
            Tensor(np.dtype(np.uint32), getattr(t, "shape", ())) if _reason_against(t) else t for t in types
        ]
        outputs = [Tensor(*stored_type(t)) for t in types]
        self.builder.add(Node("", tensors_of(*operands), {}, outputs, refusal=self._context + reason))
        return [from_tensor(self.builder, y, t.dtype) for y, t in zip(outputs, types)]


_ONNX_TYPES = {helper.tensor_dtype_to_np_dtype(number) for number in helper.get_all_tensor_dtypes()}


def _reason_against(type_: Any) -> str:
    """Why no tensor can hold a value of this type, if none can."""
    if not isinstance(type_, jax.core.ShapedArray):
        return f"a value of type {type_.str_short()} has no ONNX form. Use plain arrays"
    if type_.dtype in _ONNX_TYPES or part_type(type_.dtype) is not None:
        return ""
    if jnp.issubdtype(type_.dtype, jax.dtypes.prng_key):
        return f"a key of type {type_.dtype} has no ONNX form. Make it with impl='threefry2x32'"
    return f"ONNX has no type {type_.dtype}. Cast to a wider one before exporting"
