"""Apart from its trained weights and answers, an export holds nothing from fewer than five patients."""

import json
import re
import shutil
from pathlib import Path

import generated
import pytest
import torch
from helpers import TINY, get_only_run, read_json, run_cli
from torch.nn import functional as F

import dci_lightning
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.datamodules import Table
from dci_lightning.models.fusion.collator import BatchCollator

PRIVATE_QUESTION = "Is Quuxley not solid or zorbic?"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The first patient has six images, each with the private question. The test split's open group is one patient."""
    root, rows = tmp_path_factory.mktemp("private"), []
    for index in range(40):
        generated.write_file(root / f"{index}.png", generated.encode_image(index, "PNG"))
        split = "train" if index < 28 else "val" if index < 33 else "test"
        common = {"image": f"{index}.png", "patient": f"p{max(index, 5)}", "split": split}
        rows += [
            common | {"question": f"Is the {organ} solid?", "answer": ("yes", "no")[index % 2]}
            for organ in ("liver", "lung")
        ]
        if index < 6:
            rows.append(common | {"question": PRIVATE_QUESTION, "answer": "rare sarcoma"})
    rows.append(common | {"question": "Which organ is solid?", "answer": "liver"})
    table = generated.write_table(root, rows, name="saint-marys.json")
    network = [
        f"--model.network.{setting}"
        for setting in ("decoder=text", "lexical=true", "intervention=true", "prototypes=64")
    ]
    frozen = ["--model.encoders.freeze_vision=true", "--model.encoders.freeze_text=true"]
    run_cli("fit", "--data.table", table, *TINY, *network, *frozen, f"--trainer.default_root_dir={root / 'runs'}")
    run_cli("test", "--ckpt_path", get_only_run(root / "runs") / "best.ckpt")
    return get_only_run(root / "runs")


def convert_to_format_2(path):
    contents = torch.load(path, weights_only=True)
    config = json.loads(contents["dci"]["config"])
    del config["summary"]["vocabulary"]
    config["summary"]["example_questions"].append(PRIVATE_QUESTION)
    torch.save(contents | {"dci": {"format": 2, "config": json.dumps(config)}}, path)


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize("version", [2, 3])
def test_export_has_no_private_text_hash_or_feature(run, version, has_data):
    path = Path(shutil.copytree(run, "run")) / "best.ckpt"
    if version == 2:
        convert_to_format_2(path)
    if not has_data:
        Path("run/config.yaml").unlink()
    output = run_cli("export", "--ckpt_path", path, "--output=exported")
    assert "\n  rare sarcoma" in output
    assert ("\n  yes" in output) == ("may differ" in output) == (not has_data)

    original, exported = Checkpoint.open(path), Checkpoint.open("exported")
    secrets = re.compile(r"quuxley|zorbic|saint-marys|[0-9a-f]{32}", re.IGNORECASE)
    assert "quuxley" in original.config["concepts"]
    assert not secrets.findall(Path("exported/config.json").read_text() + Path("exported/README.md").read_text())

    model, records = original.load_model().eval(), Table(run.parents[1] / "saint-marys.json").get_records("train")
    ((_, (pooled_output, patches), _),) = BatchCollator(model, records).iterate_image_features(model, 64)
    network = "model.network"
    private_features = {
        f"{network}.textual_dictionary.entries": model.text.encode_concepts(["quuxley", "zorbic"]),
        f"{network}.visual_dictionary.entries": patches.flatten(0, 1),
        f"{network}.intervention.contexts.entries": model.network.compute_backgrounds(patches),
        "model.image_novelty.centroids": F.normalize(pooled_output),
    }
    leaks = [
        {
            key
            for key, features in private_features.items()
            if torch.cdist(features.double(), checkpoint.weights[key].double()).min() < 1e-4
        }
        for checkpoint in (original, exported)
    ]
    assert len(leaks[0]) >= 2 and not leaks[1]
    assert dci_lightning.load("exported").ask(records[0].image, PRIVATE_QUESTION).abstained


def test_card_omits_small_groups_and_their_complements(run):
    run_cli("export", "--ckpt_path", run / "best.ckpt", "--output=exported")
    assert {"open", "closed"} <= read_json(run / "metrics.json")["accuracy"].keys()
    assert re.findall(r"\| (overall|open|closed) ", Path("exported/README.md").read_text()) == ["overall"]


def test_exporting_an_export_changes_nothing(run):
    run_cli("export", "--ckpt_path", run / "best.ckpt", "--output=first")
    run_cli("export", "--ckpt_path=first", "--output=second")
    for name in ("config.json", "model.safetensors"):
        assert Path("first", name).read_bytes() == Path("second", name).read_bytes()
