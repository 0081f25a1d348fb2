"""From a graph to statements, one for each node that does more than work on shapes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from jaxonnx._convert.graph import (
    REVIEWED,
    Graph,
    Node,
    find_statics,
    in_file,
    knowable,
    schema_of,
    static_inputs,
)
from jaxonnx._convert.program import module_of
from jaxonnx._convert.run import Plan, Scope, evaluate
from jaxonnx._core import UnsupportedError, is_text
from jaxonnx._source import control
from jaxonnx._source.calls import Call, Code, call_for
from jaxonnx._source.code import (
    DEFAULT,
    LITERAL,
    MARK,
    WEIGHT,
    Function,
    Statement,
    as_tuple,
    hint_of,
    identifier,
    literal,
    mark,
    quoted,
    variable,
)
from jaxonnx._source.sizes import Sizes
from jaxonnx._source.values import (
    LONGEST_LIST,
    Refusal,
    Value,
    constant_value,
    holds_floats,
    list_code,
    number,
    plain_code,
    result_type,
    type_code,
)

# Their results may need more bits than their operands. Sums of mere positions never do.
_PRODUCTS = {"Mul", "Pow", "BitShift", "ReduceProd", "CumProd", "ReduceSumSquare", "MatMul", "Gemm", "Einsum"}
_SUMS = {"Add", "Sub", "Sum", "ReduceSum", "ReduceL1", "CumSum"}
# JAX compiles these in the width of its mode, whatever they were traced in.
_NEVER_WIDE = {"ArgMax", "ArgMin", "MatMul", "Gemm", "Einsum"}
_RESULTS = {"Add": "total", "Sub": "difference", "Div": "ratio", "Pow": "power", "ReduceMean": "mean"}
_RESULTS |= {"Mul": "product", "MatMul": "product", "ReduceSum": "total", "Concat": "joined", "Slice": "part"}
_RESULTS |= {"StraightThrough": "as_floats"}
_MOST_NAMED = 8  # nodes, for each reason of a refusal


def _result_names(node: Node, count: int) -> list[str]:
    """For an operator with several results, what its schema calls them."""
    declared = node.operator
    schema = schema_of(declared.domain, declared.op_type, REVIEWED.get(declared.domain, 1))
    names = [identifier(output.name) for output in schema.outputs] if schema else []
    return (["part"] * count if declared.op_type == "Split" else names + [""] * count)[:count]


def _leading_to_doubles(graph: Graph, constants: Mapping[str, Any]) -> set[str]:
    """Tables are often worked out in float64, which only the host has. So is what they are made of."""
    doubles = {name for name, x in constants.items() if x is not None and x.dtype == np.float64}
    nodes = (
        n for n in graph.all_nodes if n.attributes.get("to") == TensorProto.DOUBLE or doubles & {*n.inputs}
    )
    return graph.upstream((name for n in nodes for name in n.values_read), lambda _: True) & knowable(
        graph, constants
    )


def _may_pass_32_bits(x: Value, is_data: bool) -> bool:
    return is_data if holds_floats(x) else str(x.dtype) in ("uint32", "uint64")


class Translator:
    """Writes one model.

    Attributes:
        constants: The tensors that are too long to spell, by the names that the code has for them.
        body, module: Where the next statement goes, and what it is part of.
        steps: The counter of each loop around it.
        settings: The inputs that decide a shape or a branch.
        changing: The results of loops whose state changes its shape.
    """

    def __init__(self, plan: Plan, graph: Graph, keys: Mapping[str, str], opsets: Mapping[str, int]) -> None:
        self.plan, self.graph, self._opsets = plan, graph, opsets
        contents, known = plan.program.contents, plan.context.constants
        types = {name: contents.input_types[name] for name in graph.inputs}
        small = {name: t for name, t in types.items() if len(t.shape or ()) <= 1 and not t.containers}
        self.settings = settings = static_inputs(graph, known, small)[1]
        self.changing: Set[str] = frozenset()
        self._wanted = find_statics(graph, [*known, *settings]).wanted | _leading_to_doubles(graph, known)
        self.values: dict[str, Value] = {
            name: replace(constant_value(known[name]), name=name)
            for name in graph.captures
            if known.get(name) is not None
        }
        for name, type_ in types.items():
            form: Any = "sequence" if type_.containers else "setting" if name in settings else "data"
            self.values[name] = Value(
                form, variable(identifier(name) or "x"), type_.dtype, rank=len(type_.shape or ())
            )
        for name, key in keys.items():
            code, dtype = mark(WEIGHT, key), contents.weight_types[name].dtype
            weight = Value("data", code, dtype)
            is_fixed = name in plan.program.buffer_names and holds_floats(weight)
            self.values[name] = replace(weight, code=f"lax.stop_gradient({code})") if is_fixed else weight
        self._data = {*types, *keys}  # what follows from values, and not only from shapes
        self._ties = {tie.name for tie in plan.program.ties}
        self.constants: dict[str, np.ndarray] = {}
        self.body: list[Statement] = []
        self.module: tuple[str, ...] = ()
        self.steps: tuple[str, ...] = ()
        self.key = variable("key")
        self._sizes = Sizes(lambda code: self.assign(code, "size", is_inlined=True))
        self._refused: dict[str, list[str]] = defaultdict(list)

    def function(self) -> Function:
        """`apply`, or an error that names every node that cannot be written."""
        self.translate(self.graph)
        if self._refused:
            reasons = (
                f"{', '.join(nodes[:_MOST_NAMED])}{' and more' * (len(nodes) > _MOST_NAMED)}: {reason}"
                for reason, nodes in self._refused.items()
            )
            raise UnsupportedError(f"the model cannot be written as source. {'; '.join(reasons)}")
        try:
            result = ", ".join(self.as_data(self.values[name]) for name in self.graph.outputs)
        except Refusal as refusal:
            raise UnsupportedError(f"the model cannot be written as source. An output {refusal}") from None
        inputs = [self.values[name].code for name in self.graph.inputs]
        function = Function("apply", inputs, self.body, result, takes_weights=True)
        if self.key in function.reads:
            function.parameters.append(self.key)
            function.keywords.append(self.key)
            function.defaults[self.key] = "None"
        return function

    def translate(self, graph: Graph) -> None:
        self._data.update(graph.inputs)
        for node in graph.nodes:
            self.module = tuple(filter(None, module_of(node).split(".")))
            self._data.update(() if self._data.isdisjoint(node.values_read) else node.outputs)
            try:
                results = self._results(node, [self.values.get(name) for name in node.inputs])
            except Refusal as refusal:
                if str(node) not in self._refused[str(refusal)]:
                    self._refused[str(refusal)].append(str(node))
                results = [Value("setting", variable()) for _ in node.outputs]  # its readers are not to blame
            self.values.update((name, value) for name, value in zip(node.outputs, results) if name)

    def assign(self, code: str, hint: str, is_inlined: bool = False) -> str:
        self.body.append(Statement(name := variable(hint), code, self.module, hint, is_inlined))
        return name

    def _results(self, node: Node, inputs: list[Any]) -> Sequence[Value]:
        declared, op_type = node.operator, node.builtin_type
        if node.custom:
            raise Refusal("is a function that `operators` gave")
        if op_type in control.TRANSLATORS:
            return control.TRANSLATORS[op_type](self, node, inputs)
        mode = inputs[2] if op_type == "Dropout" and len(inputs) > 2 else None
        is_off = op_type == "Dropout" and (
            not mode or (mode.constant is not None and not mode.constant.any())
        )
        if op_type == "Identity" or (is_off and not any(node.outputs[1:])):
            return inputs[:1]
        if op_type == "jaxonnx::StopGradient" and (inputs[0].is_known or not holds_floats(inputs[0])):
            return inputs
        if declared.runs == "host":
            raise Refusal("reads values on the host, or gives a shape that depends on them")
        if declared.runs == "graph" and declared.domain != "jaxonnx":
            raise Refusal("has no form in plain JAX")
        dtypes = [result_type(node, i, inputs) for i in range(len(node.outputs))]
        if op_type == "Cast" and inputs[0].dtype is not None and inputs[0].dtype == dtypes[0]:
            return inputs
        given = [x for x in inputs if x]
        if any(dtype is not None and dtype.kind == "O" for dtype in (*dtypes, *(x.dtype for x in given))):
            raise Refusal("works on strings")
        read = [x for i, x in enumerate(inputs) if x and declared.input_name(i) not in declared.metadata]
        is_known = all(x.is_known for x in read) and "key" not in declared.keywords
        has_doubles = any(t is not None and t == np.float64 for t in (*dtypes, *(x.dtype for x in read)))
        is_wanted = not self._wanted.isdisjoint(node.outputs)
        if is_known and (found := self._folded(node, inputs, is_wanted or has_doubles)):
            return found
        if is_known and op_type in ("Shape", "Size") and inputs[0].form == "array":
            inputs = [replace(inputs[0], code=self.typed(inputs[0]))]
        if is_known and len(dtypes) == 1 and (size := self._sizes.result(node, inputs, dtypes[0])):
            is_constant = not any(isinstance(item, str) for item in size.items)
            array = np.array(size.items, size.dtype) if is_constant else None
            return [
                size if array is None else constant_value(array if size.form == "list" else array[0, ...])
            ]
        for position, x in enumerate(inputs):
            if x and declared.input_name(position) in declared.static and x.form == "data":
                raise Refusal("has a shape that depends on values")
        form: Any = "array" if is_known and (is_wanted or has_doubles) else "data"
        if is_wanted and not is_known and all(x.form != "data" for x in read):
            form = "setting"
        return self._called(node, call_for(node, inputs, self._opsets), dtypes, form)

    def _folded(self, node: Node, inputs: list[Any], is_wanted: bool) -> list[Value] | None:
        """The results of a node on constants, if they are short or must be known."""
        arrays = {name: x.constant for name, x in zip(node.inputs, inputs) if x}
        if any(x is None or (x.size > LONGEST_LIST and not is_wanted) for x in arrays.values()):
            return None
        if not (is_wanted or node.operator.folds):
            return None
        scope = Scope(arrays, replace(self.plan.context, wanted=set(node.outputs)))
        if evaluate(node, scope):
            return None
        results = [np.asarray(scope[name] if name else 0) for name in node.outputs]
        is_short = all(x.size <= LONGEST_LIST for x in results)
        return [constant_value(x) for x in results] if is_wanted or is_short else None

    def _called(self, node: Node, call: Call, dtypes: list[Any], form: Any) -> list[Value]:
        declared = node.operator
        is_wide = form == "data" and self._needs_64_bits(node, call, dtypes)
        if is_wide and (node.builtin_type in _NEVER_WIDE or call.function == "onnx_node"):
            raise Refusal("computes with integers that may need 64 bits, which JAX's default mode lacks here")
        arguments = [
            self._argument(node, position, call, is_wide, form) for position in range(len(call.inputs))
        ]
        while arguments and arguments[-1] == "None":
            arguments.pop()
        arguments += [
            self._attribute(name, x, name in call.defaults) for name, x in sorted(call.attributes.items())
        ]
        if "key" in declared.keywords:
            index = literal(str(self.plan.context.streams.get(in_file(node.outputs[0]), 0)), "index")
            seeded = ["seeded=True"] if "seed" in node.attributes else []
            arguments.append(f"key=stream({', '.join([self.key, index, *self.steps, *seeded])})")
        wrapper = "in_64_bits" if is_wide else {"array": "on_host", "setting": "eagerly"}.get(form)
        function = wrapper or call.function
        arguments[:0] = [call.function, *call.leading] if wrapper else call.leading
        hint = _RESULTS.get(declared.op_type) or identifier(declared.op_type.replace("MatMul", "Matmul"))
        hint = "estimate" if declared.op_type.endswith("OnFloats") else hint
        sources = [x.code for x in call.inputs if x and MARK.fullmatch(x.code) and not x.is_known]
        called = hint_of(sources[0]) if len(sources) == 1 and not self.module else ""
        names = [variable(name) for name in _result_names(node, call.results)] or [variable(called)]
        targets = names[0] + "," if call.results == 1 else ", ".join(names)
        is_tie = node.name in self._ties
        self.body.append(Statement(targets, f"{function}({', '.join(arguments)})", self.module, hint, is_tie))
        if call.then:
            names = [self.assign(call.then(names[0]), hint)]
        results = [Value(form, name, dtype) for name, dtype in zip(names, dtypes)]
        return [replace(y, is_wide=is_wide and y.is_64_bit_integer) for y in results]

    def _needs_64_bits(self, node: Node, call: Call, dtypes: list[Any]) -> bool:
        """Beside floats an integer is an index. Elsewhere it keeps all its bits, as in the model."""
        declared, op_type = node.operator, node.builtin_type
        unread = (*declared.static, *declared.metadata)
        operands = [x for i, x in enumerate(call.inputs) if x and declared.input_name(i) not in unread]
        gives_integers = Value("data", dtype=dtypes[0]).is_64_bit_integer
        is_data = not self._data.isdisjoint(node.outputs)
        is_cast = op_type in ("Cast", "CastLike", "BitCast")
        if gives_integers and (
            dtypes[0].kind == "u" or (is_cast and _may_pass_32_bits(operands[0], is_data))
        ):
            return True
        if gives_integers and (op_type in _PRODUCTS or (is_data and op_type in _SUMS)):
            return True
        return any(x.is_wide for x in operands) and not any(map(holds_floats, operands))

    def _argument(self, node: Node, position: int, call: Call, is_wide: bool, form: str) -> str:
        declared, x = node.operator, call.inputs[position]
        if x is None:
            return "None"
        name = declared.input_name(position)
        if name in declared.static:
            is_plain = x.form == "list" or (x.form == "number" and x.dtype == np.int64)
            is_plain &= not call.leading
            return self.plain(x, name, exactly=True) if is_plain else self.typed(x, name)
        if name in declared.metadata:
            return self.typed(x, name)
        # A Python number takes the type of the tensor beside it.
        group = next((g for g in node.same_type or () if position in g), (0,) * (node.builtin_type == "Pow"))
        is_typed = any(y and not y.is_known for y in (call.inputs[i] for i in group if i < len(call.inputs)))
        is_index = name == "indices" and x.dtype == np.int64 and x.items and not call.leading
        is_weak = x.form == "number" and node.is_elementwise and is_typed and not call.leading
        if (is_index or is_weak) and form != "array" and (is_wide or not x.is_wide):
            return self.plain(x, name)
        code = self.typed(x, name)
        if is_wide and x.is_64_bit_integer and not (x.is_wide or x.is_known):
            return self.as_wide(x)
        if form == "data" and x.is_wide and not is_wide:
            return f"narrow(wide({code}))" if x.is_known else f"narrow({code})"
        return code

    def _attribute(self, name: str, value: Any, is_default: bool) -> str:
        if isinstance(value, np.ndarray):
            return f"{name}={self.typed(constant_value(value), name)}"
        if (
            isinstance(value, list | tuple)
            and len(value) > 4 * LONGEST_LIST
            and not isinstance(value[0], str)
        ):
            return f"{name}={self._stored(np.array(value), name)}.tolist()"
        text = (
            value
            if isinstance(value, Code)
            else plain_code(value, not self.plan.program.contents.has_doubles)
        )
        text = (
            as_tuple([text[1:-1]])
            if text[0] == "[" and len(value) == 1
            else f"({text[1:-1]})"
            if text[0] == "["
            else text
        )
        return f"{name}={literal(text, name, DEFAULT if is_default else LITERAL)}"

    def _stored(self, array: np.ndarray, hint: str) -> str:
        same = (n for n, x in self.constants.items() if x is array)
        name = next(same, f"{identifier(hint) or 'table'}_{len(self.constants)}")
        self.constants[name] = array
        return literal(f"constant({quoted(name)})", hint)

    def plain(self, x: Value, hint: str, exactly: bool = False) -> str:
        """A number or a list, as Python's own."""

        def spell(item: Any) -> str:
            return number(item, exactly) if x.constant is not None else literal(number(item, exactly), "size")

        code = list_code(x.items, spell)
        code = code[1:-1] if x.form == "number" else code
        return code if x.constant is None else literal(code, hint)

    def typed(self, x: Value, hint: str = "") -> str:
        """Code for an array of the value's own type."""
        if x.code:
            return x.code
        assert x.dtype is not None
        dtype, array = type_code(x.dtype), x.constant
        if array is not None and is_text(array):
            raise Refusal("holds strings")
        if x.form == "number":
            return f"{'np.bool_' if x.dtype.kind == 'b' else dtype}({self.plain(x, hint)})"
        if x.form == "list":
            return f"np.array({self.plain(x, hint)}, {dtype})"
        assert array is not None
        if not 0 < array.size <= LONGEST_LIST or x.dtype.kind not in "biuf" or x.dtype.isbuiltin != 1:
            return self._stored(array, re.split("[./:]", x.name)[-1] or hint)
        items = np.fromiter(array.flat, object).reshape(array.shape)  # NumPy scalars, which print short
        return literal(f"np.array({plain_code(items.tolist())}, {dtype})", hint)

    def as_wide(self, x: Value) -> str:
        """Code for a JAX array, which has all 64 bits if its type in the file does."""
        if not x.is_64_bit_integer or x.form == "sequence":
            return self.as_data(x)
        if x.is_wide and not x.is_known:
            return x.code
        return f"wide({self.typed(x)}{', np.uint64' * (x.dtype == np.uint64)})"

    def as_data(self, x: Value) -> str:
        """Code for a JAX array in the width of JAX's mode."""
        if x.is_wide:
            return f"narrow({self.as_wide(x)})"
        return f"jnp.asarray({self.typed(x)})" if x.is_known else x.code
