"""Write what a user can store, with the jaxonnx on the path: `python tests/released/make.py FOLDER`.

Run it from outside the checkout, with PYTHONPATH set to a released commit. Never rewrite a folder.
"""

import importlib
import inspect
import json
import pickle
import sys
import zlib
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx

import jaxonnx
import jaxonnx.equinox

SOURCES = Path(__file__).parent / "sources"
IMAGES = np.random.default_rng(0).random((2, 1, 6, 6), np.float32)
TEXT = """<ir_version: 10, opset_import: ["" : 13]> g (float[N,1,6,6] x) => (float[N,2,6,6] y)
    <float[2,1,1,1] w = {0.5, -1}, float[2] scale = {1, 2}, float[2] shift = {1, 2},
     float[2] mean = {0.1, 0.2}, float[2] variance = {1, 4}, float top = {3}> {
    bias = Identity(scale) c = Conv(x, w, bias) n = BatchNormalization(c, scale, shift, mean, variance)
    y = Min(n, top) }"""
QUANTISED = """<ir_version: 10, opset_import: ["" : 13]> g (float[N,1,6,6] x) => (float[N,1,6,2] y)
    <int8[6,2] w = {-90, 7, 31, -2, 64, 100, -45, 0, 18, -77, 5, 23}, float[2] scale = {0.01, 0.02},
     int8[2] zero = {0, 0}, float[2] b = {0.5, -0.25}> {
    v = DequantizeLinear(w, scale, zero) h = MatMul(x, v) y = Add(h, b) }"""


def exported():
    weights = {"filters": jnp.arange(18.0).reshape(2, 1, 3, 3) / 18, "head": jnp.eye(4, 3)}

    def network(image):
        return jnp.tanh(jaxonnx.ops.conv(image, weights["filters"])) @ weights["head"]

    return jaxonnx.export(network, ("batch", 1, 6, 6))


# How a user's program makes each model. The weights that it stores are then changed, as by training.
MODELS = {
    "model": lambda: jaxonnx.load(onnx.parser.parse_model(TEXT)),
    "frozen": lambda: jaxonnx.load(onnx.parser.parse_model(TEXT), frozen=["w", "shift"]),
    "half": lambda: MODELS["model"]().astype(jnp.bfloat16),
    "dequantised": lambda: jaxonnx.load(onnx.parser.parse_model(QUANTISED), dequantize=True),
    "exported": exported,
    "merged": lambda: jaxonnx.load(SOURCES / "dynamo.onnx"),
    "renamed": lambda: jaxonnx.load(SOURCES / "dynamo.onnx", weight_names="modules"),
    "torchscript": lambda: jaxonnx.load(SOURCES / "torchscript.onnx"),
    "torchscript_renamed": lambda: jaxonnx.load(SOURCES / "torchscript.onnx", weight_names="modules"),
}
# Each framework's layers: an OnnxModule around the model of this name, or a SpatialTransformer.
LAYERS = {"module": "model", "renamed": "renamed", "torchscript": "torchscript", "transformer": None}
MODULES = ["jaxonnx", *(f"jaxonnx.{name}" for name in ("ops", "spatial", "backend", "flax", "equinox"))]
NAMES = [*MODELS, *(f"{framework}_{layer}" for framework in ("flax", "equinox") for layer in LAYERS)]


def first_row(x):
    return x.reshape(-1, 36)[:, :3]


def first_row_of_one(x):
    return x.ravel()[:3]


def trained(tree):
    """With each array changed in its own way, so that equal weights become unequal."""

    def change(path, x):
        if not eqx.is_inexact_array(x):
            return x
        phase = zlib.crc32(jax.tree_util.keystr(path).encode()) % 1000
        return x + (0.05 * np.cos(phase + np.arange(x.size))).reshape(x.shape).astype(x.dtype)

    return jax.tree.map_with_path(change, tree)


def build(name, change=lambda tree: tree):
    """A model or layer, with `change` applied to its weights."""
    if name in MODELS:
        model = MODELS[name]()
        buffers = model.buffers if name == "dequantised" else change(model.buffers)  # scales do not train
        return model.replace(**change({"params": model.params}), buffers=buffers)
    framework, layer = name.split("_")
    layers = importlib.import_module(f"jaxonnx.{framework}")
    if LAYERS[layer]:
        model = build(LAYERS[layer], change)
        return (
            layers.OnnxModule(model)
            if framework == "flax"
            else eqx.nn.make_with_state(layers.OnnxModule)(model)
        )
    if framework == "equinox":
        return change(
            layers.SpatialTransformer(first_row_of_one, 3, transform="bspline", output_shape=(4, 5))
        )
    return change(layers.SpatialTransformer(first_row, 3, transform="perspective", channels_last=False))


def results(name, thing):
    if isinstance(thing, tuple):
        return thing[0](IMAGES, state=thing[1])[0]
    return jax.vmap(thing)(IMAGES) if name == "equinox_transformer" else thing(IMAGES)


def state_tree(name, thing):
    """What a checkpoint holds."""
    if not name.startswith("flax"):
        return thing
    from flax import nnx

    return nnx.state(thing, nnx.Any(nnx.Param, nnx.BatchStat))


def weights_by_path(name, thing):
    leaves = jax.tree.leaves_with_path(state_tree(name, thing))
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in leaves if eqx.is_array(leaf)}


def saved_file(name):
    return "saved.onnx" if name == "model" else f"{name}.onnx"


def signatures(*modules):
    """Each public callable's parameters: name, kind and default."""
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            members = vars(value).items() if inspect.isclass(value) else [("", value)]
            for member, function in members:
                is_public = not member.startswith("_") or member == "__call__"
                is_made_by_users = member == "__init__" and name != "Model"
                if (is_public or is_made_by_users) and inspect.isfunction(function):
                    found[f"{path}.{member}".rstrip(".")] = [
                        f"{p.name} {p.kind.name} {'' if p.default is p.empty else repr(p.default)}"
                        for p in inspect.signature(function).parameters.values()
                    ]
    return found


def main(folder):
    things = {name: build(name, trained) for name in NAMES}
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        if name in MODELS:
            thing.save(folder / saved_file(name))
        elif name.startswith("equinox"):
            eqx.tree_serialise_leaves(folder / f"{name}.eqx", thing)
    weights = {path: x for item in things.items() for path, x in weights_by_path(*item).items()}
    for file, arrays in {
        "results": {n: results(n, t) for n, t in things.items()},
        "weights": weights,
    }.items():
        # NumPy's files have no bfloat16, and float32 holds it exactly.
        np.savez_compressed(folder / file, **{name: np.asarray(x, np.float32) for name, x in arrays.items()})
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures(*MODULES).items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.released import make  # so that the pickles name this module as the tests do

    make.main(Path(sys.argv[1]))
