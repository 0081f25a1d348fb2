"""Which function runs a node at an opset."""

import difflib
import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnx import AttributeProto, NodeProto, defs

from jaxonnx._convert.graph.nodes import Graph
from jaxonnx._core import REGISTRY, InvalidError, Operator, did_you_mean, listing

# The newest revision of each domain that has been reviewed. A later one may mean something else.
REVIEWED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1, "com.microsoft": 1}

# The domain of the operators that passes add. It is not among those, so no file can call them.
INTERNAL = "jaxonnx"

_NEWEST_DESCRIBED = {domain: last for domain, (_, last) in defs.C.schema_version_map().items()}

OLDEST_OPSET = 7  # of ai.onnx. Older files load only if their operators have kept their meaning.

Custom = Mapping[str, Callable[..., Any]]
_NODE_KEY = re.compile("node:(?!:)(.*)", re.DOTALL)  # "node::Name" is an operator of the domain "node"


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


@functools.lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # TypeError: an opset past 32 bits
        return None


def _exact_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    """None for an opset past the installed onnx's, whose schemas may be out of date."""
    return schema_of(domain, op_type, opset) if opset <= _NEWEST_DESCRIBED.get(domain, 0) else None


@functools.lru_cache(maxsize=4096)
def builtin(domain: str, op_type: str, opset: int, output_count: int) -> Operator | None:
    """The registration for this opset with the fewest outputs that are enough."""
    schema = _exact_schema(domain, op_type, opset)
    revision = schema.since_version if schema else opset
    usable = [o for o in REGISTRY.get((domain, op_type), ()) if o.since <= opset]
    if not usable or revision > REVIEWED.get(domain, 0):
        return None
    latest = max(o.since for o in usable)
    # Reversed, so that what a file means by an operator replaces the public function, if they differ.
    serving = [
        o for o in reversed(usable) if o.since == latest and (o.outputs or output_count) >= output_count
    ]
    return min(serving, key=lambda o: o.outputs or output_count, default=None)


def newest(op_type: str, output_count: int = 1) -> Operator:
    """For nodes that the converter adds: an internal operator, or a standard one with today's meaning."""
    domain, _, name = op_type.rpartition("::")
    if domain == INTERNAL:
        return REGISTRY[domain, name][0]
    found = builtin("", op_type, REVIEWED[""], output_count)
    assert found, op_type
    return found


def custom_key(keys: Collection[str], domain: str, op_type: str, node_name: str) -> str | None:
    """The user's key that serves a node: its name, else the most specific pattern, else its type."""
    patterns = (found[1] for found in map(_NODE_KEY.match, sorted(keys)) if found)
    matching = (f"node:{pattern}" for pattern in patterns if fnmatch.fnmatchcase(node_name, pattern))
    by_pattern = sorted(matching, key=lambda key: -len(key.replace("*", "")))
    choices = (f"node:{node_name}", *by_pattern, qualified(domain, op_type), op_type)
    return next((key for key in choices if key in keys), None)


def custom(function: Callable[..., Any], domain: str, op_type: str, opset: int) -> Operator:
    """The user's function for a node. It keeps the static inputs and roles of the built-in of that name."""

    def call(*inputs: Any, **attributes: Any) -> Any:
        return function(*inputs, **attributes)

    declared = Operator(call, op_type, domain=domain, outputs=None, runs="graph")
    namesakes = (
        found[0]
        for (owner, name), found in REGISTRY.items()
        if name == op_type and owner != INTERNAL and found
    )
    if namesake := next(namesakes, None):
        declared = replace(declared, roles=namesake.roles)
    replaced = builtin(domain, op_type, opset, 1)
    return replace(declared, static=replaced.static, input_names=replaced.inputs) if replaced else declared


def unmatched(functions: Custom, replaced: Collection[tuple[str, str, str]], graph: Graph) -> Iterator[str]:
    """A message for each of the user's functions that matches none of the `replaced` nodes."""
    for key in sorted(functions):
        if any(custom_key([key], *node) is not None for node in replaced):
            continue
        if _NODE_KEY.match(key):
            kind, names = "node", {f"node:{node.label}" for node in graph.all_nodes}
        else:
            used = {(node.operator.domain, node.operator.op_type) for node in graph.all_nodes}
            kind, names = "operator", {n for domain, name in used for n in (name, qualified(domain, name))}
        lowered = {name.lower(): name for name in sorted(names)}
        nearest = difflib.get_close_matches(key.lower(), lowered, n=1, cutoff=0)
        hint = f" The model's nearest {kind} is {lowered[nearest[0]]!r}." if nearest else ""
        yield f"operators[{key!r}] matches no node, so it is not used.{hint}"


def opset_advice(opset: int) -> str:
    """What to add to an error that an opset's age may explain."""
    advice = (
        f". The model has opset {opset}, and jaxonnx reads opset {OLDEST_OPSET} and later: "
        "convert it with onnx.version_converter.convert_version(model, 13)"
    )
    return advice if opset < OLDEST_OPSET else ""


@functools.lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def check_node(
    node: NodeProto, attributes: Mapping[str, AttributeProto], found: Operator, opset: int
) -> None:
    """Refuse attributes and inputs that this revision of the operator does not have, or needs and lacks."""
    schema = _exact_schema(found.domain, found.op_type, opset)
    declared = _attribute_types(schema) if schema else None
    for name, attribute in attributes.items():
        understood = snake_case(name) in found.signature.parameters and name not in ("key", "context")
        if not understood or (declared is not None and name not in declared):
            names = sorted(found.keywords if declared is None else declared)
            raise InvalidError(
                f"found the attribute {name!r}; at opset {opset} the attributes are: {listing(names, 20)}"
                + did_you_mean(name, names)
            )
        if declared is not None and attribute.type != declared[name]:
            kinds = [AttributeProto.AttributeType.Name(kind) for kind in (attribute.type, declared[name])]
            raise InvalidError(f"found the attribute {name!r} of type {kinds[0]}, expected {kinds[1]}")
    if schema and not schema.min_input <= len(node.input) <= schema.max_input:
        raise InvalidError(
            f"found {len(node.input)} inputs, expected {schema.min_input} to {schema.max_input}"
        )
    given = {*map(snake_case, attributes), *(p for p, name in zip(found.inputs, node.input) if name)}
    if missing := [name for name in found.required if name not in given]:
        raise InvalidError(f"found no {listing(missing)}, which the operator needs")


@functools.lru_cache(maxsize=4096)
def _attribute_types(schema: defs.OpSchema) -> dict[str, int]:
    return {name: int(a.type) for name, a in schema.attributes.items()}  # type: ignore[call-overload]


@functools.lru_cache(maxsize=4096)
def same_type(domain: str, op_type: str, opset: int, count: int) -> tuple[tuple[int, ...], ...] | None:
    """The positions of inputs that share a type variable."""
    schema = schema_of(domain, op_type, opset)
    if schema is None:
        return None
    formals, groups = schema.inputs, defaultdict(list)
    for position in range(count if formals else 0):
        formal = formals[min(position, len(formals) - 1)]
        if formal.is_homogeneous:
            groups[formal.type_str].append(position)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)
