"""The commands of docs/multi_site.md, as they are written."""

import csv
import json
import shlex
from pathlib import Path

import generated
import pytest
from helpers import read_code_blocks, read_json, read_jsonl, run_cli

# A local file takes precedence over the packaged overlay, so nothing is downloaded.
TINY_OVERLAY = """
model: {encoders: {vision: tiny, text: tiny}, network: {width: 16, prototypes: 4}}
trainer: {max_epochs: 1, accelerator: cpu}
"""


def run_commands(block):
    commands = [shlex.split(line) for line in block.replace("\\\n", " ").splitlines()]
    assert {command[0] for command in commands} == {"lightning"}
    return "".join(run_cli(*command[1:]) for command in commands)


def test_a_table_becomes_a_per_site_comparison(tmp_path):
    generated.write_file(Path("experiments/overlays/quick.yaml"), TINY_OVERLAY.encode())
    rows = generated.create_table_rows(tmp_path, images=32)
    with Path("questions.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, read_code_blocks("multi_site.md", "csv")[0].splitlines()[0].split(","))
        writer.writeheader()
        for index, row in enumerate(rows):
            writer.writerow(row | {"id": f"q{index}", "site": "north" if index < 64 else "south"})
    cross_validate, splits, score, compare, publish = read_code_blocks("multi_site.md", "sh")

    run_commands(cross_validate + splits)
    # This model is always correct in the north, and never in the south.
    lines = [
        {"question_id": line["id"], "text": line["answer"] if int(line["id"][1:]) < 64 else "unsure"}
        for path in Path("splits").glob("*.jsonl")
        for line in read_jsonl(path)
    ]
    Path("other.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "site/south" in run_commands(score + compare)

    baseline, _, other = read_json("comparison/comparison.json")["models"]
    for variant in ("baseline", "full"):
        ids = [line["id"] for line in read_jsonl(f"runs/study/{variant}/predictions.jsonl")]
        assert sorted(ids) == sorted(f"q{index}" for index in range(len(rows)))
    assert baseline["clusters"]["overall"] == 16
    assert other["worst_groups"]["site"]["accuracy"] == 0
    for site, accuracy in (("site/north", 100), ("site/south", 0)):
        assert other["differences"][site]["points"] == pytest.approx(accuracy - baseline["accuracy"][site])
    assert "south" in Path("comparison/report.html").read_text()

    run_commands(publish)
    card = Path("model/README.md").read_text()
    # The test split has fewer than five patients.
    assert "This export has no results" in card and "private data" in card and "questions.csv" not in card
