"""A tiny generative model through every command."""

import shutil
from pathlib import Path

import pytest
import torch
from generated_vlms import get_vlm_options, write_vlm
from helpers import (
    CPU,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from torch.testing import assert_close

import dci_lightning
from dci_lightning.benchmark import generative as benchmark
from dci_lightning.benchmark import generative_references
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.data.answers import normalize_text
from dci_lightning.training.experiment import DCICLI

DATA = ["--config=experiments/phantom.yaml", "--data.images=32"]
OVERLAY = "--config=experiments/overlays/vlm_small.yaml"


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("base") / "tiny-vlm")


@pytest.fixture(scope="module")
def options(base_model):
    return [
        *DATA,
        OVERLAY,
        *CPU,
        *get_vlm_options(base_model),
        "--model.network.prototypes=8",
        "--trainer.max_epochs=2",
    ]


@pytest.fixture(scope="module")
def run(options, tmp_path_factory, isolate_session):
    root = tmp_path_factory.mktemp("generative")
    run_cli(
        "fit", *options, "--model.optimizer.lr=2e-2", "--trainer.max_epochs=10", f"--trainer.default_root_dir={root}"
    )
    run_cli("test", f"--ckpt_path={get_only_run(root) / 'best.ckpt'}")
    return get_only_run(root)


@pytest.fixture(scope="module")
def records(isolate_session):
    return DCICLI("test", DATA).datamodule.get_records("test")


def test_training_teaches_the_answers_and_stores_no_frozen_weight(run, base_model):
    lines, weights = read_jsonl(run / "predictions.jsonl"), load_weights(run / "best.ckpt")
    answers = {normalize_text(line["answer"]) for line in lines}
    assert sum(normalize_text(line["prediction"]) in answers for line in lines) > 0.5 * len(lines)
    assert read_json(run / "metrics.json")["encoders"]["vision"] == str(base_model)
    assert not [key for key in weights if "vision" in key or "embed" in key or "base_layer" in key]
    assert weights["model.network.backdoor.image.output.weight"].any() and weights["model.image_novelty.threshold"] > 0


def test_ask_and_predict_give_the_test_commands_answers(run, records):
    expected = {line["id"]: line for line in read_jsonl(run / "predictions.jsonl")}
    predictor = dci_lightning.load(run / "best.ckpt", abstain=False)
    for record in records[:6]:
        answer = predictor.ask(record.image, record.question)
        assert answer.answer == expected[record.id]["prediction"]
        assert answer.confidence == pytest.approx(expected[record.id]["confidence"], abs=1e-3)
    run_cli("predict", f"--ckpt_path={run / 'best.ckpt'}", "--output=predicted", "--abstain=false")
    assert all(x["prediction"] == expected[x["id"]]["prediction"] for x in read_jsonl("predicted/predictions.jsonl"))


def test_it_abstains_scores_choices_and_refuses_a_heat_map(run, records):
    predictor, (record, *_) = dci_lightning.load(run / "best.ckpt"), records
    assert "pneumothorax" in predictor.ask(record.image, "Is there a pneumothorax?").reason
    assert "1 image(s)" in predictor.ask([record.image] * 2, record.question).reason
    assert predictor.ask(record.image, record.question, ["oval", "star"]).answer in ("oval", "star")
    args = ["ask", f"--ckpt_path={run / 'best.ckpt'}", f"--image={record.image}", f"--question={record.question}"]
    assert "heat map" in run_cli_expecting_error(*args, "--heatmap=why.png")


def test_audit(run):
    run_cli("audit", f"--ckpt_path={run / 'best.ckpt'}", "--output=audited")
    audit = read_json("audited/audit.json")
    assert audit["accuracy"]["model"] == pytest.approx(read_json(run / "metrics.json")["accuracy"]["overall"])
    assert audit["grad_cam"] is None and audit["instrument"] and audit["accuracy"]["kernel_ridge"] > 0


def test_an_export_names_no_local_path_and_opens_beside_its_base_model(run, base_model, records):
    assert "of 3" in run_cli("export", f"--ckpt_path={run / 'best.ckpt'}", "--output=exported")
    assert all(
        str(base_model.parent) not in Path("exported", name).read_text() for name in ("config.json", "README.md")
    )
    assert "tiny-vlm" in Path("exported/README.md").read_text()
    shutil.copytree(base_model, "tiny-vlm")
    assert dci_lightning.load("exported", abstain=False).ask(records[0].image, records[0].question).answer


def test_a_resumed_run_ends_with_the_same_weights(options):
    run_cli("fit", *options, "--trainer.default_root_dir=whole")
    run_cli("fit", *options, "--trainer.default_root_dir=parts", "--trainer.max_steps=3")
    run_cli("fit", f"--ckpt_path={get_only_run('parts') / 'last.ckpt'}", "--trainer.max_steps=-1")
    assert_same_weights(*(get_only_run(root) / "last.ckpt" for root in ("whole", "parts")))


def test_two_ranks_take_the_same_step_as_one(options):
    args = ["fit", *options, "--trainer.max_steps=2", "--config=experiments/overlays/site_declared.yaml"]
    wait_for_process(start_process(*args, "--trainer.devices=2", "--trainer.default_root_dir=two"))
    run_cli(*args, "--trainer.default_root_dir=one")
    states = (Checkpoint.open(get_only_run(root) / "last.ckpt").contents["optimizer_states"] for root in ("one", "two"))
    assert_close(*({k: v["exp_avg"] for k, v in state[0]["state"].items()} for state in states), atol=1e-5, rtol=1e-2)


def test_each_mechanism_of_the_estimator_has_its_switch(options):
    def train(name):
        site = ["--config=experiments/overlays/site_declared.yaml", "--data.images=128", "--trainer.max_steps=2"]
        row = f"--config=experiments/ablations/{name}.yaml"
        run_cli("fit", *options, *site, row, "--trainer.limit_val_batches=1", f"--trainer.default_root_dir={name}")
        return load_weights(get_only_run(name) / "last.ckpt")

    full, no_offsets, no_estimator = map(train, ("full", "no_offsets", "no_estimator"))
    for key in ("model.readout.image_weights", "model.network.token_normalizer.erased_directions"):
        assert full[key].any() and not no_estimator[key].any()
    assert any(not torch.equal(full[key], no_offsets[key]) for key in full if "lora_B" in key)


def test_fine_tuning_starts_from_the_adapter(run, options):
    run_cli("fit", *options, f"--init_from={run / 'best.ckpt'}", "--model.optimizer.lr=0", "--trainer.max_epochs=1")
    before, after = load_weights(run / "best.ckpt"), load_weights(get_only_run() / "best.ckpt")
    assert_close(*({k: v for k, v in weights.items() if "lora" in k} for weights in (before, after)))


def test_zero_shot_needs_no_training(options, records):
    args = [*options, "--config=experiments/overlays/zero_shot.yaml"]
    run_cli("test", *args)
    run_cli("validate", *args)
    assert len(read_jsonl(get_only_run() / "predictions.jsonl")) == len(records)
    assert not [key for key in load_weights(get_only_run() / "best.ckpt") if "lora" in key]
    assert dci_lightning.load(get_only_run() / "best.ckpt").ask([records[0].image] * 2, "Any pneumothorax?").answer
    run_cli("export", f"--ckpt_path={get_only_run() / 'best.ckpt'}", "--output=exported")


def test_a_sweep_has_trained_and_zero_shot_rows(base_model):
    generative = f"{{model: {base_model}, image_size: 32, max_answer_tokens: 4}}"
    Path("tiny.yaml").write_text(
        f"model: {{generative: {generative}, network: {{prototypes: 8}}}}\n"
        "trainer: {max_epochs: 1, accelerator: cpu, precision: 32-true}\ndata: {init_args: {images: 32}}"
    )
    rows = "--rows=baseline no_backdoor experiments/overlays/zero_shot.yaml"
    run_cli("ablate", "--datasets=phantom", "--overlay=vlm_small tiny.yaml", rows, "--seeds=1", "--out=sweep")
    assert len(list(Path("sweep/runs").glob("*/result.json"))) == 3


def test_the_benchmarks_measurements_run(base_model, options, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    experiment = DCICLI("fit", options)
    records = benchmark.sample_images(experiment.datamodule.get_records("train"), 32)
    settings, overrides = experiment.model.settings.generative, [*CPU, *get_vlm_options(base_model)]
    timings = [
        generative_references.time_trl(settings, records, 1, 1),
        generative_references.time_generate(settings, records),
        benchmark.time_fit(records, overrides),
        benchmark.time_test(records, overrides),
    ]
    assert 24 <= len(records) <= 40 and all(timing["seconds"] > 0 for timing in timings)
