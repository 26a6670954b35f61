import json
import shutil
from pathlib import Path

import generated
import pytest
import torch
import transformers
from helpers import (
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

import dci_lightning

FORMAT_1_RUN = Path(__file__).parents[1] / "fixtures" / "format_1" / "run"


def test_an_export_answers_like_its_checkpoint_and_reveals_no_path_or_patient(tmp_path):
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
    assert f"| {read_json(run / 'metrics.json')['accuracy']['overall']:.1f} " in card
    assert "small-vit" in card and "<b>" not in card

    line = read_jsonl(run / "predictions.jsonl")[0]
    answers = [
        dci_lightning.load(path).ask(line["image"], line["question"]) for path in ("exported", run / "best.ckpt")
    ]
    assert answers[0] == answers[1]
    run_cli("test", "--ckpt_path=exported", "--data.table", table, "--output=results")
    assert read_jsonl("results/predictions.jsonl") == read_jsonl(run / "predictions.jsonl")
    assert "overlap" in run_cli_expecting_error(
        "test", "--ckpt_path=exported", "--data.table", table, "--data.split_seed=3"
    )
    run_cli("fit", "--init_from=exported", "--data.table", table, "--trainer.max_epochs=1", "--trainer.accelerator=cpu")
    assert "new or empty directory" in run_cli_expecting_error("export", "--ckpt_path=exported", "--output", run)


def test_the_card_has_only_this_checkpoints_figures():
    assert "no test figures" not in run_cli("export", "--ckpt_path", FORMAT_1_RUN / "best.ckpt", "--output=best")
    assert "no test figures" in run_cli("export", "--ckpt_path", FORMAT_1_RUN / "last.ckpt", "--output=last")
    assert "questions.csv: test" in Path("best/README.md").read_text()
    assert "has not been evaluated" in Path("last/README.md").read_text()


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
    assert json.loads(output.splitlines()[-1])["confidence"] == pytest.approx(line["confidence"], abs=1e-4)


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
