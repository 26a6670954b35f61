"""Batches of cached image features and prompts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from dci_lightning.data.answers import is_yes_or_no, normalize_text
from dci_lightning.data.records import Record
from dci_lightning.imaging.loading import DECODER_VERSION, ImageSource
from dci_lightning.models.base import Batch, read_pixels
from dci_lightning.models.generative.backbone import Backbone
from dci_lightning.utils.tensor_cache import CachedEntries, CacheEntry, TensorCache

# Part of the cache key. Increment it when a change alters the features or their layout.
FEATURES_VERSION = 1
# A CPU gains nothing from larger batches, which would only raise the peak memory.
IMAGE_BATCH_SIZES = {"cpu": 1, "cuda": 8}
MAX_RIVAL_COUNT = 3


class GenerativeInputs(NamedTuple):
    """B questions about I distinct images.

    Attributes:
        pooled, tokens: The stacked entries of `Backbone.encode_images`.
        image_indices: Each question's images.
        targets: In training, each question's answer, followed by the rivals that an estimator's offsets apply to.
    """

    pooled: Tensor
    tokens: Tensor
    image_indices: list[tuple[int, ...]]
    questions: list[str]
    choices: list[tuple[str, ...]]
    targets: list[tuple[str, ...]]


def encode_sources(backbone: Backbone, sources: Iterable[ImageSource]) -> list[CacheEntry]:
    pixels = read_pixels(sources, backbone.settings.image_size)
    batches = pixels.split(IMAGE_BATCH_SIZES.get(backbone.device.type, 1))
    return [entry for batch in batches for entry in backbone.encode_images([*map(Image.fromarray, batch.numpy())])]


def load_image_entries(backbone: Backbone, paths: Mapping[str, Path]) -> CachedEntries:
    """`paths` are by image hash."""
    settings = backbone.settings
    recipe = [backbone.revision, settings.frozen_dtype, settings.image_size, DECODER_VERSION, FEATURES_VERSION]
    return CachedEntries(
        TensorCache("image-features", recipe),
        {key: key for key in sorted(paths)},
        lambda keys: encode_sources(backbone, [paths[key] for key in keys]),
        max(IMAGE_BATCH_SIZES.values()),
    )


def create_batch(
    records: Sequence[Record],
    key_lists: Sequence[Sequence[str]],
    entries: Mapping[str, CacheEntry],
    rivals: Mapping[str, Sequence[str]] | None = None,
) -> Batch:
    """`key_lists` has the keys in `entries` of each record's images. `rivals` is given for training batches."""
    indices = {key: index for index, key in enumerate(dict.fromkeys(key for keys in key_lists for key in keys))}
    inputs = GenerativeInputs(
        torch.stack([entries[key]["pooled"] for key in indices]),
        torch.stack([entries[key]["tokens"] for key in indices]),
        [tuple(indices[key] for key in keys) for keys in key_lists],
        [record.question for record in records],
        [tuple(record.choices) for record in records],
        [] if rivals is None else [(record.answer, *rivals.get(record.id, ())) for record in records],
    )
    return Batch(inputs, records)


def find_rivals(training: Sequence[Record]) -> dict[str, list[str]]:
    """By record id, its other choices, or the most frequent other answers to its question."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in training:
        counts[normalize_text(record.question)][normalize_text(record.answer)] += 1
    frequent = {key: [text for text, _ in answers.most_common(MAX_RIVAL_COUNT + 1)] for key, answers in counts.items()}
    known, rivals = {text for answers in counts.values() for text in answers}, {}
    for record in training:
        texts = ["yes", "no"] if is_yes_or_no(record.answer) else frequent[normalize_text(record.question)]
        others = [t for t in map(normalize_text, record.choices or texts) if t != normalize_text(record.answer)]
        rivals[record.id] = [text for text in dict.fromkeys(others) if text in known][:MAX_RIVAL_COUNT]
    return rivals


class GenerativeCollator:
    """Holds only cache entries and texts, so that a worker process can have a copy."""

    def __init__(
        self, backbone: Backbone, records: Sequence[Record], rivals: Mapping[str, Sequence[str]] | None
    ) -> None:
        self.records, self.rivals = records, rivals
        paths = {image.file_hash: image.path for record in records for image in record.images}
        self.images = load_image_entries(backbone, paths)

    def __call__(self, records: Sequence[Record]) -> Batch:
        key_lists = [[image.file_hash for image in record.images] for record in records]
        return create_batch(records, key_lists, self.images.entries, self.rivals)
