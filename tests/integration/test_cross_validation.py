"""`lightning cross_validate`."""

import json
from pathlib import Path

import pytest
from generated_sweeps import create_site_rows, read_results, write_overlay, write_rows
from helpers import TINY, read_json, read_jsonl, run_cli, run_cli_expecting_error


def test_folds_of_one_configuration_are_pooled_and_are_ordinary_runs():
    rows = create_site_rows()
    args = ["cross_validate", "--folds", 3, "--data.table", write_rows(rows), *TINY, "--output", "cv"]
    assert "cv/default/predictions.jsonl" in run_cli(*args)
    lines, metrics = read_jsonl("cv/default/predictions.jsonl"), read_json("cv/default/metrics.json")
    assert sorted(line["id"] for line in lines) == sorted(row["id"] for row in rows)
    assert metrics["clusters"]["overall"] == 12 and not any("patient" in line for line in lines)
    correct_count = sum(line["prediction"] == line["answer"] for line in lines)
    low, high = metrics["intervals"]["overall"]
    assert low < metrics["accuracy"]["overall"] == pytest.approx(100 * correct_count / len(rows)) and high > low

    directory = Path("cv/runs", metrics["folds"][1]["run"])
    run_cli("test", "--ckpt_path", directory / "best.ckpt", "--output=again")
    assert read_json("again/metrics.json")["data"] == "questions.csv, fold 2 of 3"
    expected = [(line["id"], line["prediction"]) for line in lines if line["fold"] == 2]
    assert [(line["id"], line["prediction"]) for line in read_jsonl("again/predictions.jsonl")] == expected

    run_cli("fit", "--ckpt_path", directory / "last.ckpt")
    assert "Nothing left to do" in run_cli(*args) and not list(Path("cv/default").glob("earlier-*"))
    assert "Nothing left to do" in run_cli(*args, "--data.group_columns=[site]")
    assert read_json("cv/default/metrics.json")["questions"]["site/A"] == 16


def test_variants_and_seeds_share_the_held_out_sites():
    configs = ["--config=experiments/table.yaml", "--config", write_overlay(), "--data.table"]
    table = write_rows([row | {"site": "AB"[row["site"] == "A"]} for row in create_site_rows()])
    output = run_cli(
        "cross_validate", "--leave_out=site", *configs, table, "--rows=baseline full", "--seeds=2", "--out=cv"
    )
    assert "8 distinct runs" in output and "Kernel ridge" in output
    for directory in ("baseline", "baseline/seed-1", "full", "full/seed-1"):
        lines = read_jsonl(f"cv/{directory}/predictions.jsonl")
        assert {(line["fold"], line["metadata"]["site"]) for line in lines} == {(1, "A"), (2, "B")}
    assert read_json("cv/full/seed-1/metrics.json")["seed"] == 1
    run_cli("compare", "cv/baseline", "cv/full", "--output=comparison")
    assert "site/B" in Path("comparison/report.md").read_text()
    assert read_results("cv")["full"]["difference"] and "### site: B" in Path("cv/report.md").read_text()


def test_a_stopped_fold_resumes_by_hand_and_leaves_no_outdated_pooled_results():
    args = ["cross_validate", "--folds=2", "--data.table", write_rows(create_site_rows()), *TINY, "--out=cv"]
    run_cli(*args)
    callback = {"class_path": "fault_injection.StopAfterBatch", "init_args": {"batch_count": 1}}
    args += ["--trainer.max_epochs=2", "--trainer.callbacks", json.dumps([callback])]
    assert "2 run(s) stopped" in run_cli_expecting_error(*args)
    assert [path.name for path in Path("cv/default").glob("[!.]*")] == ["earlier-0"]
    stopped = next(path for path in Path("cv/runs").glob("[!.]*") if not (path / "result.json").exists())
    run_cli("fit", "--ckpt_path", stopped / "last.ckpt", "--config", stopped / "config.yaml")
    assert "2 to do" in run_cli(*args)
    assert len(read_jsonl("cv/default/predictions.jsonl")) == 48


@pytest.mark.parametrize(
    ("option", "message"),
    [("--seeds=0", "--seeds (0)"), ("--folds=0", "folds (0)"), ("--ckpt_path=x", "--init_from"), ("--rows=x", "'x'")],
)
def test_invalid_options_are_refused_before_any_run(option, message):
    table = write_rows(create_site_rows())
    assert message in run_cli_expecting_error("cross_validate", "--folds=3", "--data.table", table, *TINY, option)
    assert not Path("runs").exists()
