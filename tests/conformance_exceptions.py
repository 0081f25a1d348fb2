"""The cases of ONNX's suite that are expected to fail, each with its reason."""

FAULTY_CASES = {}

NEEDS_64_BITS = {}
