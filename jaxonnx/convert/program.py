from jaxonnx._convert.program import Program as Program
