"""Comparing a model with ONNX Runtime, down to the first node that differs."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from onnx import helper

from jaxonnx._convert.files import writer_to
from jaxonnx._convert.program import Program, to_proto
from jaxonnx._convert.run import checked_input
from jaxonnx._core import InvalidError, UnsupportedError, is_float, is_text, listing, located
from jaxonnx.model import Model

DEFAULT_SIZE = 2


def random_inputs(
    program: Program, given: Mapping[str, Any], sizes: Mapping[str, int], seed: int
) -> dict[str, Any]:
    """`given`, and random values for the other inputs. Integers are 0 or 1, valid as ids and as masks."""
    types = {name: program.contents.input_types[name] for name in program.input_names}
    named = {n for type_ in types.values() for n in type_.shape or () if isinstance(n, str)}
    if unknown := sorted(sizes.keys() - named):
        raise InvalidError(
            f"no input has the dimension {listing(unknown)}; they have {listing(sorted(named))}"
        )
    fed = {
        n: size
        for name in types.keys() & given
        for n, size in zip(types[name].shape or (), given[name].shape)
        if n
    }
    lengths, rng, inputs = fed | dict(sizes), np.random.default_rng(seed), dict(given)
    for name, type_ in types.items():
        if name in given:
            inputs[name] = checked_input(name, given[name], type_, None)
            continue
        if type_.containers or type_.shape is None or type_.dtype is None or type_.dtype.kind == "O":
            raise InvalidError(f"cannot make up the input {name!r} of type {type_}. Give it in a file")
        shape = [n if isinstance(n, int) else lengths.get(n or "", DEFAULT_SIZE) for n in type_.shape]
        values = rng.standard_normal(shape) if is_float(type_.dtype) else rng.integers(0, 2, shape)
        inputs[name] = np.asarray(values).astype(type_.dtype)
    return inputs


def relative_error(ours: Any, theirs: Any) -> float:
    """The largest difference, over the largest magnitude in `theirs`. Infinite if they differ in kind."""
    if isinstance(theirs, dict):
        same_keys = list(ours) == list(theirs)
        return (
            relative_error(np.array([*ours.values()]), np.array([*theirs.values()])) if same_keys else np.inf
        )
    if isinstance(theirs, list):
        return max(map(relative_error, ours, theirs), default=0.0) if len(ours) == len(theirs) else np.inf
    a, b = np.asarray(ours), np.asarray(theirs)
    if a.shape != b.shape or is_text(b):
        return 0.0 if np.array_equal(a, b) else np.inf
    if b.dtype == np.int64 and a.dtype == np.int32:
        b = np.where(np.abs(b.astype(float)) > 2**62, b.clip(-(2**31), 2**31 - 1), b)  # "no limit" stays so
    exact = not is_float(b.dtype) and b.dtype.itemsize != 1  # quantised values may round either way
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(a[finite]).all():
        return np.inf
    difference = np.abs(a[finite] - b[finite]).max(initial=0)
    return float(difference if exact else difference / max(np.abs(b[finite]).max(initial=0), 1e-6))


def compare(model: Model, inputs: Mapping[str, Any], tolerance: float) -> dict[str, Any]:
    """The error of each output and, if one is past `tolerance`, the first node that is."""
    errors = _errors(model, inputs, model.output_names)
    report: dict[str, Any] = {
        "agree": max(errors.values()) <= tolerance,
        "errors": errors,
        "first_difference": None,
    }
    if not report["agree"]:
        in_file = {name for node in model._program.rebuild()[0].graph.node for name in node.output if name}
        nodes = {
            name: node
            for node in model._program.contents.graph.nodes
            for name in node.outputs
            if name in in_file
        }
        for name, error in _errors(model, inputs, list(nodes)).items():
            if error > tolerance:
                node = nodes[name]
                found = {"node": node.name, "operator": node.operator.op_type, "output": name, "error": error}
                return report | {"first_difference": found}
    return report


def _errors(model: Model, inputs: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    with jax.default_matmul_precision("highest"):
        ours = model.run(inputs, outputs=names)
    theirs = _run_onnxruntime(model, inputs, names)
    return {name: relative_error(ours[name], value) for name, value in zip(names, theirs)}


def _run_onnxruntime(model: Model, inputs: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError("comparing needs ONNX Runtime: pip install onnxruntime") from error
    proto = to_proto(model._program, model.params | model.buffers)
    proto.graph.output.extend(
        helper.make_empty_tensor_value_info(n) for n in names if n not in model.output_names
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        writer_to(path := Path(folder) / "model.onnx")(proto)
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            return session.run(list(names), dict(inputs))
        except Exception as error:  # its exceptions share no narrower base
            raise located(error, "ONNX Runtime cannot run this model") from error
