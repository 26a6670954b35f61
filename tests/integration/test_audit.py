"""`lightning audit`."""

import shutil
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
from helpers import SMALL, TINY, get_only_run, read_json, read_jsonl, run_cli
from PIL import Image

import dci_lightning
from dci_lightning.models.fusion.model import DCI


def test_the_audit_of_a_checkpoint(trained):
    # After so few steps the image has little effect on the logits, so its weights are scaled up.
    contents = torch.load(trained / "best.ckpt", weights_only=True)
    contents["state_dict"]["model.network.fusion.layers.0.patch_key_value.weight"] *= 30
    copy = Path(shutil.copytree(trained, "copy"))
    torch.save(contents, copy / "best.ckpt")
    run_cli("test", "--ckpt_path", copy / "best.ckpt")
    output = run_cli("audit", "--ckpt_path", copy / "best.ckpt")
    audit = read_json("copy/audit.json")
    assert "No leak of answers found." in output and audit["answers"]["ceiling"] == 100
    assert audit["accuracy"]["model"] == pytest.approx(read_json(copy / "metrics.json")["accuracy"]["overall"])
    lines = read_jsonl(copy / "predictions.jsonl")
    blank_answers = dci_lightning.load(copy / "best.ckpt", abstain=False).ask_many(
        Image.new("L", (9, 9)), [x["question"] for x in lines]
    )
    is_correct = [answer.answer == line["answer"] for answer, line in zip(blank_answers, lines, strict=True)]
    assert audit["accuracy"]["images_blanked"] == pytest.approx(100 * np.mean(is_correct))
    assert len({audit["accuracy"][name] for name in ("model", "images_blanked", "images_shuffled")}) > 1
    assert audit["accuracy"]["question_only"] == read_json(copy / "metrics.json")["question_only_accuracy"]
    assert audit["accuracy"]["kernel_ridge"] == audit["reference_baselines"]["kernel_ridge"]["accuracy"]["overall"]
    assert audit["accuracy"]["kernel_ridge"] > audit["accuracy"]["question_only"] and "kernel ridge" in output
    assert audit["instrument"]["relevance_r2_of_X_from_I"] > 0.5


def test_the_audit_shows_that_a_question_only_model_ignores_images(tmp_path):
    configs = ["--config=experiments/slake.yaml", "--config=experiments/ablations/question_only.yaml"]
    run_cli("fit", *configs, "--data.root", generated.write_slake(tmp_path / "slake"), *TINY)
    run_cli("audit", "--ckpt_path", get_only_run() / "best.ckpt")
    audit = read_json(get_only_run() / "audit.json")
    assert audit["accuracy"]["model"] == audit["accuracy"]["images_blanked"] == audit["accuracy"]["images_shuffled"]
    assert audit["grad_cam"].items() >= {"questions": 3, "peak_in_box": 0, "centre_in_box": 100}.items()
    assert audit["faithfulness"] == {"questions": 3, "drop_when_peak_masked": 0, "drop_when_random_masked": 0}
    assert audit["omitted"].keys() >= {"image_use", "shortcut"}


def test_a_leak_is_the_first_finding_and_an_unsupported_section_is_explained(monkeypatch, capsys):
    run_cli("fit", *SMALL, "--data.images=100", "--data.leak=0.5")
    monkeypatch.setattr(DCI, "heatmap_method", property(lambda _: "", lambda *_: None))
    output = run_cli("audit", "--ckpt_path", get_only_run() / "best.ckpt")
    audit = read_json(get_only_run() / "audit.json")
    assert audit["findings"][0]["kind"] == "leak" and audit["leak"]["lookup_gain_low"] > 0
    assert audit["faithfulness"] is None and "Omitted (grad_cam, faithfulness): the model has no heat map." in output
    assert audit["tests"]["image_use"]["rival_accuracy"] == pytest.approx(
        audit["extracted_accuracy"]["images_shuffled"]
    )
    assert "questions with shuffled images..." in capsys.readouterr().err
