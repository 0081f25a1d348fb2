"""Write the PyTorch exports that the stored models came from: `python -m tests.released.make_sources`.

The stored checkpoints belong to these very files, so never rewrite one.
"""

import onnx
import torch
from torch import nn

from tests.released.make import IMAGES, SOURCES


class Network(nn.Module):
    """Two layers share a matrix. The fresh norms have equal weights, and one bias is zero."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 4), nn.BatchNorm1d(6)
        self.second, self.third = nn.Linear(4, 4), nn.Linear(4, 4)
        self.before, self.after = nn.LayerNorm(4), nn.LayerNorm(4)
        self.third.weight = self.second.weight
        nn.init.zeros_(self.third.bias)

    def forward(self, image):
        rows = self.norm(self.first(image[:, 0]).tanh()).tanh()
        return self.after(self.third(self.second(self.before(rows.mean(1))).tanh()))


if __name__ == "__main__":
    torch.manual_seed(0)
    network, example = Network().eval(), (torch.tensor(IMAGES),)
    torch.onnx.export(network, example, SOURCES / "torchscript.onnx", dynamo=False, opset_version=20)
    proto = torch.onnx.export(network, example, dynamic_shapes=({0: "batch"},)).model_proto
    for node in proto.graph.node:
        kept = [entry for entry in node.metadata_props if entry.key != "pkg.torch.onnx.stack_trace"]
        node.ClearField("metadata_props")  # stack traces hold the exporting machine's paths
        node.metadata_props.extend(kept)
    onnx.save(proto, SOURCES / "dynamo.onnx")
