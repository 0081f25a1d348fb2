"""Adding nodes to the graph: each only once, and none that changes nothing or only rearranges a constant."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

from jaxonnx._core import is_symbolic, surely
from jaxonnx._export.graph import Node, Scope, Shape, Tensor
from jaxonnx._export.opsets import at_opset
from jaxonnx._export.sizes import Sizes


class Builder:
    """Makes the tensors and nodes of one file."""

    def __init__(self, opset: int, inputs: Sequence[Tensor]) -> None:
        self.opset = opset
        self.domains: dict[str, int] = {}  # the other opsets that imported models need
        self.scopes = [Scope(list(inputs))]
        self.origin: Sequence[Any] = ()  # the jaxpr equations being translated, outermost first
        self._constants: dict[Any, Tensor] = {}
        self.sizes = Sizes(self, inputs)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        try:
            yield scope
        finally:
            self.scopes.pop()

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype)
        content = tuple(array.flat) if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
        made = Tensor(array.dtype, array.shape, stored=array, group="constant", is_fixed=True)
        return self._constants.setdefault((array.dtype, array.shape, content), made)

    def add(self, node: Node) -> None:
        """Place a node as it is."""
        node.scope, node.origin = node.scope or self.scopes[-1], self.origin
        for tensor in filter(None, node.outputs):
            tensor.node = node

    def nodes(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        types: Sequence[tuple[Any, Shape]],
        **attributes: Any,
    ) -> list[Tensor]:
        """A node, given as the newest opset has it, with outputs of these types and shapes."""
        key = (op_type, *inputs, len(types), repr(sorted(attributes.items())))
        is_plain = not any(isinstance(value, Scope | np.ndarray) for value in attributes.values())
        if is_plain and (found := next((s.made[key] for s in self.scopes if key in s.made), None)):
            return found
        is_fixed = is_plain and all(tensor.is_fixed for tensor in filter(None, inputs))
        scope = self.scopes[0 if is_fixed else -1]  # work on weights stays out of loops
        outputs = [Tensor(np.dtype(dtype), tuple(shape), is_fixed=is_fixed) for dtype, shape in types]
        self.add(at_opset(Node(op_type, inputs, attributes, outputs, scope), self.opset, self.constant))
        if is_plain:
            scope.made[key] = outputs
        return outputs

    def node(
        self, op_type: str, inputs: Sequence[Tensor | None], dtype: Any, shape: Shape, **given: Any
    ) -> Tensor:
        return self.nodes(op_type, inputs, [(dtype, shape)], **given)[0]

    def like(
        self, op_type: str, x: Tensor, *others: Tensor | None, shape: Any = None, **given: Any
    ) -> Tensor:
        """A node whose result has the type of its first input and, by default, its shape."""
        return self.node(op_type, [x, *others], x.dtype, x.shape if shape is None else shape, **given)

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        dtype = np.dtype(dtype)
        if x.dtype is not None and x.dtype == dtype:
            return x
        if x.constant is not None:
            with np.errstate(all="ignore"):
                return self.constant(x.constant.astype(dtype))
        if (source := _source(x, "Cast")) and _loses_nothing(source, x.dtype):
            return self.cast(source, dtype)
        return self.node("Cast", [x], dtype, x.shape, **cast_attributes(dtype))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return x
        if x.constant is not None:
            return self.constant(x.constant.transpose(order))
        if x.node and (source := _source(x, "Transpose")):
            return self.transpose(source, [x.node.attributes["perm"][axis] for axis in order])
        return self.like("Transpose", x, shape=[x.shape[axis] for axis in order], perm=list(map(int, order)))

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.constant is not None and not is_symbolic(shape):
            return self.constant(x.constant.reshape(shape))
        if source := _source(x, "Reshape"):
            return self.reshape(source, shape)
        # 0 copies a size and -1 takes what is left, which spares the nodes that would compute free sizes.
        free = [axis for axis, size in enumerate(shape) if is_symbolic(size)]
        copied = [axis for axis in free if x.shape[axis : axis + 1] == (shape[axis],)]
        if len(free) - len(copied) <= 1 and surely(lambda: all(size >= 1 for size in shape)):
            target = [0 if axis in copied else -1 if axis in free else n for axis, n in enumerate(shape)]
            return self.like("Reshape", x, self.sizes.vector(target), shape=shape)
        return self.like("Reshape", x, self.sizes.vector(shape), shape=shape, allowzero=1)

    def expand(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        """`x`, which has the rank of `shape`, repeated along its axes of size 1."""
        if x.shape == tuple(shape):
            return x
        if x.constant is not None and not is_symbolic(shape) and np.prod(shape) <= 1024:
            return self.constant(np.broadcast_to(x.constant, shape))
        counts = [1 if size == old else size for size, old in zip(shape, x.shape)]
        return self.like("Expand", x, self.sizes.vector(counts), shape=shape)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        node, whole = parts[0].node, _source(parts[0], "Split")
        if node and whole and node.attributes.get("axis") == axis and list(node.outputs) == list(parts):
            return whole
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.like("Concat", *parts, shape=shape, axis=axis)


def cast_attributes(dtype: np.dtype) -> dict[str, Any]:
    """As in JAX, a number too large for a float8 type becomes infinite or NaN."""
    overflow = {"saturate": 0} if dtype.name.startswith("float8") else {}
    return {"to": helper.np_dtype_to_tensor_dtype(dtype), **overflow}


def _source(x: Tensor, op_type: str) -> Tensor | None:
    """What `x` is made from, if by one of our own nodes of this type."""
    node = x.node
    return node.inputs[0] if node and node.op_type == op_type and not node.is_verbatim else None


def _loses_nothing(x: Tensor, target: np.dtype) -> bool:
    """Whether casting `x` keeps all its values."""
    source = x.dtype
    if source is None:
        return False
    if source.kind in "iu" and jax.dtypes.canonicalize_dtype(source) == target:
        return True  # in JAX's 32-bit mode the narrow type stands for the wide one
    is_wider = source.kind == target.kind != "V" and np.can_cast(source, target)
    return is_wider or source == np.bool_ or (source, target) == (jnp.bfloat16, np.float32)
