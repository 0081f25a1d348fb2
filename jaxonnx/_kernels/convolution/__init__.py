"""Convolution and its gradients: XLA's own, and the formulations that a CPU runs faster."""

from jaxonnx._kernels.convolution.choice import add_bias, conv_channels_last, conv_window, convolve
