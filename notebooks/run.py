"""Execute the notebooks, and fail if a cell does.

With --write they run in full, and their outputs are stored. Without it the files stay as they are, and the
slow notebooks, which see JAXONNX_SHORT_NOTEBOOKS=1, run a short version.
"""

import argparse
import os
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, write: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    # The kernel inherits this. The caller's own setting never counts, lest a short run's outputs be stored.
    if write:
        os.environ.pop("JAXONNX_SHORT_NOTEBOOKS", None)
    else:
        os.environ["JAXONNX_SHORT_NOTEBOOKS"] = "1"
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, timeout=1800, record_timing=False, resources=resources).execute()
    if write:
        for cell in notebook.cells:
            if cell.cell_type == "code":  # progress bars and warnings hold this machine's timings and paths
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--write", action="store_true", help="run in full, and store the outputs")
    args = parser.parse_args()
    for path in args.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        start = time.perf_counter()
        run(path, args.write)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
