"""What trains: sorting a file's tensors into parameters, buffers and constants by how they are used."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias

import numpy as np
from onnx import ModelProto

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.program.naming import before_quantising
from jaxonnx._core import element_type, is_float, is_text

Group: TypeAlias = Literal["param", "buffer", "constant"]

# A constant of this many elements is passed as a buffer, to keep it out of the compiled program.
LARGE_TABLE = 2**18


# What `named_parameters` gives, unlike the names that exporters and optimisers make up.
_ATTRIBUTE_PATH = re.compile(r"(?!val_\d|ortshared_|scalar_tensor|_v_\d|const)[A-Za-z_]\w*(\.\w+)*")


class Uses:
    """The roles of each value: those that operators declare, and "bias", "weight" and "quantised"."""

    def __init__(self, graph: Graph) -> None:
        self.roles: dict[str, set[str]] = defaultdict(set)
        self.producers = graph.producers
        for node in reversed(graph.all_nodes):
            for position, name in enumerate(node.inputs):
                self.roles[name] |= self._roles(node, position)

    def _roles(self, node: Node, position: int) -> set[str]:
        declared, role = node.operator, node.operator.roles.get(position)
        if declared.input_name(position) in (*declared.static, *declared.metadata, *declared.best_known):
            return set()
        if self._rescales_integer_product(node):
            return {"state"}
        if role:
            return {role, "weight"} if role == "block_scales" else {role}
        if declared.rearranges:
            roles = set().union(*(self.roles[name] for name in node.outputs))
            return roles | {"quantised"} if declared.op_type == "DequantizeLinear" else roles
        if node.builtin_type == "Add" and self._made_by(node.inputs[1 - position]) == "MatMul":
            return {"bias"}
        if node.builtin_type in ("Loop", "Scan"):
            return {"fixed"}  # the initial state of a loop
        return {"weight"} if declared.differentiable else set()

    def _made_by(self, name: str) -> str:
        return self.producers[name].builtin_type if name in self.producers else ""

    def _rescales_integer_product(self, node: Node) -> bool:
        """Dynamic quantisation multiplies the weight's scale by that of the activations."""
        return node.builtin_type == "Mul" and "DynamicQuantizeLinear" in map(self._made_by, node.inputs)


def block_scales(graph: Graph) -> set[str]:
    return {name for name, roles in Uses(graph).roles.items() if "block_scales" in roles}


def merged_copies(graph: Graph, initializers: Collection[str], proto: ModelProto) -> dict[str, str]:
    """Map each Identity of an initializer that is a weight of its own to that initializer.

    PyTorch's older exporter stores parameters of equal value once, and names the others this way.
    """
    if _own_marks(proto) or _torch_marks(proto):
        return {}
    identities = {
        node for node in graph.nodes if node.builtin_type == "Identity" and node.inputs[0] in initializers
    }
    used = {name for node in graph.nodes if node not in identities for name in node.reads}
    copies = {}
    for node in graph.nodes:
        if node in identities and node.outputs[0] in used:
            if node.inputs[0] in used:
                copies[node.outputs[0]] = node.inputs[0]
            used.add(node.inputs[0])  # an initializer with no direct use stands for its first Identity
    return copies


def classify(
    proto: ModelProto,
    graph: Graph,
    arrays: Mapping[str, np.ndarray],
    from_constant_nodes: Collection[str],
    static: Collection[str],
    dequantized: Collection[str] = (),
) -> dict[str, Group]:
    """The group of each stored tensor, before the user's overrides. `dequantized` ones come as floats."""
    uses = Uses(graph)
    marks = _own_marks(proto) or _torch_marks(proto)
    for name in dequantized:
        if before_quantising(name) in marks:
            marks[name] = marks[before_quantising(name)]
    from_torch = proto.producer_name == "pytorch"
    frozen_export = not any(
        is_float(a.dtype) for name, a in arrays.items() if name not in from_constant_nodes
    )

    def group(name: str, array: np.ndarray) -> Group:
        roles = uses.roles.get(name, set())
        if name in static or is_text(array):
            return "constant"
        if name in dequantized and ("learned" in roles or "quantised" not in roles):
            return marks.get(name, "param") if array.size > 1 or "learned" in roles else "constant"
        if name in dequantized and "Constant" in name:
            return "constant"  # a literal of PyTorch's, which a quantiser has moved out of its node
        can_train = is_float(array.dtype) and array.dtype.itemsize > 1
        if "state" in roles or ("quantised" in roles and not can_train):
            return "buffer"
        if not can_train or not (roles or name in marks):
            return "constant"
        if name in marks:
            return marks[name]
        if marks or (from_torch and (name in from_constant_nodes or "Constant" in name)):
            # PyTorch writes its literals here, and weights only after fusing or freezing them.
            fused = name not in from_constant_nodes if marks else frozen_export
            return "param" if fused and "learned" in roles else "constant"
        if "learned" in roles:
            return "param"
        if _is_mask(array) or _is_base_grid(array):
            return "constant"
        if array.size <= 1:
            named = from_torch and _ATTRIBUTE_PATH.fullmatch(name)
            trains = ("bias" in roles and array.ndim) or (named and roles & {"weight", "bias"})
            return "param" if trains else "constant"
        return "param" if roles & {"weight", "bias"} else "buffer"

    groups = {name: group(name, array) for name, array in arrays.items()}
    for name, array in arrays.items():
        is_table = array.size >= LARGE_TABLE and name in uses.roles and not is_text(array)
        if groups[name] == "constant" and is_table and name not in static and array.dtype != np.int64:
            groups[name] = "buffer"
        if groups[name] == "param" and "block_scales" in uses.roles.get(name, ()):
            groups[name] = "buffer"
    return groups


def _own_marks(proto: ModelProto) -> dict[str, Group]:
    """What `jaxonnx.export` says about its float initializers."""
    groups: dict[str, Group] = {"param": "param", "buffer": "buffer"}
    tensors = proto.graph.initializer if proto.producer_name == "jaxonnx" else ()
    return {
        t.name: groups.get(t.doc_string, "constant") for t in tensors if is_float(element_type(t.data_type))
    }


def _torch_marks(proto: ModelProto) -> dict[str, Group]:
    """What PyTorch's default exporter says about its initializers."""
    notes = {entry.key: str(entry.value) for entry in proto.graph.metadata_props}
    signature = notes.get("pkg.torch.export.ExportedProgram.graph_signature", "")
    groups: dict[str, Group] = {"PARAMETER": "param", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}
    marks = {
        name: groups[group] for group, name in re.findall(f"({'|'.join(groups)}) target='(.*?)'", signature)
    }
    folded = {}
    for value in (*proto.graph.value_info, *proto.graph.input):
        for entry in value.metadata_props:
            if entry.key == "pkg.torch.export.graph_signature.InputSpec.kind" and entry.value in groups:
                marks[value.name] = groups[entry.value]
            elif entry.key == "pkg.onnxscript.optimizer.folded_from":
                folded[value.name] = re.findall("'(.*?)'", str(entry.value))
    # A weight that the exporter transposed loses its mark, but lists what it was made from.
    for name, sources in folded.items() if signature else ():
        marks.setdefault(name, "param" if "param" in map(marks.get, sources) else "constant")
    return marks


def _is_mask(array: np.ndarray) -> bool:
    """Attention masks hold -inf or the type's lowest value, as no learned weight does."""
    with np.errstate(invalid="ignore"):
        return bool(array.size) and float(array.min()) <= (-65504 if array.dtype == np.float16 else -1e9)


def _is_base_grid(array: np.ndarray) -> bool:
    """PyTorch spells `affine_grid` as a product with the pixels' homogeneous coordinates."""
    if array.ndim < 3 or array.shape[-2:] not in ((3, 1), (4, 1)) or array.size == 0:
        return False
    return bool((array[..., -1, 0] == 1).all() and (np.abs(array) <= 1).all())
