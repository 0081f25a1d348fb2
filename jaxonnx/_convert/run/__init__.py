"""Running a graph: plans, the interpreter, and compiled segments between shapes that depend on values."""

from jaxonnx._convert.run.batches import require_pooled_batch
from jaxonnx._convert.run.buckets import Bucketed
from jaxonnx._convert.run.eager import release
from jaxonnx._convert.run.inputs import checked_input, unshared
from jaxonnx._convert.run.interpreter import Body, evaluate
from jaxonnx._convert.run.plan import Plan, file_graph, plan_for, require_values
from jaxonnx._convert.run.precision import saturating_cast
from jaxonnx._convert.run.scope import Context, Iterations, Scope
from jaxonnx._convert.run.segments import raise_deferred, wrap_known
from jaxonnx._convert.run.stack import Stack, TensorSequence, joined, length_of
from jaxonnx._convert.run.weight_cache import run_with_weight_cache
from jaxonnx._convert.run.wide_integers import as_index, as_output, as_wide, to_data
