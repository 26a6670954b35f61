"""The exported form of a model: safetensors weights and a JSON configuration, in a directory or on the Hub."""

import json
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from dci_lightning.utils.errors import require
from dci_lightning.utils.files import write_json, write_text
from dci_lightning.utils.hub import HUB_NAME
from dci_lightning.utils.library_errors import convert_errors

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
CARD_NAME = "README.md"
# Marks a directory whose export has not finished. The files are written in it, and then moved up.
STAGING_NAME = ".export.partial"


def is_hub_name(name: str) -> bool:
    """Whether `name` has the form OWNER/NAME and cannot be a local path, even a mistyped one."""
    path = Path(name)
    return bool(HUB_NAME.fullmatch(name)) and path.suffix != ".ckpt" and not path.parent.exists()


def download_export(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    with convert_errors(f"{repository} is neither a local path nor a model on the Hub", "Check the name."):
        directory = Path(hf_hub_download(repository, CONFIG_NAME)).parent
        # The snapshot directory is named after its commit, so both files come from the same one.
        hf_hub_download(repository, WEIGHTS_NAME, revision=directory.name)
    return directory


def require_export_directory(directory: Path) -> None:
    """It must be new, empty, or hold only what an interrupted export left."""
    require(directory.is_dir() or not directory.exists(), f"--output ({directory}) must be a new or empty directory.")
    names = {path.name for path in directory.glob("*")}
    leftovers = {STAGING_NAME, WEIGHTS_NAME, CARD_NAME} if STAGING_NAME in names else set()
    require(names <= leftovers, f"--output ({directory}) must be a new or empty directory.")


def write_export(directory: Path, config: dict[str, Any], weights: dict[str, Tensor], card: str) -> None:
    from safetensors.torch import save_file

    staging = directory / STAGING_NAME
    with convert_errors(f"Cannot write the export to {directory}", "Fix that, and run the command again."):
        staging.mkdir(parents=True, exist_ok=True)
        try:
            write_json(staging / CONFIG_NAME, {"library_name": "dci-lightning", **config})
            write_text(staging / CARD_NAME, card)
            save_file(weights, staging / WEIGHTS_NAME)
            # safetensors ignores the umask.
            shutil.copymode(staging / CONFIG_NAME, staging / WEIGHTS_NAME)
            # The configuration is last, so that an interrupted export does not open.
            for name in (WEIGHTS_NAME, CARD_NAME, CONFIG_NAME):
                (staging / name).replace(directory / name)
        except BaseException:
            for name in (WEIGHTS_NAME, CARD_NAME):
                (directory / name).unlink(missing_ok=True)
            raise
        finally:
            shutil.rmtree(staging)


def read_export(directory: Path) -> dict[str, Any]:
    """Return the equivalent of a checkpoint's contents."""
    from safetensors.torch import load_file

    with convert_errors(f"{directory} is not an exported dci-lightning model", "Export or copy it again."):
        config = json.loads((directory / CONFIG_NAME).read_text(encoding="utf-8"))
        require(config.get("library_name") == "dci-lightning", f"{directory} was not exported by dci-lightning.")
        metadata = {"format": config["format"], "config": json.dumps(config["model"])}
        return {"dci": metadata, "epoch": config["epoch"], "state_dict": load_file(directory / WEIGHTS_NAME)}
