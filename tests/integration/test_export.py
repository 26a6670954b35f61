import json
import shutil
from pathlib import Path

import generated
import pytest
import torch
import transformers
from helpers import (
    SMALL,
    TINY,
    get_only_run,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from mirror_server import MirrorServer
from safetensors import SafetensorError

import dci_lightning
from dci_lightning.cli.data_options import load_data

FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures" / "format_1" / "run"


def test_export_has_no_local_path_or_patient_hash(tmp_path):
    encoder = tmp_path / "private-project" / "small-vit"
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**shape)).save_pretrained(encoder)
    transformers.ViTImageProcessor().save_pretrained(encoder)
    table = generated.write_table(tmp_path / "private-project", name="<b>study|1.json")
    options = [f"--model.encoders.{name}={encoder}" for name in ("vision", "pmc_clip_weights", "pmc_clip_tokenizer")]
    run_cli("fit", "--data.table", table, *TINY, *options, "--model.encoders.image_size=32")
    run = get_only_run()
    run_cli("test", "--ckpt_path", run / "best.ckpt")
    run_cli("export", "--ckpt_path", run / "best.ckpt", "--output=exported")

    files = {path.name: path.read_bytes() for path in Path("exported").iterdir()}
    assert files.keys() == {"model.safetensors", "config.json", "README.md"}
    (patients,) = read_json(run / "patients.json").values()
    for secret in ("private-project", str(tmp_path), "scan 0", *patients["train"], *patients["val"]):
        assert not any(secret.encode() in contents for contents in files.values())
    card = files["README.md"].decode()
    assert "small-vit" in card and "study" not in card

    output = run_cli("test", "--ckpt_path=exported", "--data.table", table, "--output=results")
    assert "cannot be checked" in output and read_json("results/metrics.json")["overlap"]["images"] is None
    run_cli("fit", "--init_from=exported", "--data.table", table, "--trainer.max_epochs=1", "--trainer.accelerator=cpu")
    assert "new or empty directory" in run_cli_expecting_error("export", "--ckpt_path=exported", "--output", run)


def test_export_answers_like_its_checkpoint_if_no_entry_is_rare():
    settings = ["--model.encoders.freeze_vision=true", "--model.network.prototypes=2", "--model.network.contexts=2"]
    run_cli("fit", *SMALL, "--data.images=40", *settings)
    run_cli("test", "--ckpt_path", (run := get_only_run()) / "best.ckpt")
    output = run_cli("export", "--ckpt_path", run / "best.ckpt", "--output=exported")
    assert "240 of 240" in output and "no test figures" not in output
    assert f"| {read_json(run / 'metrics.json')['accuracy']['overall']:.1f} " in Path("exported/README.md").read_text()
    run_cli("test", "--ckpt_path=exported", "--config", run / "config.yaml", "--output=results")
    assert read_jsonl("results/predictions.jsonl") == read_jsonl(run / "predictions.jsonl")


def test_export_reports_changed_answers(trained):
    """A fine-tuned encoder leaves prototypes that are nearest to no patient."""
    output = run_cli("export", "--ckpt_path", trained / "best.ckpt", "--output=exported")
    predictors = [dci_lightning.load(path, abstain=False) for path in (trained / "best.ckpt", "exported")]
    records = load_data("test", [f"--ckpt_path={trained / 'best.ckpt'}"]).get_records("train")[::3]
    same_count = sum(len({p.ask(r.image, r.question).answer for p in predictors}) == 1 for r in records)
    assert f"to {same_count} of 256" in output


def test_card_has_only_this_checkpoints_figures(monkeypatch, tmp_path):
    monkeypatch.chdir(FORMAT_1_RUN.parent)
    assert "no test figures" in run_cli("export", "--ckpt_path=run/last.ckpt", "--output", tmp_path / "last")
    assert "has no results" in (tmp_path / "last/README.md").read_text()


def test_weights_have_the_umask_permissions(trained):
    run_cli("export", "--ckpt_path", trained / "best.ckpt", "--output=exported")
    Path("reference").touch()
    assert {path.stat().st_mode for path in Path("exported").iterdir()} == {Path("reference").stat().st_mode}


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_interrupted_export_can_be_repeated(trained, monkeypatch, name, is_killed):
    args, replace = ["export", "--ckpt_path", trained / "best.ckpt", "--output=exported"], Path.replace

    def fail_to_replace(source, target):
        if target == Path("exported", name):
            shutil.copytree("exported", "killed")
            raise SafetensorError("No space left on device")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_to_replace)
        assert "No space left" in run_cli_expecting_error(*args)
    if is_killed:
        Path("killed").replace("exported")
    run_cli(*args)
    assert {path.name for path in Path("exported").iterdir()} == {"model.safetensors", "config.json", "README.md"}
    assert "new or empty directory" in run_cli_expecting_error(*args)


def test_a_hub_name_is_downloaded(trained, tmp_path, monkeypatch):
    run_cli("export", "--ckpt_path", trained / "best.ckpt", "--output=exported")
    line = read_jsonl(trained / "predictions.jsonl")[0]
    with MirrorServer(
        {f"/lab/model/resolve/main/{p.name}": p.read_bytes() for p in Path("exported").iterdir()}
    ) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        args = ["--ckpt_path=lab/model", "--image", line["image"], "--question", line["question"], "--json"]
        output = wait_for_process(start_process("ask", *args))
    expected = dci_lightning.load("exported").ask(line["image"], line["question"])
    assert json.loads(output.splitlines()[-1])["confidence"] == pytest.approx(expected.confidence, abs=1e-4)


def test_a_mistyped_local_path_is_not_taken_for_a_hub_name():
    Path("runs").mkdir()
    with pytest.raises(dci_lightning.UserError, match="is not a file"):
        dci_lightning.load("runs/absent")


@pytest.mark.parametrize("fault", ["truncated", "foreign", "pickle"])
def test_a_damaged_export_gets_one_error(trained, fault):
    run_cli("export", "--ckpt_path", trained / "best.ckpt", "--output=exported")
    weights = Path("exported/model.safetensors")
    if fault == "truncated":
        weights.write_bytes(weights.read_bytes()[:-100])
    elif fault == "foreign":
        Path("exported/config.json").write_text('{"model_type": "bert"}')
    else:
        torch.save({}, "weights.pt")
        shutil.copy("weights.pt", weights)
    with pytest.raises(dci_lightning.UserError, match="exported"):
        dci_lightning.load("exported")
