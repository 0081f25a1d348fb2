"""A model as a Python file: `translating` gives statements, `blocks` functions, and `printing` the text."""

from jaxonnx._source.writing import write_source
