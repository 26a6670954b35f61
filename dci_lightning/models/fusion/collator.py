"""Collation of records, or of images and questions in memory, into the model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from dci_lightning.data.boxes import find_supervised_boxes
from dci_lightning.data.patients import separate_images
from dci_lightning.data.records import Box, Record
from dci_lightning.data.source import TrainingBatch
from dci_lightning.imaging.augmentation import Augmentation
from dci_lightning.models.base.image_groups import collect_groups, create_groups
from dci_lightning.models.causal.regions import REGIONS_PER_IMAGE
from dci_lightning.models.encoders.base import pad_sequences
from dci_lightning.models.fusion.batch import EncoderOutput, ImageInputs, LabeledBatch, ModelInputs
from dci_lightning.models.fusion.core import FusionCore
from dci_lightning.models.fusion.features import (
    IMAGE_BATCH_SIZE,
    CachedImages,
    CachedQuestions,
)


def deduplicate(values: Iterable[str]) -> tuple[list[str], Tensor]:
    """Return the distinct values, and each value's index among them."""
    distinct: dict[str, int] = {}
    indices = [distinct.setdefault(value, len(distinct)) for value in values]
    return list(distinct), torch.tensor(indices)


def group_images(key_lists: Sequence[Sequence[str]], has_groups: bool) -> tuple[list[str], Tensor | None]:
    """Return the distinct images of distinct groups, and the `image_groups` of a model that `has_groups`."""
    keys, _ = deduplicate(key for keys in key_lists for key in keys)
    return keys, create_groups(key_lists, {key: index for index, key in enumerate(keys)}) if has_groups else None


def collate_uncached(
    model: FusionCore,
    records: Sequence[Record],
    images: Tensor | EncoderOutput,
    image_indices: Tensor,
    image_groups: Tensor | None = None,
) -> LabeledBatch:
    """A batch from pixels or features in memory. It has no boxes."""
    texts, question_indices = deduplicate(record.question.strip() for record in records)
    lexical = model.lexicon.collate([record.question for record in records], [record.choices for record in records])
    tokens = pad_sequences(model.text.tokenize(texts))
    return LabeledBatch(
        ModelInputs.create(images, *tokens, image_indices, question_indices, lexical, image_groups),
        torch.tensor([*map(model.lexicon.get_target, records)]),
        torch.zeros(len(images if isinstance(images, Tensor) else images.tokens), REGIONS_PER_IMAGE, 4),
        records,
    )


class BatchCollator:
    """Collates any of `records` from the feature cache. It holds no weights, so it is cheap to pickle.

    With `augment`, the images of a `TrainingBatch` are augmented. Any other sequence of records gets the originals.
    """

    def __init__(self, model: FusionCore, records: Sequence[Record], augment: bool = False) -> None:
        model.require_image_count(max((record.image_count for record in records), default=1))
        self.lexicon, self.has_groups = model.lexicon, model.summary.max_image_count > 1
        self.supervised_boxes: dict[str, tuple[Box, ...]] = {}
        if augment and model.settings.loss.localization > 0 and model.summary.has_boxes:
            self.supervised_boxes = {record.id: tuple(find_supervised_boxes(record)) for record in records}
        self.image_records = {record.image_hash: record for record in separate_images(records)}
        paths = {image_hash: record.image for image_hash, record in self.image_records.items()}
        self.images = CachedImages(model.vision, paths, model.settings.encoders.views if augment else 1)
        self.questions = CachedQuestions(model.text, [record.question for record in records])

    def __call__(self, records: Sequence[Record]) -> LabeledBatch:
        _, image_indices = deduplicate(record.image_hash for record in records)
        image_hashes, groups = group_images([*collect_groups(records).values()], self.has_groups)
        texts, question_indices = deduplicate(record.question for record in records)
        seed = records.seed if isinstance(records, TrainingBatch) else None
        images, boxes = self.collate_images(image_hashes, seed)
        lexical = self.lexicon.collate([record.question for record in records], [record.choices for record in records])
        inputs = ModelInputs.create(
            images, *self.questions.collate(texts), image_indices, question_indices, lexical, groups
        )
        targets, named_boxes = torch.tensor([*map(self.lexicon.get_target, records)]), None
        if self.supervised_boxes:
            views = self._choose_views([record.image_hash for record in records], seed)
            named_boxes = _collate_boxes(records, (self.supervised_boxes[record.id] for record in records), views)
        return LabeledBatch(inputs, targets, boxes, records, named_boxes)

    def _choose_views(self, image_hashes: Sequence[str], seed: object) -> list[int]:
        is_original = seed is None or self.images.view_count == 1
        return [0] * len(image_hashes) if is_original else self.images.choose_views(image_hashes, seed)

    def collate_images(self, image_hashes: Sequence[str], seed: object = None) -> tuple[ImageInputs, Tensor]:
        """Return the images' inputs, and their boxes (I, R, 4). `seed` selects the views; None gives the originals."""
        views, records = self._choose_views(image_hashes, seed), [self.image_records[key] for key in image_hashes]
        boxes = _collate_boxes(records, (tuple(box for _, box in record.boxes) for record in records), views)
        return self.images.collate(image_hashes, views), boxes

    def iterate_image_features(
        self, model: FusionCore, batch_size: int, limit: int | None = None
    ) -> Iterator[tuple[list[str], EncoderOutput, Tensor]]:
        """Yield batches of image hashes, encoder outputs and boxes for the first `limit` distinct images."""
        image_hashes, device = sorted(self.image_records)[:limit], model.vision.device
        for start in range(0, len(image_hashes), batch_size):
            tensors = self.collate_images(batch := image_hashes[start : start + batch_size])
            images, boxes = apply_to_collection(tensors, Tensor, Tensor.to, device)
            yield batch, model.run_vision_encoder(images), boxes

    def iterate_patches(
        self, model: FusionCore, limit: int | None = None
    ) -> Iterator[tuple[list[str], Tensor, Tensor]]:
        """Like `iterate_image_features`, with only the patch features."""
        for image_hashes, features, boxes in self.iterate_image_features(model, IMAGE_BATCH_SIZE, limit):
            yield image_hashes, features.tokens, boxes


@lru_cache(2**16)
def _scale_largest_boxes(boxes: tuple[Box, ...], image_size: tuple[int, int]) -> np.ndarray:
    largest = sorted(boxes, key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))[:REGIONS_PER_IMAGE]
    return np.array(largest, np.float32) / np.array(image_size * 2, np.float32)


def _collate_boxes(records: Sequence[Record], box_lists: Iterable[tuple[Box, ...]], views: Sequence[int]) -> Tensor:
    """The largest of each record's boxes, as fractions of its image's view, padded with zeros."""
    rows = np.zeros((len(records), REGIONS_PER_IMAGE, 4), np.float32)
    for row, record, boxes, view in zip(rows, records, box_lists, views, strict=True):
        if boxes:
            row[: len(boxes)] = _scale_largest_boxes(boxes, record.image_size)
            if view:
                row[:] = Augmentation.from_view(record.image_hash, view).transform_boxes(row)
    return torch.from_numpy(rows)
