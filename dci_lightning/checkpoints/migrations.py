"""Upgrades of stored state from released formats to the current one. They act in memory and modify no file."""

import json
from typing import Any

from dci_lightning.checkpoints.encoder_migrations import (
    migrate_encoder_config_from_format_1,
    migrate_encoder_settings_from_format_1,
)

RENAMED_MODULES_IN_FORMAT_2 = {
    "summary_scaling": "pooled_normalizer",
    "token_scaling": "token_normalizer",
    "summary_map": "pooled_linear",
    "token_map": "token_linear",
    "product": "bilinear_pooling",
}


def migrate_checkpoint_from_format_1(contents: dict[str, Any]) -> None:
    def rename_key(key: str) -> str:
        if not key.startswith("model.network."):
            return key
        return ".".join(RENAMED_MODULES_IN_FORMAT_2.get(part, part) for part in key.split("."))

    contents["state_dict"] = {rename_key(key): value for key, value in contents["state_dict"].items()}
    _add_weights_of_format_2(contents["state_dict"])
    config = json.loads(contents["dci"]["description"])
    config["settings"]["encoders"] = migrate_encoder_settings_from_format_1(config["settings"]["encoders"])
    config |= {modality: migrate_encoder_config_from_format_1(config[modality]) for modality in ("vision", "text")}
    config |= {"slot_count": 0, "summary": {}}
    provenance = config["provenance"]
    stage = {"data": provenance["data"], "splits_hash": provenance["training_rows"], "images": None}
    config["provenance"] = {"seed": provenance["seed"], "stages": [stage]}
    contents["dci"] = {"format": 2, "config": json.dumps(config)}
    if "callbacks" in contents:
        batches = contents["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        batch_count = batches["current"]["processed"] if batches["is_last_batch"] else None
        contents["callbacks"]["ExactResume"] = {"batches_per_epoch": batch_count, "random_states": []}
        if (state := contents["callbacks"].pop("Checkpoints", None)) is not None:
            contents["callbacks"]["RunCheckpoint"] = {"best_accuracy": state["best"], "settings": None}


def migrate_checkpoint_from_format_2(contents: dict[str, Any]) -> None:
    config = json.loads(contents["dci"]["config"])
    config["summary"] |= {"vocabulary": None, "image_counts": [1], "slice_count": None}
    # Only last.ckpt shows whether the run has strata, and only it can continue the run.
    callbacks = contents.get("callbacks", {})
    resume_settings = (callbacks.get("RunCheckpoint", {}).get("settings") or {}).get("fixed", {})
    if resume_settings.get("data.confounder_columns") or callbacks.get("Stratification", {}).get("discovered_strata"):
        _keep_mechanisms_of_format_2(config["settings"])
    callbacks.get("RunCheckpoint", {})["selects_by_auroc"] = False
    for name in ("image_weights", "question_weights", "blend", "offsets"):
        contents["state_dict"][f"model.readout.{name}"] = contents["state_dict"]["model.temperature"].new_zeros(0)
    contents["dci"] = {"format": 3, "config": json.dumps(config)}


def _keep_mechanisms_of_format_2(settings: dict[str, Any]) -> None:
    """It had no probe, always half of the offsets, and no erasure for a fully trainable vision encoder."""
    settings["network"] |= {"probe": False, "offset_share": 0.5}
    if not (settings["encoders"]["freeze_vision"] or settings["encoders"].get("trainable_vision_layers")):
        settings["network"]["erasure"] = False


def migrate_run_config_from_format_2(config: dict[str, Any]) -> None:
    if config["data"].get("init_args", {}).get("confounder_columns") or config["model"]["network"].get(
        "discover_strata"
    ):
        _keep_mechanisms_of_format_2(config["model"])


def _add_weights_of_format_2(weights: dict[str, Any]) -> None:
    """Add the buffers with values that have no effect: no erased direction, and no threshold for abstention."""
    for projection, detector in (("image_projection", "image_novelty"), ("text_projection", "question_novelty")):
        for normalizer in ("token_normalizer", "pooled_normalizer"):
            prefix = f"model.network.{projection}.{normalizer}"
            mean = weights[f"{prefix}.mean"]
            weights[f"{prefix}.erased_directions"] = mean.new_zeros(16, len(mean))
        weights[f"model.{detector}.centroids"] = mean.new_zeros(256, len(mean))
        weights[f"model.{detector}.threshold"] = mean.new_tensor(float("nan"))


def migrate_run_config_from_format_1(config: dict[str, Any]) -> None:
    model = config["model"]
    model["encoders"] = migrate_encoder_settings_from_format_1(model["encoders"])
    # In format 1, the learning rate reached zero at `max_steps` even with an epoch limit.
    max_epochs, max_steps = config["trainer"]["max_epochs"], config["trainer"]["max_steps"]
    if max_steps != -1 and max_epochs not in (None, -1):
        model["optimizer"]["previous_schedules"] = [[max_steps, max_epochs, max_steps]]
