"""Early termination of a run whose loss is no longer finite."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.callbacks.task import stack_loss_terms
from dci_lightning.models.base import Batch
from dci_lightning.utils.errors import UserError

CHECK_INTERVAL_STEPS = 25


class NonFiniteLossCheck(Callback):
    """Raises an error that names the first non-finite loss term.

    Terms are buffered on the device, so that a step never waits for the check. They are always checked before
    validation and at the end of an epoch, and so before a run's checkpoints are written.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.buffered_terms: list[Tensor] = []

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        self.names, values = stack_loss_terms(outputs)
        self.buffered_terms.append(values)
        if len(self.buffered_terms) >= CHECK_INTERVAL_STEPS:
            self.check_terms(trainer, pl_module)

    def check_terms(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.buffered_terms:
            return
        # Averaged over the ranks, so that all of them stop together.
        values = trainer.strategy.reduce(torch.stack(self.buffered_terms), reduce_op="mean").cpu()
        self.buffered_terms = []
        if len(non_finite_indices := (~values.isfinite()).nonzero()):
            step, term = non_finite_indices[0].tolist()
            raise UserError(
                f"Training stopped in epoch {trainer.current_epoch + 1}: {self.names[term]} became "
                f"{values[step, term].item()}. The last good checkpoint, if any, is untouched.\n"
                "Try a lower --model.optimizer.lr, or --trainer.gradient_clip_val 1."
            )

    on_validation_start = on_train_epoch_end = check_terms
