"""Frozen weights, which a run in progress stores once, beside the checkpoints that it rewrites in each epoch."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import write_atomically

# In a checkpoint that omits its frozen weights, the name of their file.
REFERENCE_KEY = "frozen_weights"
FILE_PATTERN = "frozen-*.safetensors"


def write_frozen_weights(directory: Path, weights: Mapping[str, Tensor]) -> str:
    """Return the file's name. It is unique, so a checkpoint in another run's directory never finds it."""
    name = FILE_PATTERN.replace("*", uuid.uuid4().hex)
    with write_atomically(directory / name, durable=True) as temporary_path:
        save_file({key: value.cpu().contiguous() for key, value in weights.items()}, temporary_path)
    return name


def restore_frozen_weights(path: Path, contents: dict[str, Any]) -> bool:
    """Complete the `contents` of the checkpoint at `path` in place. Return whether it omitted any weights."""
    if REFERENCE_KEY not in contents:
        return False
    frozen_path = path.resolve().with_name(Path(contents.pop(REFERENCE_KEY)).name)
    try:
        contents["state_dict"] = load_file(frozen_path) | contents["state_dict"]
    except (OSError, SafetensorError):
        raise UserError(
            f"{path} is from a run that had not ended, and requires {frozen_path.name} beside it. "
            "Copy that file too, or copy the checkpoint after the run ends."
        ) from None
    return True
