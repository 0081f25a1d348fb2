"""The `jaxonnx` command."""

import argparse
import json
import math
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxonnx
from jaxonnx._cli import comparison
from jaxonnx._convert.files import CacheFolder, file_errors, write_arrays
from jaxonnx._convert.passes import Mode, changes
from jaxonnx._convert.program import inspect_file
from jaxonnx._convert.run import file_graph
from jaxonnx._core import (
    Error,
    InvalidError,
    UnsupportedError,
    canonical,
    describe,
    is_float,
    is_text,
    listing,
    printable,
)
from jaxonnx.model import Model, load

Outcome = tuple[dict[str, Any], list[str], bool]  # for --json, for people, and whether all is well


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with jax.enable_x64(args.x64):
            report, lines, good = args.command(args)
    except Error as error:
        if args.json:
            print(json.dumps({"error": str(error)}))
        print(f"jaxonnx: {printable(str(error))}", file=sys.stderr)
        return 2
    print(json.dumps(_finite(report), indent=2) if args.json else "\n".join(map(printable, lines)))
    return 0 if good else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxonnx",
        description="Inspect, check and run ONNX models with JAX, or write them as JAX source.",
        epilog="Exit codes: 0 success; 1 unsupported operators or different results; 2 bad input or usage.",
    )
    parser.add_argument("--version", action="version", version=jaxonnx.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (_inspect, _check, _run, _source):
        sub = commands.add_parser(command.__name__[1:], help=command.__doc__, description=command.__doc__)
        sub.set_defaults(command=command, x64=False)
        sub.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        if command is _inspect:
            sub.add_argument("--nodes", action="store_true", help="list every node, in running order")
            sub.add_argument("--passes", action="store_true", help="show what each pass changes in the graph")
        elif command is _source:
            sub.add_argument("folder", type=Path, metavar="FOLDER", help="where model.py and its weights go")
            sub.add_argument("--x64", action="store_true", help="write a float64 model for JAX's 64-bit mode")
        else:
            text = "an .npz of inputs by name, .npy files in input order, or NAME=FILE.npy"
            sub.add_argument("inputs", nargs="*", metavar="INPUT", help=text)
            sub.add_argument("--x64", action="store_true", help="compute 64-bit types at full width")
            text = "do not read or keep compiled programs on disk"
            sub.add_argument("--no-cache", dest="cache", action="store_false", help=text)
        if command is _check:
            text = f"size of a named dimension of the random inputs (default {comparison.DEFAULT_SIZE})"
            sub.add_argument("--dim", action="append", default=[], type=_size, metavar="NAME=SIZE", help=text)
            sub.add_argument("--seed", type=_natural, default=0, help="seed of the random inputs")
            sub.add_argument(
                "--tolerance", type=float, default=1e-3, help="share of an output's scale (1e-3)"
            )
        if command is _run:
            sub.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    return parser


def _cache_folder(args: argparse.Namespace) -> Path | None:
    """None if the user's own cannot be used: the command then only takes longer."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxonnx", "compiled")
    try:
        return CacheFolder(folder).path if args.cache else None
    except Error as error:
        print(f"jaxonnx: {printable(str(error))}", file=sys.stderr)
        return None


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"found {text!r}, expected a whole number")
    return int(text)


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    return name, _natural(size)


def _inspect(args: argparse.Namespace) -> Outcome:
    """list a model's inputs, outputs, parameters and operators, and anything unsupported"""
    program, report = inspect_file(args.model, args.nodes)
    totals = {"parameters": report["parameter_count"], "buffers": report["buffer_count"]}
    lines = [f"producer: {report['producer'] or 'not given'}"]
    for section in ("opsets", "inputs", "outputs", "parameters", "buffers", "operators", "unsupported"):
        entries = report[section]
        lines.append(
            f"{section}:" + (" none" if not entries else f" {totals[section]:,}" if section in totals else "")
        )
        lines += [f"  {name}  {value}" for name, value in entries.items()]
    if args.nodes:
        lines.append("nodes:")
    for name, op_type, inputs, outputs in map(dict.values, report.get("nodes", ())):
        lines.append(f"  {name or '-'}  {', '.join(outputs)} = {op_type}({', '.join(inputs)})")
    if args.passes:
        report["passes"] = [
            *changes(*file_graph(program, program.input_names, program.contents.graph.outputs, Mode()))
        ]
    for step in report.get("passes", ()):
        lines.append(f"pass {step['name']} ({step['group']}):" + ("" if step["changes"] else " no change"))
        lines += [f"  {line}" for line in step["changes"]]
    return report, lines, not report["unsupported"]


def _check(args: argparse.Namespace) -> Outcome:
    """compare with ONNX Runtime on given or random inputs, and name the first node that differs"""
    model = load(args.model, cache=_cache_folder(args))
    inputs = comparison.random_inputs(
        model._program, _read_inputs(model, args.inputs), dict(args.dim), args.seed
    )
    report = comparison.compare(model, inputs, args.tolerance)
    lines = [f"{name}: off by {error:.1e} of its scale" for name, error in report["errors"].items()]
    lines.append(
        f"{'Agrees with' if report['agree'] else 'Differs from'} ONNX Runtime (tolerance {args.tolerance:g})"
    )
    if first := report["first_difference"]:
        lines.append("First at node {node!r} ({operator}): {output!r} is off by {error:.1e}".format(**first))
    return report, lines, report["agree"]


def _run(args: argparse.Namespace) -> Outcome:
    """run a model on .npy or .npz inputs, and write its outputs to an .npz file"""
    model = load(args.model, cache=_cache_folder(args))
    results = model.run(_read_inputs(model, args.inputs))
    arrays: dict[str, np.ndarray] = {}
    for (name, value), declared in zip(results.items(), model._program.contents.graph.output_types):
        parts = (
            {f"{name}/{i}": item for i, item in enumerate(value)}
            if isinstance(value, list)
            else {name: value}
        )
        arrays |= {
            key: _storable(key, item, declared.dtype) for key, item in parts.items() if item is not None
        }
    write_arrays(args.output, arrays)
    outputs = {name: describe(array) for name, array in arrays.items()}
    lines = [*(f"{name}  {type_}" for name, type_ in outputs.items()), f"Wrote {args.output}"]
    return {"outputs": outputs, "file": str(args.output)}, lines, True


def _source(args: argparse.Namespace) -> Outcome:
    """write a model as a Python file to read and edit, with its weights"""
    path = load(args.model).write_source(args.folder)
    return {"file": str(path)}, [f"Wrote {path}"], True


def _storable(name: str, value: Any, declared: np.dtype | None) -> np.ndarray:
    """An output in its declared type, or in the nearest that .npy files have."""
    if isinstance(value, dict):
        raise UnsupportedError(f"the output {name!r} is a map, which .npz cannot hold. Export without ZipMap")
    array = np.asarray(value)
    if is_text(array):
        return array.astype(str)
    if array.dtype.isbuiltin != 1:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array.astype(declared) if declared is not None and canonical(declared) == array.dtype else array


def _read_inputs(model: Model, arguments: Sequence[str]) -> dict[str, np.ndarray]:
    named: dict[str, np.ndarray] = {}
    positional = []
    for argument in arguments:
        name, _, path = argument.partition("=") if not Path(argument).exists() else ("", "", argument)
        data = _read_arrays(Path(path or argument))
        if isinstance(data, dict):
            named |= data
        elif name and path:
            named[name] = data
        else:
            positional.append(data)
    free = [name for name in model.input_names if name not in named]
    if len(positional) > len(free):
        raise InvalidError(
            f"found {len(positional)} unnamed inputs, expected at most {len(free)}: {listing(free)}"
        )
    return named | dict(zip(free, positional))


def _read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    with file_errors(path, "read"), path.open("rb") as file:
        try:
            data = np.load(file)
            return data if isinstance(data, np.ndarray) else dict(data)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise InvalidError(f"{str(path)!r} is not a whole .npy or .npz file of plain arrays") from error


def _finite(report: Any) -> Any:
    """JSON has no infinity; null stands for "not comparable"."""
    if isinstance(report, dict):
        return {key: _finite(value) for key, value in report.items()}
    return None if report == math.inf else report
