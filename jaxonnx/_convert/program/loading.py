"""From a file to a program, its parameters and its buffers."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import onnx

from jaxonnx._convert.files import MAX_INLINE_BYTES, LargeTensors, Source, clear_data, read_model
from jaxonnx._convert.graph import (
    Built,
    TensorRecords,
    build,
    find_statics,
    opset_advice,
    unmatched,
    was_training,
)
from jaxonnx._convert.program.finding_quantised import find_quantised
from jaxonnx._convert.program.naming import module_names
from jaxonnx._convert.program.notes import Choice, read_notes, write_notes
from jaxonnx._convert.program.options import Options
from jaxonnx._convert.program.patterns import (
    chosen_by_patterns,
    chosen_in_format_2,
    matching,
    require_modules,
    stopped_values,
)
from jaxonnx._convert.program.program import Program, without_copies
from jaxonnx._convert.program.quantised_weight import Quantised
from jaxonnx._convert.program.restoring import restore_weights
from jaxonnx._convert.program.roles import classify, merged_copies
from jaxonnx._convert.program.ties import Tie, find_ties, guessed_origins, recorded_origins
from jaxonnx._core import (
    InvalidError,
    UnsupportedError,
    canonical,
    is_float,
    listing,
    narrowed,
    printable,
    require,
)

Weights = dict[str, jax.Array]
MAX_COPIED_ELEMENTS = 2**31  # each Identity of an initializer can be a weight of its own
_SMALL_BYTES = 2**14  # such tensors go to the device together, as a call costs more than their copy


class Loaded(NamedTuple):
    program: Program
    params: Weights
    buffers: Weights
    warnings: list[str]


def load_program(source: Source, options: Options) -> Loaded:
    program, arrays, warnings = _Loader(*read_model(source), options).load()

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


class _Loader:
    """Sorts a file's stored tensors, by the file's names."""

    def __init__(self, proto: onnx.ModelProto, large: LargeTensors, options: Options) -> None:
        self.proto, self.large, self.options = proto, large, options
        self.notes, self.records = read_notes(proto), TensorRecords(proto)
        built = build(proto, options.operators)
        _require_supported(built)
        is_plain_load = not (options.settled or options.checkpoint_format)
        if is_plain_load and restore_weights(proto, built.graph, self.records, self.notes):
            built = build(proto, options.operators)
        arrays = {name: large.decode(tensor) for name, tensor in built.tensors.items()}
        self.copies = merged_copies(
            built.graph, arrays.keys() - built.from_constant_nodes, proto, self.records
        )
        repeated = sum(arrays[source].size for source in self.copies.values())
        require(
            repeated <= MAX_COPIED_ELEMENTS, f"{repeated:,} elements in copies of weights", "at most 2**31"
        )
        self.arrays = arrays | {copy: arrays[source] for copy, source in self.copies.items()}
        self.built, self.graph = built, without_copies(built.graph, self.copies)
        self.statics = find_statics(self.graph, [*self.arrays, *built.literals])
        self.quantised: dict[str, Quantised] = {}
        self.choices = self._classify({})
        norms = (node for node in self.graph.all_nodes if node.builtin_type == "BatchNormalization")
        self.running_means = {self.graph.source_of(node.inputs[3]): was_training(node) for node in norms}
        if any(self.running_means.values()) and not self.notes.frozen_statistics:
            self.notes.frozen_statistics = [
                name for name, trained in self.running_means.items() if not trained
            ]

    def load(self) -> tuple[Program, dict[str, np.ndarray], list[str]]:
        options, settled = self.options, self.options.settled
        warnings = list(unmatched(options.operators, self.built.replaced, self.built.graph))
        if options.dequantize:
            warnings += self._dequantize(settled.dequantized if settled else None)
        renamed = settled.renamed if settled else self._module_names if options.by_modules else {}
        names = {name: renamed.get(name, name) for name in self.choices}
        self._apply(self.notes.groups)
        self._apply(settled.choices if settled else {})
        ties = [] if options.checkpoint_format else self._ties()
        if options.trainable or options.frozen or options.stop_gradient:
            warnings += self._apply_patterns(names, ties)
        if not (settled or isinstance(options.remat, bool)):
            require_modules(options.remat, self.graph, "remat")
        self._clear_weights()
        write_notes(self.proto, self.notes)
        held = {name: self.choices[name] for name in names if self.choices[name].group != "constant"}
        for tie in ties:
            held.pop(tie.name, None)
        changed = tuple((name, new) for name, new in names.items() if new != name)
        program = Program(
            self.proto.SerializeToString(deterministic=True),
            tuple(names[name] for name, (group, _) in held.items() if group == "param"),
            tuple(names[name] for name, (group, _) in held.items() if group != "param"),
            tuple((names[copy], names[source]) for copy, source in self.copies.items()),
            tuple(sorted(options.operators.items(), key=lambda item: item[0])),
            options.max_loop_iterations,
            changed,
            tuple(names[name] for name in self.quantised) if options.dequantize else None,
            ties=tuple(tie._replace(name=names[tie.name], source=names[tie.source]) for tie in ties),
            reasons=tuple((names[name], reason) for name, (_, reason) in held.items()),
            remat=options.remat,
            cache=None if options.operators else options.cache,  # no key can cover a user's function
            decoded=None if changed else (self.proto, self.built),
        )
        return program, {names[name]: self.arrays[name] for name in held}, warnings

    def _classify(self, real: Mapping[str, np.ndarray]) -> dict[str, Choice]:
        arrays, built, release = {**self.arrays, **real}, self.built, self.options.checkpoint_format
        return classify(
            self.proto,
            self.graph,
            self.records,
            arrays,
            built.from_constant_nodes,
            self.statics.settings,
            real,
            release,
        )

    def _apply(self, choices: Mapping[str, Choice]) -> None:
        """Take over earlier choices, for the tensors that can still be what those say."""
        for name in choices.keys() & self.choices.keys() - self.statics.needed:
            dtype = self.arrays[name].dtype
            if dtype.kind != "O" and (
                choices[name].group in ("buffer", "constant") or (is_float(dtype) and dtype.itemsize > 1)
            ):
                self.choices[name] = choices[name]

    def _dequantize(self, chosen: Collection[str] | None) -> list[str]:
        """Make floats of the quantised tensors that would be parameters as floats, or of those `chosen`."""
        found, left = find_quantised(self.graph, self.arrays, chosen)
        if self.options.checkpoint_format:
            found = {name: weight for name, weight in found.items() if not weight.is_of_integer_layer}
        size = sum(self.arrays[name].nbytes for name in found)
        require(
            size <= MAX_INLINE_BYTES,
            f"{size:,} bytes of quantised weights",
            "under 1.875 GiB for dequantize=True",
        )
        real = {name: weight.decoded(self.arrays) for name, weight in found.items()}
        choices = self._classify(real)
        self.quantised = {name: q for name, q in found.items() if chosen or choices[name].group == "param"}
        for name, weight in self.quantised.items():
            self.arrays[name], self.choices[name] = (
                real[name],
                Choice("param", "quantised, under dequantize=True"),
            )
            if self.choices[weight.scale].group == "param":
                self.choices[weight.scale] = Choice("buffer", "a quantised weight's scale")
        message = f"dequantize=True cannot read the layout of {listing(left, 3)}, so they will not train"
        return [message] if left else []

    @functools.cached_property
    def _module_names(self) -> dict[str, str]:
        shapes = {name: x.shape for name, x in self.arrays.items() if self.choices[name].group != "constant"}
        return module_names(self.proto, self.graph, self.records, shapes, self.quantised)

    def _ties(self) -> list[Tie]:
        floats = (name for name, x in self.arrays.items() if is_float(x.dtype) and name not in self.quantised)
        arrays = {name: self.arrays[name] for name in floats if self.choices[name].group != "constant"}
        if self.records.attributes:
            origins = recorded_origins(arrays, self.records)
        elif self.proto.producer_name == "pytorch":
            origins = guessed_origins(arrays, self.graph, lambda: self._module_names)
        else:
            return []
        settled = self.options.settled
        return [
            tie for tie in find_ties(arrays, origins, self.graph) if not settled or tie.name in settled.tied
        ]

    def _apply_patterns(self, names: Mapping[str, str], ties: Sequence[Tie]) -> list[str]:
        options, notes = self.options, self.notes
        called = {}
        for name, new in names.items():
            by_module = self._module_names.get(name, name)  # TensorFlow parts its modules by slashes
            slashed = (by_module.replace(".", "/"),) if by_module != name else ()
            sources = (
                by_module.partition("#")[0] if slashed else name,
                self.records.attribute_of(name) or name,
            )
            called[name] = (new, name, by_module, *slashed, *sources, *notes.aliases.get(name, ()))
        if options.stop_gradient:
            require(
                not notes.training_graph,
                "stop_gradient for a model from `from_torch`",
                "`detach` in its module",
            )
            notes.stop_gradient += stopped_values(options.stop_gradient, self.graph, called)
        for tie in ties:
            called[tie.source] += called.pop(tie.name)
        can_train = [n for n in called if is_float(self.arrays[n].dtype) and n not in self.statics.needed]
        if options.checkpoint_format:
            pairs = (n for n in self.graph.all_nodes if n.builtin_type.lower().endswith("quantizelinear"))
            ranges = {x for q in self.quantised.values() for x in (q.scale, q.zero_point)}
            ranges.update(*(node.inputs[1:] for node in pairs if options.dequantize))
            self.choices |= chosen_in_format_2(
                self.choices, names, can_train, ranges, options.trainable, options.frozen
            )
            return []
        warnings = [] if options.dequantize else self._missed_quantised(called, can_train)
        decided, statistics = chosen_by_patterns(
            self.choices, called, can_train, self.running_means, options.trainable, options.frozen
        )
        decided |= {tie.name: decided[tie.source] for tie in ties if tie.source in decided}
        notes.groups |= {
            name: choice for name, choice in decided.items() if choice.group != self.choices[name].group
        }
        self.choices |= decided
        is_frozen = dict.fromkeys(notes.frozen_statistics, True) | statistics
        notes.frozen_statistics = sorted(filter(is_frozen.get, is_frozen))
        return warnings

    def _missed_quantised(self, called: Mapping[str, Sequence[str]], can_train: Collection[str]) -> list[str]:
        """A pattern that names a quantised layer catches at most its bias."""
        found = find_quantised(self.graph, self.arrays)[0] if self.options.trainable else {}
        weights = {n: [*called[n], called[n][2].rpartition("_")[0]] for n in found if self.arrays[n].ndim > 1}
        for pattern in self.options.trainable:
            if missed := [called[name][0] for name in matching(pattern, weights)]:
                message = (
                    f"trainable: {pattern!r} misses the quantised weights {listing(missed, 3)} "
                    "of layers that it names. To reach them, use load(..., dequantize=True)"
                )
                if not matching(
                    pattern, {n: called[n] for n in can_train if self.choices[n].group == "param"}
                ):
                    raise InvalidError(message)
                return [message]
        return []

    def _clear_weights(self) -> None:
        """Leave in the file what saving needs: constants, quantised tensors, and float64 in 32-bit mode."""
        kept = {name for q in self.quantised.values() for name in (q.values, q.scale, q.zero_point)}
        for name, array in self.arrays.items():
            if self.choices[name].group == "constant" or canonical(array.dtype) != array.dtype:
                kept.add(name)
        for name in self.built.tensors.keys() - {self.copies.get(name, name) for name in kept}:
            clear_data(self.built.tensors[name])
            self.large.forget(self.built.tensors[name])
        self.large.put_back(self.proto)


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
