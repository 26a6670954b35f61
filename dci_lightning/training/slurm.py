"""Continuation of a run when Slurm requeues its job, which repeats the original command."""

import os
from pathlib import Path
from typing import Any

from dci_lightning.utils.files import compute_hash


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
    directories = [marker.parent for marker in root.glob(f"*/{name}")] if name else []
    preempted = [directory for directory in directories if is_restart or any(directory.glob("hpc_ckpt_*.ckpt"))]
    return max(preempted, key=lambda directory: (len(directory.name), directory.name), default=None)
