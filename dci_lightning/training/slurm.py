"""Requeuing of a Slurm job, which repeats the original command, and the continuation of its run."""

import logging
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from dci_lightning.utils.files import compute_hash
from dci_lightning.utils.lightning_internals import get_cluster_environment

log = logging.getLogger(__name__)


class RequeueOnSignal(Callback):
    """Replaces Lightning's requeue handler, which saves a checkpoint.

    Saving is a collective operation, and deadlocks if the signal interrupts the ranks at different points.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        environment = get_cluster_environment(trainer)
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
            # Lightning registers its handler later, and only if the signal has none.
            signal.signal(environment.requeue_signal, _requeue_job if trainer.is_global_zero else signal.SIG_IGN)


def _requeue_job(*_: object) -> None:
    job_id = os.environ["SLURM_JOB_ID"]
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job_id = f"{array_id}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    log.info(f"Requeuing Slurm job {job_id}.")
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"The job could not be requeued, so it continues: {error}")


def _get_marker_name(settings: dict[str, Any]) -> str | None:
    """One job can run several commands, so the settings are part of the name."""
    job_id = os.environ.get("SLURM_JOB_ID")
    return job_id and f".slurm-{compute_hash([job_id, settings])}"


def mark_run_directory(directory: Path, settings: dict[str, Any]) -> None:
    if name := _get_marker_name(settings):
        (directory / name).touch()


def find_preempted_run(root: Path, settings: dict[str, Any]) -> Path | None:
    """Return the directory that this command created before its job was requeued."""
    name, is_restart = _get_marker_name(settings), os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    preempted = [marker.parent for marker in root.glob(f"*/{name}")] if name and is_restart else []
    return max(preempted, key=lambda directory: (len(directory.name), directory.name), default=None)
