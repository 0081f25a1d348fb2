"""The ONNX form of each `lax` primitive, a family to a file. Importing this registers them all.

Where JAX and ONNX differ, as for indices out of range or integer division, the nodes spell out JAX's rule.
"""

from jaxonnx._export.rules import (
    arithmetic,
    control,
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = ["arithmetic", "control", "elementwise", "indexing", "products", "reductions", "shapes", "windows"]
