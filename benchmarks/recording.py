"""The files in benchmarks/results, each of which one command writes whole."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"


def read_results(name):
    return (RESULTS / f"{name}.md").read_text()


def write_results(name, text):
    (path := RESULTS / f"{name}.md").write_text(text + "\n")
    print(f"Wrote {path}")


def publish(name, text, is_rehearsal):
    """Record an accelerator's results, and put a copy in $OUT, which is out/ by default."""
    folder = Path(os.environ.get("OUT") or ROOT / "out")
    folder.mkdir(parents=True, exist_ok=True)
    (copy := folder / f"{name}.md").write_text(text + "\n")
    print(f"Wrote {copy}")
    if not is_rehearsal:
        write_results(name, text)
