"""The example notebook, in a real kernel."""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import optlab

EXAMPLE = Path(__file__).parents[1] / "examples/notebook.ipynb"


def execute(folder, hash_seed, edit=lambda cells: None):
    notebook = nbformat.read(EXAMPLE, 4)
    edit(notebook.cells)
    environment = os.environ | {
        "PYTHONHASHSEED": hash_seed,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "IPYTHONDIR": str(folder / "ipython"),
    }
    NotebookClient(notebook, timeout=900).execute(cwd=str(folder), env=environment)
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def stored(folder):
    return {path.name: path.read_bytes() for path in folder.glob("results/*/trials/*.json")}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    return folder, execute(folder, "1")


def test_it_shows_progress_in_one_output_and_then_a_table_and_charts(first_run):
    folder, outputs = first_run
    progress, result = outputs["cell-6"]
    assert "SignSGD, seed 1: ok" in progress.data["text/plain"]
    html = result.data["text/html"]
    assert "<table" in html
    assert ">SignSGD</th>" in html
    assert 'src="data:image/svg+xml' in html
    [selected] = outputs["cell-8"]
    assert "<img" not in selected.data["text/html"]
    rows = optlab.load(folder / "results/quadrants")
    assert list(rows.status) == ["ok", "ok"]
    assert rows.val_loss.max() < 0.5  # guessing gives ln 2


def test_its_second_run_in_a_new_kernel_trains_nothing(first_run):
    def shift(cells):
        """Other cell numbers, file names and line numbers."""
        del cells[7:]
        cells[3].source = f"# a comment\n\n{cells[3].source}"
        cells[6].source = cells[6].source.removesuffix("results")
        cells.insert(0, nbformat.v4.new_code_cell("import json"))

    folder, _ = first_run
    before = stored(folder)
    [progress] = execute(folder, "2", shift)["cell-6"]
    assert progress.data["text/plain"].startswith("0 trials to run")
    assert len(before) >= 4
    assert stored(folder) == before
