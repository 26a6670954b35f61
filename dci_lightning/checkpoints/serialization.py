"""The checkpoint format: Lightning's, with the model's configuration as JSON under the key `dci`."""

import errno
import json
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dci_lightning.checkpoints import portable
from dci_lightning.checkpoints.frozen import restore_frozen_weights
from dci_lightning.checkpoints.migrations import migrate_checkpoint_from_format_1, migrate_checkpoint_from_format_2
from dci_lightning.checkpoints.patients import read_patient_hashes
from dci_lightning.evaluation.provenance import Provenance
from dci_lightning.models.base import VQAModel, get_model_class
from dci_lightning.settings import Settings
from dci_lightning.utils.errors import UserError, get_first_line, require

FORMAT = 3
METADATA_KEY = "dci"
# The discovered strata by image hash, which a refit keeps.
STRATA_KEY = "discovered_strata"
# In a refitted run, the checkpoint that was selected on validation data.
SELECTED_NAME = "selected.ckpt"
# The settings that determine the shapes and the meaning of the transferred weights.
ARCHITECTURE_SETTINGS = (
    *("class_path", "init_args"),
    *(f"encoders.{name}" for name in ("vision", "text", "image_size", "grid", "second_vision", "second_image_size")),
    *(f"network.{name}" for name in ("width", "depth", "heads", "decoder", "lexical")),
    *(f"generative.{name}" for name in ("model", "image_size", "rank", "alpha", "layers", "zero_shot")),
)


def add_metadata(contents: dict[str, Any], model: VQAModel, provenance: Provenance) -> None:
    config = {**model.get_config(), "provenance": provenance.to_dict()}
    contents[METADATA_KEY] = {"format": FORMAT, "config": json.dumps(config)}


def get_run_directory(checkpoint_path: Path) -> Path:
    """Lightning's `ModelCheckpoint` writes to the subdirectory `checkpoints`."""
    directory = checkpoint_path.parent
    is_nested = directory.name == "checkpoints" and (directory.parent / "config.yaml").is_file()
    return directory.parent if is_nested else directory


def _describe_load_error(error: Exception) -> str:
    """PyTorch's own text advises loading the file without `weights_only`, which would execute it."""
    if isinstance(error, OSError) and error.errno != errno.EINVAL:
        return get_first_line(error)
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it is not a checkpoint of tensors and plain values: it holds a Python object, {match[1]}."
    cause = get_first_line(error.__context__ or error).partition(". ")[0]
    return f"it is truncated, damaged or not a checkpoint ({cause}). Copy it again."


@dataclass
class Checkpoint:
    """A checkpoint in the current format.

    Attributes:
        contents: Lightning's dictionary.
        config: `VQAModel.get_config`, and `provenance`.
    """

    path: Path
    contents: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def open(cls, path: str | PathLike[str], map_location: Any = "cpu") -> Self:
        """Read a checkpoint file, an exported directory or a Hub model, without executing any code that it names.

        `map_location` is `torch.load`'s. An exported model is read onto the CPU.
        """
        if isinstance(path, str) and portable.is_hub_name(path):
            # Results about a Hub model go to the working directory.
            return cls.from_contents(
                Path(path.replace("/", "--")), portable.read_export(portable.download_export(path))
            )
        path = Path(path).expanduser()
        if (path / portable.CONFIG_NAME).is_file():
            return cls.from_contents(path, portable.read_export(path))
        require(path.is_file(), f"{path} is not a file. A run directory holds best.ckpt and last.ckpt.")
        try:
            with warnings.catch_warnings(action="ignore"):
                contents = torch.load(path, map_location=map_location, weights_only=True, mmap=True)
        except Exception as error:
            raise UserError(f"Cannot load {path}: {_describe_load_error(error)}") from error
        return cls.from_contents(path, contents)

    @classmethod
    def from_contents(cls, path: Path, contents: dict[str, Any]) -> Self:
        """Migrate and complete `contents` in place."""
        try:
            version = int(contents[METADATA_KEY]["format"])
            require(version <= FORMAT, f"{path} has format {version}, from a newer dci-lightning. Upgrade to open it.")
            if version == 1:
                migrate_checkpoint_from_format_1(contents)
            if version <= 2:
                migrate_checkpoint_from_format_2(contents)
            restore_frozen_weights(path, contents)
            return cls(path, contents, json.loads(contents[METADATA_KEY]["config"]))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"{path} was not written by dci-lightning. Give a run's best.ckpt.") from error

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_dict(self.config["settings"])

    @property
    def weights(self) -> dict[str, Tensor]:
        """The `DCIModule`'s state_dict."""
        return self.contents["state_dict"]

    def require_same_architecture(self, settings: Settings) -> None:
        saved, given = self.settings.to_flat_dict(), settings.to_flat_dict()
        changes = [f"{k} ({saved[k]}, not {given[k]})" for k in ARCHITECTURE_SETTINGS if saved[k] != given[k]]
        require(not changes, f"Fine-tuning must keep these settings of {self.path}: {', '.join(changes)}.")

    def load_provenance(self) -> Provenance:
        """Include the patient hashes, if the checkpoint is in its run directory."""
        provenance = Provenance.from_dict(self.config["provenance"])
        provenance.patients = read_patient_hashes(get_run_directory(self.path))
        return provenance

    def load_model(self, vision_encoder: nn.Module | None = None, text_encoder: nn.Module | None = None) -> VQAModel:
        """The encoder arguments are instances of the user-defined classes that the model was trained with, if any."""
        try:
            model = get_model_class(self.settings).from_config(self.config, vision_encoder, text_encoder)
            model.load_state_dict(
                {k.removeprefix("model."): v for k, v in self.weights.items() if k.startswith("model.")}
            )
        except UserError:
            raise
        except Exception as error:
            has_instance = vision_encoder is not None or text_encoder is not None
            cause = "does not fit the given encoder" if has_instance else "is damaged"
            raise UserError(f"{self.path} {cause}: its weights do not match the model's architecture.") from error
        return model
