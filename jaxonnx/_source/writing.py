"""`model.py` and the files of its arrays."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from onnx import TensorProto

from jaxonnx._convert.files import file_errors, write_arrays
from jaxonnx._convert.graph import Node, TensorRecords, domain_of
from jaxonnx._convert.passes import Mode, rewritten
from jaxonnx._convert.program import Program, module_names, without_copies
from jaxonnx._convert.run import file_graph, plan_for
from jaxonnx._core import FileError, InvalidError, UnsupportedError, describe, printable, require
from jaxonnx._source.blocks import shared_blocks, tidied
from jaxonnx._source.code import identifier
from jaxonnx._source.printing import file_text
from jaxonnx._source.probing import loops_that_change_shape
from jaxonnx._source.translating import Translator

_HEADER = '"""A model that jaxonnx wrote from an ONNX file. Run it as `apply(load_weights(), ...)`."""'
_LONGEST_KEY = 1024  # characters of a weight's name


class _Exists(FileError, FileExistsError):
    """A file that is not to be overwritten."""


def write_source(
    program: Program, params: Mapping[str, Any], buffers: Mapping[str, Any], folder: str | os.PathLike[str]
) -> Path:
    require(isinstance(folder, str | os.PathLike), f"folder={describe(folder)}", "a path")
    if any(isinstance(x, jax.core.Tracer) for x in (*params.values(), *buffers.values())):
        raise InvalidError("write_source stores the weights, so call it outside jit, grad and vmap")
    source, *others = (Path(folder, name) for name in ("model.py", "weights.npz", "constants.npz"))
    for path in (path for path in (source, *others) if os.path.lexists(path)):
        raise _Exists(f"{str(path)!r} exists, and is never overwritten. Move it, or choose another folder")
    text, *tables = _contents(program, params, buffers)
    with file_errors(source, "write"):
        source.parent.mkdir(parents=True, exist_ok=True)
        written = []
        try:
            with source.open("x", encoding="ascii") as file:  # this also keeps a second writer out
                written.append(source)
                for path, arrays in zip(others, tables):
                    if arrays or path.name == "weights.npz":
                        write_arrays(path, {name: _storable(x) for name, x in arrays.items()})
                        written.append(path)
                file.write(text)
        except BaseException:
            for path in written:
                path.unlink()
            raise
    return source


def _contents(
    program: Program, params: Mapping[str, Any], buffers: Mapping[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The text, the weights and the long constants."""
    contents, weights = program.contents, program.weights(params, buffers)
    inputs, outputs = program.input_names, contents.graph.outputs
    plan = plan_for(program, params, buffers, dict.fromkeys(inputs), outputs, Mode()).in_type_of(
        params, buffers
    )
    if plan.mode.compute_type is not None:
        raise UnsupportedError(
            "a model that has been cast cannot be written as source. Write it before `astype`"
        )
    if plan.mode.in_float64:
        raise UnsupportedError(
            f"the model computes in float64, from {_first_in_float64(program)} on, which source can only do "
            "in JAX's 64-bit mode. Load and write it under `with jax.enable_x64():`, or with --x64"
        )
    graph = rewritten(*file_graph(program, inputs, outputs, Mode()), ("meaning", "precision"))
    keys, opsets = _keys_and_opsets(program, weights)
    translator = Translator(plan, graph, keys, opsets)
    translator.changing = loops_that_change_shape(plan, params, buffers, translator.settings)
    main = translator.function()
    tidied(main)
    preamble = [f'"""{_signature(program)}"""', *["require_x64()"] * contents.has_double_data]
    text = file_text(_HEADER, main, preamble, shared_blocks(main))
    constants = {name: x for name, x in translator.constants.items() if f'"{name}"' in text}
    return text, {keys[name]: x for name, x in weights.items()}, constants


def _first_in_float64(program: Program) -> Node:
    contents = program.contents
    types = contents.input_types | contents.weight_types | contents.constants
    doubles = {name for name, type_ in types.items() if str(type_.dtype) == "float64"}
    nodes = contents.graph.all_nodes
    casts = (node for node in nodes if node.attributes.get("to") == TensorProto.DOUBLE)
    return next(itertools.chain((node for node in nodes if doubles.intersection(node.inputs)), casts, nodes))


def _keys_and_opsets(program: Program, weights: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, int]]:
    """Each weight's name by its module, as `load` would give it, in a form that an .npz file holds."""
    proto, built = program.rebuild()
    shapes = {name: x.shape for name, x in weights.items()} | {tie.name: tie.shape for tie in program.ties}
    graph = without_copies(built.graph, dict(program.copies))
    new = {} if program.renamed else module_names(proto, graph, TensorRecords(proto), shapes, ())
    keys: dict[str, str] = {}
    taken: set[str] = set()
    for name in weights:
        key = re.sub(r"\\|\.(?=npy$)", "_", printable(new.get(name, name))[:_LONGEST_KEY])
        while key in taken:
            key += "_"
        taken.add(keys.setdefault(name, key))
    return keys, {domain_of(entry.domain): entry.version for entry in proto.opset_import}


def _signature(program: Program) -> str:
    """What the file declares about the inputs, in one line that holds only identifiers and numbers."""
    parts = []
    for type_ in (program.contents.input_types[name] for name in program.input_names):
        sizes = (str(n) if isinstance(n, int) else identifier(n or "") or "?" for n in type_.shape or ())
        shape = "" if type_.shape is None else f"[{', '.join(sizes)}]"
        parts.append(f"{'a tensor' if type_.dtype is None else type_.dtype.name}{shape}")
    text = f"{len(parts)} of {parts[0]}" if len(parts) > 1 and len(set(parts)) == 1 else ", ".join(parts)
    return f"Takes {text[:90] + '..' * (len(text) > 90) or 'no input'}."


def _storable(x: Any) -> np.ndarray:
    array = np.asarray(x)
    return array if array.dtype.isbuiltin == 1 else array.view([(array.dtype.name, f"u{array.itemsize}")])
