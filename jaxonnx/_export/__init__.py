"""From a JAX function to ONNX. `exporting` reads top down: trace, translate, fuse, check types, write.

Operators and models record themselves while it traces. All else goes through the `rules` for `lax`.
"""

from jaxonnx._export.exporting import export
