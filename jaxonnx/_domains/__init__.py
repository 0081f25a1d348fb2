"""Operators that only models have: ONNX Runtime's, `ai.onnx.ml`, the previews, and dropped experiments.

Importing this registers them. It offers no names, since the converter finds them in the registry.
"""

from jaxonnx._domains import experimental, microsoft, ml, preview, training
