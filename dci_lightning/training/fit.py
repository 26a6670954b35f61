"""`lightning fit`: start a run in a new directory, or resume one in its own."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from dci_lightning.callbacks import CudaGraphs, Refit, RunCheckpoint, TensorBoardVisualizer
from dci_lightning.callbacks.task import has_completed_steps, has_finished
from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.training import hardware, slurm
from dci_lightning.training.continuation import build_refit_from_weights, is_continuation
from dci_lightning.training.determinism import convert_determinism_errors
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.refit import complete_refit, prepare_refit
from dci_lightning.training.resume import get_resume_settings, load_resumed_module
from dci_lightning.training.run_directory import CONFIG_NAME, lock_run_directory, write_config
from dci_lightning.training.zero_shot import write_zero_shot_run
from dci_lightning.utils.files import create_numbered_directory

log = logging.getLogger(__name__)


@convert_determinism_errors()
def fit(experiment: DCICLI, directory: Path | None = None, callbacks: Sequence[Callback] = ()) -> Path:
    """Train, and return the run directory. A run that fails before its first step leaves none."""
    if experiment.model.settings.generative.zero_shot:
        return write_zero_shot_run(experiment, directory)
    with ExitStack() as stack:
        directory, settings = _train(experiment, directory, callbacks, stack)
        if refit := prepare_refit(experiment, settings, directory):
            log.info("Refitting on the training and validation data together.")
            _train(*refit, (), stack)
            trainer = experiment.trainer = refit[0].trainer
            if trainer.is_global_zero and (has_finished(trainer) or not trainer.should_stop):
                complete_refit(directory)
    if (directory / "best.ckpt").exists():
        _report_next_step(experiment.trainer, directory)
    return directory


def _train(
    experiment: DCICLI, directory: Path | None, callbacks: Sequence[Callback], stack: ExitStack
) -> tuple[Path, dict[str, Any]]:
    """Return the run directory, which stays locked until `stack` closes, and the contents of its config.yaml."""
    data, given_settings = experiment.datamodule, experiment.settings
    hardware.require_usable_gpu(experiment.config.trainer.accelerator)
    resume_path = Path(experiment.config.ckpt_path).expanduser() if experiment.config.ckpt_path else None
    if resume_path and resume_path.name == "last.ckpt" and resume_path.with_name(CONFIG_NAME).is_file():
        directory = resume_path.parent
    elif directory is None and (directory := slurm.find_preempted_run(experiment.root_directory, given_settings)):
        resume_path = directory / "last.ckpt" if (directory / "last.ckpt").exists() else resume_path

    if resume_path:
        experiment.model = load_resumed_module(experiment, Checkpoint.open(resume_path))
        experiment.model.provenance.continue_stage(data)
    elif experiment.config.refit_from and experiment.config.init_from:
        build_refit_from_weights(experiment)
    else:
        experiment.model.build(data, experiment.config.init_from)
    module = experiment.model
    settings = given_settings | {"model": asdict(module.settings), "seed_everything": module.provenance.seed}

    is_main_rank = hardware.get_global_rank() == 0
    if not is_main_rank:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    elif directory is None:
        directory = create_numbered_directory(experiment.root_directory, f"{experiment.name}-")
        stack.callback(_remove_if_untrained, directory, experiment)
        slurm.mark_run_directory(directory, given_settings)
    stack.enter_context(lock_run_directory(directory))
    checkpointing = RunCheckpoint(directory, get_resume_settings(settings), experiment.config.selection_tolerance)
    graphs = [CudaGraphs()] if experiment.config.cuda_graphs else []
    refit = [Refit(experiment.config.refit_from, is_continuation(settings))] if experiment.config.refit_from else []
    logger = TensorBoardLogger(directory, name="", version="", default_hp_metric=False)
    trainer = experiment.create_trainer(
        directory, [TensorBoardVisualizer(), *graphs, *refit, *callbacks, checkpointing], logger
    )
    write_config(directory, settings)
    log.info(f"Run directory: {directory}")
    if trainer.strategy.root_device.type == "cpu":
        hardware.reuse_freed_memory()
    trainer.fit(module, data, ckpt_path=resume_path, weights_only=True)
    return directory, settings


def _remove_if_untrained(directory: Path, experiment: DCICLI) -> None:
    if not hasattr(experiment, "trainer") or experiment.trainer.global_step == 0:
        shutil.rmtree(directory, ignore_errors=True)


def _report_next_step(trainer: Trainer, directory: Path) -> None:
    last, best = (shlex.quote(str(directory / name)) for name in ("last.ckpt", "best.ckpt"))
    if trainer.max_epochs not in (None, -1) and trainer.global_step == trainer.max_steps:
        log.info(f"Stopped at max_steps. To continue: lightning fit --ckpt_path {last} --trainer.max_steps -1")
    elif trainer.should_stop and not (has_completed_steps(trainer) or trainer.early_stopping_callbacks):
        log.info(f"Stopped early. To continue: lightning fit --ckpt_path {last}")
    log.info(f"Next: lightning test --ckpt_path {best}")
