"""Convolution and its gradients. Read `definition`, then the tuned `dense` and `depthwise`, then `choice`."""

from jaxonnx._kernels.convolution.choice import conv_channels_last, convolve
from jaxonnx._kernels.convolution.definition import add_bias, conv_window
