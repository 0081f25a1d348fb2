"""Write what a user can store, with the jaxonnx on the path: `python tests/released/make.py FOLDER`.

Run it from outside the checkout, with PYTHONPATH set to a released commit. Never rewrite a folder.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import onnx
from flax import nnx

import jaxonnx
import jaxonnx.equinox
import jaxonnx.flax

IMAGES = np.random.default_rng(0).random((2, 1, 6, 6), np.float32)
TEXT = """<ir_version: 10, opset_import: ["" : 13]> g (float[N,1,6,6] x) => (float[N,2,6,6] y)
    <float[2,1,1,1] w = {0.5, -1}, float[2] scale = {1, 2}, float[2] shift = {1, 2},
     float[2] mean = {0.1, 0.2}, float[2] variance = {1, 4}, float top = {3}> {
    bias = Identity(scale) c = Conv(x, w, bias) n = BatchNormalization(c, scale, shift, mean, variance)
    y = Min(n, top) }"""


def first_row(x):
    return x.reshape(-1, 36)[:, :3]


def first_row_of_one(x):
    return x.ravel()[:3]


def build(change):
    """The model and the layers, with `change` applied to every weight."""
    model = jaxonnx.load(onnx.parser.parse_model(TEXT))
    model = model.replace(**jax.tree.map(change, {"params": model.params, "buffers": model.buffers}))
    flax_layer = jaxonnx.flax.SpatialTransformer(first_row, 3, transform="perspective", channels_last=False)
    nnx.update(flax_layer, jax.tree.map(change, nnx.state(flax_layer)))
    layer = jaxonnx.equinox.SpatialTransformer(first_row_of_one, 3, transform="bspline", output_shape=(4, 5))
    return {
        "model": model,
        "flax_transformer": flax_layer,
        "flax_module": jaxonnx.flax.OnnxModule(model),
        "equinox_transformer": jax.tree.map(lambda x: change(x) if eqx.is_array(x) else x, layer),
        "equinox_module": eqx.nn.make_with_state(jaxonnx.equinox.OnnxModule)(model),
    }


def results(name, thing):
    if name == "equinox_module":
        return thing[0](IMAGES, state=thing[1])[0]
    return jax.vmap(thing)(IMAGES) if name == "equinox_transformer" else thing(IMAGES)


def weights_by_path(name, thing):
    tree = nnx.state(thing, nnx.Any(nnx.Param, nnx.BatchStat)) if name.startswith("flax") else thing
    leaves = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in leaves if eqx.is_array(leaf)}


def signatures():
    """Each public callable's parameters: name, kind and default."""
    found = {}
    for module in (jaxonnx, jaxonnx.ops, jaxonnx.spatial, jaxonnx.backend, jaxonnx.flax, jaxonnx.equinox):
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
    things = build(lambda x: x + np.float32(0.05) * np.cos(np.arange(x.size, dtype="f")).reshape(x.shape))
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
    things["model"].save(folder / "saved.onnx")
    np.savez(folder / "results.npz", **{name: results(name, thing) for name, thing in things.items()})
    weights = {path: x for item in things.items() for path, x in weights_by_path(*item).items()}
    np.savez(folder / "weights.npz", **weights)
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in signatures().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.released import make  # so that the pickles name this module as the tests do

    make.main(Path(sys.argv[1]))
