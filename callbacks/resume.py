"""Exact resumption: a run that stops after any optimizer step continues as if it had not stopped."""

import logging
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from dci_lightning.callbacks.task import gather_from_ranks, get_task, has_completed_steps, has_stopped_early
from dci_lightning.models.base import Batch
from dci_lightning.utils.errors import require
from dci_lightning.utils.lightning_internals import point_progress_at_next_batch

log = logging.getLogger(__name__)


class ExactResume(Callback):
    """Seeds each epoch, stores the random state within an epoch, and restores the position in it."""

    def __init__(self) -> None:
        self.batches_per_epoch: float | None = None
        # By rank, the state of the CPU's generator and, on a GPU, the device's. Empty between epochs.
        self.random_states: list[list[Tensor]] = []
        self.is_resuming_within_epoch = False

    @property
    def state_key(self) -> str:
        return "ExactResume"

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        random_states = []
        if not trainer.is_last_batch:
            device = pl_module.device
            own_states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
            random_states = gather_from_ranks(trainer, own_states)
        state = {"batches_per_epoch": trainer.num_training_batches, "random_states": random_states}
        checkpoint["callbacks"][self.state_key] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.batches_per_epoch, self.random_states = state_dict["batches_per_epoch"], state_dict["random_states"]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.is_resuming_within_epoch = point_progress_at_next_batch(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved_count, self.batches_per_epoch = self.batches_per_epoch, None
        require(
            trainer.ckpt_path is None or saved_count in (None, trainer.num_training_batches),
            f"The checkpoint has {saved_count} batches in an epoch, but these settings give "
            f"{trainer.num_training_batches}. Resume with its batch_size and limit_train_batches.",
        )
        if trainer.ckpt_path is None:
            return
        _refresh_learning_rates(trainer)
        trainer.should_stop |= has_stopped_early(trainer)
        if not self.is_resuming_within_epoch:
            return
        self.on_train_epoch_start(trainer, pl_module)
        if len(self.random_states) != trainer.world_size:
            log.warning("The checkpoint has no random state for these devices, so this epoch's dropout will differ.")
            return
        cpu_state, *device_states = self.random_states[trainer.global_rank]
        torch.set_rng_state(cpu_state)
        if device_states and pl_module.device.type == "cuda":
            torch.cuda.set_rng_state(device_states[0], pl_module.device)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.manual_seed(hash((get_task(pl_module).provenance.seed, trainer.current_epoch, trainer.global_rank)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        # Accumulated gradients are not stored, so `max_time` waits for the optimizer step. It signals again then.
        if trainer.should_stop and (batch_idx + 1) % trainer.accumulate_grad_batches and not trainer.is_last_batch:
            trainer.should_stop = False
        # Lightning validates on a stop request, but not on reaching `max_steps` within an epoch.
        trainer.should_stop |= has_completed_steps(trainer)


def _refresh_learning_rates(trainer: Trainer) -> None:
    """The restored rate belongs to the saved run's schedule, and is zero if that run had finished."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(scheduler := config.scheduler, LambdaLR):
            groups = zip(scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            for group, base_lr, compute_multiplier in groups:
                group["lr"] = base_lr * compute_multiplier(scheduler.last_epoch)
