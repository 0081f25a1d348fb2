"""From a PyTorch module to a model that trains the same. Only `exporting.py` imports PyTorch."""

from jaxonnx._pytorch.converting import from_torch
