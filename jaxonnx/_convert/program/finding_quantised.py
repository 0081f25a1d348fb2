"""Finding the weights that a file stores quantised, with their scales and zero points."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxonnx._convert.graph import Graph, Node
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._core import element_type, is_float, is_integer

Arrays = Mapping[str, np.ndarray]
DEQUANTISERS = ("DequantizeLinear", "com.microsoft::DequantizeLinear")
# Operators that only pick or move the quantised values at their first input.
MOVING = {"Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split"}
MOVING |= {"Identity", "Expand", "Tile"}
# Their results are quantised again. For each, the position of its bias, or 8 if it has none.
_INTEGER_LAYERS = {"QLinearConv": 8, "QGemm": 6, "QLinearMatMul": 8, "QLinearAdd": 8, "QLinearMul": 8}


class _Reading(NamedTuple):
    """What a node takes the quantised values at one of its inputs for."""

    position: int
    scale: str
    zero_point: str
    axes: tuple[int, ...]  # the scale may vary along the first few of these
    scaler: Node | None = None  # the node that applies the scale, if it is another


def find_quantised(
    graph: Graph, arrays: Arrays, chosen: Collection[str] | None = None
) -> tuple[dict[str, Quantised], list[str]]:
    """The weights that can become floats, with each bias after its weight; and those that cannot.

    Args:
        chosen: The only ones that will become floats, if that is settled.
    """
    layouts, own = defaultdict[str, set[Quantised | None]](set), defaultdict[str, set[Node]](set)
    for node in graph.all_nodes:
        for reading in _readings(node, graph, arrays):
            values, path = _source(node.inputs[reading.position], graph, arrays)
            if values in arrays:
                layouts[values].add(_layout(node, reading, values, bool(path), arrays))
                own[values].update([node, reading.scaler or node, *path])
    found = {
        name: layout
        for name, (layout, *others) in layouts.items()
        if layout and not others and name not in graph.all_outputs and (chosen is None or name in chosen)
    }
    biases = _biases(found, own, graph, arrays)
    implicit = _implicit_biases(found, own, graph, arrays, chosen)
    claims = Counter(name for weight in found.values() for name in (weight.scale, weight.zero_point))

    def is_own(name: str, values: str) -> bool:
        readers = (node for node, _ in graph.readers[name])
        return claims[name] <= 1 and name not in graph.all_outputs and own[values].issuperset(readers)

    for name, weight in found.items():
        moved = (node.outputs[0] for node in own[name] if node.builtin_type in MOVING)
        can_rescale = all(is_own(value, name) for value in (name, weight.scale, *moved))
        can_rescale &= arrays[weight.scale].itemsize > 1 and weight.dtype.itemsize <= 2
        for bias in biases[name]:
            is_tied = bias in found and is_own(found[bias].scale, bias) and len(own[bias]) == 1
            can_rescale &= is_tied and arrays[weight.scale].size in (1, arrays[found[bias].scale].size)
            can_rescale &= (
                sum(bias in tied for tied in biases.values()) == 1 and 0 not in arrays[weight.scale]
            )
        can_rescale &= None not in implicit[name].values()
        found[name] = _with_range(weight, arrays, bool(can_rescale), is_own(weight.zero_point, name))
    for name, tied in biases.items():
        found |= {
            bias: replace(found[bias], follows=name, factor=found[name].scale)
            for bias in tied
            if found[name].can_rescale
        }
        found |= {
            bias: _with_range(layout, arrays, False, False)
            for bias, layout in implicit[name].items()
            if layout
        }
    left = [name for name in layouts if name not in found and arrays[name].ndim > 1]
    left += [bias for of_weight in implicit.values() for bias in of_weight if bias not in found]
    in_order = dict(sorted(found.items(), key=lambda item: bool(item[1].follows)))
    return in_order, [name for name in left if name in arrays]


def _readings(node: Node, graph: Graph, arrays: Arrays) -> Iterator[_Reading]:
    given = (*node.inputs, *[""] * 12)
    match node.builtin_type.removeprefix("com.microsoft::"):
        case "DequantizeLinear":
            yield _Reading(0, given[1], given[2], (node.attributes.get("axis", 1),))
        case "MatMulInteger" | "ConvInteger":
            for position in (0, 1):
                scale, scaler = _scale_after(node, position, graph, arrays)
                per_column = (-1,) * (position == 1 and node.builtin_type == "MatMulInteger")
                yield _Reading(position, scale, given[2 + position], per_column, scaler)
        case "MatMulIntegerToFloat":  # fused from a Mul, whose factors may come in either order
            yield _Reading(1, given[3] if given[3] in arrays else given[2], given[5], (-1,))
        case "DynamicQuantizeMatMul" | "MatMulNBits":
            yield _Reading(1, given[2], given[3], (-1,))
        case "QLinearConv" | "QLinearMatMul" | "QGemm" as op_type:
            is_by_row = op_type == "QLinearConv" or node.attributes.get("trans_b")
            yield _Reading(3, given[4], given[5], (0 if is_by_row else -1,))
        case "QLinearAdd" | "QLinearMul":
            yield from (_Reading(at, given[at + 1], given[at + 2], (-1,)) for at in (0, 3))
        case "QAttention":
            yield _Reading(1, given[4], given[7], (-1,))
        case "DynamicQuantizeLSTM":
            yield _Reading(1, given[8], given[9], (0, 2))
            yield _Reading(2, given[10], given[11], (0, 2))
        case "GatherBlockQuantized":
            yield _Reading(0, given[2], given[3], (node.attributes.get("quantize_axis", 1),))


def _scale_after(product: Node, position: int, graph: Graph, arrays: Arrays) -> tuple[str, Node | None]:
    """An integer product is cast and then multiplied by both scales, at once or in turn."""
    value, factors = product.outputs[0], list[tuple[str, Node]]()
    for op_type in ("Cast", "Mul", "Mul"):
        readers = graph.readers[value]
        if len(readers) != 1 or readers[0][0].builtin_type != op_type or len(factors) > 1:
            break
        node, at = readers[0]
        if op_type == "Mul":
            both = graph.producers.get(node.inputs[1 - at])
            is_product = both and both.builtin_type == "Mul"
            factors += (
                [(n, both) for n in both.inputs] if both and is_product else [(node.inputs[1 - at], node)]
            )
        value = node.outputs[0]
    stored = [factor for factor in factors if factor[0] in arrays]
    return stored[-position] if stored else ("", None)


def _source(name: str, graph: Graph, arrays: Arrays) -> tuple[str, list[Node]]:
    """The value that `name` is picked or moved from, and the nodes that do so."""
    path, types = [], set()
    while (node := graph.producers.get(name)) and node.builtin_type in (*MOVING, "Cast"):
        types |= {element_type(node.attributes["to"])} if node.builtin_type == "Cast" else set()
        path.append(node)
        name = node.inputs[0]
    return (name if name in arrays and types <= {arrays[name].dtype} else ""), path


def _layout(node: Node, reading: _Reading, name: str, is_moved: bool, arrays: Arrays) -> Quantised | None:
    """The layout of the tensor `name`, or None if the node does not tell, or its tensors do not agree."""
    values, scale, zero_point = arrays[name], arrays.get(reading.scale), arrays.get(reading.zero_point)
    is_quantised = is_integer(values.dtype) or (is_float(values.dtype) and values.itemsize == 1)
    if scale is None or (reading.zero_point and zero_point is None) or not (is_quantised and values.size):
        return None
    op_type, shape, attributes = node.operator.op_type, values.shape, node.attributes
    weight = Quantised(name, reading.scale, reading.zero_point, values.dtype, shape, shape, (1,) * len(shape))
    weight = replace(weight, is_of_integer_layer=op_type in _INTEGER_LAYERS)
    size, bits = attributes.get("block_size", 128 if op_type == "GatherBlockQuantized" else 0), 0
    if op_type in ("MatMulNBits", "GatherBlockQuantized"):
        bits = attributes.get("bits", 4) if values.dtype == np.uint8 else 0
        if is_moved or bits not in (0, 2, 4, 8) or not shape:
            return None
        shape = (*shape[:-1], shape[-1] * 8 // (bits or 8))
        weight = replace(weight, shape=shape, bits=bits, is_read_as_real=True)
    if op_type == "MatMulNBits":
        shape = (attributes["n"], attributes["k"])
        is_plain = bits and size > 0 and not any(node.inputs[4:5]) and not attributes.get("weight_prepacked")
        if not is_plain or values.size * 8 != shape[0] * -(-shape[1] // size) * size * bits or min(shape) < 1:
            return None
        weight = replace(weight, shape=shape, is_transposed=True)
    if scale.size > 1 or weight.is_read_as_real:
        if is_moved or size < 0 or not all(-len(shape) <= axis < len(shape) for axis in reading.axes):
            return None
        axes = [axis % len(shape) for axis in reading.axes]
        if size or weight.is_read_as_real:
            axis, size = axes[0], min(size or shape[axes[0]], shape[axes[0]])
            grid = (*shape[:axis], -(-shape[axis] // size), *shape[axis + 1 :])
            weight = replace(weight, grid=grid, block=(axis, size))
        elif scale.shape[-1] == scale.size or op_type == "DynamicQuantizeLSTM":
            axes = axes[: scale.ndim]
            weight = replace(weight, grid=tuple(n if axis in axes else 1 for axis, n in enumerate(shape)))
    counts = {1, scale.size}
    if bits and zero_point is not None and zero_point.dtype == np.uint8:
        counts = {math.prod(weight.grid[:-1]) * -(-weight.grid[-1] * bits // 8)}
    fits = scale.size == math.prod(weight.grid) and (zero_point is None or zero_point.size in counts)
    return weight if fits and is_float(scale.dtype) and np.isfinite(scale.astype(np.float32)).all() else None


def _biases(
    found: Mapping[str, Quantised], own: Mapping[str, set[Node]], graph: Graph, arrays: Arrays
) -> dict[str, list[str]]:
    """Each weight's int32 biases. A runtime that fuses the layer takes their scale for a multiple of its."""
    biases: dict[str, list[str]] = {name: [] for name in found}
    for name in found:
        for value in (node.outputs[0] for node in own[name] if node.builtin_type in DEQUANTISERS):
            for layer, position in graph.readers[value]:
                decoder = graph.producers.get(layer.inputs[2]) if len(layer.inputs) > 2 else None
                if position == 1 and decoder and decoder.builtin_type in DEQUANTISERS:
                    bias = _source(decoder.inputs[0], graph, arrays)[0]
                    biases[name] += [bias] * (bias in arrays and arrays[bias].dtype == np.int32)
    return biases


def _implicit_biases(
    found: Mapping[str, Quantised],
    own: Mapping[str, set[Node]],
    graph: Graph,
    arrays: Arrays,
    chosen: Collection[str] | None,
) -> dict[str, dict[str, Quantised | None]]:
    """For each weight, the biases of its integer layers, whose scale is the weight's times the input's."""
    biases: dict[str, dict[str, Quantised | None]] = {name: {} for name in found}
    for name, weight in found.items():
        for layer in (node for node in own[name] if node.operator.op_type in _INTEGER_LAYERS):
            if not (bias := (*layer.inputs, *[""] * 9)[_INTEGER_LAYERS[layer.operator.op_type]]):
                continue
            values, count = arrays.get(bias), arrays[weight.scale].size
            fits = (
                values is not None
                and values.ndim == 1
                and count in (1, values.size)
                and len(graph.readers[bias]) == 1
            )
            fits = (
                fits
                and np.size(arrays.get(layer.inputs[1], ())) == 1
                and layer.attributes.get("alpha", 1) == 1
            )
            biases[name][bias] = None
            if values is not None and fits and (chosen is None or bias in chosen):
                layout = Quantised(
                    bias, layer.inputs[1], "", values.dtype, values.shape, values.shape, (count,)
                )
                biases[name][bias] = replace(
                    layout, follows=name, factor=weight.scale, is_of_integer_layer=True
                )
    return biases


def _with_range(weight: Quantised, arrays: Arrays, can_rescale: bool, owns_zero_point: bool) -> Quantised:
    """Keep to the quantiser's choices, which runtimes rely on: symmetry, and 7 bits against overflow."""
    if is_float(weight.dtype):
        largest = float(jnp.finfo(weight.dtype).max)
        return replace(weight, limits=(-largest, largest), can_rescale=can_rescale)
    info, values, zero_point = jnp.iinfo(weight.dtype), arrays[weight.values], arrays.get(weight.zero_point)
    # The largest float32 that int32 holds is 127 short of its limit.
    low, high = (0, 2**weight.bits - 1) if weight.bits else (int(info.min), min(int(info.max), 2**31 - 128))
    zeros = weight.zeros(zero_point)
    is_symmetric = (zeros == (low + high + 1) // 2).all()
    if weight.dtype in (np.int8, np.uint8) and not weight.bits:
        used = min(int(values.min()), zeros.min()), max(int(values.max()), zeros.max())
        is_centred = bool(low) or (zeros == 64).all()  # then 7 bits reach 64 steps to either side
        narrow = (-64, 64) if low else (0, 128 if is_centred or used[1] == 128 else 127)
        reaches_it = used[0] <= -63 or used[1] >= (63 if low else 126)
        if narrow[0] <= used[0] and used[1] <= narrow[1] and (can_rescale or reaches_it):
            (low, high), is_symmetric = narrow, is_symmetric or (is_centred and not low)
        elif is_symmetric and used[0] > low:
            low += 1
    is_whole = (
        zero_point is not None and is_integer(zero_point.dtype) and zeros.size == math.prod(weight.grid)
    )
    can_shift = can_rescale and owns_zero_point and is_whole and not is_symmetric
    return replace(weight, limits=(low, high), can_rescale=can_rescale, can_shift=bool(can_shift))
