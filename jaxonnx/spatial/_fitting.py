"""The matrix that best maps points to their partners.

JAX's derivatives of a decomposition are infinite where singular values repeat, as they do for the corners of
a square. So a decomposition only gives the start, and the derivatives come from Newton steps after it.
"""

import contextlib
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, canonical, compiled, one_of, require, working_type
from jaxonnx.spatial._coordinates import (
    Numbers,
    as_coordinates,
    common_batch,
    exact_matmul,
    without_gradient_unless,
)
from jaxonnx.spatial._matrices import homogeneous

Kind = Literal["rigid", "similarity", "affine", "perspective"]
_NEWTON_STEPS = 2  # each doubles the order up to which the derivatives are right
_FARTHEST = 1e4  # spreads from the other points; beyond that, a point of weight 0 is taken for a marker


def fit_matrix(
    source: Numbers, target: Numbers, weights: Numbers | None = None, *, kind: Kind = "affine"
) -> Array:
    """The matrix of a `kind` for which `transform_points(matrix, source)` is nearest to `target`.

    It minimises the weighted sum of squared distances. "perspective" minimises the algebraic error of
    normalised points, as scikit-image does. "rigid" and "similarity" never mirror. Points that do not
    decide the matrix, such as three in a line for "affine", give NaN, and pass back no gradient.

    Points are taken about their mean before they are rounded to float32, so NumPy's float64 map coordinates
    keep their digits. The matrix itself is float32 outside JAX's 64-bit mode.

    Args:
        source, target: (K, rank) or (N, K, rank), ordered (x, y, z), with a rank of 2 or 3.
        weights: (K,) or (N, K), of 0 or more. A pair of weight 0 is left out, even if it is NaN or huge.
        kind: "rigid", "similarity", "affine" or "perspective". Static.

    Returns:
        (N, rank + 1, rank + 1). To warp an image, fit from the output's points to the input's.

    >>> matrix = fit_matrix([[0.0, 0], [1, 0]], [[5.0, 5], [5, 7]], kind="similarity")
    >>> (matrix[0].round(3) + 0).tolist()  # a quarter turn, doubled
    [[0.0, -2.0, 5.0], [2.0, 0.0, 5.0], [0.0, 0.0, 1.0]]
    """
    return _compiled_fit(source, target, weights, _lost_digits(source), _lost_digits(target), kind=kind)


def _lost_digits(points: Numbers) -> np.ndarray | float:
    """What entering JAX will round off points that are still on the host."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(points)):
        return 0.0
    with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):  # the fit reports bad input
        exact = np.asarray(points).astype(np.float64, casting="same_kind")
        held = canonical(working_type(np.asarray(points).dtype))
        return np.nan_to_num(exact - exact.astype(held), posinf=0, neginf=0).astype(held)
    return 0.0


def _checked_fit(
    source: Numbers,
    target: Numbers,
    weights: Numbers | None,
    source_rest: Numbers,
    target_rest: Numbers,
    *,
    kind: Kind,
) -> Array:
    one_of(kind, "kind", get_args(Kind))
    source, target, weights = as_coordinates(source, target, 1.0 if weights is None else weights)
    fits = {source.ndim, target.ndim} <= {2, 3} and source.shape[-2:] == target.shape[-2:]
    found = f"source of shape {source.shape} and target of shape {target.shape}"
    require(fits and source.shape[-1] in (2, 3), found, "(N, K, 2) or (N, K, 3) for both")
    count, rank = source.shape[-2:]
    least = rank + {"affine": 1, "perspective": 2}.get(kind, 0)
    require(count >= least, f"{count} pairs of points", f"at least {least} for kind={kind!r}")
    fits = weights.ndim <= 2 and weights.shape[-1:] in ((), (count,))
    require(fits, f"weights of shape {weights.shape}", f"({count},) or (N, {count})")
    source, target, weights = (lax.broadcast_to_rank(x, 3) for x in (source, target, weights[..., None]))
    batch = common_batch(source=source, target=target, weights=weights)
    weights = jnp.broadcast_to(jnp.where(weights < 0, jnp.nan, weights), (batch, count, 1))
    rests = [lax.broadcast_to_rank(jnp.asarray(rest, source.dtype), 3) for rest in (source_rest, target_rest)]
    # An undecided item's gradient is NaN, which must not reach the points that it shares with other items.
    _, is_decided = _fit(kind, *lax.stop_gradient((source, target, weights)), *rests)
    matrix, _ = _fit(
        kind, *(without_gradient_unless(is_decided, x) for x in (source, target, weights)), *rests
    )
    return jnp.where(is_decided[:, None, None], matrix, jnp.nan)


_checked_fit.__name__ = fit_matrix.__name__  # as errors and profiles should call it
_compiled_fit = compiled(_checked_fit)


def _fit(
    kind: Kind, source: Array, target: Array, weights: Array, source_rest: Array, target_rest: Array
) -> tuple[Array, Array]:
    """The matrices, and whether the points decide each."""
    rank, weights = source.shape[2], weights / weights.sum(1, keepdims=True)
    a, a_origin, a_unit = _normalised(source, source_rest, weights)
    b, b_origin, b_unit = _normalised(target, target_rest, weights)
    if kind == "perspective":
        matrix, is_decided = _homography(a, b, weights)
    else:
        linear, is_decided = _linear_part(kind, a, b, weights)
        linear = linear * a_unit / b_unit if kind == "rigid" else linear
        matrix = homogeneous(linear, jnp.zeros_like(linear[..., 0]))
    unit = jnp.eye(rank, dtype=a.dtype)[None]
    into, back = (
        homogeneous(unit / a_unit, -(a_origin / a_unit)[:, 0]),
        homogeneous(unit * b_unit, b_origin[:, 0]),
    )
    matrix = exact_matmul(back, exact_matmul(matrix, into))
    return matrix / matrix[:, -1:, -1:], is_decided & jnp.isfinite(a + b).all((1, 2))


def _normalised(points: Array, rest: Array, weights: Array) -> tuple[Array, Array, Array]:
    """`points + rest` about their mean, in units of their spread; and that origin and unit."""
    near, spread = lax.stop_gradient(_mean_and_spread(jnp.where(weights == 0, 0, points), weights))
    points = points - near + rest
    # Other points of weight 0 stay, since the derivative in their weights depends on them.
    is_marker = (weights == 0) & ~(jnp.abs(points) <= _FARTHEST * spread)
    points = jnp.where(is_marker, 0, points)
    origin, unit = _mean_and_spread(points, weights)
    return (points - origin) / unit, near + origin, unit


def _mean_and_spread(points: Array, weights: Array) -> tuple[Array, Array]:
    mean = (weights * points).sum(1, keepdims=True)
    square = (weights * (points - mean) ** 2).sum(1, keepdims=True).mean(2, keepdims=True)
    return mean, jnp.sqrt(jnp.where(square == 0, 1, square))


def _is_clear_of_zero(value: Array) -> Array:
    """For a second moment of normalised points, which is about 1 if they are well spread."""
    return value > 8 * jnp.finfo(value.dtype).eps


def _linear_part(kind: Kind, a: Array, b: Array, weights: Array) -> tuple[Array, Array]:
    spread, cross = exact_matmul(a.mT, weights * a), exact_matmul(b.mT, weights * a)
    if kind == "affine":
        inverse = jnp.linalg.inv(spread)
        linear = exact_matmul(cross, inverse)
        # The normal equations lose digits. One step of refinement on the residuals wins them back.
        linear += exact_matmul(exact_matmul((b - exact_matmul(a, linear.mT)).mT, weights * a), inverse)
        return linear, _is_clear_of_zero(jnp.linalg.eigvalsh(lax.stop_gradient(spread))[:, 0])
    turn, is_decided = (_best_turn if a.shape[2] == 2 else _best_rotation)(cross)
    scale = (turn * cross).sum((1, 2), keepdims=True) / a.shape[2]
    return turn * scale if kind == "similarity" else turn, is_decided


def _best_turn(cross: Array) -> tuple[Array, Array]:
    cos, sin = cross[:, 0, 0] + cross[:, 1, 1], cross[:, 1, 0] - cross[:, 0, 1]
    length = jnp.hypot(cos, sin)
    turn = jnp.stack([cos, -sin, sin, cos], axis=1) / length[:, None]
    return turn.reshape(-1, 2, 2), _is_clear_of_zero(length)


def _best_rotation(cross: Array) -> tuple[Array, Array]:
    """Kabsch's rotation: the one for which `rotation.T @ cross` is symmetric, with the largest trace."""
    left, values, right = jnp.linalg.svd(lax.stop_gradient(cross))
    sign, unit = jnp.sign(jnp.linalg.det(exact_matmul(left, right))), jnp.eye(3, dtype=cross.dtype)[None]
    rotation = exact_matmul(left.at[:, :, 2].multiply(sign[:, None]), right)
    for _ in range(_NEWTON_STEPS):
        m = exact_matmul(rotation.mT, cross)
        torque = (m - m.mT)[:, (2, 0, 1), (1, 2, 0)]
        stiffness = jnp.einsum("nii->n", m)[:, None, None] * unit - (m + m.mT) / 2
        half = exact_matmul(jnp.linalg.inv(stiffness), torque[..., None]).mT / 2
        skew = jnp.cross(unit, half)  # Cayley's formula makes an exact rotation of it
        step = 2 * (skew + exact_matmul(skew, skew)) / (1 + (half**2).sum(2, keepdims=True))
        rotation += exact_matmul(rotation, step)
    return rotation, _is_clear_of_zero(values[:, 1] + sign * values[:, 2])


def _homography(a: Array, b: Array, weights: Array) -> tuple[Array, Array]:
    """The direct linear transform: the unit vector of entries with the least residual in its equations."""
    (batch, count, rank), a = a.shape, jnp.concatenate([a, jnp.ones_like(a[..., :1])], axis=2)
    picks = jnp.broadcast_to(jnp.eye(rank, dtype=a.dtype), (batch, count, rank, rank))
    rows = jnp.concatenate([picks, -b[..., None]], axis=3)[..., None] * a[:, :, None, None]
    rows = rows.reshape(batch, count * rank, (rank + 1) ** 2)
    weighted = (rows * weights.repeat(rank, axis=1)).mT
    moments, unit = exact_matmul(weighted, rows), jnp.eye(rows.shape[2], dtype=a.dtype)[None]
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(moments))
    entries = vectors[..., :1]
    for _ in range(_NEWTON_STEPS):
        image = exact_matmul(weighted, exact_matmul(rows, entries))
        value = exact_matmul(entries.mT, image)
        # The matrix is singular in the direction of the entries. Adding their outer product mends that.
        inverse = jnp.linalg.inv(moments - value * unit + entries * entries.mT)
        entries -= exact_matmul(inverse, image - value * entries)
        entries /= jnp.linalg.norm(entries, axis=1, keepdims=True)
    return entries.reshape(batch, rank + 1, rank + 1), _is_clear_of_zero(values[:, 1] - values[:, 0])
