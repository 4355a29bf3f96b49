"""Run lessons as a student does, with real timings, and print each comparison and verdict.

    python benchmarks/lessons.py [NUMBER ...] [--everything]

It fails if a solution is not "Solved" on this machine. The tests judge all but the speeds.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbclient
import nbformat

FOLDER = Path(__file__).parents[1] / "notebooks"


def shown(cell):
    parts = (x.get("text") or x.get("data", {}).get("text/plain", "") for x in cell.outputs)
    return "\n".join(filter(None, parts)).strip()


def unsolved(path, everything):
    notebook = nbformat.read(path, 4)
    for number, cell in enumerate(notebook.cells):
        if "solution" in cell.metadata.get("tags", ()):
            notebook.cells[number] = nbformat.v4.new_code_cell(cell.source, metadata=cell.metadata)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WORKBENCH_CACHE_DIR"] = folder
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    print(f"# {path.stem}: {time.perf_counter() - start:.0f} s")
    count = 0
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        is_solution = "solution" in cell.metadata.get("tags", ())
        count += is_solution and not re.search(r"^Solved\.", shown(cell), re.MULTILINE)
        if shown(cell) and (everything or is_solution or "compare(" in cell.source):
            print(shown(cell), end="\n\n", flush=True)
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int)
    parser.add_argument("--everything", action="store_true", help="print every cell's output")
    options = parser.parse_args()
    paths = sorted(FOLDER.glob("*.ipynb"))
    chosen = [x for x in paths if not options.numbers or int(x.name[:2]) in options.numbers]
    if count := sum(unsolved(path, options.everything) for path in chosen):
        sys.exit(f"{count} solutions are not solved here.")


if __name__ == "__main__":
    main()
