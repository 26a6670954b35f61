"""Format-1 sweeps open and report, and their runs are reused only where they can be verified."""

import json
import shutil
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
import transformers
import yaml
from generated_sweeps import create_site_rows, plan_directories, write_rows
from helpers import read_point_estimates

from dci_lightning.datamodules import Table
from dci_lightning.evaluation.result_files import write_results
from dci_lightning.sweeps import identity, migrations
from dci_lightning.sweeps.plan import read_plan
from dci_lightning.sweeps.report import write_report
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1"
PLAN = Path("sweep/plans/phantom-tiny-small.json")


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


def find_reused_runs(variants="baseline full"):
    released = {path.name for path in (FIXTURES / "sweep/runs").iterdir()}
    directories = plan_directories("tiny.yaml small.yaml", variants, "phantom", seed_count=2)
    assert released <= {path.name for path in Path("sweep/runs").iterdir()}
    return sorted(label for label, directory in directories.items() if directory.name in released)


def get_run(prefix):
    (directory,) = Path("sweep/runs").glob(f"{prefix}-*")
    return directory


def write_foreign_results(directory):
    metrics = json.loads((directory / "metrics.json").read_text()) | {"scored_rows": "other"}
    lines = [json.loads(line) for line in (directory / "predictions.jsonl").read_text().splitlines()]
    predictions = "".join(json.dumps(line | {"prediction": line["answer"]}) + "\n" for line in lines)
    write_results(directory, {"predictions.jsonl": predictions, "metrics.json": json.dumps(metrics)})


def test_the_plan_is_migrated_in_memory():
    plan = read_plan(PLAN)
    assert plan.variants["full"].runs == {"0": [get_run("full-0").name], "1": [get_run("full-1").name]}
    assert PLAN.read_text() == (FIXTURES / PLAN).read_text()
    PLAN.write_text(PLAN.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(UserError, match="newer dci-lightning"):
        read_plan(PLAN)


@pytest.mark.parametrize("is_planned", [False, True])
def test_the_report_needs_no_data_and_ignores_a_later_test(is_planned):
    write_foreign_results(get_run("baseline-0"))
    if is_planned:
        assert len(find_reused_runs()) == 4
    write_report(Path("sweep"))
    assert read_point_estimates("sweep/results.csv") == read_point_estimates(FIXTURES / "sweep/results.csv")


def test_verified_variants_that_the_command_omits_stay_in_the_plan():
    find_reused_runs("full")
    assert read_plan(PLAN).run_names == read_plan(FIXTURES / PLAN).run_names


def test_variants_with_other_base_settings_leave_the_plan():
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("3.0e-3", "1.0e-3"))
    assert find_reused_runs("full") == [] and list(read_plan(PLAN).variants) == ["full"]


def test_a_moved_training_boundary_is_not_reused():
    for path in Path("sweep/runs").glob("*/*.ckpt"):
        contents = torch.load(path, weights_only=True)
        description = json.loads(contents["dci"]["description"])
        description["provenance"]["training_rows"] = compute_hash("other rows")
        contents["dci"]["description"] = json.dumps(description)
        torch.save(contents, path)
    assert find_reused_runs() == []


def test_a_moved_test_boundary_is_not_reused():
    path = get_run("baseline-1") / "metrics.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scored_rows": "other"}))
    assert "phantom baseline seed 1" not in (reused := find_reused_runs()) and len(reused) == 3


def test_without_any_checkpoint_nothing_is_reused():
    for path in Path("sweep/runs").glob("*/*.ckpt"):
        path.unlink()
    assert find_reused_runs() == []


def test_a_later_training_version_reuses_nothing(monkeypatch):
    monkeypatch.setattr(identity, "TRAINING_VERSION", identity.TRAINING_VERSION + 1)
    assert find_reused_runs() == []


def test_images_that_may_decode_differently_are_not_reused(monkeypatch):
    gray = np.asarray(generated.create_image(0))
    unchanged = [
        n for n in generated.SAVED_AS if migrations._is_8_bit_image(generated.save_image_variant(Path(), gray, n))
    ]
    assert unchanged == ["grey.png", "palette.png", "rgba.png", "cmyk.tif", "cmyk.jpg", "rotated.jpg"]
    monkeypatch.setattr(migrations, "_is_8_bit_image", lambda path: False)
    assert find_reused_runs() == []


def test_choices_were_not_read():
    rows = [row | {"A": row["answer"], "B": "other"} for row in create_site_rows()]
    assert "choices" in migrations._find_data_change(Table(write_rows(rows)))


@pytest.mark.parametrize(
    ("trainer", "encoders", "model_config", "reason"),
    [
        ({"max_steps": 5}, {}, None, "max_steps"),
        ({"max_steps": 5, "max_epochs": -1}, {}, None, "max_steps"),
        ({"max_time": "00:01:00:00"}, {}, None, "max_time"),
        ({}, {"text": "data"}, None, "files of encoders.text"),
        ({}, {"vision": "hub/model"}, {"model_type": "beit", "use_mean_pooling": True}, "other features"),
        ({}, {"text": "hub/model"}, {"model_type": "deberta-v2", "conv_kernel_size": 3}, "other features"),
        ({}, {"vision": "hub/model"}, {"model_type": "dinov2"}, None),
    ],
)
def test_training_changes_are_detected(trainer, encoders, model_config, reason, monkeypatch):
    auto_config = transformers.AutoConfig
    monkeypatch.setattr(auto_config, "from_pretrained", lambda *_, **__: auto_config.for_model(**model_config))
    config = yaml.safe_load((get_run("full-0") / "config.yaml").read_text())
    config["trainer"] |= trainer
    config["model"]["encoders"] |= encoders
    change = migrations._find_training_change(config)
    assert reason in change if reason else change is None
