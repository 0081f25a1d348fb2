"""Roots, exponentials, logarithms, and the circular and hyperbolic functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, Tensor, is_float, on_host, opaque, operator, working_type
from jaxonnx._kernels import ELEMENTWISE


def _flat_up_to(edge: float, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function` with slope 0 at and below `edge`.

    The true slope there is infinite or NaN, and would turn the zero gradient of a masked branch into NaN.
    """
    guarded = jax.custom_jvp(lambda x: function(x))

    @guarded.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (x,) = primals
        _, slope = jax.jvp(function, (jnp.where(x <= edge, 1, x),), tangents)
        return guarded(x), jnp.where(x <= edge, 0, slope)

    return guarded


safe_sqrt, safe_log, _safe_log1p = (
    _flat_up_to(0, jnp.sqrt),
    _flat_up_to(0, jnp.log),
    _flat_up_to(-1, jnp.log1p),
)


@operator("Sqrt", since=6, folds=True, channels_last=ELEMENTWISE)
def sqrt(x: Tensor) -> Array:
    """The square root, with slope 0 at and below 0."""
    return np.sqrt(x) if on_host(x) else opaque(safe_sqrt(opaque(x)))


@operator("Log", since=6, channels_last=ELEMENTWISE)
def log(x: Tensor) -> Array:
    """The natural logarithm, with slope 0 at and below 0."""
    return safe_log(opaque(x))


@operator("Log1p", since=29)
def log1p(x: Tensor) -> Array:
    """`log(1 + x)`, accurate near 0, with slope 0 at and below -1."""
    return _safe_log1p(x)


@operator("Erf", since=9, channels_last=ELEMENTWISE)
def erf(x: Tensor) -> Array:
    """The error function."""
    return lax.erf(x) if is_float(x.dtype) else lax.erf(x.astype(working_type())).astype(x.dtype)


@operator("Exp", since=6, channels_last=ELEMENTWISE)
def exp(x: Tensor) -> Array:
    """`e ** x`."""
    return opaque(jnp.exp(x))


@operator("Expm1", since=29)
def expm1(x: Tensor) -> Array:
    """`exp(x) - 1`, accurate near 0."""
    return jnp.expm1(x)


@operator("Sin", since=7, channels_last=ELEMENTWISE)
def sin(x: Tensor) -> Array:
    """The sine."""
    return jnp.sin(x)


@operator("Cos", since=7, channels_last=ELEMENTWISE)
def cos(x: Tensor) -> Array:
    """The cosine."""
    return jnp.cos(x)


@operator("Tan", since=7, channels_last=ELEMENTWISE)
def tan(x: Tensor) -> Array:
    """The tangent."""
    return jnp.tan(x)


@operator("Asin", since=7)
def asin(x: Tensor) -> Array:
    """The inverse sine."""
    return jnp.asin(x)


@operator("Acos", since=7)
def acos(x: Tensor) -> Array:
    """The inverse cosine."""
    return jnp.acos(x)


@operator("Atan", since=7, channels_last=ELEMENTWISE)
def atan(x: Tensor) -> Array:
    """The inverse tangent."""
    return jnp.atan(x)


@operator("Sinh", since=9)
def sinh(x: Tensor) -> Array:
    """The hyperbolic sine."""
    return jnp.sinh(x)


@operator("Cosh", since=9)
def cosh(x: Tensor) -> Array:
    """The hyperbolic cosine."""
    return jnp.cosh(x)


@operator("Tanh", since=6, channels_last=ELEMENTWISE)
def tanh(x: Tensor) -> Array:
    """The hyperbolic tangent."""
    return jnp.tanh(x)


@operator("Asinh", since=9)
def asinh(x: Tensor) -> Array:
    """The inverse hyperbolic sine."""
    return jnp.asinh(x)


@operator("Acosh", since=9)
def acosh(x: Tensor) -> Array:
    """The inverse hyperbolic cosine."""
    return jnp.acosh(x)


@operator("Atanh", since=9)
def atanh(x: Tensor) -> Array:
    """The inverse hyperbolic tangent."""
    return jnp.atanh(x)
