"""The ONNX form of each `lax` primitive, a family to a file. Importing this registers them all.

Where JAX and ONNX differ, as for indices out of range or integer division, the nodes follow JAX.
"""

from jaxonnx._export.rules import (
    arithmetic,
    bits,
    complex_numbers,
    control,
    decompositions,
    elementwise,
    indexing,
    products,
    random,
    reductions,
    shapes,
    solvers,
    special,
    trigonometry,
    windows,
)
