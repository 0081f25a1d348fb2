"""The registry against the operator revisions that the installed onnx describes."""

import inspect

import pytest
from onnx import defs

from jaxonnx import ops
from jaxonnx._convert.files.protos import decode_attribute
from jaxonnx._convert.graph import lookup

# Constant becomes a stored tensor while loading, and jax.grad takes Gradient's place.
ELSEWHERE = {"Constant", "Gradient"}
IN_FORCE = {
    (schema.domain, schema.name, schema.since_version): schema
    for schema in defs.get_all_schemas_with_history()
    if schema.name not in ELSEWHERE
    and (
        schema.domain
        or schema.since_version >= 7
        or defs.get_schema(schema.name, 7).since_version == schema.since_version
    )
}


def test_every_revision_has_been_reviewed():
    """When this fails, read what the new revisions change, adapt the functions, and raise REVIEWED."""
    assert [key for key in IN_FORCE if key[2] > lookup.REVIEWED.get(key[0], 0)] == []


@pytest.mark.parametrize("domain", sorted({key[0] for key in IN_FORCE}))
def test_every_revision_has_a_function_that_takes_all_it_declares(domain):
    gaps = []
    for (found_domain, name, opset), schema in IN_FORCE.items():
        if found_domain != domain:
            continue
        found = lookup.builtin(domain, name, opset, len(schema.outputs))
        if found is None:
            gaps.append((name, opset))
            continue
        missing = set(map(lookup.snake_case, schema.attributes)) - found.signature.parameters.keys()
        variadic = any(p.kind == p.VAR_POSITIONAL for p in found.signature.parameters.values())
        if missing or (len(found.inputs) < len(schema.inputs) and not variadic):
            gaps.append((name, opset, missing))
    assert gaps == []


def test_every_default_is_onnx_s():
    wrong = []
    for (domain, name, opset), schema in IN_FORCE.items():
        parameters = lookup.builtin(domain, name, opset, 1).signature.parameters
        for key, attribute in schema.attributes.items():
            parameter = parameters[lookup.snake_case(key)]
            if attribute.default_value.type and parameter.default is not None:
                expected = decode_attribute(attribute.default_value)
                expected = {"bilinear": "linear"}.get(expected, expected)
                if parameter.default != pytest.approx(expected):
                    wrong.append((name, opset, key, parameter.default, expected))
    assert wrong == []


def test_public_functions_have_onnx_s_names_and_a_docstring():
    names = {name.lower() for _, name, _ in IN_FORCE}
    for name in ops.__all__:
        assert {name.replace("_", ""), name.rpartition("_with_")[0].replace("_", "")} & names, name
        assert inspect.getdoc(getattr(ops, name)), name
