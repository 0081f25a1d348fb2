"""Convolution and its gradients. Read `definition` first and `choice` last.

Between them are the tuned `dense`, with its `strips` and `filter_sums`, and `depthwise`. Then come `narrow`
and `bands`, which use `lines`.
"""

from jaxonnx._kernels.convolution.choice import conv_channels_last, convolve
from jaxonnx._kernels.convolution.definition import add_bias, conv_window
