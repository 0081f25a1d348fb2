"""The maximum or sum of each window, and their gradients."""

from jaxonnx._kernels.pooling.maxima import window_max, winners
