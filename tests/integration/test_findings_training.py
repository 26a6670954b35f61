"""From a table of labels to an adjusted model, and what undeclared or irrelevant columns do to training."""

from pathlib import Path

import numpy as np
import pytest
from generated_sweeps import write_rows
from helpers import (
    TINY,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_json,
    read_jsonl,
    run_cli,
    start_process,
    wait_for_process,
)
from PIL import Image

import dci_lightning
from dci_lightning.checkpoints.serialization import Checkpoint

FROZEN = [*TINY, "--model.encoders.freeze_vision=true", "--model.encoders.grid=2", "--model.optimizer.lr=2e-3"]
LABELS = ["--data.label_columns=[mass]", "--data.group_columns=[site]", "--data.confounder_columns=[site]"]


def write_images(prevalence=0.5, agreement=0.9, count=400):
    """Brightness gives the label, with noise. The site is much easier to see, and predicts nothing at test."""
    generator, rows = np.random.default_rng(0), []
    for index in range(count):
        split, label = ("train", "train", "train", "val", "test")[index % 5], int(generator.random() < prevalence)
        site = label ^ int(generator.random() > (0.5 if split == "test" else agreement))
        pixels = generator.normal(80 + 30 * label + generator.normal(0, 12), 4, (64, 64))
        pixels[:, ::8] += 100 * site
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{index}.png")
        rows.append({"image": f"{index}.png", "mass": label, "site": "AB"[site], "split": split})
    return rows


def fit_and_test(root, *args):
    run_cli("fit", *args, f"--trainer.default_root_dir={root}")
    run_cli("test", "--ckpt_path", get_only_run(root) / "best.ckpt")
    return read_json(get_only_run(root) / "metrics.json")


def test_a_label_table_gives_a_model_that_holds_at_both_sites():
    args = [f"--data.table={write_rows(write_images())}", *LABELS, *FROZEN, "--trainer.max_epochs=4"]
    worst = {
        root: fit_and_test(root, *args, option)["label_groups"]["site"]["worst_group"]["accuracy"]
        for root, option in (("paper", "--model.network.estimator=none"), ("adjusted", "--refit=true"))
    }
    assert worst["adjusted"] > max(60, worst["paper"] + 25)
    run = get_only_run("adjusted")
    run_cli("export", "--ckpt_path", run / "best.ckpt", "--output=export")
    line, predictor = read_jsonl(run / "predictions.jsonl")[0], dci_lightning.load("export", abstain=False)
    plain, negated = predictor.ask_many(line["image"], ["Is there mass?", "Is mass absent?"])
    assert plain.answer == line["prediction"] != negated.answer
    assert predictor.explain(line["image"], "Is there mass?").heatmap.max() == 1
    run_cli("audit", "--ckpt_path", run / "best.ckpt")
    assert read_json(run / "audit.json")["accuracy"]["weighted_probe"] > 75


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_probe_resumes_exactly_and_is_the_same_on_two_ranks(is_frozen):
    args = [f"--data.table={write_rows(write_images(count=150))}", *LABELS, *FROZEN, "--trainer.max_epochs=3"]
    args.append(f"--model.encoders.freeze_vision={is_frozen}")
    run_cli("fit", *args, "--trainer.default_root_dir=whole")
    run_cli("fit", *args, "--trainer.max_steps=4")
    run_cli("fit", "--ckpt_path", last := get_only_run() / "last.ckpt", "--trainer.max_steps=-1")
    assert_same_weights(last, get_only_run("whole") / "last.ckpt")
    wait_for_process(start_process("fit", *args, "--trainer.devices=2", "--trainer.default_root_dir=two"))
    one, two = (load_weights(path)["model.readout.image_weights"] for path in (last, get_only_run("two") / "last.ckpt"))
    assert one.numel() and one.shape == two.shape and (not is_frozen or one.allclose(two, atol=1e-4))


def test_a_rare_finding_in_a_table_of_questions_is_still_detected():
    rows = [
        {
            "image": row["image"],
            "question": "Is there a mass?",
            "answer": ("no", "yes")[row["mass"]],
            "split": row["split"],
        }
        for row in write_images(prevalence=0.12, agreement=0.5)
    ]
    metrics = fit_and_test("runs", f"--data.table={write_rows(rows)}", *FROZEN, "--trainer.max_epochs=3")
    finding = metrics["findings"]["is there a mass?"]["overall"]
    assert min(finding["sensitivity"], finding["specificity"]) > 60


def test_a_column_that_predicts_nothing_is_not_erased():
    rows = sorted(write_images(count=200), key=lambda row: (row["split"], row["mass"]))
    rows = [row | {"age": 20 + 37 * index % 70} for index, row in enumerate(rows)]
    run_cli("fit", f"--data.table={write_rows(rows)}", *LABELS, "--data.confounder_columns=[age]", *FROZEN)
    weights = load_weights(get_only_run() / "best.ckpt")
    assert not weights["model.network.image_projection.pooled_normalizer.erased_directions"].any()
    assert not weights["model.readout.image_weights"].numel()


def test_discovery_only_reports_unless_requested_and_a_refit_keeps_its_strata(monkeypatch):
    rows = [
        row | {"question": f"Is finding {index % 12} there?", "answer": ("no", "yes")[row["mass"]]}
        for index, row in enumerate(write_images())
    ]
    args = [f"--data.table={write_rows(rows)}", *FROZEN, "--model.network.textual_dictionary=none"]
    run_cli("fit", *args, "--trainer.default_root_dir=reported")
    assert Image.open(get_only_run("reported") / "discovered_strata.png").size == (1024, 288)
    run_cli("fit", *args, "--model.network.discover_strata=true", "--refit=true")
    monkeypatch.setattr("dci_lightning.callbacks.stratification.find_strata", lambda *args: {})
    run_cli("fit", *args, "--trainer.default_root_dir=unsearched")
    assert_same_weights(*(get_only_run(root) / "best.ckpt" for root in ("reported", "unsearched")))
    selected, refitted = (Checkpoint.open(get_only_run() / name).contents for name in ("selected.ckpt", "best.ckpt"))
    assert selected["discovered_strata"] == refitted["discovered_strata"] != {}
    assert not Path(get_only_run(), "refit", "discovered_strata.png").exists()
