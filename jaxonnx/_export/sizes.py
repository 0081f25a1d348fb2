"""Free sizes as tensors, computed from the shapes of the file's inputs."""

import ast
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxonnx._core import UnsupportedError, is_symbolic
from jaxonnx._export.graph import Tensor

if TYPE_CHECKING:
    from jaxonnx._export.building import Builder

_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_FUNCTIONS = {"mod": "Mod", "max": "Max", "min": "Min"}


def _parsed(size: Any) -> ast.expr:
    """JAX offers no way into a symbolic size but its text, which is Python's but for the power sign."""
    return ast.parse(str(size).replace("^", "**"), mode="eval").body


class Sizes:
    """Gives each size as an int64 tensor of one element."""

    def __init__(self, builder: "Builder", inputs: Sequence[Tensor]) -> None:
        self._builder = builder
        self._axes: dict[str, tuple[Tensor, int]] = {}
        for tensor in inputs:
            for axis, size in enumerate(tensor.shape):
                if is_symbolic(size):
                    self._axes.setdefault(ast.unparse(_parsed(size)), (tensor, axis))

    def vector(self, sizes: Sequence[Any]) -> Tensor:
        """A list of integers and symbolic sizes, as a tensor."""
        builder, parts = self._builder, []
        for is_free, group in itertools.groupby(sizes, is_symbolic):
            run = list(group)
            parts += [self._value(_parsed(n)) for n in run] if is_free else [builder.constant(run, np.int64)]
        if len(parts) > 1:
            return builder.node("Concat", parts, np.int64, (len(sizes),), axis=0)
        return parts[0] if parts else builder.constant([], np.int64)

    def scalar(self, size: Any) -> Tensor:
        return self._builder.reshape(self.vector([size]), ())

    def _value(self, size: ast.expr) -> Tensor:
        if (text := ast.unparse(size)) in self._axes:
            return self._read(*self._axes[text])
        match size:
            case ast.Constant(value):
                return self._builder.constant([value], np.int64)
            case ast.Name(name):
                return self._solved(name)
            case ast.UnaryOp(_, operand):
                return self._apply("Neg", self._value(operand))
            case ast.BinOp(left, sign, right):
                return self._apply(_OPERATORS[type(sign)], self._value(left), self._value(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):  # ONNX's Div rounds towards 0
                a, b = self._value(left), self._value(right)
                return self._apply("Div", self._apply("Sub", a, self._apply("Mod", a, b)), b)
            case ast.Call(ast.Name(function), arguments) if function in _FUNCTIONS:
                return self._apply(_FUNCTIONS[function], *map(self._value, arguments))
        raise UnsupportedError(f"the size {text!r} has no ONNX form")

    def _apply(self, op_type: str, *operands: Tensor) -> Tensor:
        return self._builder.node(op_type, operands, np.int64, (1,))

    def _read(self, tensor: Tensor, axis: int) -> Tensor:
        with self._builder.inside(self._builder.scopes[0]):
            size = self._builder.node("Shape", [tensor], np.int64, (1,), start=axis, end=axis + 1)
        size.is_fixed = True
        return size

    def _solved(self, name: str) -> Tensor:
        """A name that is no axis by itself, from an axis such as `8*n + 1`."""
        number = functools.partial(self._builder.constant, dtype=np.int64)
        for text, place in self._axes.items():
            term, offset = _parsed(text), 0
            match term:
                case ast.BinOp(left, ast.Add() | ast.Sub() as sign, ast.Constant(int(value))):
                    term, offset = left, value if isinstance(sign, ast.Add) else -value
            match term:
                case ast.Name(found) if found == name:
                    return self._apply("Sub", self._read(*place), number([offset]))
                case ast.BinOp(ast.Constant(factor), ast.Mult(), ast.Name(found)) if found == name:
                    multiple = self._apply("Sub", self._read(*place), number([offset]))
                    return self._apply("Div", multiple, number([factor]))
        raise UnsupportedError(
            f"no input's shape gives the size {name!r}. Make it an axis, or a multiple of it"
        )
