"""What trains: sorting a file's tensors into parameters, buffers and constants by how they are used."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto

from jaxonnx._convert.graph import Graph, Node, TensorRecords, has_folded_norm
from jaxonnx._convert.program.naming import before_quantising
from jaxonnx._convert.program.notes import Choice, Group
from jaxonnx._convert.program.sensitivity import precise_tables
from jaxonnx._core import element_type, is_float, is_text, listing

# A constant of this many elements is passed as a buffer, to keep it out of the compiled program.
LARGE_TABLE = 2**18

# What `named_parameters` gives, unlike the names that exporters and optimisers make up.
_ATTRIBUTE_PATH = re.compile(r"(?!val_\d|ortshared_|scalar_tensor|_v_\d|const)[A-Za-z_]\w*(\.\w+)*")
# In the checkpoints of formats 1 and 2, the inputs of a user's own function for these are parameters.
_ONCE_WITHOUT_ROLES = ("CDist", "ConvTransposeWithDynamicPads", "DynamicQuantizeLSTM")
_CONSTANT = Choice("constant")
_FOLDED_NORM = ". The exporter has folded a norm into it, which no longer trains by itself"


def roles_of(graph: Graph, checkpoint_format: int | None = None) -> dict[str, set[str]]:
    """The roles of each value: those that operators declare, and "bias", "weight" and "quantised"."""
    roles: dict[str, set[str]] = defaultdict(set)

    def made_by(name: str) -> str:
        return graph.producers[name].builtin_type if name in graph.producers else ""

    def at_input(node: Node, position: int) -> set[str]:
        declared, role = node.operator, node.operator.roles.get(position)
        if declared.input_name(position) in (*declared.static, *declared.metadata, *declared.best_known):
            return set()
        if node.builtin_type == "Mul" and "DynamicQuantizeLinear" in map(made_by, node.inputs):
            return {"state"}  # the weight's scale, times that of the activations
        if role and not (checkpoint_format and node.custom and declared.op_type in _ONCE_WITHOUT_ROLES):
            return {role, "weight"} if role == "block_scales" else {role}
        if declared.rearranges:
            later = set().union(*(roles[name] for name in node.outputs))
            return later | {"quantised"} if declared.op_type == "DequantizeLinear" else later
        if node.builtin_type == "Add" and made_by(node.inputs[1 - position]) == "MatMul":
            return {"bias"}
        if node.builtin_type in ("Loop", "Scan"):
            return {"fixed"}  # the initial state of a loop
        return {"weight"} if declared.differentiable else set()

    for node in reversed(graph.all_nodes):
        for position, name in enumerate(node.inputs):
            roles[name] |= at_input(node, position)
    return roles


def merged_copies(
    graph: Graph, initializers: Collection[str], proto: ModelProto, records: TensorRecords
) -> dict[str, str]:
    """Map each Identity of an initializer that is a weight of its own to that initializer.

    PyTorch's older exporter stores parameters of equal value once, and names the others this way.
    """
    if records.attributes or _own_marks(proto):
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
    records: TensorRecords,
    arrays: Mapping[str, np.ndarray],
    from_constant_nodes: Collection[str],
    static: Collection[str],
    dequantized: Collection[str],
    checkpoint_format: int | None,
) -> dict[str, Choice]:
    """Each stored tensor's group and the reason, before the user's patterns. `dequantized` are floats."""
    all_roles, from_torch = roles_of(graph, checkpoint_format), proto.producer_name == "pytorch"
    marks = _own_marks(proto) or _torch_marks(records, arrays)
    marks |= {
        name: marks[before_quantising(name)] for name in dequantized if before_quantising(name) in marks
    }
    is_frozen_export = not any(
        is_float(x.dtype) for name, x in arrays.items() if name not in from_constant_nodes
    )
    frequencies = set() if marks or checkpoint_format else precise_tables(graph)[0]

    def by_use(name: str, array: np.ndarray, roles: set[str]) -> Choice:
        assumed = "assumed from its use: the file does not say what trained"
        if marks or (from_torch and (name in from_constant_nodes or "Constant" in name)):
            # PyTorch writes its literals here, and weights only after fusing or freezing them.
            is_fused = name not in from_constant_nodes if marks else is_frozen_export
            return Choice("param", assumed) if is_fused and "learned" in roles else _CONSTANT
        if "learned" in roles:
            return Choice("param", assumed + (_FOLDED_NORM if name.startswith("onnx::Conv") else ""))
        if _is_mask(array) or _is_base_grid(array):
            return _CONSTANT
        if array.size <= 1:
            is_named = from_torch and _ATTRIBUTE_PATH.fullmatch(name)
            trains = ("bias" in roles and array.ndim) or (is_named and roles & {"weight", "bias"})
            return Choice("param", assumed) if trains else _CONSTANT
        if name in frequencies:
            return Choice(
                "buffer", "assumed a table of frequencies, since it only leads to a sine or a cosine"
            )
        if roles & {"weight", "bias"}:
            return Choice("param", assumed)
        return Choice("buffer", "assumed fixed, like the mean and deviation that an input is normalised by")

    def choice(name: str, array: np.ndarray, roles: set[str]) -> Choice:
        if name in static or is_text(array):
            return _CONSTANT
        if name in dequantized and ("learned" in roles or "quantised" not in roles):
            return marks.get(name, Choice("param", "")) if array.size > 1 or "learned" in roles else _CONSTANT
        if name in dequantized and "Constant" in name:
            return _CONSTANT  # a literal of PyTorch's, which a quantiser has moved out of its node
        can_train = is_float(array.dtype) and array.dtype.itemsize > 1
        if "state" in roles or ("quantised" in roles and not can_train):
            is_statistic = any("Norm" in node.operator.op_type for node, _ in graph.uses(name))
            return Choice(
                "buffer", "a running statistic" if is_statistic else "a quantised tensor, or its range"
            )
        if not can_train or not (roles or name in marks):
            return _CONSTANT
        group, reason = marks.get(name) or by_use(name, array, roles)
        if group == "param" and "block_scales" in roles and checkpoint_format != 1:
            return Choice("buffer", "a quantised tensor's scales")
        if group == "frozen" and not roles & {"learned", "bias"}:  # it may be a running statistic
            return Choice("buffer", reason)
        is_folded = any(has_folded_norm(node) for node, _ in graph.readers[name])
        return Choice(group, reason + (_FOLDED_NORM if is_folded else ""))

    choices = {name: choice(name, array, all_roles.get(name, set())) for name, array in arrays.items()}
    for name, array in arrays.items():
        is_table = array.size >= LARGE_TABLE and name in all_roles and not is_text(array)
        if choices[name].group == "constant" and is_table and name not in static and array.dtype != np.int64:
            choices[name] = Choice("buffer", "a table that is too large to compile in")
    return choices


def _own_marks(proto: ModelProto) -> dict[str, Choice]:
    """What `jaxonnx.export` says about its float initializers."""
    groups: dict[str, Group] = {"param": "param", "buffer": "frozen"}
    tensors = proto.graph.initializer if proto.producer_name == "jaxonnx" else ()
    floats = (tensor for tensor in tensors if is_float(element_type(tensor.data_type)))
    return {
        tensor.name: Choice(groups.get(tensor.doc_string, "constant"), "as it was exported")
        for tensor in floats
    }


def _torch_marks(records: TensorRecords, names: Collection[str]) -> dict[str, Choice]:
    """What PyTorch's default exporter says about its initializers."""
    reasons = {
        "param": "a parameter in the source. That it had `requires_grad` is assumed",
        "buffer": "a buffer in the source",
        "constant": "a plain tensor in the source",
    }
    kinds = records.attributes
    marks = {name: Choice(kind, reasons[kind]) for name, kind in kinds.items()}
    # A weight that the exporter transposed loses its mark, but lists what it was made from.
    for name, sources in records.folded_from.items() if kinds else ():
        reason = f"computed by the exporter from {listing(sources)}, and assumed to train in its place"
        marks.setdefault(name, Choice("param", reason) if "param" in map(kinds.get, sources) else _CONSTANT)
    return {name: marks[origin] for name in names if (origin := records.attribute_of(name))} | marks


def _is_mask(array: np.ndarray) -> bool:
    """Attention masks hold -inf or the type's lowest value, as no learned weight does."""
    with np.errstate(invalid="ignore"):
        return bool(array.size) and float(array.min()) <= (-65504 if array.dtype == np.float16 else -1e9)


def _is_base_grid(array: np.ndarray) -> bool:
    """PyTorch writes `affine_grid` as a product with the pixels' homogeneous coordinates."""
    if array.ndim < 3 or array.shape[-2:] not in ((3, 1), (4, 1)) or array.size == 0:
        return False
    return bool((array[..., -1, 0] == 1).all() and (np.abs(array) <= 1).all())
