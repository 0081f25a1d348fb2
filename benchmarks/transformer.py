"""The rows for the demo's spatial transformer, which need no download."""

import importlib.util

import torch

import jaxonnx
from benchmarks.harness import training_row
from examples.export_spatial_transformer import SpatialTransformer, export
from tests.support import normal


def transformer():
    torch.manual_seed(0)
    network, images = SpatialTransformer(), normal(64, 1, 42, 42)
    for dynamo in (True, False) if importlib.util.find_spec("onnxscript") else (False,):
        model = jaxonnx.load(export(network.cpu(), torch.tensor(images), dynamo))
        yield training_row(
            "Training step of a spatial transformer", f"batch 64, dynamo={dynamo}", model, network, [images]
        )
