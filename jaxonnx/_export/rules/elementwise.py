"""Primitives that work element by element, and are one node or nearly."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxonnx._core import Array, is_float
from jaxonnx._export.building import Builder
from jaxonnx._export.graph import words
from jaxonnx._export.rules.nodes import emitted
from jaxonnx._export.translating import Translator, rule
from jaxonnx._export.views import View, arranged, leader, view

_SAME = {
    name.lower(): name for name in words("Add Sub Mul Max Min Abs Sign Floor Ceil Sqrt Exp Log Sin Cos Tanh")
}
_SAME |= {"add_any": "Add", "jaxonnx_division": "Div", "eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_SAME |= {"gt": "Greater", "ge": "GreaterOrEqual"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
# The operand that changes nothing, on the right or, if the operator commutes, on either side.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Max": -np.inf, "Min": np.inf, "And": True, "Or": False}


def elementwise(builder: Builder, op_type: str, *operands: View, **attributes: Any) -> View:
    """A node that broadcasts, in the layout of its largest operand."""
    rank = max(len(x.shape) for x in operands)
    operands = tuple(x if x.shape else x.with_axes([None] * rank, [1] * rank) for x in operands)
    shape = tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*(x.shape for x in operands)))
    if only := _only_operand(op_type, operands):
        return dataclasses.replace(only, shape=shape)
    lead, varying = leader(operands), {axis for x in operands for axis in x.varying}
    layout: Sequence[int | None] = lead.layout if varying <= set(lead.layout) else range(rank)
    inputs = [arranged(builder, x, layout, any_rank=x is not lead) for x in operands]
    sizes = tuple(shape[axis] if axis is not None and axis in varying else 1 for axis in layout)
    dtype = np.bool_ if op_type in _COMPARISONS else operands[-1].dtype
    return view(builder.node(op_type, inputs, dtype, sizes, **attributes), layout, shape)


def _only_operand(op_type: str, operands: Sequence[View]) -> View | None:
    """The operand that the node would give unchanged, as in `x * 1`, if there is one."""
    first, last = operands[0], operands[-1]
    if op_type == "Where":
        return operands[1] if first.tensor.holds(True) else last if first.tensor.holds(False) else None
    if op_type in _NEUTRAL and last.tensor.holds(_NEUTRAL[op_type]):
        return first
    commutes = op_type in _NEUTRAL and op_type not in ("Sub", "Div")
    return last if commutes and first.tensor.holds(_NEUTRAL[op_type]) else None


def each(op_type: str, *operands: Any, **attributes: Any) -> Array:
    """`elementwise` as a JAX function, of operands that broadcast."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    operands = tuple(jnp.broadcast_to(x, shape) if x.shape else x for x in operands)

    def emit(translator: Translator, *views: View) -> View:
        return elementwise(translator.builder, op_type, *views, **attributes)

    return emitted(emit, *operands, shape=shape, dtype=operands[-1].dtype)


def cast(builder: Builder, x: View, dtype: Any) -> View:
    return dataclasses.replace(x, tensor=builder.cast(x.tensor, dtype))


def _same(op_type: str, translator: Translator, *operands: View, out: Any, **_: Any) -> View:
    builder = translator.builder
    if op_type not in _COMPARISONS:
        operands = tuple(cast(builder, x, out.dtype) for x in operands)
    return elementwise(builder, op_type, *operands)


for _name, _op_type in _SAME.items():
    rule(_name)(functools.partial(_same, _op_type))


def _logic(op_type: str, translator: Translator, *operands: View, out: Any) -> View:
    return elementwise(translator.builder, "Bitwise" * (out.dtype != np.bool_) + op_type, *operands)


for _op_type in ("And", "Or", "Xor", "Not"):
    rule(_op_type.lower())(functools.partial(_logic, _op_type))


@rule("ne")
def _not_equal(translator: Translator, a: View, b: View, *, out: Any) -> View:
    builder = translator.builder
    if a is b and is_float(a.dtype):
        return elementwise(builder, "IsNaN", a)
    return elementwise(builder, "Not", elementwise(builder, "Equal", a, b))


@rule("select_n")
def _select(translator: Translator, which: View, *cases: View, out: Any) -> View:
    builder, result = translator.builder, cases[0]
    for index, case in enumerate(cases[1:], start=1):
        number = view(builder.constant(index, which.dtype))
        chosen = which if which.dtype == np.bool_ else elementwise(builder, "Equal", which, number)
        result = elementwise(builder, "Where", chosen, case, result)
    return result
