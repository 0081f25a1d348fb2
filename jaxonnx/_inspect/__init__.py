"""Looking inside a model: the gradients of its tensors, its first NaN, and a table of its modules."""

from jaxonnx._inspect.gradients import gradients_of
from jaxonnx._inspect.nans import NonFinite, first_non_finite
from jaxonnx._inspect.summary import Summary, summary_of
