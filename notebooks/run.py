"""Execute the notebooks, and fail if a cell does. The files change only with --write."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def run(path: Path, write: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, timeout=600, record_timing=False, resources=resources).execute()
    if write:
        for cell in notebook.cells:
            if cell.cell_type == "code":  # progress bars and warnings hold this machine's timings and paths
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--write", action="store_true", help="store the new outputs in the notebooks")
    args = parser.parse_args()
    for path in args.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        start = time.perf_counter()
        run(path, args.write)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
