"""How long a fresh process takes to its first result, beside ONNX Runtime and another checkout of jaxonnx."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import ORT, US
from benchmarks.models import INPUTS
from tests.models.zoo import ZOO, path_of

OTHER = "The other checkout"
_ROOT = Path(__file__).resolve().parents[1]
_TURNS = 4


def _answer(process):
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{' '.join(map(str, process.args))} failed")
    return json.loads(line)


def _start(work, checkout, *files):
    command = [sys.executable, "-P", "-Wignore", _ROOT / "benchmarks/fresh.py", work, *files]
    settings = os.environ | {"PYTHONPATH": str(checkout), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return subprocess.Popen(command, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _measure(contenders, name, feeds, seconds, runs):
    """Each contender's quickest start, and its median warm call. They start one by one, then take turns."""
    processes, cold, warm = {}, dict.fromkeys(contenders, np.inf), {contender: [] for contender in contenders}
    with contextlib.ExitStack() as stack:
        np.savez(file := Path(stack.enter_context(tempfile.TemporaryDirectory())) / "feeds.npz", **feeds)
        for contender in [*contenders] * runs:
            if contender in processes:
                processes[contender].communicate()  # ends the earlier run
            processes[contender] = stack.enter_context(_start(*contenders[contender], path_of(name), file))
            cold[contender] = min(cold[contender], _answer(processes[contender]))
        for contender, process in [*processes.items()] * _TURNS:
            print(seconds / _TURNS, file=process.stdin, flush=True)
            warm[contender] += _answer(process)
    return cold, {contender: statistics.median(times[1:]) for contender, times in warm.items()}


def _table(title, contenders, inputs, *effort):
    peers = [*contenders][1:]
    heads = [f"{name} {unit}{' (ratio)' * (name != US)}" for unit in ("s", "warm ms") for name in contenders]
    yield from ("", f"| {title} | {' | '.join(heads)} |", "|---" + "|--:" * len(heads) + "|")
    ratios = []
    for name, feeds in inputs.items():
        cold, warm = _measure(contenders, name, feeds, *effort)
        ratios.append([times[US] / times[peer] for times in (cold, warm) for peer in peers])
        cells = [
            f"{float(f'{times[who] * scale:.3g}'):g}" + f" ({times[US] / times[who]:.2f})" * (who != US)
            for times, scale in ((cold, 1), (warm, 1e3))
            for who in contenders
        ]
        yield f"| {name}, {'x'.join(map(str, next(iter(feeds.values())).shape))} | {' | '.join(cells)} |"
    if peers:
        means = [f"({statistics.geometric_mean(column):.2f})" for column in zip(*ratios)]
        yield f"| Geometric mean | {' | '.join(['', *means[: len(peers)], '', *means[len(peers) :]])} |"


def tables(names, against, seconds, runs):
    """The lines of the tables, as they are measured. `against` is the root of the other checkout, or None."""
    checkouts = {US: _ROOT} | ({OTHER: against.resolve()} if against else {})
    inferring, training = (
        {k: (work, root) for k, root in checkouts.items()} for work in ("inference", "training")
    )
    inferring[ORT] = ("onnx_runtime", _ROOT)
    inputs = {name: ZOO[name].inputs(1) for name in names}
    yield from _table("Load and first call", inferring, inputs, seconds, runs)
    cached = {US: ("cached_inference", _ROOT), ORT: inferring[ORT]}
    yield from _table("The same, with an earlier process's cache", cached, inputs, seconds, runs + 1)
    if trained := {name: feeds for name, feeds in INPUTS.items() if name in names}:
        yield from _table("Compiling the training step", training, trained, seconds, runs)
