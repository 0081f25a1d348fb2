"""Fourier transforms, their windows, and the mel scale. A last axis of 2 is (real, imaginary)."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonnx._core import (
    Array,
    ArrayLike,
    ElementType,
    Tensor,
    axis_of,
    element_type,
    flag,
    operator,
    plain,
    require,
    require_feasible,
    require_rank,
    revision_of,
    scalar,
    working_type,
)

# A long window is computed in pieces, so that its float64 temporaries stay small.
_SAMPLES_AT_ONCE = 2**16


@operator("DFT", since=20, static=("dft_length", "axis"))
def dft(
    x: Tensor,
    dft_length: ArrayLike | None = None,
    axis: ArrayLike | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    """The discrete Fourier transform along `axis` (by default -2), cut or padded to `dft_length`.

    The last axis of `x` is 1 for real numbers, or 2 for complex ones. `onesided` keeps only the first
    `dft_length // 2 + 1` frequencies of a real signal; with `inverse` it turns those into a real signal.
    Frequency k is `sum(x[n] * exp(-2j * pi * k * n / dft_length))`; the `inverse` flips the sign and
    divides by the length. `dft_length` and `axis` are static.

    >>> dft(np.array([[1.0], [3.0]])).tolist()
    [[4.0, 0.0], [-2.0, 0.0]]
    """
    backward, half = flag(inverse, "inverse"), flag(onesided, "onesided")
    require(x.ndim >= 2 and x.shape[-1] in (1, 2), f"x of shape {x.shape}", "(..., length, 1 or 2)")
    along = axis_of(-2 if axis is None else scalar(axis, "axis"), x.ndim)
    require(along < x.ndim - 1, f"axis={axis}", "any but the last")
    require(backward or not half or x.shape[-1] == 1, "onesided with a complex signal", "a real one")
    length = 2 * (x.shape[along] - 1) if backward and half else x.shape[along]
    if dft_length is not None:
        length = scalar(dft_length, "dft_length")
    require(0 < length < 2**31, f"a transform of length {length}", "1 or more, and below 2**31")
    require_feasible((*x.shape[:along], length, *x.shape[along + 1 :]), x.shape)
    parts = jnp.unstack(x.astype(working_type(x.dtype)), axis=-1)
    z = parts[0] if len(parts) == 1 else lax.complex(*parts)
    if backward:
        y = (jnp.fft.irfft if half else jnp.fft.ifft)(z, length, along)
    elif len(parts) == 2:
        y = jnp.fft.fft(z, length, along)
    else:
        y = jnp.fft.rfft(z, length, along)
        if not half:  # mirroring is half the work, and keeps the spectrum exactly symmetric
            mirror = jnp.flip(lax.slice_in_dim(y, 1, (length + 1) // 2, axis=along), along)
            y = jnp.concatenate([y, mirror.conj()], along)
    return jnp.stack([y] if backward and half else [y.real, y.imag], -1).astype(x.dtype)


@revision_of(dft, since=17)
def dft_with_axis_attribute(
    x: Tensor, dft_length: ArrayLike | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    """Before opset 20, the axis is an attribute, and by default 1."""
    return plain(dft)(x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17, static=("frame_step", "frame_length"), fixed=("window",))
def stft(
    signal: Tensor,
    frame_step: ArrayLike,
    window: Tensor | None = None,
    frame_length: ArrayLike | None = None,
    *,
    onesided: int = 1,
) -> Array:
    """The `dft` of every frame of `signal` times `window`, with no padding at the ends.

    (batch, length, 1 or 2) becomes (batch, frames, frequencies, 2). `frame_length` is by default the
    window's length, or else the signal's. A real signal may leave out its last axis, as PyTorch's does.
    `window` is (frame_length,), and there are `(length - frame_length) // frame_step + 1` frames.
    `frame_step` and `frame_length` are static.

    >>> stft(np.array([[1.0, 3.0, 7.0]]), 1, frame_length=2)[0, :, :, 0].tolist()
    [[4.0, -2.0], [10.0, -4.0]]
    """
    x = signal[..., None] if signal.ndim == 2 else signal
    require_rank(x, "signal", 3)
    step, length = scalar(frame_step, "frame_step"), x.shape[1] if window is None else window.size
    if frame_length is not None:
        length = scalar(frame_length, "frame_length")
    require(step > 0, f"frame_step={step}", "1 or more")
    require(0 < length <= x.shape[1], f"frames of length {length}", f"1 to {x.shape[1]}")
    x = x.astype(working_type(x.dtype))
    require_feasible((x.shape[0], (x.shape[1] - length) // step + 1, length), x.shape)
    starts = np.arange(0, x.shape[1] - length + 1, step).astype(np.int32)
    frames = jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, length, 1), out_axes=1)(starts)
    if window is not None:
        require(window.shape == (length,), f"a window of shape {window.shape}", f"({length},)")
        frames = frames * window.astype(x.dtype)[None, None, :, None]
    return plain(dft)(frames, onesided=onesided).astype(signal.dtype)


def _cosine_window(
    size: ArrayLike, periodic: int, output_datatype: ElementType, *coefficients: float
) -> Array:
    count = scalar(size, "size")
    require(0 <= count <= 2**26, f"size={count}", "0 to 2**26")
    period = count if flag(periodic, "periodic") else count - 1
    window = np.empty(count, element_type(output_datatype))
    for start in range(0, count, _SAMPLES_AT_ONCE):
        n = np.arange(start, min(start + _SAMPLES_AT_ONCE, count))
        # A symmetric window of one sample is its own centre.
        phase = 2 * np.pi * n / period if period > 0 else np.full(1, np.pi)
        terms = (c * np.cos(k * phase) for k, c in enumerate(coefficients[1:], 1))
        window[start : start + len(n)] = sum(terms, coefficients[0])
    return cast(Array, window)


@operator("HannWindow", since=17, static=("size",), folds=True, differentiable=False)
def hann_window(size: ArrayLike, *, periodic: int = 1, output_datatype: ElementType = 1) -> Array:
    """`0.5 - 0.5 * cos(t)`, where `t = 2 * pi * n / size`; over `size - 1` unless `periodic`.

    The result is (size,), by default in float32. `size` is static.

    >>> hann_window(4).tolist()
    [0.0, 0.5, 1.0, 0.5]
    """
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@operator("HammingWindow", since=29, static=("size",), folds=True, differentiable=False)
def hamming_window(
    size: ArrayLike,
    *,
    periodic: int = 1,
    output_datatype: ElementType = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Array:
    """`alpha - beta * cos(t)`, with `t` as for `hann_window`.

    The result is (size,), by default in float32. `size` is static.

    >>> [f"{value:.2f}" for value in hamming_window(4)]
    ['0.08', '0.54', '1.00', '0.54']
    """
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@revision_of(hamming_window, since=17)
def exact_hamming_window(size: ArrayLike, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    """Before opset 29, the coefficients are fixed, and not rounded."""
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@operator("BlackmanWindow", since=17, static=("size",), folds=True, differentiable=False)
def blackman_window(size: ArrayLike, *, periodic: int = 1, output_datatype: ElementType = 1) -> Array:
    """`0.42 - 0.5 * cos(t) + 0.08 * cos(2 * t)`, with `t` as for `hann_window`.

    The result is (size,), by default in float32. `size` is static.

    >>> [f"{value:.2f}" for value in blackman_window(4)[1:]]
    ['0.34', '1.00', '0.34']
    """
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


_MEL_INPUTS = ("num_mel_bins", "dft_length", "sample_rate", "lower_edge_hertz", "upper_edge_hertz")


@operator("MelWeightMatrix", since=17, static=_MEL_INPUTS, folds=True, differentiable=False)
def mel_weight_matrix(
    num_mel_bins: ArrayLike,
    dft_length: ArrayLike,
    sample_rate: ArrayLike,
    lower_edge_hertz: ArrayLike,
    upper_edge_hertz: ArrayLike,
    *,
    output_datatype: ElementType = 1,
) -> Array:
    """Triangles of height 1, evenly spaced in `log(1 + hertz / 700)`: (dft_length // 2 + 1, num_mel_bins).

    Their corners are rounded down to whole frequency bins, as in ONNX's test case. All five inputs are
    static, and one element each. A one-sided spectrum times this matrix is a mel spectrum.

    >>> mel_weight_matrix(8, 64, 8000, 0.0, 4000.0).shape
    (33, 8)
    """
    given = (num_mel_bins, dft_length, sample_rate, lower_edge_hertz, upper_edge_hertz)
    bands, length, rate, low, high = map(scalar, given, _MEL_INPUTS)
    require(bands >= 0 and min(length, rate) > 0, f"the sizes {bands}, {length} and {rate}", "positive ones")
    shape = (length // 2 + 1, bands)
    require(shape[0] * max(bands, 1) <= 2**26, f"a mel matrix of shape {shape}", "at most 2**26 elements")
    require(0 <= low <= high, f"edges at {low} and {high} Hz", "0 <= lower <= upper")
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    bins = np.arange(length // 2 + 1)[:, None]
    require(corners[-1] <= len(bins), f"an upper edge at {high} Hz", f"at most {rate / 2}")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rise, fall = np.maximum(peak - left, 1), np.maximum(right - peak, 1)
    drop = np.where(bins < peak, (peak - bins) / rise, (bins - peak) / fall)
    return np.maximum(1 - drop, 0).astype(element_type(output_datatype))
