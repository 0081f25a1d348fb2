"""The inverse of a flow: a search for the pixel that lands nearest, and then Newton's method from there."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, compiled, require
from jaxonnx._kernels.sampler import take
from jaxonnx.spatial._coordinates import as_coordinates, extents, pixel_centres, require_field
from jaxonnx.spatial._flows import compose, determinant

_JUMPS = (16, 8, 4, 2, 1)  # in pixels; together they cross the gaps that a 60-fold stretch leaves


@compiled
def invert_flow(flow: Tensor, *, iterations: int = 20) -> Array:
    """The flow that undoes `flow`: `compose(flow, inverse)` is 0.

    Each pixel starts from the one that lands nearest to it, and takes damped Newton steps, so the flow may
    stretch strongly and turn by any angle. Beyond the image it goes on as at its border. Where it folds there
    is no one inverse, and that composition shows what is left. Derivatives are those of the exact inverse,
    so their memory does not grow with `iterations`.

    Args:
        flow: (N, *spatial, rank), in pixels, ordered (x, y, z).
        iterations: From 1 to 1,000. Static.

    Returns:
        (N, *spatial, rank).

    >>> invert_flow(np.array([[[0.0], [1.0], [2.0]]])).tolist()  # of p -> 2 * p
    [[[0.0], [-0.5], [-1.0]]]
    """
    fits = isinstance(iterations, int) and 1 <= iterations <= 1000
    require(fits, f"iterations={iterations!r}", "an integer from 1 to 1000")
    require_field(flow, "flow")
    (flow,) = as_coordinates(flow)
    if 0 in flow.shape:
        return flow
    fixed = lax.stop_gradient(flow)

    def improve(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        best, least, step, damping = state
        trial = best - damping * step
        residual, solve = _linearised(fixed, trial)
        distance = (residual**2).sum(-1, keepdims=True)
        is_better = ~(distance >= least)  # also if it is NaN, which must reach the result
        new = (trial, distance, solve(residual), jnp.minimum(2 * damping, 1))
        return tuple(jnp.where(is_better, a, b) for a, b in zip(new, (best, least, step, damping / 2)))

    ones = jnp.ones_like(fixed[..., :1])
    start = (_first_guess(fixed), ones * jnp.inf, jnp.zeros_like(fixed), ones)
    best, least, *_ = lax.fori_loop(0, iterations + 1, improve, start)
    inverse = jnp.where(jnp.isnan(least), jnp.nan, best)
    _, solve = _linearised(fixed, inverse)
    for _ in range(2):  # these change no value, but each makes one more order of derivative right
        residual = compose(flow, inverse)
        inverse -= solve(residual - lax.stop_gradient(residual))
    return inverse


def _first_guess(flow: Array) -> Array:
    """The flow from each pixel to the one that `flow` takes nearest to it, found by jump flooding.

    Each pixel writes its number where it lands. Then each tries the numbers that its neighbours hold, from
    far neighbours to near ones, which fills the gaps.
    """
    sizes, rank = flow.shape[1:-1], flow.shape[-1]
    count, last = math.prod(sizes), extents(sizes, flow.dtype)[None, None] - 1
    pixels = pixel_centres(sizes, flow.dtype).reshape(1, count, rank)
    pixels = jnp.broadcast_to(pixels, (flow.shape[0], count, rank))
    landings = pixels + flow.reshape(pixels.shape)

    def number_at(points: Array) -> Array:
        whole = jnp.unstack(jnp.clip(jnp.round(points), 0, last).astype(np.int32), axis=-1)[::-1]
        return functools.reduce(
            lambda number, axis: number * sizes[axis] + whole[axis], range(1, rank), whole[0]
        )

    def distance(numbers: Array) -> Array:
        return functools.reduce(jnp.add, jnp.unstack((take(landings, numbers) - pixels) ** 2, axis=-1))

    def nearer(best: Array, other: Array) -> Array:
        return jnp.where(distance(other) < distance(best), other, best)

    def try_neighbour(best: Array, jump: Array) -> tuple[Array, None]:
        return nearer(best, take(best, number_at(pixels + jump))), None

    own = number_at(pixels)
    places = jnp.where((jnp.abs(2 * landings - last) <= last + 1).all(-1), number_at(landings), count)
    written = jax.vmap(lambda at, own: jnp.zeros_like(own).at[at].max(own, mode="drop"))(places, own)
    jumps = [sign * jump * unit for jump in _JUMPS for unit in np.eye(rank) for sign in (-1, 1)]
    best, _ = lax.scan(
        try_neighbour, nearer(own, written), jnp.asarray(np.array(jumps, flow.dtype)[:, None, None])
    )
    # On the border itself, Newton's method would take the derivatives of what lies outside.
    sources = take(pixels, best)
    return (sources + jnp.clip(last / 2 - sources, -0.25, 0.25) - pixels).reshape(flow.shape)


def _linearised(flow: Array, inverse: Array) -> tuple[Array, Callable[[Array], Array]]:
    """`compose(flow, inverse)`, and a function that solves with its Jacobian in `inverse`, pixel by pixel."""
    residual, derivative = jax.linearize(functools.partial(compose, flow), inverse)
    units = jnp.eye(flow.shape[-1], dtype=flow.dtype)
    columns = [
        jnp.unstack(derivative(jnp.zeros_like(inverse) + lax.broadcast_to_rank(u, flow.ndim)), axis=-1)
        for u in units
    ]
    divisor = determinant(columns)[..., None]
    is_singular = jnp.abs(divisor) < 1e-6

    def solve(right: Array) -> Array:  # by Cramer's rule
        swapped = (
            [*columns[:i], jnp.unstack(right, axis=-1), *columns[i + 1 :]] for i in range(len(columns))
        )
        change = jnp.stack(list(map(determinant, swapped)), axis=-1) / jnp.where(is_singular, 1, divisor)
        return jnp.where(is_singular, right, change)

    return residual, solve
