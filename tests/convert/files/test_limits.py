"""Small files that stand for more than memory holds."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.convert.files.test_files import with_functions
from tests.support import parse

# Processor time, since a busy machine stretches the other kind.
LOAD_UNDER_A_CAP = """
import json, pathlib, resource, sys, time
import jax, jaxonnx
jax.device_put(0.0)
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
results = {}
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    start = time.process_time()
    try:
        jaxonnx.load(path)
        message = "loaded"
    except jaxonnx.Error as error:
        message = str(error)
    results[path.stem] = message, time.process_time() - start
print(json.dumps(results))
"""


def sparse(size, name="v"):
    values, indices = numpy_helper.from_array(np.float32([1]), name), numpy_helper.from_array(np.array([0]))
    return helper.make_sparse_tensor(values, indices, [size])


def plain_model():
    return parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")


def called_512_times(**value):
    proto = with_functions(
        [f"t = local.F{i + 1}(a) b = local.F{i + 1}(t)" for i in range(9)] + ["b = Neg(a)"]
    )
    proto.functions[-1].node.append(helper.make_node("Constant", [], ["k"], **value))
    return proto


def models(folder):
    initializers, constants, overlapping, copies = (plain_model() for _ in range(4))
    with (folder / "data").open("wb") as file:
        file.truncate(2**28)
    for i in range(8):
        initializers.graph.sparse_initializer.append(sparse(2**28, f"v{i}"))
        constants.graph.node.append(helper.make_node("Constant", [], [f"v{i}"], sparse_value=sparse(2**26)))
        (folder / f"data{i}").hardlink_to(folder / "data")
        tensor = overlapping.graph.initializer.add(name=f"v{i}", dims=[2**26 - 8], data_type=1)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"data{i}")
        tensor.external_data.add(key="offset", value=str(4 * i))
    by_default = called_512_times()
    by_default.functions[-1].node[-1].attribute.add(name="sparse_value", ref_attr_name="table", type=11)
    by_default.functions[-1].attribute_proto.append(helper.make_attribute("table", sparse(2**24)))
    dense = numpy_helper.from_array(np.ones(2**20, np.float32), "w")
    copies.graph.initializer.append(dense)
    names = [f"w{i}" for i in range(2100)]
    copies.graph.node.extend(helper.make_node("Identity", ["w"], [name]) for name in names)
    copies.graph.node.append(helper.make_node("Sum", names, ["total"]))
    return {
        "initializers": (initializers, "2**28 elements"),
        "constants": (constants, "2**28 elements"),
        "in_a_function": (called_512_times(sparse_value=sparse(2**24)), "2**28 elements"),
        "by_default": (by_default, "2**28 elements"),
        "overlapping": (overlapping, "overlap in its external data"),
        "copies": (copies, "copies of weights"),
        "dense_is_shared": (called_512_times(value=dense), "loaded"),
    }


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_limits_count_the_whole_file(tmp_path):
    cases = models(tmp_path)
    for name, (proto, _) in cases.items():
        (tmp_path / f"{name}.onnx").write_bytes(proto.SerializeToString())
    command = [sys.executable, "-c", LOAD_UNDER_A_CAP, str(tmp_path)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    for name, (_, expected) in cases.items():
        message, seconds = results[name]
        assert expected in message, name
        assert seconds < 1, name
