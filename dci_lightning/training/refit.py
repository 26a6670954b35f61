"""The second stage of `fit --refit true`: a run in a subdirectory, whose result replaces best.ckpt."""

import filecmp
import shutil
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Timer

from dci_lightning.callbacks.task import has_finished
from dci_lightning.checkpoints.patients import read_patient_hashes, write_patient_hashes
from dci_lightning.checkpoints.serialization import SELECTED_NAME, Checkpoint
from dci_lightning.training.continuation import can_continue, get_continuation_settings, is_continuation
from dci_lightning.training.experiment import DCICLI, create_experiment
from dci_lightning.training.run_directory import read_config
from dci_lightning.utils.files import write_atomically
from dci_lightning.utils.lightning_internals import find_callbacks

DIRECTORY_NAME = "refit"


def prepare_refit(experiment: DCICLI, settings: dict[str, Any], directory: Path) -> tuple[DCICLI, Path] | None:
    """Return the experiment and directory of the refit that the run in `directory` still requires, if any."""
    trainer = experiment.trainer
    if not (settings["refit"] and "val" in experiment.datamodule.splits and has_finished(trainer)):
        return None
    # Only rank 0 knows the run directory.
    paths = trainer.strategy.broadcast(
        _keep_selected_checkpoint(directory.absolute()) if trainer.is_global_zero else None
    )
    if paths is None:
        return None
    selected_path, resume_path = paths
    data = settings["data"] | {"init_args": settings["data"]["init_args"] | {"train_on_validation": True}}
    settings = settings | {"data": data, "refit": False, "refit_from": str(selected_path)}
    if trainer.max_epochs not in (None, -1):
        settings["trainer"] = settings["trainer"] | {"max_steps": -1}
    # An unfinished refit keeps the method with which it started.
    if is_continuation(read_config(resume_path.parent)) if resume_path else can_continue(experiment):
        settings = get_continuation_settings(settings, selected_path)
    if (timers := find_callbacks(trainer, Timer)) and settings["trainer"]["max_time"]:
        seconds = trainer.strategy.broadcast(max(1, int(timers[0].time_remaining() or 0)))
        settings["trainer"] = settings["trainer"] | {"max_time": {"seconds": seconds}}
    return create_experiment("fit", settings, resume_path), selected_path.with_name(DIRECTORY_NAME)


def _keep_selected_checkpoint(directory: Path) -> tuple[Path, Path | None] | None:
    """Return the copy of best.ckpt and the refit's last.ckpt, if it has one. None if best.ckpt is already refitted."""
    best_path, selected_path = directory / "best.ckpt", directory / SELECTED_NAME
    if Checkpoint.open(best_path).load_provenance().stages[-1].is_refit:
        return None
    if not (selected_path.exists() and filecmp.cmp(best_path, selected_path, shallow=False)):
        # An extended run has selected another epoch.
        shutil.rmtree(directory / DIRECTORY_NAME, ignore_errors=True)
        with write_atomically(selected_path, durable=True) as temporary_path:
            shutil.copyfile(best_path, temporary_path)
    (directory / DIRECTORY_NAME).mkdir(exist_ok=True)
    resume_path = directory / DIRECTORY_NAME / "last.ckpt"
    return selected_path, resume_path if resume_path.exists() else None


def complete_refit(directory: Path) -> None:
    """Make the finished refit's checkpoint the run's best.ckpt. Its configuration and events stay where they are."""
    refit_directory = directory / DIRECTORY_NAME
    write_patient_hashes(directory, read_patient_hashes(refit_directory))
    (refit_directory / "best.ckpt").replace(directory / "best.ckpt")
    (refit_directory / "last.ckpt").unlink()
