"""Runs the notebooks and stores them with still outputs: `python -m notebooks.refresh [FILE…]`."""

import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

from eqsat_fusion.files import write_text

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def executed(path: Path) -> nbformat.NotebookNode:
    """Run in an empty folder."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=600, record_timing=False)
    return notebook


def stilled(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """A git host prefers HTML to a picture, and then removes the scripts that it needs."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        outputs = []
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if "image/svg+xml" in data or "image/png" in data:
                if data.pop("text/html", "").startswith("<pre>"):
                    text = data["text/plain"] + "\n"
                    outputs.append(nbformat.v4.new_output("stream", name="stdout", text=text))
                data["text/plain"] = "(a picture)"
            outputs.append(output)
        if outputs:
            cell.outputs = outputs
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        write_text(path, nbformat.writes(stilled(executed(path))) + "\n")
        print(path.name)
