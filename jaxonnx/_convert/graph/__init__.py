"""The immutable graph: sorted nodes with unique names, each with the function that runs it at its opset."""

from jaxonnx._convert.graph.breaks import GraphBreak, needing_value
from jaxonnx._convert.graph.building import Built, build, free_names, in_running_order
from jaxonnx._convert.graph.lookup import (
    INTERNAL,
    REVIEWED,
    Custom,
    builtin,
    domain_of,
    newest,
    opset_advice,
    qualified,
    schema_of,
    snake_case,
    unmatched,
)
from jaxonnx._convert.graph.nodes import Graph, Node, as_in_file, derived, in_file, role_of
from jaxonnx._convert.graph.printing import printed
from jaxonnx._convert.graph.records import (
    NODE_RECORDS,
    STOP_GRADIENT,
    Slot,
    SourceCall,
    TensorRecords,
    detached,
    has_folded_norm,
    source_call,
    source_calls,
    source_module,
    source_variables,
    was_training,
)
from jaxonnx._convert.graph.statics import find_statics, knowable, static_inputs
from jaxonnx._convert.graph.variants import channels_last_variant, prepared_variants
