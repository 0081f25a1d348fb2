"""Adding an input to an intermediate tensor. The gradient of that input is the tensor's own."""

from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, derived, role_of
from jaxonnx._convert.passes.rewriting import Settings, call, internal
from jaxonnx._core import Array


def offset_of(name: str) -> str:
    """The name under which a call feeds what is added to a tensor."""
    return derived(name, "offset")


def added_offsets(graph: Graph, _: Settings) -> Graph:
    fed = set(graph.inputs)

    def rewrite(node: Node) -> list[Node] | None:
        before = {name: derived(name, "before its offset") for name in node.outputs if offset_of(name) in fed}
        sums = [call(node, "jaxonnx::AddOffset", [x, offset_of(name)], name) for name, x in before.items()]
        return [replace(node, outputs=tuple(before.get(y, y) for y in node.outputs)), *sums] if sums else None

    return graph.replacing(rewrite) if any(map(role_of, fed)) else graph


@internal("AddOffset")
def _add_offset(x: Array, offset: Array) -> Array:
    return x + offset.astype(x.dtype)
