"""Which nodes work element by element."""

from jaxonnx._convert.graph.nodes import Node
from jaxonnx._kernels import ELEMENTWISE

# Besides those that say so in order to take the channels last.
_OTHERS = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh", "Expm1", "Log1p", "Shrink", "Mod"),
    *("Ceil", "Floor", "Round", "Sign", "Cast", "CastLike", "IsInf", "IsNaN", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor", "Not"),
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("Atan", "Div", "Log", "Mul"),  # also once a pass has given them a finite spelling
}


def is_elementwise(node: Node) -> bool:
    """Whether the inputs broadcast, and each element of the result follows from one of each."""
    is_listed = node.operator.channels_last is ELEMENTWISE or node.builtin_type in _OTHERS
    return is_listed and not node.custom and not node.operator.static
