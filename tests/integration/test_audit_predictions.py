"""`lightning audit --predictions`."""

import json
import sys
from pathlib import Path

import generated
import pytest
from helpers import read_json, run_cli, run_cli_expecting_error, start_process, wait_for_process

SITES = ("north", "south\x1b[2J")
DATA = ["--data.table=table.json", "--data.group_columns=[site]", "--split=all"]
COLUMNS = "--prediction_columns={id: key, prediction: reply}"


@pytest.fixture(autouse=True)
def write_files(isolate_test):
    """The model answers with the site alone, which is independent of the true answer."""
    rows, predictions = [], []
    for index in range(48):
        generated.create_image(index).save(f"{index}.png")
        fields = {"question": "Is there a mass?", "answer": ("yes", "no")[index // 2 % 2], "site": SITES[index % 2]}
        rows.append({"id": f"q{index}", "image": f"{index}.png", **fields})
        predictions.append({"key": f"q{index}", "reply": ("Yes, there is a mass.", "No.")[index % 2]})
    Path("table.json").write_text(json.dumps(rows))
    Path("answers.json").write_text(json.dumps(predictions))


def test_a_file_gets_the_same_findings_with_its_data_or_once_it_is_scored():
    output = run_cli("audit", "--predictions=answers.json", COLUMNS, *DATA)
    findings = read_json("audit.json")["findings"]
    kinds = [(finding["kind"], finding["column"]) for finding in findings]
    assert kinds == [("trivial_baseline", None), ("shortcut", "site"), ("ignores_image", None)]
    assert output.split()[-20:] == findings[-1]["message"].split()[-20:] and "\x1b" not in output
    run_cli("score", "--predictions=answers.json", COLUMNS, *DATA, "--output=scored")
    run_cli("audit", "--predictions=scored/predictions.jsonl")
    assert read_json("scored/audit.json")["findings"] == findings


def test_neither_torch_nor_lightning_is_imported_once_the_images_are_validated():
    args = ["audit", "--predictions=answers.json", COLUMNS, *DATA]
    run_cli(*args)
    code = "import sys, dci_lightning.cli as cli; cli.main(); assert not {'torch', 'lightning'} & sys.modules.keys()"
    assert "Testing 48 predictions..." in wait_for_process(start_process(*args, program=[sys.executable, "-c", code]))


def test_a_file_without_true_answers_needs_data_options():
    for options in ([], [COLUMNS]):
        assert "--config or --data.*" in run_cli_expecting_error("audit", "--predictions=answers.json", *options)
    assert "--split all" in run_cli_expecting_error("audit", "--predictions=answers.json", COLUMNS, *DATA[:2])
    assert not Path("audit.json").exists()
