"""Comparing a function that was exported once, with free sizes, against the function itself."""

import jax
import numpy as np

from tests.support import assert_close, normal


def restored(function, *shapes, constraints=()):
    """`function` of float32 arrays of these symbolic shapes, serialised with its gradient and read back."""
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), np.float32) for s in shapes]
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*specs).serialize(vjp_order=1)).call


def assert_exports(function, shapes, sizes, constraints=(), tolerance=1e-4):
    """Compare the value at each of `sizes`, which give (n, h, w), and the gradients too at the last."""

    def with_gradients(function):
        def run(*inputs):
            y, pull_back = jax.vjp(function, *inputs)
            return [y, *pull_back(normal(*y.shape, seed=9))]

        return run

    call = restored(function, *shapes, constraints=constraints)
    for size in sizes:
        named = dict(zip("nhw", size))
        concrete = ([int(named.get(axis, axis)) for axis in shape.split(", ")] for shape in shapes)
        inputs = [normal(*shape, seed=i) for i, shape in enumerate(concrete)]
        pair = map(with_gradients, (call, function)) if size == sizes[-1] else (call, function)
        assert_close(*(jax.jit(f)(*inputs) for f in pair), tolerance, tolerance)
