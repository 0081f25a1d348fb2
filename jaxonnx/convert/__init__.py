"""Only for pickles of format 1, which name `jaxonnx.convert.program`. The converter is `jaxonnx._convert`."""
