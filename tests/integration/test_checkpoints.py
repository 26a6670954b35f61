"""Checkpoint durability, and safety against untrusted files."""

import json
import resource
import shutil
from pathlib import Path

import generated
import pytest
import torch
import yaml
from filelock import FileLock
from helpers import SMALL, get_only_run, load_weights, read_json, run_cli, run_cli_expecting_error

import dci_lightning
from dci_lightning.module import DCIModule

DICTIONARY = "model.network.{}_dictionary.entries"


def test_the_same_seed_gives_the_same_run_in_a_new_directory():
    for seed in (1, 1, 2):
        run_cli("fit", *SMALL, f"--seed_everything={seed}")
    first, again, other = (load_weights(f"runs/phantom-{number}/last.ckpt") for number in range(3))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not all(torch.equal(first[name], other[name]) for name in first)


def test_resuming_keeps_d_t_and_goes_on_moving_d_v(trained, monkeypatch):
    directory = Path(shutil.copytree(trained, "copy"))
    monkeypatch.setattr("dci_lightning.models.fusion.dictionaries.cluster_features", None)
    run_cli("fit", "--ckpt_path", directory / "last.ckpt", "--trainer.max_epochs=5")
    before, after = load_weights(trained / "last.ckpt"), load_weights(directory / "last.ckpt")
    assert torch.equal(before[DICTIONARY.format("textual")], after[DICTIONARY.format("textual")])
    assert not torch.equal(before[DICTIONARY.format("visual")], after[DICTIONARY.format("visual")])


def test_resume_errors_name_their_cause(trained):
    assert "Resume from last.ckpt" in run_cli_expecting_error("fit", "--ckpt_path", trained / "best.ckpt")
    assert "network.depth" in run_cli_expecting_error(
        "fit", "--ckpt_path", trained / "last.ckpt", "--model.network.depth=3"
    )
    assert "already trained for 4 epochs" in run_cli_expecting_error(
        "fit", "--ckpt_path", trained / "last.ckpt", "--trainer.max_epochs=2"
    )
    assert "other training rows" in run_cli_expecting_error(
        "fit", "--ckpt_path", trained / "last.ckpt", "--data.images=9"
    )
    with FileLock(trained / ".lock"):
        assert "another process" in run_cli_expecting_error("fit", "--ckpt_path", trained / "last.ckpt")


def test_a_non_finite_loss_is_named_and_the_last_checkpoint_stays():
    error = run_cli_expecting_error(
        "fit", *SMALL, "--trainer.max_epochs=3", "--trainer.callbacks+=fault_injection.InjectNanLoss"
    )
    assert "epoch 2: loss/relevance became nan" in error
    assert all(tensor.isfinite().all() for tensor in load_weights(get_only_run() / "last.ckpt").values())


def test_a_full_disk_leaves_the_last_checkpoint(trained):
    directory = Path(shutil.copytree(trained, "copy"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((directory / "best.ckpt").stat().st_size // 2, limits[1]))
    try:
        error = run_cli_expecting_error("fit", "--ckpt_path", directory / "last.ckpt", "--trainer.max_epochs=5")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk may be full" in error and not list(directory.glob(".*partial"))
    assert all((directory / name).read_bytes() == (trained / name).read_bytes() for name in ("best.ckpt", "last.ckpt"))


class PicklePayload:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("command", ["test", "ask"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("truncated", "truncated"), ("foreign", "not written by"), ("pickle", "not a checkpoint"), ("newer", "Upgrade")],
)
def test_a_bad_checkpoint_gets_one_error(trained, tmp_path, command, fault, message):
    contents = {
        "foreign": {"state_dict": {}},
        "pickle": {"dci": PicklePayload()},
        "newer": {"dci": {"format": 99, "config": ""}},
    }
    if fault == "truncated":
        Path("bad.ckpt").write_bytes((trained / "best.ckpt").read_bytes()[:-1000])
    else:
        torch.save(contents[fault], "bad.ckpt")
    image = generated.write_file(tmp_path / "scan.jpg", generated.encode_image(0))
    args = SMALL if command == "test" else ["--image", image, "--question", "Why?"]
    assert message in run_cli_expecting_error(command, "--ckpt_path=bad.ckpt", *args)
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: d["vision"].update(kind="untrusted.Encoder"),
        lambda d: d["vision"].update(kind="timm", name="local-dir:."),
        lambda d: d["text"]["config"].update(model_type="untrusted", auto_map={"AutoModel": "untrusted.Model"}),
    ],
)
def test_no_name_in_a_checkpoint_is_imported(trained, tmp_path, monkeypatch, edit):
    Path("untrusted.py").write_text("open('touched', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    contents = torch.load(trained / "best.ckpt", weights_only=True)
    contents["hyper_parameters"] = {"_instantiator": "untrusted.run", "_class_path": "untrusted.Module"}
    torch.save(contents, "named.ckpt")
    assert DCIModule.load_from_checkpoint("named.ckpt").provenance.data == "phantom"
    edit(config := json.loads(contents["dci"]["config"]))
    contents["dci"]["config"] = json.dumps(config)
    torch.save(contents, "edited.ckpt")
    with pytest.raises(dci_lightning.UserError):
        dci_lightning.load("edited.ckpt")
    assert not Path("touched").exists()


def test_other_results_are_moved_aside_not_overwritten(trained, tmp_path):
    directory = Path(shutil.copytree(trained, "copy"))
    table = generated.write_table(tmp_path, [row | {"split": "test"} for row in generated.create_table_rows(tmp_path)])
    run_cli("test", "--ckpt_path", directory / "best.ckpt", "--data.table", table)
    assert read_json(directory / "metrics.json")["questions"]["overall"] == 48
    assert read_json(directory / "earlier-0" / "metrics.json") == read_json(trained / "metrics.json")


def test_testing_takes_only_the_data_from_a_runs_config(trained):
    config = Path(shutil.copytree(trained, "copy"), "config.yaml")
    settings = yaml.safe_load(config.read_text())
    settings["trainer"] |= {"num_nodes": 2, "callbacks": [{"class_path": "untrusted.Callback"}]}
    config.write_text(yaml.safe_dump(settings))
    assert "phantom: test" in run_cli("test", "--ckpt_path=copy/best.ckpt")
    config.write_text(yaml.safe_dump({"data": {"class_path": "untrusted.Data"}}))
    assert "pass it with --config" in run_cli_expecting_error("test", "--ckpt_path=copy/best.ckpt")


def test_two_runs_tested_into_one_output_keep_both_results():
    for seed in (0, 1):
        run_cli("fit", *SMALL, f"--seed_everything={seed}")
        for command in ("test", "test", "audit"):
            run_cli(command, f"--ckpt_path=runs/phantom-{seed}/best.ckpt", "--output=results")
    assert [read_json(path)["run"] for path in sorted(Path("results").rglob("metrics.json"))] == [
        "phantom-0",
        "phantom-1",
    ]
    assert len(list(Path("results").rglob("predictions.jsonl"))) == len(list(Path("results").rglob("audit.json"))) == 2
