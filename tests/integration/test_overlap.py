"""A checkpoint is not scored on images or patients that it was trained or selected on."""

import shutil
import stat
from pathlib import Path

import generated
import pytest
from generated_sweeps import create_site_rows, write_rows
from helpers import SMALL, TINY, get_only_run, read_json, read_jsonl, run_cli, run_cli_expecting_error
from lightning.pytorch import Trainer
from PIL import Image

import dci_lightning
from dci_lightning import UserError
from dci_lightning.datamodules import Table
from dci_lightning.module import DCIModule
from dci_lightning.utils.files import compute_hash


def write_table(name, splits, patient_prefix="p", extension="png"):
    """`splits` maps an image's seed to its split. All images have the same file name."""
    rows = []
    for seed, split in splits.items():
        path = generated.write_file(Path(f"{seed}/source.{extension}"), generated.encode_image(seed, extension))
        patient = {"patient": f"{patient_prefix}{seed}"} if patient_prefix else {}
        rows += [
            {"image": str(path), "question": f"Is the {organ} large?", "answer": answer, "split": split, **patient}
            for organ, answer in (("liver", "yes"), ("lung", "no"))
        ]
    return f"--data.table={generated.write_file(Path(name), rows)}"


@pytest.fixture
def checkpoint():
    splits = {**dict.fromkeys(range(4), "train"), 4: "val", 5: "test"}
    run_cli("fit", write_table("study.json", splits), *TINY)
    return f"--ckpt_path={get_only_run() / 'best.ckpt'}"


@pytest.mark.parametrize("command", ["test", "audit"])
def test_seen_images_are_refused_under_any_name_format_or_split(checkpoint, command):
    for table in (
        write_table("training_rows.json", {0: "test", 9: "test"}, patient_prefix=""),
        write_table("validation_rows.json", {4: "test"}, patient_prefix="other"),
        write_table("converted.json", {1: "test"}, patient_prefix="", extension="bmp"),
        write_table("swapped.json", {5: "train", 6: "train", 7: "val", 0: "test"}, patient_prefix=""),
    ):
        assert "(1 image(s), 0 patient(s))" in run_cli_expecting_error(command, checkpoint, table)
    assert not list(get_only_run().glob("[am]*.json"))


def test_seen_patients_are_refused_and_stay_in_an_owner_only_file(checkpoint):
    table = write_table("follow_up.json", {0: "test"})
    generated.create_image(50).save("0/source.png")
    assert "(0 image(s), 1 patient(s))" in run_cli_expecting_error("test", checkpoint, table)
    run = get_only_run()
    assert [path.name for path in run.glob("*.*") if compute_hash("p0").encode() in path.read_bytes()] == [
        "patients.json"
    ]
    assert stat.S_IMODE((run / "patients.json").stat().st_mode) == 0o600
    assert "patients.json is absent" in run_cli(
        "test", "--ckpt_path", shutil.copy(run / "best.ckpt", "alone.ckpt"), table
    )


def test_overlap_is_recorded_whether_it_is_allowed_or_absent(checkpoint):
    run_cli("test", checkpoint, write_table("seen.json", {0: "test", 9: "test"}), "--data.allow_overlap=true")
    overlap = read_json(get_only_run() / "metrics.json")["overlap"]
    assert overlap == {"images": 1, "patients": 1, "questions": 2, "not_checked": []}
    run_cli("test", checkpoint)
    assert read_json(get_only_run() / "metrics.json")["overlap"] == overlap | {
        "images": 0,
        "patients": 0,
        "questions": 0,
    }


def test_external_data_is_tested_and_audited_whatever_its_training_split(checkpoint):
    for table in (
        write_table("a.json", {8: "test", 9: "test"}),
        write_table("b.json", {6: "train", 7: "val", 8: "test"}),
    ):
        run_cli("test", checkpoint, table)
        assert "they need the training data" in run_cli("audit", checkpoint, table)
        accuracy = read_json(get_only_run() / "metrics.json")["accuracy"]["overall"]
        assert read_json(get_only_run() / "audit.json")["accuracy"]["model"] == accuracy


def test_a_plain_trainer_refuses_overlap_too(checkpoint):
    write_table("seen.json", {0: "test"})
    with pytest.raises(UserError, match="overlap"):
        Trainer(accelerator="cpu", logger=False).test(
            DCIModule(), Table("seen.json"), ckpt_path=get_only_run() / "best.ckpt"
        )


@pytest.mark.parametrize("shared", ["patients", "images"])
def test_a_given_split_with_overlap_requires_opting_in(shared):
    table = write_table("leaky.json", {**dict.fromkeys(range(4), "train"), 4: "val", 5: "test"})
    if shared == "images":
        Image.open("0/source.png").save("5/source.png", "BMP")
    else:
        Path("leaky.json").write_text(Path("leaky.json").read_text().replace('"p5"', '"p0"'))
    assert f"test shares 1 of its 1 {shared} with train" in run_cli_expecting_error("fit", table, *TINY)
    run_cli("fit", table, *TINY, "--data.allow_overlap=true")
    run_cli("test", f"--ckpt_path={get_only_run() / 'best.ckpt'}")
    assert read_json(get_only_run() / "metrics.json")["overlap"][shared] == 1


def test_a_benchmark_accepts_only_its_own_overlap(tmp_path):
    run_cli("fit", "--config=experiments/vqarad.yaml", "--data.root", generated.write_vqarad(tmp_path / "rad"), *TINY)
    checkpoint = f"--ckpt_path={get_only_run() / 'best.ckpt'}"
    run_cli("test", checkpoint)
    assert read_json(get_only_run() / "metrics.json")["overlap"]["images"] == 12
    # The published split has trained on paraphrases of the clean split's test questions.
    assert "overlap" in run_cli_expecting_error("test", checkpoint, "--data.split=clean")


def test_fine_tuning_keeps_shared_weights_and_the_record_of_seen_data(checkpoint):
    first, rows = get_only_run(), []
    table = write_table("second.json", {**dict.fromkeys(range(10, 14), "train"), 14: "val", 15: "test"})
    for row in read_json("second.json"):
        rows += [
            row | {"answer": row["answer"].replace("yes", "enlarged")},
            row | {"question": "Spleen?", "answer": "left"},
        ]
    generated.write_file(Path("second.json"), rows)
    args = ["fit", "--init_from", first / "best.ckpt", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"]
    run_cli(*args, table, "--model.optimizer.lr=0", "--trainer.default_root_dir=tuned")
    tuned = get_only_run("tuned")
    before, after = (DCIModule.load_from_checkpoint(run / "best.ckpt").model for run in (first, tuned))
    assert set(after.answers.texts) == {"enlarged", "no", "left"} and "spleen" in after.concepts
    assert before.vision.fingerprint == after.vision.fingerprint
    assert before.network.positions.equal(after.network.positions)
    assert (
        before.network.decoder[1]
        .weight[before.answers.get_index("no")]
        .equal(after.network.decoder[1].weight[after.answers.get_index("no")])
    )

    run_cli("fit", "--ckpt_path", tuned / "last.ckpt", "--trainer.max_epochs=2")
    run_cli("test", "--ckpt_path", tuned / "best.ckpt")
    assert len(read_jsonl(tuned / "predictions.jsonl")) == 4
    seen = write_table("seen.json", {0: "test", 10: "test"})
    assert "(2 image(s), 2 patient(s))" in run_cli_expecting_error("test", "--ckpt_path", tuned / "best.ckpt", seen)
    assert "val questions" in run_cli_expecting_error(
        *args, write_table("c.json", {20: "train", 21: "train", 0: "val"})
    )
    assert "network.depth (2, not 1)" in run_cli_expecting_error(*args, table, "--model.network.depth=1")


def test_fine_tuning_keeps_the_embeddings_of_shared_terms():
    settings = ["--model.network.decoder=text", "--model.network.lexical=true"]
    run_cli("fit", *SMALL, *settings, "--trainer.default_root_dir=first")
    table = write_rows(create_site_rows())
    checkpoint = get_only_run("first") / "best.ckpt"
    run_cli("fit", "--init_from", checkpoint, "--data.table", table, *TINY, "--model.optimizer.lr=0")
    before, after = (dci_lightning.load(path).model for path in (checkpoint, get_only_run() / "best.ckpt"))
    for vocabulary, layer in (("answer_terms", "decoder.terms"), ("question_terms", "question_terms")):
        old, new = (
            dict(
                zip(getattr(model.lexicon, vocabulary).indices, model.network.get_submodule(layer).weight, strict=True)
            )
            for model in (before, after)
        )
        shared = old.keys() & new.keys()
        assert shared and shared != new.keys() and all(old[term].equal(new[term]) for term in shared)
