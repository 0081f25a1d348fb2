"""Complex arithmetic in terms of real and imaginary parts, and Fourier transforms.

The primitives that only move elements work on each part by itself, and so serve random keys too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import Array, is_symbolic
from jaxonnx._export.graph import part_type, words
from jaxonnx._export.pairs import Pair, Value, from_tensor, to_tensor
from jaxonnx._export.rules.nodes import emitted
from jaxonnx._export.translating import RULES, Translator, rewrite, rule
from jaxonnx._export.views import View, dense

_MOVING = "broadcast_in_dim reshape squeeze stop_gradient transpose"  # which cost no node, so need no folding
_PART_BY_PART = """
    add add_any concatenate cumsum dynamic_slice dynamic_update_slice gather neg pad reduce_sum rev
    reduce_window_sum scatter scatter-add scatter-sub scatter_add scatter_sub select_n slice split sub tile
"""


def _part_by_part(name: str, translator: Translator, *operands: Value, out: Any, **params: Any) -> Any:
    dtype = (out[0] if isinstance(out, list) else out).dtype
    types = jax.tree.map(lambda t: jax.core.ShapedArray(t.shape, part_type(dtype)), out)
    fill, results = params.get("fill_value"), []
    for part, of_number in enumerate((np.real, np.imag)):
        if fill is not None and jnp.issubdtype(dtype, jnp.complexfloating):
            params["fill_value"] = of_number(fill)
        parts = [x.parts[part] if isinstance(x, Pair) else x for x in operands]
        results.append(RULES[name](translator, *parts, out=types, **params))
    first, second = results
    return (
        [Pair(pair, dtype) for pair in zip(first, second)]
        if isinstance(out, list)
        else Pair((first, second), dtype)
    )


for _name in words(_MOVING + _PART_BY_PART):
    rule(_name, folds=_name not in words(_MOVING), on="pairs")(functools.partial(_part_by_part, _name))

rule("complex", folds=False, on="pairs")(
    lambda _, a, b, *, out: Pair(_with_shape([a, b], out.shape), out.dtype)
)
rule("real", folds=False, on="pairs")(lambda _, z, *, out: z.parts[0])
rule("imag", folds=False, on="pairs")(lambda _, z, *, out: z.parts[1])


def _with_shape(parts: Sequence[View], shape: Sequence[Any]) -> Any:
    return tuple(x.with_axes(range(len(shape)) if x.shape else [None] * len(shape), shape) for x in parts)


@rewrite("convert_element_type", on="pairs")
def _convert(z: Array, *, out: Any, **_: Any) -> Array:
    if (part := part_type(out.dtype)) is not None:
        return lax.complex(z.real.astype(part), z.imag.astype(part))
    return z != 0 if out.dtype == np.bool_ else z.real.astype(out.dtype)


def _scaled(z: Array, factor: Any) -> Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _times_i(z: Array, sign: int = 1) -> Array:
    return lax.complex(z.imag * -sign, z.real * sign)


def _product(multiply: Any, a: Array, b: Array, *, out: Any, **params: Any) -> Array:
    """Any product that is linear in each factor."""
    params |= {"preferred_element_type": None} if "preferred_element_type" in params else {}
    a, b, times = a.astype(out.dtype), b.astype(out.dtype), functools.partial(multiply, **params)
    return lax.complex(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


rewrite("mul", on="pairs")(functools.partial(_product, lambda a, b, **_: a * b))
rewrite("dot_general", on="pairs")(functools.partial(_product, lax.dot_general))
rewrite("conv_general_dilated", on="pairs")(functools.partial(_product, lax.conv_general_dilated))


def _equal(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
        return (jax.random.key_data(a) == jax.random.key_data(b)).all(-1)
    return (a.real == b.real) & (a.imag == b.imag)


def _magnitude(z: Array) -> Array:
    """Scaled by the larger part, so that no square overflows."""
    a, b = jnp.abs(z.real), jnp.abs(z.imag)
    large = jnp.maximum(a, b)
    scale = jnp.where((large > 0) & (large < np.inf), lax.stop_gradient(large), 1)
    return scale * jnp.sqrt((a / scale) ** 2 + (b / scale) ** 2)


def _divide(a: Array, b: Array) -> Array:
    scale = jnp.maximum(jnp.abs(b.real), jnp.abs(b.imag))
    c, d = b.real / scale, b.imag / scale
    size, y = scale * (c * c + d * d), a * lax.complex(c, -d)
    return lax.complex(
        *(
            jnp.where(scale == 0, p, q) / jnp.where(scale == 0, 0, size)
            for p, q in ((a.real, y.real), (a.imag, y.imag))
        )
    )


def _exp(z: Array) -> Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), jnp.where(z.imag == 0, z.imag, size * jnp.sin(z.imag)))


def _expm1(z: Array) -> Array:
    return lax.complex(jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2, jnp.exp(z).imag)


def _log1p(z: Array) -> Array:
    y = jnp.log(1 + z)
    return lax.complex(
        jnp.where(jnp.abs(z) < 0.5, jnp.log1p(z.real * (2 + z.real) + z.imag**2) / 2, y.real), y.imag
    )


def _sqrt(z: Array) -> Array:
    large = jnp.sqrt(jnp.abs(z) / 2 + jnp.abs(z.real) / 2)
    small = jnp.abs(z.imag) / jnp.where(large == 0, 1, 2 * large)
    imaginary = jnp.where(z.real < 0, large, small)
    return lax.complex(jnp.where(z.real < 0, small, large), jnp.where(z.imag < 0, -imaginary, imaginary))


def _power(z: Array, exponent: Array) -> Array:
    at_zero = jnp.where(exponent == 0, 1, jnp.where(exponent.real > 0, 0, np.nan)).astype(z.dtype)
    return jnp.where(z == 0, at_zero, jnp.exp(exponent * jnp.log(z)))


def _tanh(z: Array) -> Array:
    bounded = lax.complex(jnp.clip(z.real, -20, 20), z.imag)  # past which it is 1 or -1
    return jnp.sinh(bounded) / jnp.cosh(bounded)


_FUNCTIONS: dict[str, Any] = {
    "conj": lambda z: lax.complex(z.real, -z.imag),
    "eq": _equal,
    "ne": lambda a, b: ~(a == b),
    "abs": _magnitude,
    "sign": lambda z: _scaled(z, 1 / jnp.where(z == 0, 1, jnp.abs(z))),
    "div": _divide,
    "exp": _exp,
    "exp2": lambda z: jnp.exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log": lambda z: lax.complex(jnp.log(jnp.abs(z)), jnp.arctan2(z.imag, z.real)),
    "log2": lambda z: _scaled(jnp.log(z), 1 / math.log(2)),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: 1 / jnp.sqrt(z),
    "pow": _power,
    "sinh": lambda z: lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag)),
    "cosh": lambda z: lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag)),
    "tanh": _tanh,
    "sin": lambda z: _times_i(jnp.sinh(_times_i(z)), -1),
    "cos": lambda z: jnp.cosh(_times_i(z)),
    "tan": lambda z: _times_i(jnp.tanh(_times_i(z)), -1),
    "logistic": lambda z: (1 + jnp.tanh(_scaled(z, 0.5))) * 0.5,
}
for _name, _function in _FUNCTIONS.items():
    rewrite(_name, on="pairs")(lambda *operands, function=_function, **_: function(*operands))


@rewrite("fft", on="pairs")
def _fourier_transform(x: Array, *, out: Any, fft_type: lax.FftType, fft_lengths: Sequence[Any]) -> Array:
    *others, last = range(x.ndim - len(fft_lengths), x.ndim)
    is_inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    if fft_type != lax.FftType.IRFFT:
        x = _dft(x, last, out.shape[last], is_inverse)
    for axis in others:
        x = _dft(x, axis, x.shape[axis], is_inverse)
    if fft_type != lax.FftType.IRFFT:
        return x
    # Each frequency also stands for its conjugate, which adds the same to the real part.
    length, frequencies = fft_lengths[-1], lax.iota(np.int32, x.shape[last])
    x = _scaled(x, jnp.where((frequencies == 0) | (2 * frequencies == length), 1, 2).astype(out.dtype))
    return _dft(x, last, length, is_inverse).real


def _dft(x: Array, axis: int, count: Any, is_inverse: bool) -> Array:
    """`count` results along one axis. A real `x` gives the first half; a complex one is padded with zeros."""
    shape, dtype = (*x.shape[:axis], count, *x.shape[axis + 1 :]), jnp.result_type(x, np.complex64)
    length = count if jnp.iscomplexobj(x) else x.shape[axis]
    # ONNX Runtime loses digits at other lengths than powers of two, more so the longer they are.
    working = part_type(dtype) if not is_symbolic(length) and int(length).bit_count() == 1 else np.float64

    def emit(translator: Translator, x: Value) -> Any:
        builder, is_real = translator.builder, isinstance(x, View)
        data = dense(builder, x, [*range(len(shape)), None]) if isinstance(x, View) else to_tensor(builder, x)
        inputs = [
            builder.cast(data, working),
            None if length == x.shape[axis] else builder.sizes.scalar(length),
        ]
        y = builder.node(
            "DFT", inputs, working, (*shape, 2), axis=axis, inverse=int(is_inverse), onesided=int(is_real)
        )
        return from_tensor(builder, builder.cast(y, part_type(dtype)), dtype)

    return emitted(emit, x, shape=shape, dtype=dtype)
