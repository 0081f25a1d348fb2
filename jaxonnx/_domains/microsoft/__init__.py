"""com.microsoft: what ONNX Runtime's optimizers fuse, and what its quantisers write."""

from jaxonnx._domains.microsoft import attention, fusions, quantized, text
