"""Free sizes as tensors, computed from the shapes of the file's inputs, and the check of those shapes."""

import ast
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxonnx._core import UnsupportedError, is_symbolic
from jaxonnx._export.graph import Shape, Tensor

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"_max": "Max", "_min": "Min"}
_IN_PYTHON = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


class _Graph(Protocol):
    def constant(self, value: Any, dtype: Any = None) -> Tensor: ...

    def node(self, op_type: str, inputs: Any, dtype: Any, shape: Shape, **given: Any) -> Tensor: ...


def _parsed(size: Any) -> ast.expr:
    """JAX shows a symbolic size only as text. Each name gets an underscore, in case it is a keyword."""
    return ast.parse(re.sub(r"\b(?=[^\W\d])", "_", str(size).replace("^", "**")).strip(), mode="eval").body


def _names(size: ast.expr) -> list[str]:
    functions = [part.func for part in ast.walk(size) if isinstance(part, ast.Call)]
    return [part.id for part in ast.walk(size) if isinstance(part, ast.Name) and part not in functions]


def constraints_of(scope: Any) -> list[str]:
    """The constraints of a `jax.export.SymbolicScope`, which its text lists."""
    return [line.strip() for line in str(scope).partition("with constraints:")[2].splitlines()[1:]]


class Sizes:
    """Gives each size as an int64 tensor of one element."""

    def __init__(self, graph: _Graph, inputs: Sequence[Tensor]) -> None:
        self._graph = graph
        self._axes: list[tuple[Any, Tensor]] = []  # each free axis of an input: as declared, and as given
        for x in inputs:
            for axis, size in enumerate(x.shape):
                if is_symbolic(size):
                    given = graph.node("Shape", [x], np.int64, (1,), start=axis, end=axis + 1)
                    given.is_fixed = True
                    self._axes.append((size, given))
        self._by_text = {ast.unparse(_parsed(size)): given for size, given in reversed(self._axes)}
        self._conditions = constraints_of(self._axes[0][0].scope) if self._axes else []
        self._variables: dict[str, Tensor] = {}
        for _ in self._axes:  # one variable may help to find another
            for size, given in sorted(self._axes, key=lambda axis: not str(axis[0]).isidentifier()):
                self._solve(size, given)

    def vector(self, sizes: Sequence[Any]) -> Tensor:
        """A list of integers and symbolic sizes, as a tensor."""
        parts = []
        for is_free, group in itertools.groupby(sizes, is_symbolic):
            run = list(group)
            parts += [self._value(_parsed(n)) for n in run] if is_free else [self._numbers(*run)]
        return self._joined(parts) if parts else self._numbers()

    def scalar(self, size: Any) -> Tensor:
        if not is_symbolic(size):
            return self._graph.constant(size, np.int64)
        return self._graph.node("Reshape", [self.vector([size]), self._numbers()], np.int64, ())

    def checked(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The same outputs, which fail to compute for input shapes that the export ruled out.

        ONNX has no assertion. So each output is read from a list of one, at an index that is 0 only if all
        conditions hold. The runtime's error then gives that node's name, which lists them.
        """
        errors: dict[Tensor, str] = {}
        for size, given in self._axes:
            if self._is_known(formula := _parsed(size)):
                # What this axis should be, going by the axes that gave its variables.
                expected = self._value(formula, from_variables=True)
                if expected is not given:
                    errors[self._apply("Sub", given, expected)] = f"axis '{size}' agrees with its name"
        for text in self._conditions:
            if isinstance(condition := _parsed(text), ast.Compare) and self._is_known(condition):
                errors[self._violation(condition)] = text
        if not errors:
            return list(outputs)
        graph, differences = self._graph, self._joined(list(errors))
        magnitudes = graph.node("Abs", [differences], np.int64, differences.shape)
        index = graph.node("ReduceSum", [magnitudes], np.int64, (), keepdims=0)
        results = []
        for y in outputs:
            listed = graph.node("Unsqueeze", [y, self._numbers(0)], y.dtype, (1, *y.shape))
            results.append(result := graph.node("Gather", [listed, index], y.dtype, y.shape))
            assert result.node
            result.node.name = "check of input sizes: " + ", ".join(dict.fromkeys(errors.values()))
        return results

    def _violation(self, condition: ast.Compare) -> Tensor:
        """A number that is 0 if the condition holds."""
        left, right = (self._value(side, True) for side in (condition.left, *condition.comparators))
        if isinstance(condition.ops[0], ast.Eq):
            return self._apply("Sub", left, right)
        low, high = (left, right) if isinstance(condition.ops[0], ast.LtE) else (right, left)
        return self._apply("Max", self._apply("Sub", low, high), self._numbers(0))

    def _is_known(self, size: ast.expr) -> bool:
        return self._variables.keys() >= set(_names(size))

    def _solve(self, size: Any, given: Tensor) -> None:
        """Find the one unknown variable of an axis such as `n` or `8*n + m + 1`."""
        formula = _parsed(size)
        unknown = [name for name in _names(formula) if name not in self._variables]
        nonlinear = [
            part
            for part in ast.walk(formula)
            if isinstance(part, ast.Call) or (isinstance(part, ast.BinOp) and isinstance(part.op, ast.Pow))
        ]
        if len(unknown) != 1 or any(unknown[0] in _names(part) for part in nonlinear):
            return
        (name,), at = unknown, []  # the formula is linear, so its values at 0 and 1 give all of it
        for number in (0, 1):
            self._variables[name] = self._numbers(number)
            at.append(self._value(formula, from_variables=True))
        step = self._apply("Sub", at[1], at[0])
        self._variables[name] = self._apply("Div", self._apply("Sub", given, at[0]), step)
        if not at[0].holds(0):
            self._conditions.append(f"{name[1:]} >= 1")

    def _value(self, size: ast.expr, from_variables: bool = False) -> Tensor:
        """A size is read from an input's axis if one has it, unless it is wanted `from_variables`."""
        if not from_variables and (given := self._by_text.get(ast.unparse(size))):
            return given

        def values(*parts: ast.expr) -> list[Tensor]:
            return [self._value(part, from_variables) for part in parts]

        match size:
            case ast.Constant(value):
                return self._numbers(value)
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Name(name):
                raise UnsupportedError(
                    f"no input's shape gives the size {name[1:]!r}. Make it an axis, or a multiple of it"
                )
            case ast.UnaryOp(sign, operand):
                return self._apply(
                    "Sub" if isinstance(sign, ast.USub) else "Add", self._numbers(0), *values(operand)
                )
            case ast.BinOp(left, sign, right):
                return self._apply(_OPERATORS[type(sign)], *values(left, right))
            case ast.Call(ast.Name("_mod"), arguments):
                return self._apply("Mod", *values(*arguments))
            case ast.Call(ast.Name("_floordiv"), arguments):  # ONNX's Div rounds towards 0
                a, b = values(*arguments)
                return self._apply("Div", self._apply("Sub", a, self._apply("Mod", a, b)), b)
            case ast.Call(ast.Name(function), arguments) if function in _FUNCTIONS:
                return self._apply(_FUNCTIONS[function], *values(*arguments))
        raise UnsupportedError(f"the size {ast.unparse(size)!r} has no ONNX form")

    def _apply(self, op_type: str, a: Tensor, b: Tensor) -> Tensor:
        if a.group and b.group and op_type in _IN_PYTHON:
            return self._numbers(_IN_PYTHON[op_type](a.stored.item(), b.stored.item()))
        if (op_type in ("Add", "Sub") and b.holds(0)) or (op_type == "Div" and b.holds(1)):
            return a
        return self._graph.node(op_type, [a, b], np.int64, (1,))

    def _numbers(self, *numbers: Any) -> Tensor:
        return self._graph.constant(numbers, np.int64)

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        count = sum(part.shape[0] for part in parts)
        return self._graph.node("Concat", parts, np.int64, (count,), axis=0) if parts[1:] else parts[0]
