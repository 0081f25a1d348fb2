"""The same weights in another graph: the one for inference, or the one that `from_torch` kept to train."""

from collections.abc import Iterator, MutableSequence

from onnx import GraphProto, ModelProto, NodeProto, helper

from jaxonnx._convert.files import graphs_of


def switch_to_inference(proto: ModelProto) -> bool:
    """Make Dropout pass its input on, and norms read their running statistics. Says whether any did not."""
    has_changed = False
    for nodes in _node_lists(proto):
        for node in [node for node in nodes if node.domain in ("", "ai.onnx")]:
            if node.op_type == "Dropout" and any(node.input[2:]):
                del node.input[2:]
                has_changed = True
            elif node.op_type == "BatchNormalization":
                modes = [a for a in node.attribute if a.name == "training_mode" and (a.i or a.ref_attr_name)]
                has_changed |= bool(modes or node.output[1:])
                for attribute in modes:
                    node.attribute.remove(attribute)
                statistics = zip(node.output[1:], [*node.input[3:5]] * 2)
                nodes.extend(helper.make_node("Identity", [old], [new]) for new, old in statistics if new)
                del node.output[1:]
    return has_changed


def switch_to_training_graph(proto: ModelProto) -> list[str]:
    """Put the training graph in the main one's place. Gives the buffers whose new values end its outputs."""
    (info,), graph = proto.training_info, proto.graph
    for field in ("node", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(info.algorithm)
    return [binding.key for binding in info.update_binding]


def _node_lists(proto: ModelProto) -> Iterator[MutableSequence[NodeProto]]:
    owners: list[GraphProto] = [proto.graph, *proto.functions]
    for owner in owners:
        owners += [
            graph for node in owner.node for attribute in node.attribute for graph in graphs_of(attribute)
        ]
        yield owner.node
