"""Running nodes on values that are either known (NumPy) or data (JAX)."""

import math
import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxonnx._convert.graph import (
    Graph,
    GraphBreak,
    Node,
    as_in_file,
    derived,
    in_file,
    needing_value,
    role_of,
)
from jaxonnx._convert.run.free_sizes import folded_sizes, rounded_fraction
from jaxonnx._convert.run.keys import key_for
from jaxonnx._convert.run.precision import cast_target, harmonised
from jaxonnx._convert.run.scope import Context, Iterations, Scope
from jaxonnx._convert.run.slicing import slice_with_traced_bounds
from jaxonnx._convert.run.wide_integers import (
    as_index,
    as_result,
    as_wide,
    int64_outputs,
    is_wide,
    to_data,
)
from jaxonnx._core import (
    OPERAND_ERRORS,
    InvalidError,
    NotKnownError,
    UnsupportedError,
    as_data,
    canonical,
    constraint_advice,
    describe,
    holds_sizes,
    in_64_bits,
    is_float,
    is_half,
    is_readable,
    is_text,
    is_wide_type,
    known,
    located,
    on_host,
    opaque_literal,
    printable,
    surely,
    type_of,
    varying_like,
)

# Results past this size are left to XLA, unless a shape depends on them.
FOLD_LIMIT = 4096
MAX_ELEMENTS = 2**40
SELECTIONS = ("NonZero", "NonMaxSuppression", "Compress", "Unique")


class Body:
    """A subgraph as a function. Operators get one for each graph attribute."""

    def __init__(self, graph: Graph, outer: Scope) -> None:
        self.graph, self.outer = graph, outer
        self.captured = {name: outer[name] for name in graph.captures if name in outer}
        # Widened outside the loop, so that the cotangents of all iterations add up in float32.
        self._widened = {name: outer.widened(name) for name, x in self.captured.items() if is_half(x)}

    def vary_with(self, condition: Any) -> None:
        """Inside `shard_map`, sum a replicated value's cotangents outside a branch that some devices skip."""

        def marked(leaf: Any) -> Any:
            return varying_like(leaf, condition) if isinstance(leaf, jax.Array) else leaf

        self.captured, self._widened = jax.tree.map(marked, (self.captured, self._widened))

    def __call__(
        self, *inputs: Any, step: Any = None, traced: bool = False, loop: Iterations | None = None
    ) -> list[Any] | GraphBreak:
        """Run the subgraph. `traced` says that a JAX control flow primitive is tracing this call."""
        context = self.outer.context
        if len(inputs) != len(self.graph.inputs):
            raise InvalidError(
                f"found a subgraph with {len(self.graph.inputs)} inputs, expected {len(inputs)}"
            )
        if step is not None:
            context = replace(context, step=(*context.step, step))
        if loop is not None:
            context = replace(context, loops=(*context.loops, loop))
        if traced:
            context = replace(context, deferred_errors=None, run_in_segments=None)
        narrowed = {name: wide.astype(self.captured[name].dtype) for name, wide in self._widened.items()}
        scope = Scope(self.captured | narrowed | dict(zip(self.graph.inputs, inputs)), context, self.outer)
        return (context.run_in_segments or interpret)(self.graph, scope)


def known_copy_of(name: str) -> str:
    """The name of a float's value on the host. The float itself stays data, and keeps its gradient."""
    return derived(name, "on the host")


def interpret(graph: Graph, scope: Scope) -> list[Any] | GraphBreak:
    for node in graph.nodes:
        if found := evaluate(node, scope):
            return found
    return _left_on_host(graph.outputs, scope) or [scope[name] for name in graph.outputs]


def evaluate(node: Node, scope: Scope) -> GraphBreak | None:
    """Run one node and add its outputs to `scope`, or say why it cannot be traced."""
    try:
        with jax.named_scope(printable(node.label) or node.operator.op_type):
            result = _left_on_host(node.inputs, scope) or _call(node, [*map(scope.read, node.inputs)], scope)
        if isinstance(result, GraphBreak):
            return result.at(_place(node, scope))
        _store(node, result, scope)
    except NotKnownError as error:  # from a function that reads values itself: a user's, or a label's lookup
        return GraphBreak(str(error)).at(_place(node, scope))
    except (*OPERAND_ERRORS, AttributeError, LookupError) as error:
        if _is_our_bug(error, node):
            error.add_note(f"This is a bug in jaxonnx, met at {node}")
            raise
        raise located(error, _place(node, scope)) from error
    return None


def _store(node: Node, result: Any, scope: Scope) -> None:
    several = isinstance(result, tuple) or (node.custom and isinstance(result, list))
    results = result if several else (result,)
    if any(node.outputs[len(results) :]):
        raise InvalidError(f"found {len(node.outputs)} outputs, but the operator gives {len(results)}")
    indices = int64_outputs(node.operator.domain, node.operator.op_type)
    for position, (name, value) in enumerate(zip(node.outputs, results)):
        if hasattr(value, "shape") and _is_too_large(value.shape):
            raise InvalidError(f"the result would have the shape {value.shape}, past 2**40 elements")
        if name:
            value = as_wide(value) if position in indices else value
            scope[name] = np.asarray(value) if isinstance(value, np.generic | str) else value


def _place(node: Node, scope: Scope) -> str:
    operands = (f"{describe(scope.find(name))} {role_of(name)}".rstrip() for name in node.inputs[:8])
    return f"{node} on ({', '.join(operands)})"


def _is_too_large(shape: tuple[int, ...]) -> bool:
    return surely(lambda: math.prod(shape) > MAX_ELEMENTS)


def _is_our_bug(error: Exception, node: Node) -> bool:
    """Operands that do not fit raise inside JAX or NumPy, or when a shape is indexed. Little else does."""
    is_typical = isinstance(error, AttributeError | KeyError | TypeError)
    if node.custom or constraint_advice(str(error)) or not is_typical:
        return False
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, TypeError) or innermost.f_globals["__name__"].startswith("jaxonnx.")


def _left_on_host(names: Iterable[str], scope: Scope) -> GraphBreak | None:
    for name in names:
        if name not in scope and name not in scope.context.constants:
            return GraphBreak(f"{as_in_file(name)} holds strings or maps, which cannot enter compiled code")
    return None


def _first_traced(node: Node, inputs: list[Any], positions: Iterable[int]) -> GraphBreak | None:
    """The break for the first of these inputs whose value cannot be read."""
    position = next((i for i in positions if not is_readable(inputs[i])), None)
    if position is None:
        return None
    return needing_value(
        f"its input {node.operator.input_name(position)}, {as_in_file(node.inputs[position])},"
    )


def _call(node: Node, inputs: list[Any], scope: Scope) -> Any:
    declared, context = node.operator, scope.context
    keywords = _keywords(node, scope)
    if node.builtin_type == "Dropout" and keywords["key"] is None and inputs[2:] and inputs[2] is not None:
        if not is_readable(inputs[2]):
            return GraphBreak("it may have to draw, since its training_mode is being traced. Pass a key")
        inputs[2] = known(inputs[2], "training_mode")
    if declared.runs == "compiled":
        return _call_compiled(node, inputs, keywords, scope)
    deciding = declared.best_known or declared.inputs if node.builtin_type in SELECTIONS else declared.static
    needed = (i for i in range(len(inputs)) if declared.input_name(i) in deciding)
    if not (node.custom or node.subgraphs) and (found := _first_traced(node, inputs, needed)):
        return found
    if declared.runs == "graph" and not node.custom:
        return node.call(*inputs, **keywords)
    if node.builtin_type == "Compress" and isinstance(inputs[0], jax.core.Tracer) and inputs[0].itemsize == 8:
        return in_64_bits(lambda x: node.call(x, known(inputs[1], "the condition")), inputs[0])
    overflows: dict[str, Any] = {}

    def for_32_bit_code(name: str, value: Any) -> Any:
        if on_host(value) or not is_wide(value):
            return value
        if declared.runs == "host" and is_readable(value):
            return known(value, as_in_file(name))
        return as_result(value, as_in_file(name), overflows.__setitem__)

    result = node.call(*map(for_32_bit_code, node.inputs, inputs), **keywords)
    for message, flag in overflows.items():
        context.defer_error(message, flag)
    return jax.tree.map(as_wide, result) if node.custom and any(map(is_wide, inputs)) else result


def _call_compiled(node: Node, given: list[Any], keywords: dict[str, Any], scope: Scope) -> Any:
    declared, inputs = node.operator, list(given)
    data, fetched = list[int](), list[int]()  # the inputs that go to JAX, and the static ones that are there
    for position, value in enumerate(given):
        name = declared.input_name(position)
        if value is None and name in declared.required:
            raise InvalidError(f"found an empty optional as its input {name}, expected a tensor")
        if value is not None and not isinstance(value, jax.Array | np.ndarray):
            raise InvalidError(f"found a {type(value).__name__} as its input {name}, expected a tensor")
        if value is None or name in declared.metadata or (name in declared.best_known and on_host(value)):
            continue
        if name not in declared.static:
            data.append(position)
        elif not on_host(value):
            inputs[position] = scope.get(known_copy_of(node.inputs[position]), value)
            fetched.append(position)
    is_slice = fetched and node.builtin_type == "Slice"
    if is_slice and (result := slice_with_traced_bounds(node, scope, evaluate)) is not None:
        return result
    has_text = any(is_text(inputs[i]) for i in data) or cast_target(node, inputs) == np.dtype(object)
    if has_text and not declared.folds:
        raise UnsupportedError("found strings, which this operator does not take")
    fetched += data if has_text else []
    if found := _first_traced(node, inputs, fetched):
        return found
    for position in fetched:
        inputs[position] = known(inputs[position], "an input")
    if declared.check:
        declared.check(*inputs, **node.attributes)
    if has_text:
        return node.call(*inputs, **keywords)
    if any(map(holds_sizes, inputs)):
        if (result := folded_sizes(node, inputs, keywords, scope)) is not None:
            return result
        inputs = [to_data(x) if i in data else x for i, x in enumerate(inputs)]
        result = _trace(node, inputs, data, keywords, scope.context)
        # Without data, only a shape was read, and JAX has made the result in its own width.
        return result if data else as_wide(result, type_of(node.attributes.get("value", inputs[0])))
    if all(on_host(inputs[i]) for i in data) and "key" not in keywords:
        result = _fold(node, inputs, data, keywords, scope.context)
    else:
        result = rounded_fraction(node, scope)
    if result is None:
        result = _trace(node, inputs, data, keywords, scope.context)
    if declared.static_derivatives and not all(map(on_host, given)):
        return declared.static_derivatives(result, *given)
    return result


def _keywords(node: Node, scope: Scope) -> dict[str, Any]:
    """What the operator gets besides the node's plain attributes."""
    takes = node.operator.keywords
    keywords: dict[str, Any] = {name: Body(graph, scope) for name, graph in node.subgraphs.items()}
    if "output_count" in takes:
        keywords["output_count"] = len(node.outputs)
    if "context" in takes:
        keywords["context"] = scope.context
    if "key" in takes:
        keywords["key"] = key_for(node, scope.context)
    return keywords


def _fold(node: Node, inputs: list[Any], data: list[int], keywords: dict[str, Any], context: Context) -> Any:
    """Compute a node whose inputs are all known on the host, or return None to leave it to XLA."""
    # Tables such as position embeddings are often worked out in double, which only the host then has.
    types = (cast_target(node, inputs), *(inputs[i].dtype for i in data))
    is_double = canonical(np.float64) != np.float64 and np.dtype(np.float64) in [t for t in types if t]
    wanted = is_double or not context.wanted.isdisjoint(node.outputs)
    if node.operator.folds and (wanted or all(inputs[i].size <= FOLD_LIMIT for i in data)):
        with np.errstate(all="ignore"):
            result = node.call(*inputs, **keywords)
        is_kept = wanted or not data or all(np.size(y) <= FOLD_LIMIT for y in jax.tree.leaves(result))
        return result if is_kept else None
    if not wanted:
        return None
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        arguments = [as_data(value) if i in data else value for i, value in enumerate(inputs)]
        return jax.tree.map(np.asarray, node.call(*arguments, **keywords))


def _trace(node: Node, inputs: list[Any], data: list[int], keywords: dict[str, Any], context: Context) -> Any:
    """Compute a node in JAX. `data` are the positions of the inputs that go there."""
    operands = [inputs[i] for i in data]
    # Next to floats an integer is an index, unless the result is an integer too.
    is_exact = not any(is_float(x.dtype) for x in operands) or (
        node.builtin_type == "Pow" and is_wide(inputs[0])
    )
    if is_wide_type(cast_target(node, inputs)) or (is_exact and any(map(is_wide, operands))):
        return _trace_in_64_bits(node, inputs, data, keywords)
    for position, value in zip(data, operands):
        # Weights too are constants, if the user's jit closes over them.
        is_stored = on_host(value) or in_file(node.inputs[position]) in context.weight_names
        if (
            node.operator.hides_literals
            and is_stored
            and is_float(value.dtype)
            and not _is_times_one(node, value)
        ):
            inputs[position] = opaque_literal(value)
        else:
            inputs[position] = as_data(as_index(value), as_in_file(node.inputs[position]))
    if context.compute_type is not None:
        inputs = harmonised(
            inputs, (data,) if node.same_type is None else node.same_type, context.compute_type
        )
    return node.call(*inputs, **keywords)


def _is_times_one(node: Node, value: Any) -> bool:
    """XLA may see that factor and drop it, which spares a pass over Whisper's attention scores."""
    is_one = on_host(value) and value.size == 1 and value.item() == 1
    return is_one and (node.origin or node).builtin_type == "Mul"


def _trace_in_64_bits(node: Node, inputs: list[Any], data: list[int], keywords: dict[str, Any]) -> Any:
    for group in node.same_type or ():  # an intermediate that the user feeds has no declared type
        for dtype in {inputs[i].dtype for i in group if is_wide(inputs[i])}:
            inputs = [as_wide(x, dtype) if i in group else x for i, x in enumerate(inputs)]
    float_type = canonical(np.float64)

    def function(*operands: Any) -> Any:
        given = dict(zip(data, operands))
        result = node.call(*(given.get(i, x) for i, x in enumerate(inputs)), **keywords)
        return jax.tree.map(lambda y: y.astype(float_type) if y.dtype == np.float64 else y, result)

    return in_64_bits(function, *(jax.lax.stop_gradient(to_data(inputs[i])) for i in data))
