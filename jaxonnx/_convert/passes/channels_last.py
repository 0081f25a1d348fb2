"""Keeping the channels last from one convolution to the next, which XLA does not do by itself.

Each node that can work on that layout becomes a variant which does. The tensor under the file's name is then
a transpose of the variant's result, and is computed only if something else reads it.
"""

from dataclasses import replace

from jaxonnx._convert.graph import Graph, Node, channels_last_variant, derived
from jaxonnx._convert.passes.rewriting import Settings, call, internal
from jaxonnx._core import Array, require_rank
from jaxonnx._kernels import to_channels_first, to_channels_last

internal("ToChannelsFirst")(to_channels_first)


@internal("ToChannelsLast")
def _to_channels_last(x: Array) -> Array:
    require_rank(x, "x", 3, or_more=True)
    return to_channels_last(x)


def channels_last(graph: Graph, _: Settings) -> Graph:
    layouts = (node.operator.channels_last for node in graph.all_nodes)
    return graph.mapped(_rewritten) if any(layout and layout.is_preferred for layout in layouts) else graph


def _rewritten(graph: Graph) -> Graph:
    last: dict[str, str] = {}  # each image's name, and that of its form with the channels last
    nodes: list[Node] = []

    def moved_name(name: str) -> str:
        last[name] = derived(name, "with channels last")
        return last[name]

    for node in graph.nodes:
        layout = node.operator.channels_last if node.outputs[0] else None
        if layout and layout.is_preferred and node.inputs[0] not in last:
            nodes.append(call(node, "jaxonnx::ToChannelsLast", node.inputs[:1], moved_name(node.inputs[0])))
        images = node.inputs if layout and layout.any_input else node.inputs[:1]
        if not layout or last.keys().isdisjoint(images):
            nodes.append(node)
            continue
        moved = {"moved": tuple(name in last for name in images)} if layout.any_input else {}
        variant = replace(
            node.with_inputs({i: last[name] for i, name in enumerate(images) if name in last}),
            operator=channels_last_variant(node.operator),
            outputs=(moved_name(node.outputs[0]), *node.outputs[1:]),
            attributes={**node.attributes, **moved},
            origin=node.origin or node,
        )
        nodes += [variant, call(node, "jaxonnx::ToChannelsFirst", variant.outputs[:1], node.outputs[0])]
    return replace(graph, nodes=tuple(nodes))
