"""Export the untrained spatial transformer that the demo trains. Needs PyTorch.

Run it as `python examples/export_spatial_transformer.py`.
"""

import io
import warnings
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional


class SpatialTransformer(nn.Module):
    """Looks at a 42x42 image, resamples a 28x28 view of it, and classifies that view."""

    def __init__(self) -> None:
        super().__init__()
        self.localiser = nn.Sequential(
            nn.AvgPool2d(2),
            *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 6)),
        )
        self.classifier = nn.Sequential(
            *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
        )
        with torch.no_grad():  # start as the identity warp
            self.localiser[-1].weight.zero_()
            self.localiser[-1].bias.copy_(torch.eye(2, 3).flatten())

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        theta = self.localiser(image).view(-1, 2, 3)
        grid = functional.affine_grid(theta, [image.shape[0], 1, 28, 28], align_corners=False)
        warped = functional.grid_sample(image, grid, align_corners=False)
        return functional.log_softmax(self.classifier(warped), dim=1)


def export(network: nn.Module, example: torch.Tensor, dynamo: bool, **options: object) -> onnx.ModelProto:
    """Export with a dynamic batch through either of PyTorch's exporters."""
    names = {"input_names": ["image"], "output_names": ["log_probabilities"]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = ({0: torch.export.Dim("batch")},)
            program = torch.onnx.export(
                network.eval(), (example,), dynamic_shapes=shapes, verbose=False, **names, **options
            )
            model = program.model_proto
        else:
            file, axes = io.BytesIO(), {name: {0: "batch"} for (name,) in names.values()}
            torch.onnx.export(
                network.eval(), (example,), file, dynamo=False, opset_version=20, dynamic_axes=axes, **names
            )
            model = onnx.load_model_from_string(file.getvalue())
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the exporting machine's paths
    return model


def name_landmarks(model: onnx.ModelProto) -> None:
    """Give plain names to the tensors that the demo and the notebooks look at."""
    nodes = {node.op_type: node for node in model.graph.node}
    names = {
        nodes["AffineGrid"].input[0]: "theta",
        nodes["AffineGrid"].output[0]: "grid",
        nodes["GridSample"].output[0]: "warped",
        nodes["Conv"].output[0]: "features",
        nodes["LogSoftmax"].input[0]: "logits",
    }
    for node in model.graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]


if __name__ == "__main__":
    torch.manual_seed(0)
    exported = export(SpatialTransformer(), torch.zeros(2, 1, 42, 42), dynamo=False)
    name_landmarks(exported)
    onnx.save(exported, Path(__file__).with_name("spatial_transformer.onnx"))
