"""Logging of each loss term's mean over an epoch."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.callbacks.task import stack_loss_terms
from dci_lightning.models.base import Batch


class EpochLossLogger(Callback):
    """Sums the terms in one tensor. `log_dict(on_epoch=True)` in each step would add a fifth to a small step's time."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.weighted_sums: Tensor | float = 0.0
        self.question_count = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        self.names, values = stack_loss_terms(outputs)
        self.weighted_sums += values.float() * len(batch.records)
        self.question_count += len(batch.records)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(self.weighted_sums, Tensor):
            means = dict(zip(self.names, self.weighted_sums / self.question_count, strict=True))
            pl_module.log_dict(means, sync_dist=True, batch_size=self.question_count)
        self.weighted_sums, self.question_count = 0.0, 0
