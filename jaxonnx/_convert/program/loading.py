"""From a file to a program, its parameters and its buffers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
import onnx

from jaxonnx._convert.files import MAX_INLINE_BYTES, Source, clear_data, decode_tensor, read_model
from jaxonnx._convert.graph import Built, Custom, build, find_statics, opset_advice, unmatched
from jaxonnx._convert.program.finding_quantised import find_quantised
from jaxonnx._convert.program.naming import module_names
from jaxonnx._convert.program.patterns import Hints, override
from jaxonnx._convert.program.program import Program, without_copies
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._convert.program.roles import Group, classify, merged_copies
from jaxonnx._core import (
    InvalidError,
    UnsupportedError,
    canonical,
    listing,
    narrowed,
    printable,
    require,
)

Weights = dict[str, jax.Array]
MAX_COPIED_ELEMENTS = 2**31  # each Identity of an initializer can be a weight of its own
_SMALL_BYTES = 2**14  # such tensors go to the device together, as a call costs more than their copy


@dataclass(frozen=True)
class Options:
    """What `load` takes, and what `cut` has settled already. Names are those in the file."""

    trainable: Sequence[str] = ()
    frozen: Sequence[str] = ()
    operators: Custom = field(default_factory=dict)
    max_loop_iterations: int | None = None
    by_modules: bool = False
    dequantize: bool = False
    groups: Mapping[str, Group] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    dequantized: Collection[str] | None = None


class Loaded(NamedTuple):
    program: Program
    params: Weights
    buffers: Weights
    warnings: list[str]


def load_program(source: Source, options: Options) -> Loaded:
    limit = options.max_loop_iterations
    valid = limit is None or (isinstance(limit, int | np.integer) and 0 < limit < 2**31)
    require(valid, f"max_loop_iterations={limit!r}", "None or a positive 32-bit integer")
    for name, function in options.operators.items():
        require(isinstance(name, str) and callable(function), f"operators[{name!r}]", "a name and a function")
    program, arrays, warnings = _split(read_model(source), options)

    def to_device(names: tuple[str, ...]) -> Weights:
        # The parsed file is gone by now, and each host copy goes as its device copy arrives.
        small = [name for name in names if arrays[name].nbytes <= _SMALL_BYTES]
        placed: Weights = {}
        for group in (small, *([name] for name in names if arrays[name].nbytes > _SMALL_BYTES)):
            with jax.ensure_compile_time_eval():
                copies = jax.device_put([narrowed(arrays.pop(name), f"tensor {name!r}") for name in group])
            placed.update(zip(group, jax.block_until_ready(copies)))
        return {name: placed[name] for name in names}

    return Loaded(program, to_device(program.param_names), to_device(program.buffer_names), warnings)


def _split(proto: onnx.ModelProto, options: Options) -> tuple[Program, dict[str, np.ndarray], list[str]]:
    built = build(proto, options.operators)
    _require_supported(built)
    tensors = _Tensors(proto, built)
    warnings = list(unmatched(options.operators, built.replaced, built.graph))
    if options.dequantize:
        warnings += tensors.dequantize(options.dequantized)
    # Codes that a cut has parted from their scale cannot train.
    parted = set(options.dequantized or ()) - tensors.quantised.keys()
    tensors.groups |= {n: g for n, g in options.groups.items() if n in tensors.groups and n not in parted}
    renamed = tensors.module_names(tensors.quantised) if options.by_modules else options.renamed
    names = {name: renamed.get(name, name) for name in tensors.groups}
    if options.trainable or options.frozen:
        warnings += tensors.override(options, names)
    tensors.clear_weights()

    def named(group: Group) -> tuple[str, ...]:
        return tuple(new for name, new in names.items() if tensors.groups[name] == group)

    changed = tuple((name, new) for name, new in names.items() if new != name)
    program = Program(
        proto.SerializeToString(deterministic=True),
        named("param"),
        named("buffer"),
        tuple((names[copy], names[source]) for copy, source in tensors.copies.items()),
        tuple(sorted(options.operators.items(), key=lambda item: item[0])),
        options.max_loop_iterations,
        changed,
        tuple(names[name] for name in tensors.quantised) if options.dequantize else None,
        decoded=None if changed else (proto, built),
    )
    weights = {names[n]: array for n, array in tensors.arrays.items() if tensors.groups[n] != "constant"}
    return program, weights, warnings


class _Tensors:
    """A file's stored tensors and their groups, by the file's names."""

    def __init__(self, proto: onnx.ModelProto, built: Built) -> None:
        arrays = {name: decode_tensor(tensor) for name, tensor in built.tensors.items()}
        self.copies = merged_copies(built.graph, arrays.keys() - built.from_constant_nodes, proto)
        repeated = sum(arrays[source].size for source in self.copies.values())
        require(
            repeated <= MAX_COPIED_ELEMENTS, f"{repeated:,} elements in copies of weights", "at most 2**31"
        )
        self.arrays = arrays | {copy: arrays[source] for copy, source in self.copies.items()}
        self.proto, self.built, self.graph = proto, built, without_copies(built.graph, self.copies)
        self.statics = find_statics(self.graph, [*self.arrays, *built.literals])
        self.quantised: dict[str, Quantised] = {}
        self.groups = self._classify({})

    def _classify(self, real: Mapping[str, np.ndarray]) -> dict[str, Group]:
        arrays, literals = {**self.arrays, **real}, self.built.from_constant_nodes
        return classify(self.proto, self.graph, arrays, literals, self.statics.settings, real)

    def dequantize(self, chosen: Collection[str] | None) -> list[str]:
        """Make floats of the codes that would be parameters as floats, or of those `chosen`."""
        found, left = find_quantised(self.graph, self.arrays, chosen)
        size = sum(self.arrays[name].nbytes for name in found)
        require(size <= MAX_INLINE_BYTES, f"{size:,} bytes of codes", "under 1.875 GiB for dequantize=True")
        real = {name: _as_floats(weight, self.arrays) for name, weight in found.items()}
        groups = self._classify(real)
        self.quantised = {name: q for name, q in found.items() if chosen or groups[name] == "param"}
        for name, weight in self.quantised.items():
            self.arrays[name], self.groups[name] = real[name], "param"
            if self.groups[weight.scale] == "param":
                self.groups[weight.scale] = "buffer"
        message = (
            f"dequantize=True leaves the weights {listing(left, 3)} as they are, so they will not train. "
            "It reads QDQ pairs, dynamic quantisation, and MatMulNBits without g_idx"
        )
        return [message] if left else []

    def module_names(self, as_floats: Collection[str]) -> dict[str, str]:
        shapes = {name: array.shape for name, array in self.arrays.items() if self.groups[name] != "constant"}
        return module_names(self.proto, self.graph, shapes, as_floats)

    def override(self, options: Options, names: Mapping[str, str]) -> list[str]:
        """Apply the user's patterns, which are about the `names` that the model will have."""
        codes = {} if options.dequantize else find_quantised(self.graph, self.arrays)[0]
        hints = Hints(
            {} if options.by_modules else self.module_names(self.arrays),
            [names[name] for name in codes if self.arrays[name].ndim > 1],
            {names[name] for name in self._ranges() if name in names} if options.dequantize else set(),
        )
        groups = {new: self.groups[name] for name, new in names.items()}
        arrays = {new: self.arrays[name] for name, new in names.items()}
        warnings = override(groups, arrays, self.statics.needed, options.trainable, options.frozen, hints)
        self.groups = {name: groups[new] for name, new in names.items()}
        return warnings

    def _ranges(self) -> set[str]:
        """The scales and zero points of the weights, and of what the model quantises as it runs."""
        pairs = (
            node for node in self.graph.all_nodes if node.builtin_type.lower().endswith("quantizelinear")
        )
        of_weights = {name for q in self.quantised.values() for name in (q.scale, q.zero_point)}
        return of_weights.union(*(node.inputs[1:] for node in pairs))

    def clear_weights(self) -> None:
        """Leave in the file what saving needs of it: constants, codes, and float64 in JAX's 32-bit mode."""
        kept = {name for q in self.quantised.values() for name in (q.values, q.scale, q.zero_point)}
        for name, array in self.arrays.items():
            if self.groups[name] == "constant" or canonical(array.dtype) != array.dtype:
                kept.add(name)
        for name in self.built.tensors.keys() - {self.copies.get(name, name) for name in kept}:
            clear_data(self.built.tensors[name])


def _as_floats(weight: Quantised, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    levels = weight.levels(arrays[weight.values])
    return np.asarray(weight.real(levels, arrays[weight.scale], arrays.get(weight.zero_point)), order="C")


def _require_supported(built: Built) -> None:
    if built.unsupported:
        names = ", ".join(f"{printable(name)} x{count}" for name, count in sorted(built.unsupported.items()))
        advice = opset_advice(built.oldest_unsupported_opset)
        raise UnsupportedError(
            f"the model uses operators that jaxonnx does not have: {names}{advice}. "
            f"{'Or give' if advice else 'Give'} each a function with "
            "load(..., operators={'domain::Name': function})"
        )
    if not built.graph.outputs:
        raise InvalidError("the model's graph has no outputs")
