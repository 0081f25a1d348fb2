"""A model without its weights: which tensors train, and how they go back into the file."""

from jaxonnx._convert.program.cutting import cut_advice, cut_proto
from jaxonnx._convert.program.program import Program, load_program
from jaxonnx._convert.program.roles import Group
from jaxonnx._convert.program.saving import to_proto
from jaxonnx._convert.program.summary import (
    NodeInfo,
    ValueInfo,
    inspect_file,
    list_nodes,
    short_text,
    summarise,
)
from jaxonnx._convert.program.weights import owned_weight
