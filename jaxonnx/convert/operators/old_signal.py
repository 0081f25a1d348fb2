"""Signal operators whose defaults have changed."""

from jaxonnx._core.registry import plain, register
from jaxonnx._core.values import Array, Tensor
from jaxonnx.ops._signal import dft, hamming_window


@register("DFT", since=17, static=("dft_length",))
def dft_17(
    x: Tensor, dft_length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return plain(dft)(x, dft_length, axis, inverse=inverse, onesided=onesided)


@register("HammingWindow", since=17, static=("size",), folds=True, differentiable=False)
def hamming_window_17(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Array:
    return plain(hamming_window)(
        size, periodic=periodic, output_datatype=output_datatype, alpha=25 / 46, beta=21 / 46
    )
