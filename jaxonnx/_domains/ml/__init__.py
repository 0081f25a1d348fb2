"""ai.onnx.ml: the classical models and feature steps that scikit-learn's converter writes."""

from jaxonnx._domains.ml import features, linear, trees
