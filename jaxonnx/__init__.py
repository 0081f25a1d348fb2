"""ONNX operators and models as differentiable, jit-compiled JAX functions."""

from jaxonnx import backend, ops, pickles, spatial  # noqa: F401
from jaxonnx._core import Error, InvalidError, ModelWarning, NotKnownError, UnsupportedError, __version__
from jaxonnx._export import export
from jaxonnx._pytorch import from_torch
from jaxonnx.model import Model, load

__all__ = ["Error", "InvalidError", "Model", "ModelWarning", "NotKnownError", "UnsupportedError"]
__all__ += ["__version__", "backend", "export", "from_torch", "load", "ops", "spatial"]

for _public in (Error, InvalidError, ModelWarning, NotKnownError, UnsupportedError):
    _public.__module__ = __name__  # as tracebacks show it
