"""Walking a jaxpr: each equation is folded, handed to its rule, or marked as impossible."""

import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxonnx._core import OPERAND_ERRORS, UnsupportedError, is_symbolic
from jaxonnx._export.building import Builder
from jaxonnx._export.closures import LIBRARIES
from jaxonnx._export.folding import folded, is_constant, is_small
from jaxonnx._export.graph import Node, Tensor
from jaxonnx._export.views import View, constant_view, view
from jaxonnx._export.weights import Weights

# By a primitive's name. A rule gets the translator, the operands and the parameters, and `out`: the type of
# the result, or a list of them. It gives a view, or a list of them.
RULES: dict[str, Callable[..., Any]] = {}
_NEVER_FOLDED: set[str] = set()
_HINTS = ("accuracy", "sharding", "out_sharding")  # parameters that change no result
RANDOM = "random numbers, which no other runtime would draw alike"


def rule(*names: str, folds: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule. If it `folds`, JAX itself computes the result of constant operands."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        _NEVER_FOLDED.update(() if folds else names)
        return function

    return decorate


def rewrite(*names: str, known: Sequence[int] = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule that is JAX code, in simpler primitives. Constants at `known` arrive in NumPy."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def apply(translator: Translator, *operands: View, out: Any, **params: Any) -> Any:
            given = [
                x.known() if i in known and x.tensor.group == "constant" and not is_symbolic(x.shape) else x
                for i, x in enumerate(operands)
            ]
            results = translator.call(functools.partial(function, out=out, **params), *given)
            return results if isinstance(out, list) else results[0]

        rule(*names)(apply)
        return function

    return decorate


class Translator:
    """Turns jaxprs into nodes of the builder's graph."""

    def __init__(self, builder: Builder, weights: Weights) -> None:
        self.builder = builder
        self._weights = weights
        self._open: list[JaxprEqn] = []  # the equations being translated, outermost first
        self._in_rules = 0
        self._context = ""

    def jaxpr(self, closed: Any, operands: Sequence[View]) -> list[View]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = {v: self._stored(c, v.aval) for v, c in zip(jaxpr.constvars, getattr(closed, "consts", ()))}
        values.update(zip(jaxpr.invars, operands))

        def read(atom: Any) -> View:
            return self._stored(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        live = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
        for equation in live.eqns:
            values.update(zip(equation.outvars, self._equation(equation, list(map(read, equation.invars)))))
        return list(map(read, live.outvars))

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[View]:
        """Translate a function of our own. The arguments that are views are traced."""
        operands = [x for x in arguments if isinstance(x, View)]

        def of_operands(*arrays: Any) -> Any:
            traced = iter(arrays)
            return function(*(next(traced) if isinstance(x, View) else x for x in arguments))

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

    def _stored(self, value: Any, type_: Any) -> View:
        if not _is_array(type_):
            return self.refused(_reason_against(type_), [], [type_])[0]
        weight = None if self._in_rules else self._weights.tensor(value)
        return view(weight) if weight else constant_view(self.builder, np.asarray(value, type_.dtype))

    def _equation(self, equation: JaxprEqn, operands: list[View]) -> Sequence[View]:
        types = [variable.aval for variable in equation.outvars]
        if not types:
            return []  # such as a print
        self._open.append(equation)
        try:
            return self._results(equation, operands, types)
        except OPERAND_ERRORS as error:  # the others are still wanted, for one error that lists them all
            is_ours = isinstance(error, UnsupportedError)
            return self.refused(str(error) if is_ours else f"{equation.primitive}: {error}", operands, types)
        finally:
            self._open.pop()

    def _results(self, equation: JaxprEqn, operands: list[View], types: list[Any]) -> Sequence[View]:
        primitive, name = equation.primitive, equation.primitive.name
        if name.startswith(("random_", "rng_", "threefry")):
            raise UnsupportedError(RANDOM)
        if name not in _NEVER_FOLDED:
            if odd := [t for t in (*(v.aval for v in equation.invars), *types) if not _is_array(t)]:
                raise UnsupportedError(_reason_against(odd[0]))
            if is_constant(equation, operands) and (name not in RULES or is_small(equation, operands)):
                return [constant_view(self.builder, y) for y in folded(equation, operands)]
        if name not in RULES:
            raise UnsupportedError(f"the primitive {name!r} has no ONNX form")
        params = {key: value for key, value in equation.params.items() if key not in _HINTS}
        if primitive.multiple_results:
            return RULES[name](self, *operands, out=types, **params)
        return [RULES[name](self, *operands, out=types[0], **params)]

    def refused(self, reason: str, operands: Sequence[View], types: Sequence[Any]) -> list[View]:
        """Stand-ins for results. They only make an error if an output needs them."""
        outputs = [
            Tensor(t.dtype if _is_array(t) else np.dtype(np.uint32), getattr(t, "shape", ())) for t in types
        ]
        refusal = (self.source_line(), self._context + reason)
        self.builder.add(Node("", [x.tensor for x in operands], {}, outputs, refusal=refusal))
        return list(map(view, outputs))

    def source_line(self) -> str:
        """The innermost line of the user's own code that led to the present equation."""
        modules = filter(None, map(sys.modules.get, LIBRARIES))
        folders = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)
        for equation in reversed(self._open):
            for frame in getattr(equation.source_info.traceback, "frames", ()):
                if frame.file_name.startswith(os.path.dirname(__file__)) and frame.function_name == "call":
                    break  # a rule's own trace, whose callers lead to `export` and not to the user's line
                if not frame.file_name.startswith(folders) and not frame.file_name.endswith("contextlib.py"):
                    text = linecache.getline(frame.file_name, frame.line_num).strip()
                    return f"{frame.file_name}:{frame.line_num}: {text}".removesuffix(": ")
        return ""


def _is_array(type_: Any) -> bool:
    return (
        isinstance(type_, jax.core.ShapedArray)
        and isinstance(type_.dtype, np.dtype)
        and type_.dtype.kind != "c"
    )


def _reason_against(type_: Any) -> str:
    is_key = jnp.issubdtype(getattr(type_, "dtype", bool), jax.dtypes.prng_key)
    return RANDOM if is_key else f"a value of type {type_.str_short()} has no ONNX form"
