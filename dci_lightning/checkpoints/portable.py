"""The exported form of a model: safetensors weights and a JSON configuration, in a directory or on the Hub."""

import json
from pathlib import Path
from typing import Any

from dci_lightning.utils.errors import require
from dci_lightning.utils.hub import HUB_NAME
from dci_lightning.utils.library_errors import convert_errors

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"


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


def read_export(directory: Path) -> dict[str, Any]:
    """Return the equivalent of a checkpoint's contents."""
    from safetensors.torch import load_file

    with convert_errors(f"{directory} is not an exported dci-lightning model", "Export or copy it again."):
        config = json.loads((directory / CONFIG_NAME).read_text(encoding="utf-8"))
        require(config.get("library_name") == "dci-lightning", f"{directory} was not exported by dci-lightning.")
        metadata = {"format": config["format"], "config": json.dumps(config["model"])}
        return {"dci": metadata, "epoch": config["epoch"], "state_dict": load_file(directory / WEIGHTS_NAME)}
