"""ONNX operators and models as differentiable, jit-compiled JAX functions."""

from jaxonnx import backend, ops, spatial
from jaxonnx._core import Error, ModelWarning
from jaxonnx.model import Model, load

__all__ = ["Error", "Model", "ModelWarning", "backend", "load", "ops", "spatial"]
