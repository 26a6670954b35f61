"""docs/quickstart.ipynb runs offline in a new kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[2] / "docs" / "quickstart.ipynb"


def test_notebook_is_stored_without_outputs():
    cells = nbformat.read(NOTEBOOK_PATH, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_notebook_trains_answers_and_displays_a_heatmap(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    assertions = """
assert metrics["test/type/side"] > 70, metrics
assert answer.answer == record.answer, answer
assert withheld_answer.abstained and "fracture" in withheld_answer.reason, withheld_answer
"""
    notebook.cells.append(nbformat.v4.new_code_cell(assertions))
    NotebookClient(notebook, timeout=240).execute()
    (heatmap_cell,) = (cell for cell in notebook.cells if cell.id == "heatmap")
    assert "image/png" in heatmap_cell.outputs[-1].data
