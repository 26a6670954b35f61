"""A sweep reruns exactly the runs whose result can have changed."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from generated_sweeps import create_site_rows, plan_directories, write_overlay, write_rows
from helpers import get_only_run, load_weights, read_jsonl, run_cli

from dci_lightning.datamodules import references
from dci_lightning.sweeps import identity
from dci_lightning.sweeps.plan import read_plan

pytestmark = pytest.mark.slow


def plan_table(rows, **settings):
    (directory,) = plan_directories(write_overlay(**settings), table=write_rows(rows)).values()
    return directory


def assign_splits(rows, train_count, val_count):
    names = ["train"] * train_count + ["val"] * val_count + ["test"] * len(rows)
    return [row | {"split": name} for row, name in zip(rows, names, strict=False)]


def test_a_changed_setting_reruns_only_the_variants_that_use_it():
    before, after = (
        plan_directories(
            write_overlay(data={"images": 8}, model={"loss": {"relevance": weight}}),
            "baseline bda_only full",
            "phantom",
        )
        for weight in (0.1, 0.2)
    )
    assert [label for label in before if before[label] != after[label]] == ["phantom full seed 0"]


def test_identical_variants_share_a_directory_named_after_the_first():
    overlay = write_overlay(data={"images": 8})
    (first,), (second,) = (plan_directories(overlay, name, "phantom").values() for name in ("full", "float32"))
    assert first.name.startswith("full-0-phantom-small-") and second == first


def test_moved_split_boundaries_rerun():
    rows = create_site_rows()
    directories = [plan_table(assign_splits(rows, *counts)) for counts in ((32, 8), (28, 12), (32, 4), (32, 8))]
    assert len(set(directories)) == 3 and directories[0] == directories[-1]
    assert len(list(Path("sweep/plans").glob("earlier-*/*.json"))) == 3


def test_changed_choices_and_accepted_answers_rerun():
    rows, data = create_site_rows(), {"answer_separator": ";"}
    alternatives = [row | {"answer": f"{row['answer']};other"} for row in rows]
    choices = [[row | {"A": row["answer"], "B": other} for row in rows] for other in ("other", "none of these")]
    assert len({plan_table(table, data=data) for table in (rows, alternatives, *choices)}) == 4


def test_changed_decoded_pixels_rerun(monkeypatch):
    before, load_identities = plan_table(rows := create_site_rows()), references.load_identities

    def load_other_pixels(paths):
        entries, errors = load_identities(paths)
        return {key: (*size, pixel_hash[::-1]) for key, (*size, pixel_hash) in entries.items()}, errors

    monkeypatch.setattr(references, "load_identities", load_other_pixels)
    assert plan_table(rows) != before


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"init_from": "weights/best.ckpt"}, "weights/best.ckpt"),
        ({"model": {"encoders": {"text": "weights"}}}, "weights/model.safetensors"),
        ({"model": {"encoders": {"second_vision": "weights"}}}, "weights/config.json"),
        ({"model": {"encoders": {"vision": "open_clip:local-dir:weights"}}}, "weights/open_clip_model.safetensors"),
        ({"model": {"encoders": {"vision": "open_clip:RN50/weights/clip.pt"}}}, "weights/clip.pt"),
        (
            {"model": {"encoders": {"text": "pmc-clip", "pmc_clip_weights": "weights/text_encoder.pth"}}},
            "weights/text_projection_layer.pth",
        ),
    ],
)
def test_changed_local_weights_rerun(settings, path):
    Path("weights").mkdir()
    Path("weights/text_encoder.pth").touch()
    rows, directories = create_site_rows(), []
    for contents in ("first", "the second", "first"):
        Path(path).write_text(contents)
        directories.append(plan_table(rows, **settings))
    assert directories[0] == directories[2] != directories[1]


def test_a_new_training_version_reruns(monkeypatch):
    before = plan_table(rows := create_site_rows())
    monkeypatch.setattr(identity, "TRAINING_VERSION", identity.TRAINING_VERSION + 1)
    assert plan_table(rows) != before


def test_reporting_settings_ids_and_paths_rerun_nothing():
    before = plan_table(rows := create_site_rows())
    data, trainer = {"group_columns": ["site"], "num_workers": 1}, {"log_every_n_steps": 1, "max_time": "00:01:00:00"}
    assert plan_table([row | {"id": f"x{row['id']}"} for row in rows], data=data, trainer=trainer) == before
    shutil.copytree(Path(), "moved", ignore=shutil.ignore_patterns("sweep"))
    assert list(plan_directories(table="moved/questions.csv").values()) == [before]


def test_a_setting_added_later_reruns_nothing_but_a_changed_default_does():
    before = plan_table(rows := create_site_rows())
    config = yaml.safe_load((before / "config.yaml").read_text())
    del config["model"]["loss"]["label_smoothing"], config["data"]["init_args"]["split_seed"]
    del config["trainer"]["sync_batchnorm"]
    (before / "config.yaml").write_text(yaml.safe_dump(config))
    assert plan_table(rows) == before
    config["model"]["network"]["dropout"] = 0.5
    (before / "config.yaml").write_text(yaml.safe_dump(config))
    assert plan_table(rows) != before


def test_a_variant_with_its_own_data_settings_is_hashed_on_its_own_splits():
    rows = assign_splits(create_site_rows(), 32, 8)
    Path("other.yaml").write_text(f"data: {{init_args: {{table: {write_rows(rows, 'other.csv')}}}}}")
    before = plan_directories(write_overlay(), "full other.yaml", table=write_rows(rows))
    write_rows(assign_splits(rows, 28, 12), "other.csv")
    assert (len(before), len(plan_directories(variants="full other.yaml", table="questions.csv"))) == (1, 2)


def test_earlier_variants_and_seeds_stay_in_the_plan_until_the_base_settings_change():
    def get_planned_seeds():
        (path,) = Path("sweep/plans").glob("*.json")
        return {name: list(variant.runs) for name, variant in read_plan(path).variants.items()}

    plan_directories(write_overlay(data={"images": 8}), "baseline full", "phantom", seed_count=2)
    plan_directories(variants="full iv_only", datasets="phantom")
    assert get_planned_seeds() == {"baseline": ["0", "1"], "full": ["0", "1"], "iv_only": ["0"]}
    plan_directories(write_overlay(data={"images": 12}), "full", "phantom")
    assert get_planned_seeds() == {"full": ["0"]}


def test_training_version_matches_the_training_code():
    """The tolerance covers the rounding differences between CPUs."""
    network = {"contexts": 2, "intervention": True, "intervention_strength": 1.0}
    overlay = write_overlay(data={"images": 16}, model={"network": network}, trainer={"max_epochs": 2})
    run_cli("fit", "--config=experiments/phantom.yaml", "--config", overlay)
    run_cli("test", "--ckpt_path", last := get_only_run() / "last.ckpt")
    confidences = [line["confidence"] for line in read_jsonl(get_only_run() / "predictions.jsonl")]
    weights = torch.cat([v.flatten() for k, v in load_weights(last).items() if k.startswith("model.network.decoder")])
    actual = [identity.TRAINING_VERSION, *confidences[:4], weights.double().sum().item()]
    assert actual == pytest.approx([1, 0.2855, 0.2574, 0.2792, 0.2596, 0.6329], abs=1e-3), (
        "The same settings and seed now give another result. If that is intended, increment TRAINING_VERSION in "
        f"ablation/identity.py, so that sweeps rerun, and pin the new values here: {actual}"
    )
