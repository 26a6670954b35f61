"""What the callbacks require of the LightningModule. `DCIModule` implements it."""

import math
from collections.abc import Mapping
from typing import Protocol, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.data.source import Collator, RecordSource
from dci_lightning.evaluation.provenance import Provenance
from dci_lightning.models.base import ModelOutput, VQAModel
from dci_lightning.models.base.schedule import get_schedule_limits


class DCITask(Protocol):
    model: VQAModel
    provenance: Provenance
    data: RecordSource | None

    def get_collator(self, split: str) -> Collator: ...

    def all_gather_batch(self, rows: Tensor) -> Tensor: ...


def get_task(pl_module: LightningModule) -> DCITask:
    return cast(DCITask, pl_module)


def get_model_output(outputs: STEP_OUTPUT) -> ModelOutput:
    return cast(Mapping[str, ModelOutput], outputs)["output"]


@torch.no_grad()
def stack_loss_terms(outputs: STEP_OUTPUT) -> tuple[list[str], Tensor]:
    """Return the names of a training step's loss terms, and a copy of their values."""
    terms = cast(Mapping[str, dict[str, Tensor]], outputs)["terms"]
    return list(terms), torch.stack(list(terms.values()))


def gather_from_ranks[Value](trainer: Trainer, value: Value) -> list[Value]:
    """Return every rank's picklable `value`, in rank order."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(values, value)
    return values


def has_completed_steps(trainer: Trainer) -> bool:
    """Whether a run whose length is given in steps, with no epoch limit, has taken its last one."""
    return get_schedule_limits(trainer.max_epochs, trainer.max_steps)[1] == trainer.global_step


def has_stopped_early(trainer: Trainer) -> bool:
    reasons = {callback.stopping_reason for callback in trainer.early_stopping_callbacks}
    return bool(reasons - {EarlyStoppingReason.NOT_STOPPED})


def count_steps_per_epoch(trainer: Trainer) -> int:
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def count_scheduled_steps(trainer: Trainer) -> int:
    """The length of the learning-rate schedule, or 0 if the run has no limit."""
    max_epochs, max_steps = get_schedule_limits(trainer.max_epochs, trainer.max_steps)
    return max(0, max_steps, max_epochs * count_steps_per_epoch(trainer))


def has_finished(trainer: Trainer) -> bool:
    """Whether the run has reached the end of its schedule, or `EarlyStopping` has ended it."""
    return 0 < count_scheduled_steps(trainer) <= trainer.global_step or has_stopped_early(trainer)
