"""What determines a run's result. A sweep reuses a stored run exactly when its identity is equal."""

import inspect
import json
import sys
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from dci_lightning.data.records import Record, Splits
from dci_lightning.datamodules import VQADataModule
from dci_lightning.models.base import get_model_class
from dci_lightning.models.base.schedule import get_schedule_limits
from dci_lightning.settings import Settings
from dci_lightning.training.experiment import CHECKPOINT_SETTINGS, REPORTING_DATA_SETTINGS, TRAINER_DEFAULTS
from dci_lightning.utils.files import compute_file_hash, compute_hash, list_files
from dci_lightning.utils.plugins import import_classes
from dci_lightning.utils.signatures import get_constructor_parameters

# Increment it when the same settings, data and seed train to other weights or give other predictions.
TRAINING_VERSION = 1

# These affect where a run executes or what it logs, or a worker overrides them.
IGNORED_TRAINER_SETTINGS = (
    *("accelerator", "devices", "num_nodes", "default_root_dir", "use_distributed_sampler", "enable_checkpointing"),
    *("logger", "log_every_n_steps", "enable_autolog_hparams", "enable_progress_bar", "enable_model_summary"),
    "profiler",
)
# The hash of the splits covers the effect of `columns`, `sources` and `slice_count` on training.
IGNORED_DATA_SETTINGS = (*REPORTING_DATA_SETTINGS, "columns", "sources", "slice_count")
# `patient` and `wording_group` affect training only through the splits.
IGNORED_RECORD_FIELDS = (
    *("id", "image", "origin", "patient", "wording_group"),
    *("answer_type", "question_type", "subset", "metadata"),
    # `image_hash` covers every image.
    *("further_images", "references", "cluster"),
)


@dataclass(frozen=True)
class RunInputs:
    """The part of an identity that the settings do not show.

    Attributes:
        splits: The hash of every split's records.
        files: The content hash of each local file or directory of weights, by the setting that names it, and of
            each user-defined class's source.
        training_version: `TRAINING_VERSION` when the run was planned.
    """

    splits: str
    files: dict[str, str]
    training_version: int


def compute_inputs(settings: dict[str, Any], splits_hash: str) -> RunInputs:
    files = find_weight_files(settings)
    class_names = Settings.from_dict(settings["model"]).class_names
    files |= {name: _find_source_files(cls) for name, cls in zip(class_names, import_classes(class_names), strict=True)}
    hashes = {name: compute_hash([_hash_file(path) for path in paths]) for name, paths in files.items()}
    return RunInputs(splits_hash, hashes, TRAINING_VERSION)


def hash_splits(splits: Splits) -> str:
    """Empty fields are omitted, so that a field that `Record` gains later changes no hash until it is used."""
    names = [field.name for field in fields(Record) if field.name not in IGNORED_RECORD_FIELDS]
    return compute_hash(
        {
            split: [{name: value for name in names if (value := getattr(record, name))} for record in records]
            for split, records in splits.items()
        }
    )


def select_training_settings(
    settings: dict[str, Any], data_class: type[VQADataModule], inputs: RunInputs
) -> dict[str, Any]:
    """Return the settings that can change a result. Those added since `settings` was stored get their defaults."""
    trainer = _fill_defaults(TRAINER_DEFAULTS | settings["trainer"], Trainer, IGNORED_TRAINER_SETTINGS)
    if has_length_limit(trainer):
        # It then only interrupts the run, which resumes exactly.
        del trainer["max_time"]
    data_settings = settings["data"].get("init_args", {})
    data = _fill_defaults(data_settings, data_class, (*IGNORED_DATA_SETTINGS, *data_class.path_settings))
    model = Settings.from_dict(settings["model"]).get_effective_settings()
    if "encoders.pmc_clip_weights" in inputs.files:
        del model["encoders.pmc_clip_weights"]
    model.pop("generative.checkpoint_activations", None)
    if "init_from" in inputs.files:
        # `fit` replaces it with the checkpoint's value.
        model.pop("encoders.pretrained", None)
    selected = {"model": model, "data": [settings["data"]["class_path"], data], "trainer": trainer}
    selected["refit"] = settings.get("refit", False)
    # Their defaults are omitted, as in the identities of the runs that predate them.
    names = ("selection_tolerance", "continue_refit") if selected["refit"] else ("selection_tolerance",)
    selected |= {name: settings[name] for name in names if settings.get(name)}
    # A tuple default must equal the list that YAML stores for it.
    return json.loads(json.dumps(selected | {"seed": settings["seed_everything"]}, default=str))


def has_length_limit(trainer_settings: dict[str, Any]) -> bool:
    return get_schedule_limits(trainer_settings["max_epochs"], trainer_settings["max_steps"]) != (-1, -1)


def find_weight_files(settings: dict[str, Any]) -> dict[str, list[Path]]:
    """By setting, the local weights, tokenizers and checkpoints that a run reads."""
    paths = {name: Path(settings[name]).expanduser() for name in CHECKPOINT_SETTINGS if settings.get(name)}
    model_settings = Settings.from_dict(settings["model"])
    files = {name: list_files(path) for name, path in paths.items() if path.exists()}
    return files | get_model_class(model_settings).find_weight_files(model_settings)


def _find_source_files(cls: type) -> list[Path]:
    """The files of a user's class and its bases, and the modules beside or below it that its module refers to."""
    path = Path(inspect.getfile(cls))
    modules = map(inspect.getmodule, [*cls.__mro__, *vars(sys.modules[cls.__module__]).values()])
    names = {getattr(m, "__file__", None) for m in modules if m and not m.__name__.startswith("dci_lightning")}
    paths = (Path(name) for name in names if name)
    return sorted({path, *(p for p in paths if p.is_relative_to(path.parent) and "site-packages" not in p.parts)})


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_file_version(path.absolute(), status.st_size, status.st_ctime_ns)


@cache
def _hash_file_version(path: Path, size: int, change_time: int) -> str:
    """`size` and `change_time` are only cache keys: every variant and seed names the same large files."""
    return compute_file_hash(path)


def _fill_defaults(values: dict[str, Any], cls: type, ignored: tuple[str, ...]) -> dict[str, Any]:
    """Return a value for each constructor parameter of `cls` and its bases, except those in `ignored`."""
    return {
        name: values.get(name, parameter.default)
        for name, parameter in get_constructor_parameters(cls).items()
        if name not in ignored
    }
