"""Running a graph: plans, the interpreter, and compiled stretches between shapes that depend on values."""

from jaxonnx._convert.run.buckets import Bucketed
from jaxonnx._convert.run.inputs import checked_input, unshared
from jaxonnx._convert.run.interpreter import Body
from jaxonnx._convert.run.keeping import run_keeping
from jaxonnx._convert.run.plan import plan_for, require_values
from jaxonnx._convert.run.rehearsal import MAX_REHEARSED
from jaxonnx._convert.run.scope import Context, Iterations, SplitLoop
from jaxonnx._convert.run.stack import Stack, TensorSequence, joined, length_of
from jaxonnx._convert.run.tails import release
from jaxonnx._convert.run.wide_integers import as_index, as_wide, to_data
