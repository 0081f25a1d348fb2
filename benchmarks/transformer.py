"""The rows for spatial transformers, the demo's and a larger one, which need no download."""

import functools
import importlib.util

import torch
from torch import nn

import jaxonnx
from benchmarks.harness import training_row
from examples.export_spatial_transformer import SpatialTransformer, export
from tests.support import normal


class ColourTransformer(nn.Module):
    """For 3x64x64. Its convolutions take most of the time."""

    def __init__(self):
        super().__init__()

        def features(*layers):
            stages = ((nn.Conv2d(*layer), nn.MaxPool2d(2), nn.ReLU()) for layer in layers)
            return *(part for stage in stages for part in stage), nn.Flatten()

        self.localiser = nn.Sequential(*features((3, 8, 7), (8, 10, 5)), nn.Linear(1440, 6))
        self.classifier = nn.Sequential(*features((3, 16, 5), (16, 32, 5)), nn.Linear(5408, 10))

    def forward(self, x):
        theta = self.localiser(x).view(-1, 2, 3) / 10 + torch.eye(2, 3, device=x.device)
        grid = nn.functional.affine_grid(theta, x.shape, align_corners=False)
        return self.classifier(nn.functional.grid_sample(x, grid, align_corners=False))


def _seeded(kind):
    torch.manual_seed(0)
    return kind()


def _imported(kind, images, dynamo):
    return jaxonnx.load(export(_seeded(kind), torch.tensor(images), dynamo))


def transformer():
    digits, pictures = normal(64, 1, 42, 42), normal(32, 3, 64, 64)
    cases = [(SpatialTransformer, digits, False), (ColourTransformer, pictures, False)]
    if importlib.util.find_spec("onnxscript"):
        cases.insert(0, (SpatialTransformer, digits, True))
    for kind, images, dynamo in cases:
        yield training_row(
            "Training step of a spatial transformer",
            f"{'x'.join(map(str, images.shape))}, dynamo={dynamo}",
            functools.partial(_imported, kind, images, dynamo),
            functools.partial(_seeded, kind),
            [images],
        )
