"""The maximum or sum of each window. Each file has the definition, the tuned forms, and then the choice."""

from jaxonnx._kernels.pooling.maxima import window_max, winners
from jaxonnx._kernels.pooling.sums import window_sum
