"""From an ONNX file to compiled JAX code, in this order: files, graph, program, passes, run.

`control` has the operators that take subgraphs and sequences. Importing this registers every operator.
"""

from jaxonnx import _domains, ops
from jaxonnx._convert import control
