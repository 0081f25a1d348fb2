"""The `jaxonnx` command: inspect a file, check it against ONNX Runtime, or run it."""

from jaxonnx._cli.commands import main
