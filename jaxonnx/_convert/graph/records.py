"""What exporters record about the source: each node's call and module, and each stored tensor's origin.

PyTorch's default exporter writes each call, such as `aten.mul.Tensor(%a, %detach)`, into its nodes. Its
optimiser removes `detach` and merges equal tensors, but leaves those calls as they were.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from onnx import GraphProto, ModelProto, ValueInfoProto

from jaxonnx._convert.graph.nodes import Graph, Node

_CALL, _SCOPES, _RULES = (
    "pkg.torch.onnx.fx_node",
    "pkg.torch.onnx.name_scopes",
    "pkg.onnxscript.rewriter.rule_name",
)
STOP_GRADIENT = "jaxonnx.stop_gradient"  # on an Identity
NODE_RECORDS = (_CALL, _SCOPES, _RULES, STOP_GRADIENT)

Kind = Literal["param", "buffer", "constant"]
_KINDS: dict[str, Kind] = {"PARAMETER": "param", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}
_DETACHED = re.compile(r"detach_?(_\d+)?")

_NONE = 99  # an input that no argument stands for
# For the functions with several weights, the argument that each input of their nodes comes from.
_LAYOUTS: dict[str, dict[str, tuple[int | None, ...]]] = {
    "linear": {"Gemm": (0, 1, 2), "MatMul": (0, 1), "Transpose": (1,), "Add": (None, 2)},
    "addmm": {"Gemm": (1, 2, 0)},
    r"conv(olution|(_transpose)?\dd)": {"Conv": (0, 1, 2), "ConvTranspose": (0, 1, 2)},
    r"\w*batch_norm\w*": {"BatchNormalization": (0, 1, 2, 3, 4)},
    "instance_norm": {"InstanceNormalization": (0, 1, 2)},
    "(native_)?layer_norm": {"LayerNormalization": (0, 2, 3)},
    "group_norm": {
        "GroupNormalization": (0, 2, 3),
        "InstanceNormalization": (None, _NONE, _NONE),
        "Mul": (None, 2),
        "Add": (None, 3),
    },
    "masked_fill": {"Where": (1, 2, 0)},
}

Slot = tuple[Node, int]  # a node, and the position of one of its inputs


class SourceCall(NamedTuple):
    """One call in the source, such as "max" with the overload "dim". Variables are written `%name`."""

    result: str
    function: str
    overload: str
    arguments: tuple[str, ...]

    @property
    def variables(self) -> list[str]:
        return re.findall(r"%(\w+)", " ".join(self.arguments))

    def argument(self, position: int, default: str = "None") -> str:
        return self.arguments[position] if position < len(self.arguments) else default

    def layout(self, node: Node) -> tuple[int | None, ...] | None:
        """The argument behind each of the node's inputs, if this function is one with a known layout."""
        found = (layout for name, layout in _LAYOUTS.items() if re.fullmatch(name, self.function))
        return next((layout.get(node.builtin_type, ()) for layout in found), None)


def source_call(node: Node) -> SourceCall | None:
    head, _, rest = node.metadata.get(_CALL, "").partition("](args = (")
    if not (found := re.match(r"%(\w+) : \S* ?= call_function\[target=torch\.ops\.\w+\.(\w+)\.(\w+)$", head)):
        return None
    arguments = re.findall(r"\[[^\[\]]*\]|[^, ][^,]*", rest.rpartition("), kwargs = ")[0])
    return SourceCall(found[1], found[2], found[3], tuple(arguments))


def source_calls(nodes: Iterable[Node]) -> dict[SourceCall, list[Node]]:
    """The nodes that each call became."""
    calls = defaultdict(list)
    for node in nodes:
        if node.metadata and (call := source_call(node)):
            calls[call].append(node)
    return calls


def source_module(node: Node) -> str | None:
    scopes = _quoted(node.metadata.get(_SCOPES, ""))
    module = scopes[-2] if len(scopes) > 1 else ""  # the last is the operator
    return None if not scopes else "" if module.startswith("_empty_nn_module_stack") else module


def was_training(norm: Node) -> bool:
    """Whether a BatchNormalization was exported in training mode. Some exporters only record that."""
    is_written_so = norm.attributes.get("training_mode") or any(norm.outputs[1:])
    return bool(is_written_so) or "batch_norm_legit_functional" in norm.metadata.get(_CALL, "")


def has_folded_norm(node: Node) -> bool:
    return "FuseBatchNorm" in node.metadata.get(_RULES, "")


def source_variables(
    call: SourceCall,
    nodes: Sequence[Node],
    variable_of: Callable[[str], str],
    is_literal: Callable[[str], bool],
) -> dict[Slot, str]:
    """The variable behind each outside input of a call's nodes: "" for none, and no entry if unclear.

    Args:
        variable_of: The variable that a value is called by where it is made.
        is_literal: Whether a value is stored, and not known to come from a variable.
    """
    made = {name for node in nodes for name in node.outputs}
    found, variables = dict[Slot, str](), call.variables
    slots = {
        (node, position): name
        for node in nodes
        for position, name in enumerate(node.inputs)
        if name and name not in made and node.operator.input_name(position) not in node.operator.metadata
    }
    if call.layout(nodes[0]) is not None:
        for node, position in slots:
            index = (*(call.layout(node) or ()), *[None] * len(node.inputs))[position]
            if index is not None:
                found[node, position] = "".join(re.findall(r"^%(\w+)", call.argument(index)))
        return found
    # A value that still has its variable's name needs no guess. Those at the same position go first.
    unused = dict(enumerate(variables))
    for is_strict in (True, False):
        for slot, name in slots.items():
            fitting = (
                i for i, x in unused.items() if x == variable_of(name) and (i == slot[1] or not is_strict)
            )
            if slot not in found and (index := next(fitting, None)) is not None:
                found[slot] = unused.pop(index)
    # The others are paired in their order.
    left = {slot: name for slot, name in slots.items() if slot not in found}
    names = list(dict.fromkeys(x for x in unused.values() if not x.startswith("scalar_tensor")))
    unnamed = {slot: name for slot, name in left.items() if variable_of(name) not in variables}
    for choice in (unnamed, {s: x for s, x in unnamed.items() if not is_literal(x)}, left):
        values = list(dict.fromkeys(choice.values()))
        if names and len(values) == len(names):
            return found | {slot: names[values.index(name)] for slot, name in choice.items()}
        if names and len(choice) == len(names):
            return found | dict(zip(choice, names))
    return found if names else found | dict.fromkeys(unnamed, "")


def detached(graph: Graph, is_constant: Callable[[str], bool]) -> tuple[set[str], set[tuple[str, int]]]:
    """Where the source stopped gradients: values, and inputs by their node's first result and position."""
    values = {node.outputs[0] for node in graph.all_nodes if STOP_GRADIENT in node.metadata}
    inputs = set()

    def variable_of(name: str) -> str:
        call = source_call(graph.producers[name]) if name in graph.producers else None
        return call.result if call else name

    for call, nodes in source_calls(
        n for n in graph.all_nodes if "detach" in n.metadata.get(_CALL, "")
    ).items():
        if _DETACHED.fullmatch(call.function):
            values.update(node.outputs[0] for node in nodes if node.builtin_type == "Identity")
            continue
        for (node, position), variable in source_variables(call, nodes, variable_of, is_constant).items():
            if _DETACHED.fullmatch(variable) and node.inputs[position] not in values:
                inputs.add((node.outputs[0], position))
    return values, inputs


class TensorRecords:
    """What a file says about its stored tensors.

    Attributes:
        attributes: The source's parameters, buffers and plain tensors by their names, with their kinds.
        by_variable: The attribute that each variable of the calls stands for.
        folded_from: For a tensor that the exporter computed, the attributes that went into it.
        detached_outputs: The outputs that the source gave without a gradient.
    """

    def __init__(self, proto: ModelProto) -> None:
        graph = proto.graph
        signature = _metadata(graph, "pkg.torch.export.ExportedProgram.graph_signature")
        listed = re.findall(rf"(?m)^(\w+): ({'|'.join(_KINDS)}) target='(.*?)'", signature)
        self.attributes = {name: _KINDS[kind] for _, kind, name in listed}
        self.by_variable = {variable: name for variable, _, name in listed}
        described = [value for value in (*graph.value_info, *graph.input) if value.metadata_props]
        for value in described:
            if kind := _KINDS.get(_metadata(value, "pkg.torch.export.graph_signature.InputSpec.kind")):
                self.attributes[value.name] = kind
        sources = {v.name: _quoted(_metadata(v, "pkg.onnxscript.optimizer.folded_from")) for v in described}
        self.folded_from = {
            name: [x for x in found if x in self.attributes] for name, found in sources.items() if found
        }
        originals = {
            value.name: _metadata(value, "pkg.torch.onnx.original_node_name") for value in graph.output
        }
        self.detached_outputs = {
            name for name, original in originals.items() if _DETACHED.fullmatch(original)
        }

    def attribute_of(self, name: str) -> str:
        """The one attribute that a stored tensor is, or was computed from; else ""."""
        sources = self.folded_from.get(name, ())
        choices = (name, re.sub(r"#\d+$", "", name), *(sources if len(sources) == 1 else ()))
        return next((choice for choice in choices if choice in self.attributes), "")


def _metadata(message: GraphProto | ValueInfoProto, key: str) -> str:
    return next((str(entry.value) for entry in message.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)
