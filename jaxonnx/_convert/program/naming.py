"""Naming each weight by its module, where an exporter has made up a name such as `onnx::MatMul_787`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from onnx import ModelProto

from jaxonnx._convert.graph import Graph, Node, TensorRecords, in_file, source_module

Shapes = Mapping[str, tuple[int, ...]]

_LAYER = ("", "weight", "bias")
_NORM = (*_LAYER, "running_mean", "running_var")
_RECURRENT = ("", "weight_ih", "weight_hh", "bias")
# What PyTorch calls the tensor at each input.
_LEAVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "PRelu"), _LAYER),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _LAYER),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization", "Attention", "QAttention"), _LAYER),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat"), _LAYER[:2]),
    **dict.fromkeys(("MatMulNBits", "DynamicQuantizeMatMul", "DeformConv"), _LAYER[:2]),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ("", "", "", "weight")),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), ("weight",)),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), _RECURRENT),
    "BatchNormalization": _NORM,
}
_EITHER_OPERAND = {
    "MatMul": "weight",
    "FusedMatMul": "weight",
    "Einsum": "weight",
    "Mul": "weight",
    "Add": "bias",
}

# What ONNX Runtime's quantisers add to a weight's name, for the quantised tensor and for its range.
_QUANTISED = re.compile(r"(_quantized|(_DQ)?_Q\d+(G\d+)?)$")
_RANGES = re.compile(r"(?:_quantized|_DQ)?(_scales?|_zero_points?)$")
_MADE_UP = re.compile(r"^\d+$|:|^/|/[^/.]*$|^(val|_v|ortshared|const\w*?)_+\d")
_PADDLE = re.compile(r"(.+)\.[wb]_\d+(_deepcopy_\d+)*")
_OLD_PADDLE = re.compile(r"(.+)_(weights|scale|offset|mean|variance)")
# Scopes that TensorFlow adds around a model, and inside a layer.
_AROUND = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|(jax2tf|p?jit)_\w*|import")
_INSIDE = re.compile(r"(Tensordot|einsum|batchnorm|embedding_lookup|MatMul|BiasAdd|Conv\dD)(_\d+)?")


def before_quantising(name: str) -> str:
    """The name that a quantised tensor had in the float model."""
    return _QUANTISED.sub("", name)


def module_of(node: Node, weight: str = "") -> str:
    """The source's module that a node is part of, as recorded or as its names tell; else ""."""
    node = node.origin or node
    if (module := source_module(node)) is not None:
        return module
    return next(filter(None, map(_module_in, (node.name, in_file(node.outputs[0]), weight))), "")


def module_names(
    proto: ModelProto, graph: Graph, records: TensorRecords, weights: Shapes, dequantized: Collection[str]
) -> dict[str, str]:
    """A new name for each of `weights` that needs one, where the file tells its module."""
    namer = _Namer(proto, graph, records, weights)
    wanted = {name: namer.name_of(name) for name in weights}
    of_quantised = {before_quantising(name): new for name, new in wanted.items() if _QUANTISED.search(name)}
    for name in weights:
        if (found := _RANGES.search(name)) and name[: found.start()] in of_quantised:
            wanted[name] = of_quantised[name[: found.start()]] + found[1]
        elif _QUANTISED.search(name) and name not in dequantized:
            wanted[name] += name.removeprefix(before_quantising(name))
    repeats, renamed = Counter[str](), {}
    taken = {*weights, *graph.inputs, *graph.producers, *graph.readers}
    for name, new in wanted.items():
        if new != name and name not in graph.all_outputs:
            renamed[name] = new
            while renamed[name] in taken:
                repeats[new] += 1
                renamed[name] = f"{new}#{repeats[new] + 1}"
            taken.add(renamed[name])
    return renamed


class _Namer:
    def __init__(self, proto: ModelProto, graph: Graph, records: TensorRecords, weights: Shapes) -> None:
        self.graph, self.weights = graph, weights
        self.is_paddle = "Paddle" in str(proto.producer_name) or any(map(_PADDLE.fullmatch, weights))
        self.is_paddle |= any(node.name.startswith("p2o.") for node in self.graph.all_nodes)
        self.records = records

    def name_of(self, stored: str) -> str:
        name = before_quantising(stored)
        sources = self.records.folded_from.get(name, ())
        if len(sources) == 1 and not self.is_attribute(name):
            return sources[0]
        node, position = next(iter(self.graph.uses(stored)), (None, 0))
        if node is None:
            return name
        leaves = _LEAVES.get(node.operator.op_type, ())
        of_layer = leaves[position] if position < len(leaves) else ""
        leaf = of_layer or _EITHER_OPERAND.get(node.operator.op_type)
        if node.operator.op_type in ("Add", "Mul") and sum(n > 1 for n in self.weights[stored]) > 1:
            leaf = "table"  # such as embeddings of the positions
        if self.is_paddle and (found := _PADDLE.fullmatch(name) or _OLD_PADDLE.fullmatch(name)):
            return f"{found[1]}.{leaf}" if leaf else name
        # A bare name may be an attribute of the root, which only an inner layer's own weight cannot be.
        may_be_made_up = of_layer or node.operator.op_type == "MatMul" or re.search(r"_\d+$", name)
        if self.is_attribute(name) or not (_MADE_UP.search(name) or may_be_made_up):
            return name
        module, bias = module_of(node, name), self.bias_after(node) if leaf == "weight" else ""
        # Some files name no nodes. And a layer's scope omits the parents whose `forward` was not called.
        if bias and not module.startswith(bias.removesuffix("bias")):
            return bias.removesuffix("bias") + "weight"
        return f"{module}.{leaf or node.operator.input_name(position).replace(' ', '_')}" if module else name

    def is_attribute(self, name: str) -> bool:
        """Whether the name is one that the source's author chose."""
        return name in self.records.attributes or ("." in name and not _MADE_UP.search(name))

    def bias_after(self, node: Node) -> str:
        """The name of the bias that goes with the node's product, if that has kept its attribute's name."""
        for _ in range(3):  # the product, the scaling of an integer one, and the sum
            for name in (
                before_quantising(x) for x in map(self.graph.source_of, node.inputs) if x in self.weights
            ):
                if name.endswith("bias") and self.is_attribute(name) and "Norm" not in node.operator.op_type:
                    return name
            uses = self.graph.uses(node.outputs[0])
            if len(uses) != 1 or node.operator.op_type == "Add":
                break
            is_integer, node = node.operator.op_type.endswith("Integer"), uses[0][0]
            if node.operator.op_type not in ("Add", "BiasGelu", "FastGelu", "Mul" if is_integer else ""):
                break
        return ""


def _module_in(path: str) -> str:
    """The module in a name such as "/encoder/layer.0/MatMul" or "model/dense/Tensordot/MatMul"."""
    *scopes, _ = re.sub(r"/ReadVariableOp.*", "", path.rpartition(";")[2]).split("/")
    parts: list[str] = []
    for scope in filter(None, scopes):
        if not path.startswith("/") and (_AROUND.fullmatch(scope) or _INSIDE.fullmatch(scope)):
            continue
        # PyTorch repeats a Sequential's name in those of its layers: "/head/head.1/Gemm".
        if parts and re.fullmatch(re.escape(parts[-1]) + r"(\.\d+)+", scope):
            parts.pop()
        parts.append(scope)
    return ".".join(parts)
