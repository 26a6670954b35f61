"""Format-1 sweeps: the migration of their plans, and the checks under which their runs are reused.

A format-1 run's name ends in a hash of its settings and of the concatenated splits' images, questions and answers.
That hash covers neither the split boundaries, nor the decoded pixels, nor the version of the training code.
"""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from PIL import Image, TiffImagePlugin

from dci_lightning.checkpoints.encoder_migrations import RENAMED_TOKENIZERS
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.datamodules import VQADataModule
from dci_lightning.evaluation.predictions import hash_scored_rows
from dci_lightning.imaging import loading
from dci_lightning.settings import Settings
from dci_lightning.sweeps.identity import RunInputs, find_weight_files
from dci_lightning.sweeps.runs import INPUTS_NAME, read_json, read_test_output, write_inputs, write_result
from dci_lightning.training.run_directory import CONFIG_NAME
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash

log = logging.getLogger(__name__)

# The versions that compute what format 1 did, except in the cases that this module detects.
EQUIVALENT_TRAINING_VERSION = 1
EQUIVALENT_DECODER_VERSION = 3
UNHASHED_TRAINER_SETTINGS = ("default_root_dir", "devices", "accelerator", "enable_progress_bar", "log_every_n_steps")
TRAINER_DEFAULTS = {"logger": False, "enable_checkpointing": False, "use_distributed_sampler": False}
# By model_type, the config key that format 1 mishandled if it was set.
CHANGED_ENCODERS = {
    "beit": "use_mean_pooling",
    "deberta-v2": "conv_kernel_size",
    "dinov2_with_registers": "num_register_tokens",
}
# What reading a damaged or foreign run directory can raise.
READ_ERRORS = (OSError, UserError, yaml.YAMLError, KeyError, TypeError, ValueError)


def migrate_plan_from_format_1(plan: dict[str, Any]) -> None:
    """In memory. Format 2 has a list of folds for each seed, and replaces `recipe` with `base`."""
    for variant in plan["rows"].values():
        variant |= {"runs": {seed: [name] for seed, name in variant["runs"].items()}, "splits": None}
    plan |= {"base": {"recipe": plan.pop("recipe")}, "folds": [], "references": []}


def find_format_1_output(directory: Path, data_title: str) -> Path | None:
    """Return the directory of the sweep's own test results, which a later `lightning test` moves to earlier-N/."""
    # The worker deleted last.ckpt after its test.
    if (directory / "last.ckpt").exists():
        return None
    archives = sorted(directory.glob("earlier-*"), key=lambda path: (len(path.name), path.name))
    for path in (*archives, directory):
        with suppress(*READ_ERRORS):
            metrics = read_json(path / "metrics.json")
            if (metrics["data"], metrics["checkpoint"]) == (data_title, "best.ckpt"):
                return path
    return None


def migrate_format_1_runs(runs_directory: Path, data: VQADataModule, splits_hash: str) -> None:
    """Add the current format's files to each format-1 run that would give the same result on `data` today."""
    directories = [p.parent for p in runs_directory.glob(f"*/{CONFIG_NAME}") if not p.with_name(INPUTS_NAME).exists()]
    if not directories:
        return
    contents, configs = _hash_contents(data), {}
    for directory in sorted(directories):
        with suppress(*READ_ERRORS):
            config = _read_unmigrated_config(directory)
            key = compute_hash([_get_recipe(config), contents, config["seed_everything"]])[:12]
            if directory.name.endswith(key):
                configs[directory] = config
    if not configs:
        return
    data_change = _find_data_change(data)
    matches = {directory: _matches_training_split(directory, data) for directory in configs}
    # Only seed 0 kept a checkpoint, so the other runs rely on those with the same rows.
    is_boundary_verified = set(matches.values()) - {None} == {True}
    test_hash = hash_scored_rows(data.get_records("test"))
    for directory, config in configs.items():
        output = find_format_1_output(directory, data.title)
        result = read_test_output(output) if output else None
        if not result and not (directory / "last.ckpt").exists():
            continue
        reason = data_change or _find_training_change(config)
        if not (matches[directory] or is_boundary_verified) or (result and result.metrics["scored_rows"] != test_hash):
            reason = "its split boundaries differ, or no checkpoint records them"
        if reason:
            log.info(f"The format-1 run {directory.name} is kept but not reused: {reason}.")
            continue
        if result:
            write_result(directory, result)
        write_inputs(directory, RunInputs(splits_hash, {}, EQUIVALENT_TRAINING_VERSION))


def restore_format_1_base(
    recipe_hash: str, run_directories: list[Path], settings: dict[str, Any], data: VQADataModule
) -> dict[str, Any] | None:
    """Return `settings` without those added since format 1, if a plan with `recipe_hash` was made from them."""
    contents = _hash_contents(data)
    old_tokenizers = {new: old for old, new in RENAMED_TOKENIZERS.items()}
    for directory in run_directories:
        with suppress(*READ_ERRORS):
            # A run's config.yaml lists the settings that format 1 had.
            base = _select_keys(settings, _read_unmigrated_config(directory))
            encoders = base["model"]["encoders"]
            tokenizer = old_tokenizers.get(encoders["pmc_clip_tokenizer"], encoders["pmc_clip_tokenizer"])
            model = base["model"] | {"encoders": encoders | {"pmc_clip_tokenizer": tokenizer}}
            config = base | {"model": model, "trainer": base["trainer"] | TRAINER_DEFAULTS}
            if compute_hash([_get_recipe(config), contents]) == recipe_hash:
                return base
    return None


def _select_keys(values: dict[str, Any], template: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _select_keys(values[key], item) if isinstance(item, dict) else values[key]
        for key, item in template.items()
    }


def _read_unmigrated_config(directory: Path) -> dict[str, Any]:
    return dict(yaml.safe_load((directory / CONFIG_NAME).read_text(encoding="utf-8")))


def _get_recipe(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that format 1 hashed."""
    names = {f"{group}.{name}" for group, values in config["model"].items() for name in values}
    model = Settings.from_dict(config["model"]).get_effective_settings()
    data = {name: value for name, value in config["data"]["init_args"].items() if name not in ("root", "table")}
    return {
        "model": {name: value for name, value in model.items() if name in names},
        "data": [config["data"]["class_path"], data],
        "trainer": {name: value for name, value in config["trainer"].items() if name not in UNHASHED_TRAINER_SETTINGS},
    }


def _hash_contents(data: VQADataModule) -> str:
    return hash_scored_rows([record for records in data.splits.values() for record in records])


def _matches_training_split(directory: Path, data: VQADataModule) -> bool | None:
    """None if the run has no readable checkpoint."""
    for name in ("last.ckpt", "best.ckpt"):
        with suppress(*READ_ERRORS):
            return Checkpoint.open(directory / name).load_provenance().stages[-1].matches(data)
    return None


def _find_data_change(data: VQADataModule) -> str | None:
    records = [record for split in data.splits.values() for record in split]
    if any(record.choices or record.alternative_answers for record in records):
        return "format 1 read neither choices nor alternative answers"
    paths = {record.image for record in records}
    if loading.DECODER_VERSION != EQUIVALENT_DECODER_VERSION or not all(map(_is_8_bit_image, paths)):
        return "some of its images may decode to other pixels now"
    return None


def _is_8_bit_image(path: Path) -> bool:
    """Whether Pillow decodes the file with no intensity scaling, as it did in format 1."""
    with suppress(OSError, ValueError, SyntaxError), path.open("rb") as file:
        header = file.read(loading.HEADER_BYTES)
        if loading.is_dicom(header):
            return False
        image = Image.open(file, formats=loading.FORMATS)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            tags = image.tag_v2
            return (
                not image.is_animated
                and max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1])) <= 8
                and max(tags.get(TiffImagePlugin.SAMPLEFORMAT, [1])) == 1
                and tags.get(TiffImagePlugin.COMPRESSION, 1) in loading.PILLOW_TIFF_COMPRESSIONS
            )
        return image.format != "PNG" or header[loading.PNG_BIT_DEPTH_OFFSET] <= 8
    return False


def _find_training_change(config: dict[str, Any]) -> str | None:
    trainer, encoders = config["trainer"], config["model"]["encoders"]
    if trainer["max_steps"] != -1:
        # With an epoch limit it no longer shortens the schedule. Without one, the last step is now validated.
        return "max_steps had another effect in format 1"
    if trainer["max_time"]:
        return "max_time may have stopped it before its end"
    if files := find_weight_files(config):
        return f"format 1 did not hash the files of {next(iter(files))}"
    for name in (encoders["vision"], encoders["text"]):
        if name.partition(":")[0] not in ("pmc-clip", "tiny", "timm", "open_clip") and _has_encoder_changed(name):
            return f"the encoder {name} computes other features now, or its configuration is unavailable"
    return None


def _has_encoder_changed(name: str) -> bool:
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return True
    return bool(getattr(config, CHANGED_ENCODERS.get(config.model_type, ""), False))
