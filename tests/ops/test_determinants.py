"""Det's derivatives against minors, which NumPy works out one by one in float64."""

import itertools

import jax
import numpy as np
import pytest

from jaxonnx import ops
from tests.support import assert_close, normal

hessian = jax.jit(jax.hessian(ops.det))
reverse_hessian = jax.jit(jax.jacrev(jax.grad(ops.det)))


def second_derivatives(x):
    """The determinant is linear in each row, so a derivative in `x[i, j]` replaces row i by a unit vector."""
    size = len(x)
    result, unit = np.zeros((size,) * 4), np.eye(size)
    for i, j, k, m in itertools.product(range(size), repeat=4):
        if i != k:
            changed = x.astype(np.float64)
            changed[i], changed[k] = unit[j], unit[m]
            result[i, j, k, m] = np.linalg.det(changed)
    return result


def matrices(size):
    for rank in range(size + 1):
        yield normal(size, rank) @ normal(rank, size, seed=1)
        yield np.diag(np.float32([2] * rank + [0] * (size - rank)))[::-1]
    yield np.ones((size, size), np.float32)
    for scale in (1e-3, 1e-20):
        yield normal(size, size) * np.float32([scale] + [1] * (size - 1))[:, None]


@pytest.mark.sweep_except("3")
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_second_derivatives_at_every_rank(size):
    for x in matrices(size):
        expected = second_derivatives(x)
        for method in (hessian, reverse_hessian):
            assert_close(method(x), expected, 1e-4, 1e-4 * max(np.abs(expected).max(), 1))


def test_a_heavy_row_does_not_blur_the_others():
    x = normal(5, 5) * np.float32([1, 1, 1e6, 1, 1])[:, None]
    assert_close(hessian(x)[2], second_derivatives(x)[2], 1e-4, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("spread", [0.1, 4])
def test_a_large_regular_matrix(spread):
    """With the wider spread, the product of the larger singular values overflows float32."""
    u, v = (np.linalg.qr(normal(120, 120, seed=seed, dtype=np.float64))[0] for seed in (0, 1))
    x, step = np.float32(u * np.exp(np.linspace(spread, -spread, 120)) @ v), normal(120, 120, seed=2)
    inverse = np.linalg.inv(x.astype(np.float64))
    expected = (
        np.linalg.det(np.float64(x)) * (np.trace(inverse @ step) * inverse - inverse @ step @ inverse).T
    )
    change = jax.jit(lambda x: jax.jvp(jax.grad(ops.det), (x,), (step,))[1])(x)
    assert_close(change, expected, 0, 1e-3 * np.abs(expected).max())


def test_a_batch_of_mixed_ranks():
    x = np.stack(list(matrices(4)))
    step = normal(*x.shape)
    change = jax.jvp(jax.grad(lambda x: ops.det(x).sum()), (x,), (step,))[1]
    assert_close(change, [np.tensordot(second_derivatives(a), b) for a, b in zip(x, step)], 1e-4, 1e-3)


@pytest.mark.sweep
def test_the_third_derivative_at_the_identity():
    def scaled(t):
        return ops.det(t * np.eye(4, dtype=np.float32))

    assert_close(jax.jit(jax.grad(jax.grad(jax.grad(scaled))))(1.0), 24.0)
