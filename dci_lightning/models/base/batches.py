"""Batches outside a Trainer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.models.base.model import VQAModel


def move_batch(batch: Any, device: torch.device) -> Any:
    # The search for tensors would deep-copy each record.
    moved = apply_to_collection(
        batch._replace(records=()), Tensor, Tensor.to, device, non_blocking=device.type == "cuda"
    )
    return moved._replace(records=batch.records)


def iterate_batches(model: VQAModel, batches: Iterable[Sequence[Record]]) -> Iterator[Any]:
    """Yield each list of records as a `Batch` on the model's device."""
    batches = list(batches)
    collator = model.create_collator([record for batch in batches for record in batch])
    return (move_batch(collator(batch), model.device) for batch in batches)
