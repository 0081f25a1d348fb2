import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import jaxonnx
from jaxonnx._cli import commands as cli
from jaxonnx._convert.files import cache_folder
from tests.support import assert_close, count_compilations, parse
from tests.test_model import DENSE, UNKNOWN, X, Y


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    onnx.save(DENSE, "dense.onnx")
    onnx.save(UNKNOWN, "unknown.onnx")
    np.save("x.npy", X.astype(np.float64))
    np.savez("x.npz", x=X)


@pytest.fixture
def report(capsys):
    def run(*arguments):
        code = cli.main([*arguments, "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def test_inspect(report, capsys):
    code, facts = report("inspect", "dense.onnx")
    assert (code, facts["inputs"], facts["parameter_count"]) == (0, {"x": "float32[N,3]"}, 8)
    assert facts["operators"] == {"MatMul": 1, "Add": 1, "Relu": 1}
    assert cli.main(["inspect", "unknown.onnx"]) == 1
    assert "unsupported:\n  local::Scale (opset 1)  1\n  Halve (opset 22)  1" in capsys.readouterr().out


def test_inspect_shows_what_each_pass_changes(report, capsys):
    onnx.save(parse("g (float[2] x) => (float[2] y) { s = Sigmoid(x) y = Log(s) }"), "log.onnx")
    passes = report("inspect", "log.onnx", "--passes")[1]["passes"]
    assert {step["name"]: step["changes"] for step in passes if step["changes"]} == {
        "finite_functions": ["- s = Sigmoid(x)", "- y = Log(s)", "+ y = jaxonnx::LogSigmoid(x)"]
    }
    assert cli.main(["inspect", "log.onnx", "--passes"]) == 0
    assert "pass channels_last (speed): no change" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["x.npy", "x.npz", "x=x.npy"])
def test_run(source):
    assert cli.main(["run", "dense.onnx", source, "-o", "y.npz"]) == 0
    with np.load("y.npz") as results:
        assert_close(results["y"], Y)


@pytest.mark.parametrize("extra", [[], ["--dim", "N=7"], ["x.npy"]])
def test_check_agrees(report, extra):
    code, result = report("check", "dense.onnx", *extra)
    assert (code, result["agree"], result["first_difference"]) == (0, True, None)


def test_check_names_the_first_node_that_differs(report, monkeypatch):
    monkeypatch.setattr(
        cli, "load", lambda path, cache: jaxonnx.load(path, operators={"Add": lambda a, b: a - b})
    )
    code, result = report("check", "dense.onnx", "x.npy")
    assert (code, result["first_difference"]["operator"], result["first_difference"]["output"]) == (
        1,
        "Add",
        "z",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.onnx"], "cannot read 'absent.onnx'"),
        (["run", "dense.onnx", "-o", "y.npz"], "missing input 'x'"),
        (["run", "dense.onnx", "dense.onnx", "-o", "y.npz"], "not a whole .npy"),
        (["check", "dense.onnx", "--dim", "M=2"], "no input has the dimension 'M'"),
    ],
)
def test_bad_input_exits_with_2(report, arguments, message):
    code, result = report(*arguments)
    assert code == 2
    assert message in result["error"]


def test_inspect_lists_the_nodes(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(DENSE.SerializeToString())
    assert cli.main(["inspect", "--nodes", str(tmp_path / "m.onnx")]) == 0
    listed = capsys.readouterr().out.partition("nodes:\n")[2].splitlines()
    assert listed == ["  -  h = MatMul(x, w)", "  -  z = Add(h, b)", "  -  y = Relu(z)"]


RUN = ["run", "dense.onnx", "x.npy", "-o", "y.npz"]


def entries():
    return sorted(Path("cache").rglob("*.jaxonnx"))


def test_a_second_run_reads_its_program_from_disk():
    assert cli.main(RUN) == 0
    kept = entries()
    with count_compilations() as count:
        assert cli.main(RUN) == 0
    assert kept and entries() == kept and count == []
    assert_close(np.load("y.npz")["y"], Y)


def test_the_cache_can_be_turned_off_and_is_bounded(monkeypatch):
    assert (cli.main([*RUN, "--no-cache"]), entries()) == (0, [])
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 10)
    assert (cli.main(RUN), entries()) == (0, [])


def test_a_cache_that_cannot_be_written_only_costs_time():
    Path("cache").write_text("not a folder")
    assert cli.main(RUN) == 0
    assert_close(np.load("y.npz")["y"], Y)


def test_a_cache_that_others_can_change_is_not_used(capsys):
    (folder := Path("cache/jaxonnx/compiled")).mkdir(parents=True)
    folder.chmod(0o777)
    assert (cli.main(RUN), entries()) == (0, [])
    assert "others can change" in capsys.readouterr().err
