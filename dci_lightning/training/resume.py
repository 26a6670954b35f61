"""The checks that make a resumed run equal an uninterrupted one."""

import logging
from typing import Any

from lightning.pytorch import seed_everything

from dci_lightning.checkpoints.serialization import Checkpoint, get_run_directory
from dci_lightning.models.base.schedule import get_schedule_limits
from dci_lightning.module import DCIModule
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.run_directory import CONFIG_NAME, read_config
from dci_lightning.utils.errors import require

log = logging.getLogger(__name__)

# Trainer settings that change the weights or the selected epoch.
FIXED_TRAINER_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "precision",
    "val_check_interval",
)
# The others determine the rows, which the checkpoint's hashes cover.
FIXED_DATA_SETTINGS = ("batch_size", "questions_per_image", "confounder_columns")


def get_resume_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of `settings` that last.ckpt stores for `load_resumed_module`. It includes no path."""
    trainer, data = settings["trainer"], settings["data"]["init_args"]
    return {
        "fixed": {f"trainer.{name}": trainer[name] for name in FIXED_TRAINER_SETTINGS}
        | {f"data.{name}": data.get(name) for name in FIXED_DATA_SETTINGS}
        | {"refit_from": "set" if settings.get("refit_from") else "unset"}
        | {"selection_tolerance": settings.get("selection_tolerance", 0.0)},
        "limits": list(get_schedule_limits(trainer["max_epochs"], trainer["max_steps"])),
        "previous_schedules": settings["model"]["optimizer"].get("previous_schedules"),
    }


def load_resumed_module(experiment: DCICLI, checkpoint: Checkpoint) -> DCIModule:
    """Load the module, or raise an error that names each setting that differs from the run's."""
    experiment.model.require_resumable(checkpoint)
    path, epoch_count, step = checkpoint.path, checkpoint.contents["epoch"] + 1, checkpoint.contents["global_step"]
    given = get_resume_settings(experiment.settings)
    saved = _read_resume_settings(checkpoint) or given
    max_epochs, max_steps = given["limits"]
    require(
        (max_epochs == -1 or epoch_count <= max_epochs) and (max_steps == -1 or step <= max_steps),
        f"{path} has already trained for {epoch_count} epochs ({step} steps). "
        f"Set --trainer.{'max_steps' if max_epochs == -1 else 'max_epochs'} to at least that.",
    )

    seed, given_seed = checkpoint.config["provenance"]["seed"], experiment.config.seed_everything
    # The default seed, and a precision of None, leave the choice to the run.
    saved_values = saved["fixed"] | {"seed_everything": seed}
    given_values = given["fixed"] | {"seed_everything": given_seed or seed}
    if None in (saved_values["trainer.precision"], given_values["trainer.precision"]):
        del saved_values["trainer.precision"]
    changes = [f"{k} ({value}, not {given_values[k]})" for k, value in saved_values.items() if value != given_values[k]]
    require(
        not changes,
        f"{path} was trained with other settings: {', '.join(changes)}.\n"
        "Resume with the run's values, or start a new run from it with --init_from.",
    )

    schedules = saved["previous_schedules"] or checkpoint.settings.optimizer.previous_schedules
    if saved["limits"] != given["limits"]:
        schedules = [*(schedules or []), [step, *saved["limits"]]]
        log.info(
            f"The run's length changes after step {step}, and its learning-rate schedule with it. config.yaml records "
            "this as previous_schedules, and so still reproduces the run."
        )
    seed_everything(seed, workers=True)
    optimizer = checkpoint.settings.with_previous_schedules(schedules).optimizer
    return DCIModule.load_from_checkpoint(checkpoint, optimizer=optimizer)


def _read_resume_settings(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if settings := checkpoint.contents["callbacks"].get("RunCheckpoint", {}).get("settings"):
        return settings
    directory = get_run_directory(checkpoint.path)
    return get_resume_settings(read_config(directory)) if (directory / CONFIG_NAME).is_file() else None
