"""Cached model inputs: the output of an encoder's frozen part, or a fully trainable vision encoder's pixels."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from PIL.Image import Image
from torch import Tensor

from dci_lightning.imaging.augmentation import AUGMENTATION_VERSION, Augmentation
from dci_lightning.imaging.loading import (
    DECODER_VERSION,
    resize_to_square,
)
from dci_lightning.models.base import read_pixels
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.encoders.base import Encoder, TextEncoder, VisionEncoder, pad_sequences
from dci_lightning.models.encoders.pair import concatenate_outputs
from dci_lightning.models.fusion.batch import EncoderOutput, ImageInputs
from dci_lightning.utils.cache_limit import require_capacity
from dci_lightning.utils.files import compute_hash
from dci_lightning.utils.tensor_cache import CachedEntries, CacheEntry, TensorCache

# Part of the cache key. Increment it when a change here alters the features or their layout.
FEATURES_VERSION = 2
IMAGE_BATCH_SIZE = 16
QUESTION_BATCH_SIZE = 256


@torch.no_grad()
def encode_in_float32(encoder: Encoder, *inputs: Tensor | list[Tensor]) -> EncoderOutput:
    with use_float32(encoder.device):
        return encoder(*apply_to_collection(inputs, Tensor, Tensor.to, encoder.device))


def encode_image(encoder: VisionEncoder, image: Image) -> EncoderOutput:
    """Encode one image, resized for each of the encoder's components as it is for the cache."""
    return concatenate_outputs(
        [
            encode_in_float32(component, torch.from_numpy(resize_to_square(image, component.image_size))[None])
            for component in encoder.components
        ]
    )


@torch.no_grad()
def _run_frozen_part(encoder: Encoder, *inputs: Tensor) -> list[CacheEntry]:
    """For each input, `pooled_output` and `tokens` if `encoder` is frozen, and otherwise `hidden_states`."""
    if encoder.frozen:
        return [EncoderOutput(*output)._asdict() for output in zip(*encode_in_float32(encoder, *inputs), strict=True)]
    with use_float32(encoder.device):
        hidden_states = encoder.compute_hidden_states(*(tensor.to(encoder.device) for tensor in inputs))
    return [{"hidden_states": states} for states in hidden_states]


def _augment_pixels(pixels: Tensor, image_hashes: Sequence[str], views: Sequence[int]) -> Tensor:
    """Transform each image of `pixels` to its view. View 0 is the original."""
    if not any(views):
        return pixels
    images = [
        Augmentation.from_view(image_hash, view).transform_pixels(image) if view else image
        for image, image_hash, view in zip(pixels.numpy(), image_hashes, views, strict=True)
    ]
    return torch.from_numpy(np.stack(images))


def load_image_entries(encoder: VisionEncoder, paths: Mapping[str, Path], view: int = 0) -> CachedEntries:
    """By image hash, the output of `encoder`'s frozen part for `view`, or the original `pixels` if it has none."""

    def compute(image_hashes: Sequence[str]) -> list[CacheEntry]:
        pixels = read_pixels((paths[image_hash] for image_hash in image_hashes), encoder.image_size)
        if not encoder.is_cached:
            return [{"pixels": image} for image in pixels]
        return _run_frozen_part(encoder, _augment_pixels(pixels, image_hashes, [view] * len(pixels)))

    if encoder.is_cached:
        augmentation = [AUGMENTATION_VERSION, view] if view else []
        cache = TensorCache("image-features", [encoder.fingerprint, DECODER_VERSION, FEATURES_VERSION, *augmentation])
    else:
        cache = TensorCache("pixels", [encoder.image_size, DECODER_VERSION])
    return CachedEntries(cache, {key: key for key in sorted(paths)}, compute, IMAGE_BATCH_SIZE)


def require_image_capacity(encoder: VisionEncoder, image_count: int, augmented_view_count: int) -> None:
    """Raise a UserError if that many original images and augmented views exceed the cache's limit."""
    entry_count = image_count + (augmented_view_count if encoder.is_cached else 0)
    require_capacity(entry_count * sum(map(_get_entry_bytes, encoder.components)))


def _get_entry_bytes(encoder: VisionEncoder) -> int:
    if encoder.frozen:
        return (encoder.pooled_dim + encoder.grid**2 * encoder.token_dim) * torch.float32.itemsize
    pixels = torch.zeros(1, encoder.image_size, encoder.image_size, 3, dtype=torch.uint8)
    return _run_frozen_part(encoder, pixels)[0]["hidden_states"].nbytes if encoder.is_cached else pixels.nbytes


class CachedImages:
    """The cached inputs of a vision encoder's trainable part, for each view of each image.

    Args:
        encoder: Only its cache entries are kept.
        paths: The image files, by image hash.
        view_count: The number of views to cache, including the original. Above 1, an encoder with no frozen part has
            unlimited views, which are computed from the cached pixels.
    """

    def __init__(self, encoder: VisionEncoder, paths: Mapping[str, Path], view_count: int = 1) -> None:
        require_image_capacity(encoder, len(paths), len(paths) * (view_count - 1))
        self.has_cached_views = encoder.is_cached
        self.view_count = view_count if self.has_cached_views or view_count == 1 else sys.maxsize
        # By component, then by view.
        self.cached_entries = [
            [load_image_entries(component, paths, view) for view in range(view_count if self.has_cached_views else 1)]
            for component in encoder.components
        ]

    def choose_views(self, image_hashes: Sequence[str], seed: object) -> list[int]:
        """An image's view depends only on it and on `seed`, and so not on the other images of a rank's batch."""
        return [int(compute_hash([seed, image_hash]), 16) % self.view_count for image_hash in image_hashes]

    def collate(self, image_hashes: Sequence[str], views: Sequence[int]) -> ImageInputs:
        outputs, inputs = [], []
        for entries_by_view in self.cached_entries:
            entries = [
                entries_by_view[view if self.has_cached_views else 0].entries[image_hash]
                for image_hash, view in zip(image_hashes, views, strict=True)
            ]
            tensors = {name: torch.stack([entry[name] for entry in entries]) for name in entries[0]}
            if "pixels" in tensors:
                inputs.append(_augment_pixels(tensors["pixels"], image_hashes, views))
            elif "hidden_states" in tensors:
                inputs.append(tensors["hidden_states"])
            else:
                outputs.append(EncoderOutput(**tensors))
        if outputs:
            return concatenate_outputs(outputs)
        return inputs if len(inputs) > 1 else inputs[0]


def load_question_entries(encoder: TextEncoder, token_ids: Mapping[str, Tensor]) -> CachedEntries:
    """By question text, the unpadded output of `encoder`'s frozen part."""
    keys = {text: compute_hash(text) for text in token_ids}
    token_ids_by_key = {keys[text]: ids for text, ids in token_ids.items()}

    def compute(missing_keys: Sequence[str]) -> list[CacheEntry]:
        sequences = [token_ids_by_key[key] for key in missing_keys]
        name = "tokens" if encoder.frozen else "hidden_states"
        entries = zip(sequences, _run_frozen_part(encoder, *pad_sequences(sequences)), strict=True)
        return [entry | {name: entry[name][: len(ids)]} for ids, entry in entries]

    cache = TensorCache("question-features", [encoder.fingerprint, FEATURES_VERSION])
    return CachedEntries(cache, keys, compute, QUESTION_BATCH_SIZE)


class CachedQuestions:
    """The inputs of a text encoder's trainable part for each of `texts`: cached outputs, or token ids."""

    def __init__(self, encoder: TextEncoder, texts: Iterable[str]) -> None:
        # Sorted by length, so that encoding batches need little padding.
        self.texts = sorted(set(texts), key=lambda text: (len(text), text))
        token_ids = dict(zip(self.texts, encoder.tokenize(self.texts), strict=True))
        self.cached = load_question_entries(encoder, token_ids) if encoder.is_cached else None
        self.token_ids = {} if encoder.is_cached else {text: ids.numpy() for text, ids in token_ids.items()}

    def collate(self, texts: Sequence[str]) -> tuple[Tensor | EncoderOutput, Tensor]:
        if self.cached is None:
            return pad_sequences([torch.from_numpy(self.token_ids[text]) for text in texts])
        entries = [self.cached.entries[text] for text in texts]
        if "hidden_states" in entries[0]:
            return pad_sequences([entry["hidden_states"] for entry in entries])
        tokens, mask = pad_sequences([entry["tokens"] for entry in entries])
        return EncoderOutput(torch.stack([entry["pooled_output"] for entry in entries]), tokens), mask

    def iterate_features(
        self, encoder: TextEncoder, batch_size: int, texts: Sequence[str] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of pooled outputs and unpadded tokens, by default for all texts in sorted order."""
        for batch in batched(texts or sorted(self.texts), batch_size):
            questions, mask = self.collate(batch)
            if not isinstance(questions, EncoderOutput):
                questions = encoder(questions.to(encoder.device), mask := mask.to(encoder.device))
            yield questions.pooled_output, questions.tokens[mask]
