"""The calls that initialize a model's dictionaries, and that update them after each step."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.callbacks.task import get_model_output, get_task
from dci_lightning.models.base import Batch
from dci_lightning.models.causal.dictionaries import Dictionary


class Dictionaries(Callback):
    """`usage` is the number of regions assigned to each prototype in this epoch."""

    def __init__(self) -> None:
        self.last_step = 0
        self.usage: Tensor | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = get_task(pl_module)
        collator = task.get_collator("train")
        with trainer.precision_plugin.forward_context():
            task.model.prepare_training(collator, task.provenance.seed)
        for module in task.model.modules():
            if isinstance(module, Dictionary):
                module.initialize(trainer.strategy.broadcast(module().cpu()))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.last_step, self.usage = trainer.global_step, None

    # A run that resumes in the middle of an epoch does not call `on_train_epoch_start`.
    on_train_start = on_train_epoch_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: Batch, batch_idx: int
    ) -> None:
        task, has_stepped, self.last_step = (
            get_task(pl_module),
            trainer.global_step != self.last_step,
            trainer.global_step,
        )
        counts = task.model.update_dictionaries(batch, get_model_output(outputs), task.all_gather_batch, has_stepped)
        if counts is not None:
            self.usage = counts if self.usage is None else self.usage + counts
