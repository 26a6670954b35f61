"""`lightning export`: a model for publication, with no patient hash, local path or training image."""

import copy
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dci_lightning.checkpoints.model_card import create_model_card
from dci_lightning.checkpoints.portable import CONFIG_NAME, WEIGHTS_NAME
from dci_lightning.checkpoints.serialization import FORMAT, Checkpoint, get_run_directory
from dci_lightning.utils.errors import require
from dci_lightning.utils.files import write_atomically, write_json, write_text
from dci_lightning.utils.hub import HUB_NAME


def export(ckpt_path: str, output: str) -> None:
    checkpoint, directory = Checkpoint.open(ckpt_path), Path(output).expanduser()
    require(
        not directory.exists() or (directory.is_dir() and not any(directory.iterdir())),
        f"--output ({directory}) must be a new or empty directory.",
    )
    config, epoch = _remove_local_paths(checkpoint.config), checkpoint.contents["epoch"]
    results = _read_results(checkpoint)
    weights = {name: tensor.contiguous().clone() for name, tensor in checkpoint.weights.items()}
    with write_atomically(directory / WEIGHTS_NAME) as temporary_path:
        save_file(weights, temporary_path)
    write_text(directory / "README.md", create_model_card(config, epoch, results))
    # Written last, so that an interrupted export does not open.
    write_json(
        directory / CONFIG_NAME, {"library_name": "dci-lightning", "format": FORMAT, "epoch": epoch, "model": config}
    )
    print(f"Exported to {directory}")
    if not any(metrics["split"] == "test" for metrics in results):
        print(
            "The model card has no test figures. Run `lightning test` on the checkpoint before exporting to add them."
        )


def _remove_local_paths(config: dict[str, Any]) -> dict[str, Any]:
    """The weights and tokenizer are in the export, so the names of their sources are only labels."""

    def remove_directories(name: str) -> str:
        prefix, source = re.fullmatch(r"(open_clip:local-dir:|)(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
        is_public = source.startswith(("open_clip:", "timm:")) or (HUB_NAME.fullmatch(source) and not prefix)
        is_local = "/" in source and (not is_public or Path(source).parent.is_dir())
        return prefix + Path(source).name if is_local else name

    config = copy.deepcopy(config)
    encoders, open_clip_text = config["settings"]["encoders"], config["text"].get("config", {})
    encoders["pmc_clip_weights"] = None
    for values, keys in (
        (encoders, ("vision", "second_vision", "text", "pmc_clip_tokenizer")),
        (open_clip_text, ("hf_model_name", "hf_tokenizer_name")),
    ):
        values |= {key: remove_directories(values[key]) for key in keys if values.get(key)}
    return config


def _read_results(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The run directory's results for this checkpoint, latest first, one for each data set and split."""
    directory = get_run_directory(checkpoint.path)
    expected = [checkpoint.path.name, checkpoint.contents["epoch"] + 1, checkpoint.config["provenance"]["seed"]]
    paths = [*directory.glob("*metrics.json"), *directory.glob("earlier-*/*metrics.json")]
    results: dict[tuple[str, str], dict[str, Any]] = {}
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        with suppress(KeyError, TypeError, ValueError):
            metrics = json.loads(path.read_text(encoding="utf-8"))
            if [metrics[key] for key in ("checkpoint", "epoch", "seed")] == expected:
                results.setdefault((metrics["data"], metrics["split"]), metrics)
    return list(results.values())
