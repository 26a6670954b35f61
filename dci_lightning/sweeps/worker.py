"""The jobs of a sweep, each of which executes in a process of its own."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from dci_lightning.audit.baselines import predict_reference_baselines
from dci_lightning.callbacks.checkpoints import read_validation_score
from dci_lightning.callbacks.task import has_stopped_early
from dci_lightning.checkpoints.serialization import SELECTED_NAME
from dci_lightning.sweeps.identity import compute_inputs, has_length_limit, hash_splits
from dci_lightning.sweeps.references import ReferenceJob
from dci_lightning.sweeps.runs import (
    ERROR_NAME,
    LOG_NAME,
    RESULT_NAME,
    Run,
    read_test_output,
    write_result,
)
from dci_lightning.training import hardware
from dci_lightning.training.evaluate import evaluate
from dci_lightning.training.experiment import DCICLI, create_experiment
from dci_lightning.training.fit import fit
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import write_json, write_text
from dci_lightning.utils.logging_config import configure_logging

# Marks a run that only lacks its test.
TRAINED_MARKER = ".trained"
LAUNCHER_VARIABLES = ("SLURM_", "TORCHELASTIC_", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "RANK", "WORLD_SIZE")


class ExitCode(IntEnum):
    # Another process holds the job's lock.
    CLAIMED = 75
    # `max_time` or a callback stopped training before its end.
    STOPPED = 76


def execute_run(run: Run, slot: int, thread_count: int) -> None:
    """Train, or resume, and test. `slot` selects the GPU."""
    with claim_job(run.directory, thread_count):
        if run.is_finished:
            return
        last, best, marker = (run.directory / name for name in ("last.ckpt", "best.ckpt", TRAINED_MARKER))
        machine = get_machine_settings(run.settings, slot)
        if not (marker.exists() and best.exists()):
            settings = run.settings | {"trainer": run.settings["trainer"] | machine}
            experiment = create_experiment("fit", settings, last if last.exists() else None)
            _require_planned_inputs(run, experiment)
            fit(experiment, run.directory)
            if last.exists() and has_length_limit(settings["trainer"]) and _is_interrupted(experiment.trainer):
                sys.exit(ExitCode.STOPPED)
            marker.touch()
        experiment = create_experiment("test", {"data": run.settings["data"], "trainer": machine}, best)
        _require_planned_inputs(run, experiment)
        evaluate(experiment)
        result = read_test_output(run.directory)
        result.metrics["validation_score"] = read_validation_score(last)
        write_result(run.directory, result)
        for path in (last, best, marker, run.directory / SELECTED_NAME):
            if path.name not in run.kept_checkpoints:
                path.unlink(missing_ok=True)


def execute_reference_job(job: ReferenceJob, slot: int, thread_count: int) -> None:
    """Fit the reference baselines on the features of the base settings' encoders, before any fine-tuning."""
    with claim_job(job.directory, thread_count):
        if job.is_finished:
            return
        experiment = create_experiment("fit", job.settings)
        _require_planned_inputs(job, experiment)
        module, data = experiment.model, experiment.datamodule
        module.build(data, experiment.config.init_from)
        if hardware.uses_cuda(job.settings["trainer"]["accelerator"]):
            module.to(torch.device("cuda", slot % torch.cuda.device_count()))
        predictions = predict_reference_baselines(module.model, data, job.settings["refit"])
        write_json(job.directory / RESULT_NAME, predictions)


@contextmanager
def claim_job(directory: Path, thread_count: int) -> Iterator[None]:
    """Lock `directory`, and write the block's output and any error into it."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        lock = FileLock(directory / ".claim", timeout=0).acquire()
    except Timeout:
        sys.exit(ExitCode.CLAIMED)
    with lock, (directory / LOG_NAME).open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        # Each Slurm task is a sweep of its own, and not a rank of one DDP job.
        for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
            del os.environ[name]
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
        configure_logging()
        torch.set_num_threads(thread_count)
        (directory / ERROR_NAME).unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            write_text(directory / ERROR_NAME, str(error) if isinstance(error, UserError) else repr(error))
            sys.exit(1)


def get_machine_settings(settings: dict[str, Any], slot: int) -> dict[str, Any]:
    """Return the Trainer settings for one device."""
    accelerator = settings["trainer"]["accelerator"]
    devices = [slot % torch.cuda.device_count()] if hardware.uses_cuda(accelerator) else 1
    return {"accelerator": accelerator, "devices": devices, "num_nodes": 1}


def _require_planned_inputs(job: Run | ReferenceJob, experiment: DCICLI) -> None:
    require(
        compute_inputs(job.settings, hash_splits(experiment.datamodule.splits)) == job.inputs,
        "The data or the local weights changed after the sweep started. Run the command again.",
    )


def _is_interrupted(trainer: Trainer) -> bool:
    has_remaining_steps = trainer.global_step < trainer.estimated_stepping_batches
    return trainer.should_stop and has_remaining_steps and not has_stopped_early(trainer)


def _exit_with_parent() -> None:
    """A worker that outlived a killed sweep would hold its lock against the next one."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
