"""Rewrites of a graph before it runs. Each keeps every name's meaning, and adds registered operators."""

from jaxonnx._convert.passes.offsets import offset_of
from jaxonnx._convert.passes.pipeline import changes, rewritten
from jaxonnx._convert.passes.rewriting import Mode, Settings
