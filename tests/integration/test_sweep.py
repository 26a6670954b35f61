"""`lightning ablate`, with real worker processes."""

import shutil
import signal
import time
from pathlib import Path

import pytest
from filelock import FileLock
from generated_sweeps import (
    create_site_rows,
    create_table_sweep_args,
    plan_directories,
    read_csv,
    read_results,
    write_overlay,
    write_rows,
)
from helpers import (
    read_json,
    read_jsonl,
    read_point_estimates,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
SWEEP = ["ablate", "--datasets=phantom", "--overlay=small.yaml", "--out=sweep"]
ONE_RUN = [*SWEEP, "--rows=full", "--seeds=1"]


def write_phantom_overlay(*callbacks, **trainer):
    return write_overlay(
        data={"images": 16}, trainer={"max_epochs": 3, "callbacks": list(callbacks) or None, **trainer}
    )


def test_a_failed_variant_is_reported_and_the_others_run():
    write_phantom_overlay()
    args = [*SWEEP, "--seeds=2", "--rows=baseline full float32"]
    assert "4 distinct runs, 0 finished, 4 to do" in run_cli(*args)
    assert "Nothing left to do" in (output := run_cli(*args)) and "reference baselines" not in output
    baseline, full, same = read_results().values()
    assert full["seeds"] == "2" and full["overall_mean"] == same["overall_mean"]
    gain = float(full["overall_mean"]) - float(baseline["overall_mean"])
    assert float(full["difference"]) == pytest.approx(gain, abs=0.02)
    page = Path("sweep/report.html").read_text()
    assert all(text in page for text in ("data:image/svg+xml", "<td>Question-only linear model", "<td>Kernel ridge"))
    assert sorted(path.parent.name[:6] for path in Path("sweep/runs").glob("*/*.ckpt")) == ["baseli", "full-0"]

    Path("broken.yaml").write_text("# Too many\nmodel: {network: {prototypes: 999}}")
    assert "1 run(s) failed" in run_cli_expecting_error(*SWEEP, "--seeds=1", "--rows=broken.yaml iv_only")
    assert [read_results()[name]["seeds"] for name in ("full", "iv_only", "broken")] == ["2", "1", "0"]
    assert "too few for 999 prototypes" in Path("sweep/report.md").read_text()


def test_first_seed_selects_the_runs_and_the_kept_checkpoint():
    write_overlay(data={"images": 16})
    assert "first seed (-1)" in run_cli_expecting_error(*ONE_RUN, "--first_seed=-1")
    run_cli(*SWEEP, "--rows=full", "--seeds=2", "--first_seed=10")
    assert sorted(read_json(path)["seed"] for path in Path("sweep/runs").glob("*/metrics.json")) == [10, 11]
    assert [path.parent.name[:7] for path in Path("sweep/runs").glob("*/*.ckpt")] == ["full-10"]
    assert read_results()["full"]["seeds"] == "2"


def test_a_table_is_rerun_for_a_new_split_but_not_for_groups_or_a_test_by_hand():
    rows = [row | {"split": "train" if index < 40 else "test"} for index, row in enumerate(create_site_rows())]
    args = create_table_sweep_args(rows, "sweep")
    run_cli(*args)
    results, (checkpoint,) = read_results(), Path("sweep/runs").glob("*/best.ckpt")
    other = write_rows([row | {"split": "test", "answer": "unseen"} for row in rows[44:]], "other.csv")
    run_cli("test", "--ckpt_path", checkpoint, "--data.table", other)
    write_overlay(data={"group_columns": ["site"]})
    assert "Nothing left to do" in run_cli(*args) and read_results() == results
    groups = {(row["row"], row["group"]): row["questions"] for row in read_csv("sweep/groups.csv")}
    assert groups["full", "site/B"] == groups["reference/kernel_ridge", "site/C"] == "4"
    assert "8 test questions about 4 images, in 2 clusters" in Path("sweep/report.md").read_text()

    write_rows([row | {"split": "train" if index < 28 else "test"} for index, row in enumerate(rows)])
    assert "1 to do" in run_cli(*args) and "20 test questions" in Path("sweep/report.md").read_text()
    assert checkpoint.exists()

    for path in [*Path().glob("*.png"), Path("questions.csv")]:
        path.unlink()
    write_phantom_overlay()
    run_cli(*ONE_RUN)
    assert {row["dataset"]: row["seeds"] for row in read_csv("sweep/results.csv")} == {"phantom": "1", "table": "1"}


def test_a_format_1_sweep_is_resumed():
    shutil.copytree(FIXTURES, Path(), dirs_exist_ok=True)
    output = run_cli(*SWEEP, "--overlay=tiny.yaml small.yaml", "--rows=baseline full", "--seeds=2")
    assert "4 distinct runs, 3 finished, 1 to do" in output
    assert read_point_estimates("sweep/results.csv") == read_point_estimates("expected/resumed_sweep_results.csv")
    (directory,) = Path("sweep/runs").glob("full-1-*")
    assert "Epoch 1" not in (log := (directory / "log.txt").read_text()) and "Epoch 2" in log
    actual, expected = (
        read_jsonl(directory / "predictions.jsonl"),
        read_jsonl("expected/resumed_sweep_predictions.jsonl"),
    )
    assert [line["prediction"] for line in actual] == [line["prediction"] for line in expected]
    assert [line["confidence"] for line in actual] == pytest.approx([line["confidence"] for line in expected], abs=1e-3)


def test_a_stopped_run_is_not_done_and_resumes_with_a_user_callback():
    write_phantom_overlay({"class_path": "fault_injection.StopAfterBatch", "init_args": {"batch_count": 8}})
    assert "1 run(s) stopped before the end" in run_cli_expecting_error(*ONE_RUN)
    (last,) = Path("sweep/runs").glob("*/last.ckpt")
    run_cli("test", "--ckpt_path", last)
    assert "1 to do" in run_cli(*ONE_RUN)
    assert read_json(last.with_name("result.json"))["metrics"]["checkpoint"] == "best.ckpt"
    assert read_results()["full"]["seeds"] == "1"


@pytest.mark.parametrize(
    "trainer",
    [
        {"max_steps": 2},
        {
            "callbacks": [
                {"class_path": "EarlyStopping", "init_args": {"monitor": "val/overall", "stopping_threshold": 101}}
            ]
        },
    ],
)
def test_a_configured_stop_is_the_end_of_a_run(trainer):
    write_overlay(data={"images": 16}, trainer={"max_epochs": 3, **trainer})
    assert "seed 0: done" in run_cli(*ONE_RUN)


def test_a_claimed_run_is_skipped_and_a_failed_baseline_loses_nothing():
    write_phantom_overlay()
    (directory,) = plan_directories(datasets="phantom").values()
    (plan_path,) = Path("sweep/plans").glob("*.json")
    # A directory in place of the log file makes the job's process fail.
    Path("sweep/references", *read_json(plan_path)["references"], "log.txt").mkdir(parents=True)
    with FileLock(directory / ".claim"):
        assert "running elsewhere" in run_cli(*ONE_RUN)
    assert "seed 0: done" in run_cli(*ONE_RUN) and read_results()["full"]["seeds"] == "1"
    assert "The reference baselines failed" in Path("sweep/report.md").read_text()


def test_a_terminated_run_is_not_done_and_resumes_as_a_slurm_task(monkeypatch):
    write_phantom_overlay({"class_path": "fault_injection.SignalSecondEpoch"})
    monkeypatch.setenv("TEST_SIGNALS", "SIGTERM")
    process = start_process(*ONE_RUN)
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 1 and "seed 0: STOPPED" in output and read_results()["full"]["seeds"] == "0"

    (directory,) = Path("sweep/runs").glob("full-*")
    event_count = len(list(directory.glob("events.*")))
    slurm = {"JOB_ID": "7", "JOB_NAME": "sweep", "NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": "1", "LOCALID": "1"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.delenv("TEST_SIGNALS")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    assert "seed 0: done" in wait_for_process(start_process(*ONE_RUN))
    log = (directory / "log.txt").read_text()
    assert log.count("Epoch 1:") == log.count("Epoch 3:") == 1 and len(list(directory.glob("events.*"))) > event_count
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time")}
    assert not {name for name in imported if name.startswith(("transformers", "torch._dynamo", "sklearn"))}


def test_sigterm_to_the_sweep_stops_its_workers():
    write_phantom_overlay(max_epochs=1000)
    process = start_process(*ONE_RUN)
    while not (checkpoints := list(Path().glob("sweep/runs/*/last.ckpt"))):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 143 and read_results()["full"]["seeds"] == "0"
    with FileLock(checkpoints[0].with_name(".claim"), timeout=0):
        assert not checkpoints[0].with_name("result.json").exists()
