"""The Dataset, DataLoader and default collator behind every DataModule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from dci_lightning.data.batch import VQABatch
from dci_lightning.data.records import Record
from dci_lightning.data.source import Collator, TrainingBatch
from dci_lightning.imaging.loading import read_image, resize_to_square
from dci_lightning.utils.errors import require


class RecordDataset(Dataset[list[Record]]):
    """Maps a batch's record indices to its records."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records

    def __getitem__(self, indices: list[int]) -> list[Record]:
        records = [self.records[index] for index in indices]
        return TrainingBatch(records, indices.seed) if isinstance(indices, TrainingBatch) else records


class LazyDataLoader(DataLoader[Any]):
    """Starts sampling at the first `next`. Lightning calls `iter` before it restores a resumed run's position."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        yield from super().__iter__()


def create_dataloader(
    records: Sequence[Record], sampler: Sampler[Any], collator: Collator, worker_count: int, pin_memory: bool
) -> DataLoader[Any]:
    return LazyDataLoader(
        RecordDataset(records),
        batch_size=None,
        sampler=sampler,
        collate_fn=collator,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        pin_memory=pin_memory,
        # The default is dropout's generator, which a resumed run would advance at other steps.
        generator=torch.Generator(),
    )


@dataclass(frozen=True)
class VQACollator:
    """Builds a `VQABatch`, decoding each distinct image once."""

    image_size: int

    def __call__(self, records: Sequence[Record]) -> VQABatch:
        for record in records:
            require(
                record.image_count == 1,
                f"A VQABatch holds one image for each question, but {record.origin or record.id} has "
                f"{record.image_count}. Give the DataModule to a DCIModule, or read `record.images` of `get_records`.",
            )
        paths = [record.images[0].path for record in records]
        pixels = {path: resize_to_square(read_image(path), self.image_size) for path in set(paths)}
        images = torch.from_numpy(np.stack([pixels[path] for path in paths]))
        metadata: dict[str, list[Any]] = {name: [r.metadata[name] for r in records] for name in records[0].metadata}
        metadata["choices"] = [record.choices for record in records]
        metadata["alternative_answers"] = [record.alternative_answers for record in records]
        return VQABatch(
            images=images.permute(0, 3, 1, 2).contiguous(),
            questions=[record.question for record in records],
            answers=[record.answer for record in records],
            ids=[record.id for record in records],
            metadata=metadata,
        )
