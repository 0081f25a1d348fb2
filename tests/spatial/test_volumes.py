"""Volumes of real size are worked on in parts, which gives the same results in less memory."""

import functools

import jax
import numpy as np
import pytest

from jaxonnx import spatial
from jaxonnx._core import plain
from jaxonnx.spatial import _flows, _splines
from tests.support import assert_close, derivatives, normal

BRAIN = (160, 192, 224)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functools.partial(spatial.thin_plate_grid, shape=BRAIN), [(125, 3)] * 2),
        (spatial.integrate_velocity, [(1, *BRAIN, 3)]),
        (spatial.integrate_velocity, [(1, 161, 192, 222, 3)]),
    ],
    ids=["thin_plate", "velocity", "velocity with an odd depth"],
)
def test_a_gradient_needs_under_a_gigabyte(function, shapes):
    gradient = jax.jit(jax.grad(lambda inputs: (function(*inputs) ** 2).sum()))
    compiled = gradient.lower([jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.sweep
def test_a_thin_plate_in_rows(monkeypatch):
    inputs = normal(6, 3) * 3, normal(2, 6, 3) * 3
    whole = derivatives(functools.partial(plain(spatial.thin_plate_grid), shape=(3, 5, 4)), *inputs)
    monkeypatch.setattr(_splines, "_MOST_TERMS", 100)
    parts = derivatives(functools.partial(plain(spatial.thin_plate_grid), shape=(3, 5, 4)), *inputs)
    assert_close(parts, whole, 1e-4, 1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(2, 19, 5, 2), (1, 3, 4, 5, 3)], ids=str)
def test_a_velocity_in_slabs(shape, monkeypatch):
    whole = derivatives(functools.partial(plain(spatial.integrate_velocity), steps=2), normal(*shape))
    monkeypatch.setattr(_flows, "_MOST_AT_ONCE", 100)
    slabs = derivatives(functools.partial(plain(spatial.integrate_velocity), steps=2), normal(*shape))
    assert_close(slabs, whole, 1e-4, 1e-4)
