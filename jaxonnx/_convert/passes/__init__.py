"""Rewrites of a pruned graph, applied once before it runs. Each keeps the meaning of every name."""

from jaxonnx._convert.passes.order import rewritten
from jaxonnx._convert.passes.weights_only import WeightsWork
