"""ONNX operators and models as differentiable, jit-compiled JAX functions."""

from jaxonnx import backend, ops, spatial
from jaxonnx.errors import Error
from jaxonnx.model import Model, load

__all__ = ["Error", "Model", "backend", "load", "ops", "spatial"]
