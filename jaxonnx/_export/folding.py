"""Computing at once what follows from constants alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxonnx._core import is_symbolic
from jaxonnx._export.pairs import Pair, Value, tensors_of

_MOST_FOLDED = 2**16  # elements in a result, unless an operand has more
# NumPy gives the same for these, and need not compile.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"max": np.maximum, "min": np.minimum, "floor": np.floor, "and": np.bitwise_and, "or": np.bitwise_or},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "select_n": lambda which, *cases: np.choose(which, cases)},
}


def is_constant(equation: JaxprEqn, operands: Sequence[Value]) -> bool:
    if equation.effects or "callback" in equation.primitive.name:
        return False
    shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
    are_known = bool(operands) and all(x.group == "constant" for x in tensors_of(*operands))
    return are_known and not is_symbolic(shapes, list(equation.params.values()))


def is_small(equation: JaxprEqn, operands: Sequence[Value]) -> bool:
    """Whether the result is small enough to store. The causal mask of a long sequence is not."""
    most = max(_MOST_FOLDED, *(x.stored.size for x in tensors_of(*operands)))
    return all(math.prod(getattr(v.aval, "shape", ())) <= most for v in (*equation.invars, *equation.outvars))


def folded(equation: JaxprEqn, operands: Sequence[Value]) -> list[Any]:
    name, arrays = equation.primitive.name, [x.known() for x in operands]
    dtype = getattr(equation.outvars[0].aval, "dtype", np.dtype(bool))
    if not any(isinstance(x, Pair) for x in operands):
        if name == "convert_element_type" and (arrays[0].dtype == dtype or arrays[0].dtype.kind in "biu"):
            return [arrays[0].astype(dtype)]
        if name in _IN_NUMPY and dtype in (arrays[-1].dtype, np.bool_):
            with np.errstate(all="ignore"):
                return [_IN_NUMPY[name](*arrays)]
    return jax.tree.leaves(equation.primitive.bind(*map(jnp.asarray, arrays), **equation.params))
