"""Run the core tests on the accelerator that JAX finds: `python -m tests.accelerator`. It installs nothing.

Each process takes a share of the tests, through this module as its pytest plugin, so xdist is not needed.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.device import add_options, chosen_device
from benchmarks.recording import publish

ROOT = Path(__file__).parents[1]
# What a device computes. Reading files, the command and export are the same everywhere.
CORE = [
    "tests/test_conformance.py::test_node_case_in_32_bit_mode",
    "tests/test_model.py",
    "tests/ops/test_against_pytorch.py",
    "tests/ops/test_edge_cases.py",
    "tests/ops/test_quantization.py",
    "tests/ops/test_transformations.py::test_gradients_match_finite_differences",
    "tests/kernels/test_sampler.py",
    "tests/spatial/test_sampling.py",
    "tests/spatial/test_flows.py",
    "tests/convert/control/test_control_flow.py",
]
_MOST_PROCESSES = 12  # each holds a context of its own on the card
_GRACE_SECONDS = 30
_counts = Counter()


def pytest_addoption(parser):
    parser.addoption("--share", nargs=2, type=int, metavar=("WHICH", "OF"))
    parser.addoption("--deadline", type=float, help="start no test after this time")
    parser.addoption("--counts", type=Path, help="where to write how many tests had each outcome")


def pytest_collection_modifyitems(config, items):
    """Shuffled alike in every process, so that a run which is cut short has still seen some of everything."""
    which, count = config.getoption("--share")
    random.Random(0).shuffle(items)
    items[:] = items[which::count]


def pytest_runtest_protocol(item):
    if time.time() < item.config.getoption("--deadline"):
        return None
    _counts["not reached in time"] += 1
    return True


def pytest_terminal_summary(terminalreporter, config):
    for outcome in ("passed", "failed", "error", "xfailed", "skipped"):
        reports = terminalreporter.stats.get(outcome, ())
        is_first = config.getoption("--share")[0] == 0  # every process collects, and skips, the same files
        _counts[outcome] = sum(is_first or report.when != "collect" for report in reports)
    config.getoption("--counts").write_text(json.dumps(_counts))


def run(arguments, processes, seconds):
    """How many tests had each outcome."""
    deadline, counts = time.time() + seconds, Counter()
    # Tuning takes long, and measures nothing on a card that is shared.
    environment = os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")}
    with tempfile.TemporaryDirectory() as folder:
        started = []
        for which in range(processes):
            stem = Path(folder, str(which))
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.accelerator"]
            command += ["-k", "not cpu"]  # cases that force a CPU's formulation
            command += ["-p", "no:cacheprovider", f"--basetemp={stem}", f"--counts={stem}.json"]
            command += [f"--deadline={deadline}", "--share", str(which), str(processes), *arguments]
            with stem.with_suffix(".log").open("w") as log:
                process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
            started.append((process, stem))
        for process, stem in started:
            try:
                process.wait(max(deadline + _GRACE_SECONDS - time.time(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            print(stem.with_suffix(".log").read_text(), flush=True)
            if stem.with_suffix(".json").exists():
                counts.update(json.loads(stem.with_suffix(".json").read_text()))
            counts["processes that crashed or hung"] += process.returncode not in (0, 1, 5)
    return +counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.accelerator", description=__doc__.split(":")[0])
    parser.add_argument("tests", nargs="*", default=CORE, help="as for pytest; by default the core tests")
    parser.add_argument("--processes", type=int, help="by default one for each core, up to 12; one on a TPU")
    add_options(parser, minutes=4)
    args = parser.parse_args()
    platform, description = chosen_device(args.rehearse)
    if not importlib.util.find_spec("pytest"):
        print("Skipping the tests, which need pytest.")
        return
    processes = args.processes or (1 if platform == "tpu" else min(os.cpu_count(), _MOST_PROCESSES))
    counts = run(args.tests, processes, 60 * args.minutes)
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
    print(summary := f"Tests on {description}: {outcomes or 'none ran'}.")
    publish("accelerator-tests", summary, args.rehearse)
    if not counts["passed"] or counts.keys() & {"failed", "error", "processes that crashed or hung"}:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
