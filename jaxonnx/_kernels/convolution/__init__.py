"""Convolution and its gradients. Read `definition` first and `choice` last.

The other files are faster formulations for a CPU. With the channels last there are `dense`, helped by
`strips` and `filter_sums`, and `depthwise`. With the channels first there are `narrow` and `bands`, which
both work on `flat_planes`. `footprints` keeps a NaN from spreading in their gradients.
"""

from jaxonnx._kernels.convolution.choice import conv_channels_last, convolve
from jaxonnx._kernels.convolution.definition import add_bias, conv_window
