import re

import nbformat
import pytest

from notebooks.refresh import NOTEBOOKS, executed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@each_notebook
def test_it_runs_without_a_warning_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for variable in ("EQSAT_MODEL", "EQSAT_DECODER"):
        monkeypatch.delenv(variable, raising=False)
    shown = outputs(executed(path))
    assert [output.text for output in shown if output.get("name") == "stderr"] == []
    assert any(kind.startswith("image/") for output in shown for kind in output.get("data", ()))


@each_notebook
def test_the_stored_copy_reads_well_on_a_git_host(path):
    text = path.read_text("utf-8")
    assert len(text) < 400_000 and "image/" in text
    assert not re.search(r"<script|<iframe|/tmp/|/home/|/root/|/Users/", text)
    cells = nbformat.reads(text, as_version=4).cells
    counts = [cell.execution_count for cell in cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
