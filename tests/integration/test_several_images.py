"""Training, asking and auditing with several images for one question."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from generated_volumes import QUESTION, create_pair_rows, write_nifti, write_series, write_table
from helpers import TINY, get_only_run, read_json, read_jsonl, run_cli, run_cli_expecting_error
from lightning.pytorch import Trainer

import dci_lightning
from dci_lightning import UserError
from dci_lightning.datamodules import Table
from dci_lightning.debiasing.probe import fit_probe
from dci_lightning.inference.uploads import decode_uploads, read_uploads
from dci_lightning.models.base import ModelOutput, VQAModel
from dci_lightning.models.fusion import features
from dci_lightning.models.fusion.model import DCI
from dci_lightning.module import DCIModule
from dci_lightning.settings import EncoderSettings, NetworkSettings, Settings

TABLE = ["--config=experiments/table.yaml", *TINY, "--model.optimizer.lr=3e-3"]
BOTH = {"image": ["current", "prior"]}
PAIRS = [*TABLE, f"--data.columns={json.dumps(BOTH)}"]
FREEZE = "--model.encoders.freeze_vision=true"
FROZEN = Settings(
    EncoderSettings("tiny", "tiny", freeze_vision=True), NetworkSettings(width=32, prototypes=8, intervention=True)
)


@pytest.fixture(scope="module")
def pair_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pairs")
    table = write_table(directory / "pairs.csv", create_pair_rows(directory, 99, stage_count=3))
    options = [f"--data.table={table}", "--trainer.max_epochs=15", f"--trainer.default_root_dir={directory / 'runs'}"]
    run_cli("fit", *PAIRS, *options, FREEZE)
    run_cli("test", f"--ckpt_path={(run := get_only_run(directory / 'runs')) / 'best.ckpt'}")
    return run


@pytest.fixture
def records(tmp_path):
    rows = create_pair_rows(tmp_path, 4)
    rows[0]["prior"], rows[1]["prior"] = "", str([rows[1]["prior"], rows[4]["prior"]])
    return Table(str(write_table(tmp_path / "pairs.csv", rows)), columns=BOTH).get_records("predict")


@pytest.mark.slow
def test_pairs_are_learned_where_one_image_gives_chance(pair_run):
    assert read_json(pair_run / "metrics.json")["accuracy"]["overall"] >= 90


@pytest.mark.slow
def test_ask_equals_test_and_depends_on_order(pair_run):
    line, predictor = read_jsonl(pair_run / "predictions.jsonl")[0], dci_lightning.load(pair_run / "best.ckpt")
    answer = predictor.ask(line["image"], QUESTION)
    assert (answer.answer, answer.confidence) == (line["prediction"], pytest.approx(line["confidence"], abs=1e-4))
    assert {answer.answer, predictor.ask(line["image"][::-1], QUESTION).answer} == {"yes", "no"}
    explanation = predictor.explain(line["image"], QUESTION)
    assert explanation.heatmaps.shape == (2, 8, 8) and explanation.heatmaps.max() == 1
    with pytest.raises(UserError, match="Use `heatmaps`"):
        _ = explanation.heatmap
    images = [f"--image={path}" for path in line["image"]]
    printed = run_cli(
        "ask", f"--ckpt_path={pair_run}/best.ckpt", *images, f"--question={QUESTION}", "--heatmap=why.png"
    )
    assert printed.startswith(line["prediction"]) and Path("why.png").exists()


@pytest.mark.slow
def test_model_abstains_on_unseen_image_count_or_one_novel_image(pair_run):
    images, predictor = (
        read_jsonl(pair_run / "predictions.jsonl")[0]["image"],
        dci_lightning.load(pair_run / "best.ckpt"),
    )
    for count in (1, 3):
        answer = predictor.ask((images * 2)[:count], QUESTION)
        assert answer.answer == "" and f"trained on 2 image(s) for each question, not {count}" in answer.reason
    assert "image is unlike" in predictor.ask([images[0], np.full((64, 64), 255, np.uint8)], QUESTION).reason


@pytest.mark.slow
def test_audit_predict_export_and_fine_tuning(pair_run, tmp_path):
    checkpoint, line = pair_run / "best.ckpt", read_jsonl(pair_run / "predictions.jsonl")[0]
    run_cli("audit", f"--ckpt_path={checkpoint}", "--output=audit")
    accuracy = read_json("audit/audit.json")["accuracy"]
    assert accuracy["images_blanked"] == 50 and accuracy["images_shuffled"] < 80 and accuracy["model"] >= 90
    run_cli("export", f"--ckpt_path={checkpoint}", "--output=export")
    assert dci_lightning.load("export").ask(line["image"], QUESTION).answer == line["prediction"]
    write_table(
        Path("new.csv"), [{"image": names, "question": QUESTION} for names in (line["image"], line["image"][0])]
    )
    run_cli("predict", "--ckpt_path=export", "--data.table=new.csv", "--output=answers")
    assert [row["prediction"] for row in read_jsonl("answers/predictions.jsonl")] == [line["prediction"], ""]
    rows = [row | {"prior": str([row["prior"]] * 2)} for row in create_pair_rows(tmp_path, 120)[200:]]
    run_cli("fit", *PAIRS, f"--data.table={write_table(Path('triples.csv'), rows)}", f"--init_from={checkpoint}")
    assert dci_lightning.load(get_only_run() / "best.ckpt").model.summary.image_counts == [3]


@pytest.mark.slow
def test_volume_model_reads_as_many_slices_as_in_training(tmp_path):
    volumes = np.random.default_rng(0).integers(4000, size=(12, 5, 16, 16), dtype=np.uint16)
    paths = [write_nifti(Path(f"{i}.nii.gz"), volume.T, np.diag([-1, -1, 3, 1])) for i, volume in enumerate(volumes)]
    rows = [{"image": path, "question": QUESTION, "answer": ("yes", "no")[i % 2]} for i, path in enumerate(paths)]
    run_cli("fit", *TABLE, f"--data.table={write_table(Path('volumes.csv'), rows)}", "--data.slice_count=3")
    predictor = dci_lightning.load(get_only_run() / "best.ckpt", abstain=False)
    series = write_series(tmp_path / "series", volumes[0])
    expected = predictor.explain(paths[0], QUESTION)
    assert len(expected.heatmaps) == 3
    uploads = read_uploads(predictor, [*series.iterdir()]), decode_uploads(predictor, [paths[0].read_bytes()])
    for source in (series, *uploads):
        assert predictor.ask(source, QUESTION).confidence == pytest.approx(expected.answer.confidence, abs=1e-3)


@pytest.mark.slow
def test_probe_and_reference_baselines_read_the_order(tmp_path):
    rows = create_pair_rows(tmp_path, 60)
    rows = [row | {"site": "AB"[(index % 2) ^ (index % 7 == 0)]} for index, row in enumerate(rows)]
    options = ["--data.confounder_columns=[site]", FREEZE]
    run_cli("fit", *PAIRS, f"--data.table={write_table(Path('pairs.csv'), rows)}", *options)
    assert dci_lightning.load(get_only_run() / "best.ckpt").model.readout.has_probe
    run_cli("audit", f"--ckpt_path={get_only_run() / 'best.ckpt'}")
    accuracy = read_json(get_only_run() / "audit.json")["accuracy"]
    assert min(accuracy[name] for name in ("model", "kernel_ridge", "weighted_probe")) >= 90


def test_answer_depends_on_neither_padding_nor_the_batch(records):
    model = DCI.from_records(FROZEN, records).eval().requires_grad_(False)
    model.prepare_training(collator := model.create_collator(records), 0)
    strata = dict.fromkeys((record.id for record in records), "")
    model.readout.set_tensors(**fit_probe(records, strata, {}, model.eval().iterate_image_features(records))._asdict())
    together, heatmaps = model.compute_heatmaps(collator(records))
    assert not heatmaps[0, 1:].any() and heatmaps[1].flatten(1).any(1).all()
    for index, record in enumerate(records):
        alone = model.infer(model.collate([record]).inputs)
        for name in ("logits", "image_scores"):
            torch.testing.assert_close(getattr(alone, name)[0], getattr(together, name)[index], atol=1e-3, rtol=1e-3)


def test_each_image_is_encoded_once(records, empty_cache, monkeypatch):
    counts, read_pixels = [], features.read_pixels
    monkeypatch.setattr(
        features, "read_pixels", lambda *args: counts.append(len(pixels := read_pixels(*args))) or pixels
    )
    model = DCI.from_records(FROZEN, records)
    model.create_collator(records[:3])
    batch = model.create_collator(records)(records)
    assert sum(counts) == len(batch.inputs.images.tokens) == 8
    model.prepare_training(model.create_collator(records), 0)
    # A CUDA graph is not used for such a batch.
    assert len(model.call_with_static_shapes(None, batch.inputs).logits) == len(records)


class ImageCounter(VQAModel):
    def prepare_inputs(self, images, questions):
        return images

    def forward(self, inputs):
        return ModelOutput(torch.zeros(len(inputs), 2))


def test_model_must_declare_that_it_takes_several_images(records):
    model = ImageCounter.from_records(Settings(), records)
    assert model.collate(records[:1]).inputs == [records[0].image]
    with pytest.raises(UserError, match="ImageCounter has takes_several_images false"):
        model.collate(records)
    model.takes_several_images = True
    assert [*map(len, model.collate(records[:3]).inputs)] == [1, 3, 2]


def test_test_split_with_several_images_is_refused_before_training_on_one(tmp_path):
    rows = [row | {"prior": "", "split": "train"} for row in create_pair_rows(tmp_path, 4)]
    rows[-2:] = [rows[-1] | {"prior": rows[-2]["current"], "split": "test"}]
    data = Table(str(write_table(Path("pairs.csv"), rows)), columns=BOTH)
    with pytest.raises(UserError, match="was trained on one image for each question, but row 8 has 2"):
        Trainer(accelerator="cpu", logger=False).fit(DCIModule(FROZEN.encoders, FROZEN.network), data)


@pytest.mark.slow
def test_one_image_model_refuses_two(trained):
    line = read_jsonl(trained / "predictions.jsonl")[0]
    arguments = [
        f"--ckpt_path={trained}/best.ckpt",
        *[f"--image={line['image']}"] * 2,
        f"--question={line['question']}",
    ]
    assert "trained on one image for each question" in run_cli_expecting_error("ask", *arguments)
