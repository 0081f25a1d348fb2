"""The converter: ONNX file -> immutable program -> one interpretation per trace. Nothing here is public."""
