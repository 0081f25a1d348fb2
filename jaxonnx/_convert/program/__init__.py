"""A model without its weights: which tensors train, and how they go back into the file."""

from jaxonnx._convert.program.checkpoints import adopted
from jaxonnx._convert.program.cutting import cut_advice
from jaxonnx._convert.program.loading import load_program
from jaxonnx._convert.program.mode_variants import switch_to_inference
from jaxonnx._convert.program.naming import module_names, module_of
from jaxonnx._convert.program.notes import Choice, Notes, write_notes
from jaxonnx._convert.program.options import Options
from jaxonnx._convert.program.parts import load_part
from jaxonnx._convert.program.patterns import best_matches, matching_module
from jaxonnx._convert.program.precision import require_precise_tables, weights_in_type
from jaxonnx._convert.program.program import Program, without_copies
from jaxonnx._convert.program.quantised_weight import Quantised, layers_of, rounded_layer
from jaxonnx._convert.program.saving import to_proto
from jaxonnx._convert.program.sensitivity import HALF_TYPES, activations, angles_and_positions, is_product
from jaxonnx._convert.program.summary import (
    NodeInfo,
    ValueInfo,
    WeightInfo,
    inspect_file,
    list_nodes,
    list_weights,
    short_text,
    summarise,
)
from jaxonnx._convert.program.weights import owned_weight
