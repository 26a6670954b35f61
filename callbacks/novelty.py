"""Fitting of the detectors with which a model abstains."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.callbacks.task import DCITask
from dci_lightning.data.records import Record
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.novelty import CENTROID_COUNT, VALIDATION_QUANTILE, NoveltyDetector
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.causal.clustering import cluster_features

# A trainable encoder's detector is fitted again after each epoch, so it gets a smaller sample.
MAX_FROZEN_SAMPLES = 4096
MAX_TRAINABLE_IMAGES, MAX_TRAINABLE_QUESTIONS = 96, 512
# On average: a centroid may be a single input, so an export recomputes them.
SAMPLES_PER_CENTROID = 8
# A threshold lies this far from that quantile toward the median distance of the probes, which set the encoder's scale.
IMAGE_MARGIN, QUESTION_MARGIN = 0.5, 0.2
MIN_THRESHOLD = 1e-4
PROBE_QUESTIONS = (
    "Who wrote that song?",
    "How do I repair a bicycle tire?",
    "When does the next train leave?",
    "Give me a recipe for soup",
    "zzz qqq xkcd",
)


class NoveltyCalibration:
    """Takes the centroids from the training split, and the thresholds from the validation split if there is one."""

    def __init__(self) -> None:
        self.is_first_fit = True

    def fit_detectors(self, task: DCITask) -> None:
        assert task.data is not None
        model, splits = task.model, task.data.splits
        for modality, name, encode, encode_probes, margin in (
            ("vision", "image_novelty", _encode_images, _encode_probe_images, IMAGE_MARGIN),
            ("text", "question_novelty", _encode_questions, _encode_probe_questions, QUESTION_MARGIN),
        ):
            is_frozen = model.encoder_states.get(modality) == "frozen"
            if (detector := getattr(model, name, None)) is not None and (self.is_first_fit or not is_frozen):
                with use_float32(model.device):
                    _fit_centroids(detector, encode(model, splits["train"], is_frozen))
                    if "val" in splits:
                        features = encode(model, splits["val"], is_frozen)
                        # A question is novel if any of its images is.
                        input_count = fmean(r.image_count for r in splits["val"]) if modality == "vision" else 1
                        quantile = VALIDATION_QUANTILE ** (1 / input_count)
                        _fit_threshold(detector, features, encode_probes(model), margin, quantile)
        self.is_first_fit = False


def _encode_images(model: VQAModel, records: Sequence[Record], is_frozen: bool) -> Tensor:
    batches = model.iterate_image_features(records, MAX_FROZEN_SAMPLES if is_frozen else MAX_TRAINABLE_IMAGES)
    return torch.cat([features.pooled_output.clone() for features in batches])


def _encode_questions(model: VQAModel, records: Sequence[Record], is_frozen: bool) -> Tensor:
    texts, limit = sorted({r.question for r in records}), MAX_FROZEN_SAMPLES if is_frozen else MAX_TRAINABLE_QUESTIONS
    return model.encode_texts(texts[:: -(-len(texts) // limit)])


def _encode_probe_images(model: VQAModel) -> Tensor:
    """Black, gray, white and noise."""
    shape = (model.image_size, model.image_size, 3)
    images = [*(np.full(shape, level) for level in (0, 128, 255)), np.random.default_rng(0).integers(256, size=shape)]
    return model.encode_images([Image.fromarray(image.astype(np.uint8)) for image in images])


def _encode_probe_questions(model: VQAModel) -> Tensor:
    return model.encode_texts(PROBE_QUESTIONS)


def _fit_centroids(detector: NoveltyDetector, features: Tensor) -> None:
    # The loss check reports features that are not finite.
    features = F.normalize(features.nan_to_num(0, 0, 0))
    count = min(CENTROID_COUNT, max(1, len(features) // SAMPLES_PER_CENTROID))
    detector.centroids.zero_()[:count] = F.normalize(cluster_features(features, count, seed=0))


def _fit_threshold(detector: NoveltyDetector, features: Tensor, probes: Tensor, margin: float, quantile: float) -> None:
    in_distribution_quantile = detector.compute_distances(features).quantile(quantile)
    probe_distances = detector.compute_distances(probes)
    # Below the nearest probe, if the encoder separates that from the validation data.
    gap = torch.minimum(
        margin * (probe_distances.median() - in_distribution_quantile),
        0.9 * (probe_distances.min() - in_distribution_quantile),
    )
    detector.threshold.copy_(
        (in_distribution_quantile + gap.clamp(min=0.1 * in_distribution_quantile)).clamp(min=MIN_THRESHOLD)
    )
