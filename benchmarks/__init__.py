"""jaxonnx against its peers, in one process with the same threads: `make bench`."""
