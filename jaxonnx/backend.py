"""The `onnx.backend.base` interface. It takes and returns NumPy arrays of exactly the declared types."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from jaxonnx._convert.graph import REVIEWED, domain_of
from jaxonnx._core import Error, UnsupportedError, require
from jaxonnx.model import load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _find_device(name: str) -> Any:
    kind, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=kind.lower())[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        return None


def supports_device(device: str) -> bool:
    """Whether JAX has the device, named like "CPU" or "CUDA:1"."""
    return _find_device(device) is not None


class _Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        self._device = _find_device(device)
        if self._device is None:
            raise UnsupportedError(f"JAX has no device {device!r} here")
        with self._exact():
            self._model = load(model)

    @contextlib.contextmanager
    def _exact(self) -> Iterator[None]:
        with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.default_device(self._device):
            yield

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list of inputs in graph order, a dict of them by name, or a single array.

        Random operators draw from the keyword `key`, if it is given.
        """
        model, key = self._model, kwargs.get("key")
        if isinstance(inputs, Mapping) and inputs.keys() == set(model.input_names):
            inputs = [inputs[name] for name in model.input_names]
        with self._exact():
            if isinstance(inputs, Mapping):  # it also feeds an input that has a stored default
                results = model.run(inputs, key=key)
            else:
                found = model(*(inputs if isinstance(inputs, list | tuple) else [inputs]), key=key)
                results = dict(zip(model.output_names, found if isinstance(found, tuple) else [found]))
        outputs = (_to_numpy(results[name]) for name in model.output_names)
        return base.namedtupledict("Outputs", model.output_names)(*outputs)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return np.array(value) if isinstance(value, jax.Array) else value


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether `prepare` accepts the model: the device is there, and so is every operator."""
    try:
        prepare(model, device)
    except Error:
        return False
    return True


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    """Load a model once, to `run` it many times."""
    return _Prepared(model, device)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Load a model and run it once."""
    return prepare(model, device).run(inputs, **kwargs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run one node, at the newest opset unless `opset_version` is given."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        inputs = [value for value in inputs if value is not None]
        require(len(inputs) == len(names), f"{len(inputs)} inputs", str(len(names)))
        inputs = dict(zip(names, inputs))
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names)],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = kwargs.get("opset_version", REVIEWED.get(domain_of(node.domain), 1))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
    return run_model(model, inputs, device, **kwargs)
