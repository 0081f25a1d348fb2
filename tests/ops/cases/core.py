import numpy as np

from jaxonnx import ops
from tests.ops.cases import Case
from tests.support import normal

IMAGE, MATRIX = normal(2, 2, 4, 5), normal(2, 3)
POOL = {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}

CASES = [
    *(Case(f, (MATRIX, normal(3) + 3)) for f in (ops.add, ops.sub, ops.mul, ops.div)),
    Case(ops.grid_sample, (IMAGE, normal(2, 3, 2, 2))),
    Case(ops.affine_grid, (normal(2, 2, 3), [2, 1, 3, 4])),
    Case(ops.max_pool, (IMAGE,), POOL),
    Case(ops.max_pool_with_indices, (IMAGE,), POOL | {"dilations": [2, 1]}),
    Case(ops.conv, (IMAGE, normal(3, 2, 2, 3), normal(3)), {"pads": [1, 0, 0, 1]}),
    Case(ops.gather, (MATRIX, np.array([-1, 0, 0])), {"axis": 1}),
    Case(ops.gather_nd, (IMAGE, np.array([[[1, -1]], [[0, 2]]])), {"batch_dims": 1}),
    Case(ops.slice, (IMAGE, [-1], [0], [3], [-2])),
    Case(ops.shape, (MATRIX,)),
    Case(ops.size, (MATRIX,)),
    Case(ops.reshape, (IMAGE, [0, -1])),
    Case(ops.flatten, (IMAGE,)),
    Case(ops.squeeze, (normal(2, 1),)),
    Case(ops.unsqueeze, (MATRIX, [-1])),
    Case(ops.transpose, (MATRIX,)),
    Case(ops.concat, (MATRIX, normal(1, 3)), {"axis": 0}),
    Case(ops.expand, (MATRIX, [2, 1, 1])),
    Case(ops.identity, (MATRIX,)),
]
