"""`DCI`, which connects the fusion model's parts to the rest of `VQAModel`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dci_lightning.data.patients import separate_images
from dci_lightning.data.records import Record, Splits
from dci_lightning.imaging.loading import ImageSource, read_image, resize_to_square
from dci_lightning.imaging.volumes import ImageSources
from dci_lightning.models import encoders
from dci_lightning.models.base import ImageFeatures, ModelOutput, read_pixels
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.base.recent_images import keep_recent_images
from dci_lightning.models.base.types import Gather
from dci_lightning.models.causal.strength_search import StrengthSearch
from dci_lightning.models.encoders import EncoderOutput, weight_files
from dci_lightning.models.fusion import dictionaries, figures, private_features, saliency, transfer
from dci_lightning.models.fusion.batch import LabeledBatch, ModelInputs
from dci_lightning.models.fusion.collator import BatchCollator, collate_uncached, group_images
from dci_lightning.models.fusion.core import FusionCore
from dci_lightning.models.fusion.features import (
    IMAGE_BATCH_SIZE,
    QUESTION_BATCH_SIZE,
    CachedQuestions,
    encode_image,
    encode_in_float32,
    require_image_capacity,
)
from dci_lightning.models.fusion.loss import DCILoss
from dci_lightning.models.fusion.network import NetworkOutput
from dci_lightning.models.fusion.padding import count_images, pad_batch
from dci_lightning.models.fusion.private_texts import remove_rare_texts
from dci_lightning.settings import Settings
from dci_lightning.utils.files import compute_hash


class DCI(FusionCore):
    # The hashes and features of the latest images that were asked about, which are kept for the next question.
    _latest_images: tuple[tuple[str, EncoderOutput], ...] = ()
    # The regions since the last optimizer step: several batches when gradients accumulate.
    _pending_regions: tuple[Tensor, ...] = ()

    def select_transferred_weights(
        self, config: dict[str, Any], weights: dict[str, Tensor], state: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        return transfer.select_transferred_weights(self.lexicon, config, weights, state)

    @classmethod
    def find_weight_files(cls, settings: Settings) -> dict[str, list[Path]]:
        return weight_files.find_weight_files(asdict(settings.encoders))

    @classmethod
    def list_deferred_imports(cls, settings: Settings) -> list[str]:
        return encoders.list_encoder_modules(settings.encoders)

    @classmethod
    def remove_private_state(
        cls, config: dict[str, Any], weights: dict[str, Tensor], training: Sequence[Record] | None, model: Self | None
    ) -> None:
        remove_rare_texts(config, weights, training)
        if model is None or training is None:
            private_features.remove_features(weights)
        else:
            private_features.replace_rare_features(weights, model, training)

    def collate(self, records: Sequence[Record], images: Sequence[ImageSources] | Tensor | None = None) -> LabeledBatch:
        has_groups, indices = self.summary.max_image_count > 1, torch.arange(len(records))
        shape = (3, self.image_size, self.image_size)
        if isinstance(images, Tensor) and images.shape[1:] == shape and images.dtype == torch.uint8:
            pixels = images.permute(0, 2, 3, 1)
            return collate_uncached(self, records, pixels, indices, indices[:, None] if has_groups else None)
        groups = self.list_images(records, images)
        if not (self.training or isinstance(images, Tensor)) and len({tuple(map(id, group)) for group in groups}) == 1:
            features, image_groups = self._encode_latest(groups[0], has_groups)
            return collate_uncached(self, records, features, 0 * indices, image_groups)
        keys = [[f"{row} {column}" for column in range(len(group))] for row, group in enumerate(groups)]
        pixels = read_pixels(chain.from_iterable(groups), self.image_size)
        return collate_uncached(self, records, pixels, indices, group_images(keys, has_groups)[1])

    def _encode_latest(self, sources: Sequence[ImageSource], has_groups: bool) -> tuple[EncoderOutput, Tensor | None]:
        is_trainable = any(parameter.requires_grad for parameter in self.vision.parameters())
        known, keys = {} if is_trainable else dict(self._latest_images), []
        for image in map(read_image, sources):
            keys.append(key := compute_hash(resize_to_square(image, self.image_size).tobytes()))
            if key not in known:
                known[key] = encode_image(self.vision, image)
        keys, image_groups = group_images([keys], has_groups)
        self._latest_images = keep_recent_images(known, keys)
        return EncoderOutput(*map(torch.cat, zip(*map(known.__getitem__, keys), strict=True))), image_groups

    def create_collator(self, records: Sequence[Record], augment: bool = False) -> BatchCollator:
        return BatchCollator(self, records, augment)

    def require_capacity(self, splits: Splits) -> None:
        training, validation = (
            {image.file_hash for record in splits.get(name, []) for image in record.images} for name in ("train", "val")
        )
        view_count = len(training) * (self.settings.encoders.views - 1)
        require_image_capacity(self.vision, len(training | validation), view_count)

    def create_objective(self) -> DCILoss:
        return DCILoss(self.settings.loss, self.network)

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        parameters = [*self.vision.parameters(), *self.text.parameters()]
        return {"encoders": parameters, "decoder": list(self.network.decoder.parameters())}

    def prepare_training(self, collator: BatchCollator, seed: int) -> None:
        self._pending_regions = ()
        if self.needs_feature_statistics:
            dictionaries.fit_feature_statistics(self, collator)
        dictionaries.initialize_dictionaries(self, collator, seed)

    def update_dictionaries(
        self, batch: LabeledBatch, output: NetworkOutput, gather: Gather, has_stepped: bool
    ) -> Tensor | None:
        dictionaries.update_contexts(self, output.patches, batch, gather)
        if not (len(self.network.visual_dictionary) and self.settings.network.visual_dictionary == "data"):
            return None
        regions = (
            *self._pending_regions,
            dictionaries.compute_batch_regions(output.patches, batch, self.summary.max_image_count),
        )
        self._pending_regions = () if has_stepped else regions
        return dictionaries.update_prototypes(self, gather(torch.cat(regions))) if has_stepped else None

    def get_prototypes(self) -> Tensor:
        return self.network.visual_dictionary()

    def call_with_static_shapes(self, function: Callable[[Any], Any], inputs: ModelInputs) -> NetworkOutput:
        if inputs.image_groups is not None:
            # `pad_batch` has no buckets for groups of images, so this runs without a graph.
            return type(self).forward(self, inputs)
        output = function(pad_batch(inputs, self.text.config["max_tokens"]))
        return output._replace(patches=output.patches[: count_images(inputs)])

    def calibrate(self, batches: Sequence[tuple[ModelOutput, Sequence[Record]]]) -> dict[str, float]:
        if (intervention := self.network.intervention) is None:
            return {}
        search = StrengthSearch(len(intervention.strengths), self.settings.network.intervention_strength)
        with use_float32(self.device):
            for output, records in batches:
                logits, log_priors, _ = self.network.decode(output.decoder_inputs, adjust=False)
                assert log_priors is not None
                candidates = self.get_candidates(records)
                is_accepted = candidates.find_columns([record.accepted_answers for record in records])
                search.to(self.device).update(logits, log_priors, candidates, is_accepted.to(self.device))
        intervention.strengths.copy_(search.compute())
        return dict(
            zip(("intervention/question", "intervention/context"), intervention.strengths.tolist(), strict=False)
        )

    def draw_figures(
        self, collator: BatchCollator, samples: Sequence[tuple[Any, Any]], rows: slice
    ) -> dict[str, np.ndarray]:
        pictures = {}
        if len(self.network.visual_dictionary):
            pictures["dictionary/nearest_training_crops"] = figures.draw_prototype_crops(self, collator)
        for name in ("image", "question") if samples and self.settings.network.backdoor else ():
            attention = [
                getattr(output, f"{name}_attention")[getattr(batch.inputs, f"{name}_indices")]
                for batch, output in samples
            ]
            pictures[f"attention/{name}"] = figures.draw_attention(torch.cat(attention)[rows], self.concepts)
        return pictures

    @contextmanager
    def _use_evaluation_mode(self) -> Iterator[None]:
        was_training = self.training
        try:
            with torch.no_grad(), use_float32(self.eval().device):
                yield
        finally:
            self.train(was_training)

    def iterate_image_features(self, records: Sequence[Record], limit: int | None = None) -> Iterator[ImageFeatures]:
        selected = sorted({record.image_hash: record for record in separate_images(records)}.items())[:limit]
        batches = BatchCollator(self, [record for _, record in selected]).iterate_image_features(self, IMAGE_BATCH_SIZE)
        for _ in range(0, len(selected), IMAGE_BATCH_SIZE):
            with self._use_evaluation_mode():
                image_hashes, features, _ = next(batches)
            yield ImageFeatures(image_hashes, *features)

    def encode_images(self, images: Sequence[ImageSource]) -> Tensor:
        with self._use_evaluation_mode():
            return encode_in_float32(self.vision, read_pixels(images, self.image_size)).pooled_output

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        with self._use_evaluation_mode():
            batches = CachedQuestions(self.text, texts).iterate_features(self.text, QUESTION_BATCH_SIZE, texts)
            return torch.cat([pooled_output.to(self.device) for pooled_output, _ in batches])

    def get_image_normalizers(self) -> Sequence[Any]:
        return self.network.image_projection.pooled_normalizer, self.network.image_projection.token_normalizer

    def compute_heatmaps(self, batch: LabeledBatch) -> tuple[NetworkOutput, Tensor]:
        return saliency.compute_heatmaps(self, batch)

    def get_dictionary_attention(self, output: NetworkOutput) -> tuple[list[float], list[float]]:
        if output.image_attention is None or output.question_attention is None:
            return [], []
        attention = ((output.image_attention[0] + output.question_attention[0]) / 2).tolist()
        return attention[: len(self.network.visual_dictionary)], attention[len(self.network.visual_dictionary) :]
