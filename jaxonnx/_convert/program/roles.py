"""What trains: sorting a file's tensors into parameters, buffers and constants by how they are used."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypeAlias

import numpy as np
from onnx import ModelProto

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._core import InvalidError, is_float, is_text, listing

Kind: TypeAlias = Literal["param", "buffer", "constant"]

# A constant of this many elements is passed as a buffer, to keep it out of the compiled program.
LARGE_TABLE = 2**18


def _slots(**positions: Iterable[int]) -> frozenset[tuple[str, int]]:
    return frozenset((op_type, position) for op_type, some in positions.items() for position in some)


def _microsoft_slots(**positions: Iterable[int]) -> frozenset[tuple[str, int]]:
    """Slots by a node's `kind`, so that they say nothing about a user's function of the same name."""
    return frozenset((f"com.microsoft::{op_type}", position) for op_type, position in _slots(**positions))


# These only rearrange or retype a tensor, so the uses of their results are its uses.
_VIEWS = frozenset(
    {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Identity", "Pad", "QuantizeLinear", "Reshape"}
    | {"DequantizeLinear", "Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
# The weights of a layer, which train even when they have a single element.
_LAYER = _slots(
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "Gemm", "BatchNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "PRelu", "MatMul"), (1,)),
    **dict.fromkeys(("RNN", "GRU"), (1, 2, 3)),
    LSTM=(1, 2, 3, 7),
    DeformConv=(1, 3),
) | _microsoft_slots(ConvTransposeWithDynamicPads=(1, 3), DynamicQuantizeLSTM=(3, 7))
# Running statistics, and quantised weights with their scales and zero points.
_STATE = _slots(
    BatchNormalization=(3, 4),
    QuantizeLinear=(1, 2),
    DequantizeLinear=(1, 2),
    DequantizePacked=(0,),
    MatMulInteger=range(4),
    ConvInteger=range(4),
    QLinearMatMul=range(8),
    QLinearConv=range(9),
    MatMulNBits=(1, 2, 3, 4),
    DynamicQuantizeMatMul=(1, 2, 3),
    MatMulIntegerToFloat=range(6),
    QAttention=(1, 3, 4, 6, 7),
    QGemm=range(9),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), range(8)),
) | _microsoft_slots(DynamicQuantizeLSTM=(1, 2, 8, 9, 10, 11))
# Scales that are buffers where they would otherwise be parameters. A checkpoint may have them as either.
_BLOCK_SCALES = _slots(GatherBlockQuantized=(2,), GroupQueryAttention=(12, 13))
# A gradient reaches these, but what stands there is almost never learned.
_FIXED = _slots(
    **dict.fromkeys(("Sub", "Div", "Pow", "Min", "Max", "Mod"), (0, 1)),
    Clip=(1, 2),
    Pad=(2,),
    Resize=(1,),
    GridSample=(1,),
    RoiAlign=(1,),
    OneHot=(2,),
    Dropout=(1,),
    STFT=(2,),
    RotaryEmbedding=(1, 2, 3),
    GroupQueryAttention=(7, 8),
    RNN=(5,),
    GRU=(5,),
    LSTM=(5, 6),
    NegativeLogLikelihoodLoss=(2,),
    SoftmaxCrossEntropyLoss=(2,),
) | _microsoft_slots(CDist=(0, 1), DynamicQuantizeLSTM=(5, 6))
# What `named_parameters` gives, unlike the names that exporters and optimisers make up.
_ATTRIBUTE_PATH = re.compile(r"(?!val_\d|ortshared_|scalar_tensor|_v_\d|const)[A-Za-z_]\w*(\.\w+)*")


class _Uses:
    """The roles of each value: "layer", "bias", "weight", "state", "quantised", "scale", "fixed"."""

    def __init__(self, graph: Graph) -> None:
        self.roles: dict[str, set[str]] = defaultdict(set)
        nodes = list(graph.walk())
        self.producers = {name: node for node in nodes for name in node.outputs}
        for node in reversed(nodes):
            for position, name in enumerate(node.inputs):
                self.roles[name] |= self._roles(node, position)

    def _roles(self, node: Node, position: int) -> set[str]:
        declared = node.operator
        slots = {(declared.op_type, position), (node.kind, position)}
        parameter = declared.input_name(position)
        if parameter in (*declared.static, *declared.metadata, *declared.helpful):
            return set()
        if slots & _STATE or self._rescales_integer_product(node):
            return {"state"}
        if slots & _BLOCK_SCALES:
            return {"weight", "scale"}
        if slots & _FIXED:
            return {"fixed"}
        if node.kind in _VIEWS:
            roles = set().union(*(self.roles[name] for name in node.outputs))
            return roles | {"quantised"} if node.kind == "DequantizeLinear" else roles
        if slots & _LAYER or (node.kind == "Add" and self._made_by(node.inputs[1 - position]) == "MatMul"):
            return {"layer" if slots & _LAYER else "bias"}
        if node.kind in ("Loop", "Scan"):
            return {"fixed"}  # the initial state of a loop
        return {"weight"} if declared.differentiable else set()

    def _made_by(self, name: str) -> str:
        return self.producers[name].kind if name in self.producers else ""

    def _rescales_integer_product(self, node: Node) -> bool:
        """Dynamic quantisation multiplies the weight's scale by that of the activations."""
        return node.kind == "Mul" and "DynamicQuantizeLinear" in map(self._made_by, node.inputs)


def block_scales(graph: Graph) -> set[str]:
    return {name for name, roles in _Uses(graph).roles.items() if "scale" in roles}


def merged_copies(graph: Graph, initializers: Collection[str], proto: ModelProto) -> dict[str, str]:
    """Map each Identity of an initializer that is a weight of its own to that initializer.

    PyTorch's older exporter stores parameters of equal value once, and names the others this way.
    """
    if _torch_marks(proto):
        return {}
    identities = {node for node in graph.nodes if node.kind == "Identity" and node.inputs[0] in initializers}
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
) -> dict[str, Kind]:
    """The kind of each stored tensor, before the user's overrides."""
    uses = _Uses(graph)
    marks = _torch_marks(proto)
    from_torch = proto.producer_name == "pytorch"
    frozen_export = not any(
        is_float(a.dtype) for name, a in arrays.items() if name not in from_constant_nodes
    )

    def kind(name: str, array: np.ndarray) -> Kind:
        roles = uses.roles.get(name, set())
        if name in static or is_text(array):
            return "constant"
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
            return "param" if fused and "layer" in roles else "constant"
        if "layer" in roles:
            return "param"
        if _is_mask(array) or _is_base_grid(array):
            return "constant"
        if array.size <= 1:
            named = from_torch and _ATTRIBUTE_PATH.fullmatch(name)
            trains = ("bias" in roles and array.ndim) or (named and roles & {"weight", "bias"})
            return "param" if trains else "constant"
        return "param" if roles & {"weight", "bias"} else "buffer"

    kinds = {name: kind(name, array) for name, array in arrays.items()}
    for name, array in arrays.items():
        is_table = array.size >= LARGE_TABLE and name in uses.roles and not is_text(array)
        if kinds[name] == "constant" and is_table and name not in static and array.dtype != np.int64:
            kinds[name] = "buffer"
        if kinds[name] == "param" and "scale" in uses.roles.get(name, ()):
            kinds[name] = "buffer"
    return kinds


def _torch_marks(proto: ModelProto) -> dict[str, Kind]:
    """What PyTorch's default exporter says about its initializers."""
    notes = {entry.key: str(entry.value) for entry in proto.graph.metadata_props}
    signature = notes.get("pkg.torch.export.ExportedProgram.graph_signature", "")
    kinds: dict[str, Kind] = {"PARAMETER": "param", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}
    marks = {name: kinds[kind] for kind, name in re.findall(f"({'|'.join(kinds)}) target='(.*?)'", signature)}
    folded = {}
    for value in (*proto.graph.value_info, *proto.graph.input):
        for entry in value.metadata_props:
            if entry.key == "pkg.torch.export.graph_signature.InputSpec.kind" and entry.value in kinds:
                marks[value.name] = kinds[entry.value]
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


def override(
    kinds: dict[str, Kind],
    arrays: Mapping[str, np.ndarray],
    static: Collection[str],
    trainable: Iterable[str] | str,
    frozen: Iterable[str] | str,
) -> None:
    """Apply the user's names and patterns. Where both lists match, the more specific entry wins."""
    can_train = [n for n, array in arrays.items() if is_float(array.dtype) and n not in static]
    thawed = _matches(trainable, can_train, "trainable", "a float tensor that does not decide a shape")
    fixed = _matches(frozen, list(arrays), "frozen", "a stored tensor")
    for name in arrays:
        # A wildcard does not reach literals and running statistics unless it says more than "*".
        reaches = thawed.get(name, -1) > (-1 if kinds[name] == "param" else 0)
        if reaches and thawed[name] > fixed.get(name, -1):
            kinds[name] = "param"
        elif name in fixed and kinds[name] == "param":
            kinds[name] = "buffer"


def _matches(patterns: Iterable[str] | str, names: list[str], argument: str, expected: str) -> dict[str, int]:
    """For each name that matches, how specific its best pattern is."""
    scores: dict[str, int] = {}
    exact = set(names)
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        hits = [pattern] if pattern in exact else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not hits:
            raise InvalidError(
                f"{argument}: {pattern!r} matches nothing, expected the name or glob pattern of {expected}: "
                + listing(names)
            )
        for name in hits:
            scores[name] = max(scores.get(name, 0), len(pattern.replace("*", "")) + (name == pattern))
    return scores
