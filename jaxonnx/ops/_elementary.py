"""Roots, exponentials, logarithms, and the circular and hyperbolic functions."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, ArrayLike, is_float, on_host, opaque, operator, working_type
from jaxonnx._kernels import ELEMENTWISE


def _flat_up_to(edge: float, function: Callable[[Array], Array]) -> Callable[[ArrayLike], Array]:
    """`function` with derivative 0 at and below `edge`.

    The true derivative there is infinite or NaN, and would turn a masked branch's zero gradient into NaN.
    """
    guarded = jax.custom_jvp(lambda x: function(x))

    @guarded.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (x,) = primals
        _, derivative = jax.jvp(function, (jnp.where(x <= edge, 1, x),), tangents)
        return guarded(x), jnp.where(x <= edge, 0, derivative)

    return guarded


safe_sqrt = _flat_up_to(0, jnp.sqrt)
safe_log = _flat_up_to(0, jnp.log)
_safe_log1p = _flat_up_to(-1, jnp.log1p)


@operator("Sqrt", since=6, folds=True, channels_last=ELEMENTWISE)
def sqrt(x: ArrayLike) -> Array:
    """The square root, with derivative 0 at and below 0.

    Elementwise: the result has the shape of `x`. A negative `x` gives NaN.
    """
    return cast(Array, np.sqrt(x)) if on_host(x) else opaque(safe_sqrt(opaque(x)))


@operator("Log", since=6, channels_last=ELEMENTWISE)
def log(x: ArrayLike) -> Array:
    """The natural logarithm, with derivative 0 at and below 0.

    Elementwise: the result has the shape of `x`. 0 gives -inf, and a negative `x` NaN.
    """
    return safe_log(opaque(x))


@operator("Log1p", since=29)
def log1p(x: ArrayLike) -> Array:
    """`log(1 + x)`, accurate near 0, with derivative 0 at and below -1.

    Elementwise: the result has the shape of `x`.
    """
    return _safe_log1p(x)


@operator("Erf", since=9, channels_last=ELEMENTWISE)
def erf(x: ArrayLike) -> Array:
    """The error function: `2 / sqrt(pi)` times the integral of `exp(-t ** 2)` from 0 to `x`.

    Elementwise: the result has the shape of `x`.
    """
    x = cast(Array, x)
    return lax.erf(x) if is_float(x.dtype) else lax.erf(x.astype(working_type())).astype(x.dtype)


@operator("Exp", since=6, channels_last=ELEMENTWISE)
def exp(x: ArrayLike) -> Array:
    """`e ** x`.

    Elementwise: the result has the shape of `x`.
    """
    return opaque(jnp.exp(cast(Array, x)))


@operator("Expm1", since=29)
def expm1(x: ArrayLike) -> Array:
    """`exp(x) - 1`, accurate near 0.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.expm1(cast(Array, x))


@operator("Sin", since=7, channels_last=ELEMENTWISE)
def sin(x: ArrayLike) -> Array:
    """The sine of `x`, which is in radians.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.sin(cast(Array, x))


@operator("Cos", since=7, channels_last=ELEMENTWISE)
def cos(x: ArrayLike) -> Array:
    """The cosine of `x`, which is in radians.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.cos(cast(Array, x))


@operator("Tan", since=7, channels_last=ELEMENTWISE)
def tan(x: ArrayLike) -> Array:
    """`sin(x) / cos(x)`, for `x` in radians.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.tan(cast(Array, x))


@operator("Asin", since=7)
def asin(x: ArrayLike) -> Array:
    """The angle in [-pi / 2, pi / 2] whose sine is `x`; NaN outside [-1, 1].

    Elementwise: the result has the shape of `x`.
    """
    return jnp.asin(cast(Array, x))


@operator("Acos", since=7)
def acos(x: ArrayLike) -> Array:
    """The angle in [0, pi] whose cosine is `x`; NaN outside [-1, 1].

    Elementwise: the result has the shape of `x`.
    """
    return jnp.acos(cast(Array, x))


@operator("Atan", since=7, channels_last=ELEMENTWISE)
def atan(x: ArrayLike) -> Array:
    """The angle in [-pi / 2, pi / 2] whose tangent is `x`.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.atan(cast(Array, x))


@operator("Sinh", since=9)
def sinh(x: ArrayLike) -> Array:
    """The hyperbolic sine, `(exp(x) - exp(-x)) / 2`.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.sinh(cast(Array, x))


@operator("Cosh", since=9)
def cosh(x: ArrayLike) -> Array:
    """The hyperbolic cosine, `(exp(x) + exp(-x)) / 2`.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.cosh(cast(Array, x))


@operator("Tanh", since=6, channels_last=ELEMENTWISE)
def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent, `sinh(x) / cosh(x)`.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.tanh(cast(Array, x))


@operator("Asinh", since=9)
def asinh(x: ArrayLike) -> Array:
    """The inverse hyperbolic sine, `log(x + sqrt(x ** 2 + 1))`.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.asinh(cast(Array, x))


@operator("Acosh", since=9)
def acosh(x: ArrayLike) -> Array:
    """The inverse hyperbolic cosine, `log(x + sqrt(x ** 2 - 1))`; NaN below 1.

    Elementwise: the result has the shape of `x`.
    """
    return jnp.acosh(cast(Array, x))


@operator("Atanh", since=9)
def atanh(x: ArrayLike) -> Array:
    """The inverse hyperbolic tangent, `log((1 + x) / (1 - x)) / 2`; NaN outside [-1, 1].

    Elementwise: the result has the shape of `x`.
    """
    return jnp.atanh(cast(Array, x))
