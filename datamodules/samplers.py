"""Batch composition. Every rank computes the same global batches, then takes its own part."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import distributed
from torch.utils.data import DistributedSampler

from dci_lightning.data.records import Record
from dci_lightning.data.source import TrainingBatch
from dci_lightning.utils.errors import require

MIN_STEPS_PER_EPOCH = 16
MAX_EVALUATION_QUESTIONS = 256
MAX_EVALUATION_IMAGES = 24


def group_indices_by_image(records: Sequence[Record]) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, record in enumerate(records):
        groups.setdefault(record.image_hash, []).append(index)
    return list(groups.values())


def choose_batch_size(record_count: int) -> int:
    """Large batches are faster, but leave a small data set too few steps."""
    return next((size for size in (128, 64) if record_count >= size * MIN_STEPS_PER_EPOCH), 32)


def create_training_batches(
    image_groups: list[list[int]], batch_size: int, questions_per_image: int, seed: object
) -> list[list[int]]:
    """One epoch of record indices. The last batch wraps around to reach `batch_size`."""
    generator = random.Random(repr(seed))
    groups = []
    for indices in image_groups:
        shuffled = generator.sample(indices, len(indices))
        group_count = max(1, round(len(indices) / questions_per_image))
        groups += [shuffled[start::group_count] for start in range(group_count)]
    generator.shuffle(groups)
    order = [index for group in groups for index in group]
    return [[order[(start + i) % len(order)] for i in range(batch_size)] for start in range(0, len(order), batch_size)]


def create_evaluation_batches(
    records: Sequence[Record], order: Iterable[int] | None = None, batch_size: int = MAX_EVALUATION_QUESTIONS
) -> list[list[int]]:
    """Each record index once. The default `order` groups questions by image, so that few images are encoded twice."""
    if order is None:
        order = (index for group in group_indices_by_image(records) for index in group)
    batches: list[list[int]] = [[]]
    image_counts: dict[str, int] = {}
    for index in order:
        record = records[index]
        is_new = bool(image_counts) and record.image_hash not in image_counts
        exceeds_limit = is_new and sum(image_counts.values()) + record.image_count > MAX_EVALUATION_IMAGES
        if len(batches[-1]) == batch_size or exceeds_limit:
            batches.append([])
            image_counts = {}
        image_counts[record.image_hash] = record.image_count
        batches[-1].append(index)
    return batches


def equalize_batch_count(batches: list[list[int]], world_size: int) -> list[list[int]]:
    """Halve the largest batches until every rank has equally many, as collective operations require.

    A batch repeats only if there are too few records for that.
    """
    batches = list(batches)
    while len(batches) % world_size:
        index = max(range(len(batches)), key=lambda index: len(batches[index]))
        batch, middle = batches[index], len(batches[index]) // 2
        batches[index : index + 1] = [batch[:middle] or batch, batch[middle:]]
    return batches


class RankBatchSampler(DistributedSampler):
    """Yields lists of record indices. As a `DistributedSampler`, Lightning does not shard it again."""

    def __init__(self, records: Sequence[Record]) -> None:
        is_distributed = distributed.is_available() and distributed.is_initialized()
        world_size, rank = (distributed.get_world_size(), distributed.get_rank()) if is_distributed else (1, 0)
        super().__init__(records, world_size, rank)  # type: ignore[arg-type]


class EvaluationSampler(RankBatchSampler):
    def __init__(self, records: Sequence[Record], order: Iterable[int] | None, batch_size: int) -> None:
        super().__init__(records)
        batches = equalize_batch_count(create_evaluation_batches(records, order, batch_size), self.num_replicas)
        self.batches = batches[self.rank :: self.num_replicas]

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class ImageGroupedSampler(RankBatchSampler):
    """This rank's slice of each global training batch. Each pass is the next epoch, unless `set_epoch` is called.

    Args:
        get_start_index: Returns the number of the epoch's batches that a resumed run has already completed.
    """

    def __init__(
        self,
        records: Sequence[Record],
        batch_size: int,
        questions_per_image: int,
        seed: int,
        get_start_index: Callable[[], int] = int,
    ) -> None:
        super().__init__(records)
        require(
            batch_size % self.num_replicas == 0,
            f"--data.batch_size ({batch_size}) must be divisible by the number of devices ({self.num_replicas}).",
        )
        self.image_groups, self.batch_count = group_indices_by_image(records), -(-len(records) // batch_size)
        self.batch_size, self.questions_per_image, self.seed = batch_size, questions_per_image, seed
        self.get_start_index = get_start_index

    def __iter__(self) -> Iterator[list[int]]:
        seed = (self.seed, self.epoch)
        self.epoch += 1
        batches = create_training_batches(self.image_groups, self.batch_size, self.questions_per_image, seed)
        local_size = self.batch_size // self.num_replicas
        for index in range(self.get_start_index(), len(batches)):
            yield TrainingBatch(batches[index][self.rank * local_size : (self.rank + 1) * local_size], (*seed, index))

    def __len__(self) -> int:
        return self.batch_count
