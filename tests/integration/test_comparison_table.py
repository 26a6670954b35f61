"""Runs, sweeps and other models' files in one table, from `lightning compare` and in a sweep's report."""

import shutil
from pathlib import Path

import pytest
from generated_sweeps import create_site_rows, create_table_sweep_args, read_csv, write_rows
from helpers import read_json, read_jsonl, run_cli, run_cli_expecting_error

from dci_lightning import UserError
from dci_lightning.evaluation.result_files import format_jsonl
from dci_lightning.sweeps.comparisons import add_prediction_files
from dci_lightning.sweeps.report import write_report

FIXTURES = Path(__file__).parents[1] / "fixtures"
OTHER_RUN = FIXTURES / "format_1" / "run"


@pytest.fixture(autouse=True)
def write_inputs():
    """A sweep, and correct answers to its questions as sentences."""
    shutil.copytree(FIXTURES / "format_2" / "sweep", "sweep")
    (path,) = Path("sweep/plans").glob("*/*/test.jsonl")
    rows = [{"key": row["id"], "output": f"The answer is {row['answer']}."} for row in read_jsonl(path)]
    Path("other.jsonl").write_text(format_jsonl(rows))


def read_overall_rows(path):
    rows = (row for row in read_csv(path) if (row["metric"], row["group"]) == ("extracted_accuracy", "overall"))
    return {row["model"]: row for row in rows}


def test_compare_writes_one_table_across_data_sets():
    columns = "--prediction_columns={id: key, prediction: output}"
    run_cli("compare", "sweep", "VLM=other.jsonl", f"Phantom={OTHER_RUN}", columns, "--output=out")
    rows = read_overall_rows("out/table.csv")
    assert [*rows][-4:] == ["Question-only linear model", "Kernel ridge", "VLM", "Phantom"]
    assert float(rows["VLM"]["value"]) == 100 and rows["VLM"]["reference"].startswith("Baseline")
    assert rows["Phantom"]["data"] != rows["VLM"]["data"] and not rows["Phantom"]["difference"]
    assert Path("out/table.tex").read_text().count(r"\begin{tabular}") == 1
    assert Path("out/forest.pdf").read_bytes().startswith(b"%PDF")
    assert [model["name"] for model in read_json("out/comparison.json")["models"]] == [*rows]


def test_a_sweep_with_several_seeds_is_compared_alone():
    run_cli("compare", FIXTURES / "format_1" / "sweep", "--output=out")
    assert read_json("out/comparison.json")["models"][0]["seeds"] == 2


def test_compare_refuses_inputs_that_cannot_be_paired():
    (run,) = Path("sweep/runs").glob("full-*")
    assert "the same questions" in run_cli_expecting_error("compare", run, OTHER_RUN)
    Path("few.csv").write_text("id,prediction\nx,yes\n")
    assert "1 unknown id" in run_cli_expecting_error("compare", "sweep", "few.csv")


def test_a_sweeps_report_keeps_a_prediction_file_as_a_row():
    plans, columns = [*Path("sweep/plans").glob("*.json")], {"id": "key", "prediction": "output"}
    with pytest.raises(UserError, match="are named other"):
        add_prediction_files("other.jsonl other.jsonl", columns, plans)
    add_prediction_files("'My VLM=other.jsonl'", columns, plans)
    Path("other.jsonl").unlink()
    assert "<td>My VLM</td>" in write_report(Path("sweep")).read_text()
    assert float(read_overall_rows("sweep/table.csv")["My VLM"]["value"]) == 100
    latex = Path("sweep/tables.tex").read_text()
    assert latex.count(r"\begin{tabular}") == 1
    assert all(name in latex for name in ("Baseline: no BDA", "with GroupDRO", "Kernel ridge", "My VLM"))


def test_ablate_reports_a_prediction_file():
    rows = [row | {"split": "train" if index < 40 else "test"} for index, row in enumerate(create_site_rows())]
    write_rows([{"key": row["id"], "output": f"Answer: {row['answer']}"} for row in rows[40:]], "vlm.csv")
    args = create_table_sweep_args(rows, "new")
    columns = "--prediction_columns={id: key, prediction: output}"
    assert "requires --predictions" in run_cli_expecting_error(*args, columns)
    run_cli(*args, columns, "--predictions=VLM=vlm.csv")
    assert float(read_overall_rows("new/table.csv")["VLM"]["value"]) == 100
