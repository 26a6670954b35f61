"""The model, estimator, loss term and LightningModule of docs/extending.md work from outside the package."""

import sys
from pathlib import Path

import pytest
from generated_sweeps import read_results, write_overlay
from helpers import (
    CPU,
    SMALL,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_code_blocks,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
)

import dci_lightning

BLOCKS = read_code_blocks("extending.md", "python")
MODEL = [
    "--config=experiments/phantom.yaml",
    *CPU,
    "--data.images=256",
    "--data.confounder_columns=[site]",
    "--trainer.max_epochs=3",
    "--config=rows/mine.yaml",
]


@pytest.fixture(autouse=True)
def write_module(monkeypatch):
    Path("rows").mkdir()
    Path("rows/mine.py").write_text("".join(code for code in BLOCKS if code.startswith("# mine.py")))
    for code in read_code_blocks("extending.md", "yaml"):
        Path("rows", code.split()[1].rstrip(":")).write_text(code)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("mine", None)


def test_a_users_model_trains_resumes_tests_and_answers():
    run_cli("fit", *MODEL, "--trainer.default_root_dir=whole")
    run_cli("fit", *MODEL, "--trainer.max_steps=60")
    run = get_only_run()
    run_cli("fit", *MODEL, "--ckpt_path", run / "last.ckpt")
    assert_same_weights(run / "last.ckpt", get_only_run("whole") / "last.ckpt")
    best = f"--ckpt_path={run / 'best.ckpt'}"
    for command in (["test"], ["audit"], ["export", "--output=export"]):
        run_cli(*command, best)
    assert read_json(run / "metrics.json")["accuracy"]["type/side"] > 70
    line = read_jsonl(run / "predictions.jsonl")[0]
    for path in (run / "best.ckpt", "export"):
        answer = dci_lightning.load(path).ask(line["image"], line["question"])
        assert (answer.answer, answer.confidence) == (line["prediction"], pytest.approx(line["confidence"], abs=1e-4))
    ask = ["ask", best, "--image", line["image"], "--question", line["question"]]
    assert "has no heat maps" in run_cli_expecting_error(*ask, "--heatmap=map.png")

    del sys.modules["mine"]
    for args in (ask, ["test", best], ["export", best, "--output=other"]):
        assert "never imports code" in run_cli_expecting_error(*args)
    assert "mine.Mine" in run_cli_expecting_error("fit", "--ckpt_path", run / "last.ckpt")
    assert "class_path (mine.Mine, not None)" in run_cli_expecting_error(
        "fit", *SMALL, "--init_from", run / "best.ckpt"
    )
    assert "mine" not in sys.modules
    assert line["prediction"] in run_cli(*ask, "--model.class_path=mine.Mine")


def test_a_users_estimator_and_loss_term_change_training_and_are_not_needed_to_test():
    for root, options in (
        ("plain", []),
        ("focal", ["--config=rows/focal.yaml"]),
        ("decay", ["--config=rows/decay.yaml"]),
    ):
        run_cli("fit", *SMALL, *options, f"--trainer.default_root_dir={root}")
    del sys.modules["mine"]
    key = "model.network.decoder.1.weight"
    for root in ("focal", "decay"):
        path = get_only_run(root) / "best.ckpt"
        assert not load_weights(path)[key].equal(load_weights(get_only_run("plain") / "best.ckpt")[key])
        run_cli("test", "--ckpt_path", path)
    assert "mine" not in sys.modules


def test_a_users_class_is_a_row_that_reruns_when_its_source_changes():
    overlay = write_overlay(data={"images": 16}, trainer={"max_epochs": 1})
    args = ["ablate", f"--overlay={overlay}", "--datasets=phantom", "--rows=baseline rows/mine.yaml", "--seeds=1"]
    run_cli(*args, "--out=sweep")
    assert list(read_results()) == ["baseline", "mine"]
    assert "2 finished, 0 to do" in run_cli(*args, "--out=sweep")
    with Path("rows/mine.py").open("a") as file:
        file.write("VERSION = 2\n")
    assert "1 finished, 1 to do" in run_cli(*args, "--out=sweep")


def test_an_estimator_removes_a_site_from_a_users_lightning_module():
    (code,) = (code for code in BLOCKS if "LightningModule" in code)
    site_effects = []
    for source in (code.replace("StratifiedEstimator", "Estimator"), code):
        exec(source, namespace := {})
        weights = namespace["model"].linear.weight.unflatten(1, (3, 16, 16))
        answers = namespace["model"].answers
        # The site's marker is in the top left corner.
        site_effects.append(
            float((weights[answers.index("square")] - weights[answers.index("round")])[:, :2, :2].sum().detach())
        )
    assert site_effects[1] < 0.7 * site_effects[0]
