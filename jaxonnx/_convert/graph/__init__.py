"""The immutable graph: sorted nodes with unique names, each with the function that runs it at its opset."""

from jaxonnx._convert.graph.building import Built, build, free_names, in_running_order
from jaxonnx._convert.graph.elementwise import is_elementwise
from jaxonnx._convert.graph.flow import Flow, values_read
from jaxonnx._convert.graph.lookup import (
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
from jaxonnx._convert.graph.statics import find_statics
