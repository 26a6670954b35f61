"""Fitting of the detectors with which a model abstains."""

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.callbacks.task import DCITask, get_task
from dci_lightning.models.causal.clustering import cluster_features
from dci_lightning.models.collator import BatchCollator
from dci_lightning.models.dci import DCI
from dci_lightning.models.features import IMAGE_BATCH_SIZE, QUESTION_BATCH_SIZE, encode_in_float32
from dci_lightning.models.novelty import CENTROID_COUNT, VALIDATION_QUANTILE, NoveltyDetector
from dci_lightning.models.precision import use_float32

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


class NoveltyCalibration(Callback):
    """Takes the centroids from the training split, and the thresholds from the validation split if there is one."""

    def __init__(self) -> None:
        self.is_first_fit = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_first_fit = True

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._fit_detectors(get_task(pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (task := get_task(pl_module)).data is not None and "val" not in task.data.splits:
            task.model.eval()
            self._fit_detectors(task)
            task.model.train()

    @torch.no_grad()
    def _fit_detectors(self, task: DCITask) -> None:
        assert task.data is not None
        model, collators = (
            task.model,
            [task.get_collator(name) for name in ("train", "val") if name in task.data.splits],
        )
        with use_float32(model.vision.device):
            for encoder, detector, encode, encode_probes, margin in (
                (model.vision, model.image_novelty, _encode_images, _encode_probe_images, IMAGE_MARGIN),
                (model.text, model.question_novelty, _encode_questions, _encode_probe_questions, QUESTION_MARGIN),
            ):
                if self.is_first_fit or not encoder.frozen:
                    _fit_centroids(detector, encode(model, collators[0]))
                    for collator in collators[1:]:
                        _fit_threshold(detector, encode(model, collator), encode_probes(model), margin)
        self.is_first_fit = False


def _encode_images(model: DCI, collator: BatchCollator) -> Tensor:
    limit = MAX_FROZEN_SAMPLES if model.vision.frozen else MAX_TRAINABLE_IMAGES
    batches = collator.iterate_image_features(model, IMAGE_BATCH_SIZE, limit)
    return torch.cat([features.pooled_output.clone() for _, features, _ in batches])


def _encode_questions(model: DCI, collator: BatchCollator) -> Tensor:
    limit = MAX_FROZEN_SAMPLES if model.text.frozen else MAX_TRAINABLE_QUESTIONS
    return torch.cat([pooled for pooled, _ in collator.iterate_question_features(model, QUESTION_BATCH_SIZE, limit)])


def _encode_probe_images(model: DCI) -> Tensor:
    """Black, gray, white and noise."""
    shape = (model.vision.image_size, model.vision.image_size, 3)
    images = [*(np.full(shape, level) for level in (0, 128, 255)), np.random.default_rng(0).integers(256, size=shape)]
    return encode_in_float32(model.vision, torch.tensor(np.stack(images), dtype=torch.uint8)).pooled_output


def _encode_probe_questions(model: DCI) -> Tensor:
    return model.text(*model.text.prepare_inputs(PROBE_QUESTIONS)).pooled_output


def _fit_centroids(detector: NoveltyDetector, features: Tensor) -> None:
    # The loss check reports features that are not finite.
    features = F.normalize(features.nan_to_num(0, 0, 0))
    count = min(CENTROID_COUNT, max(1, len(features) // SAMPLES_PER_CENTROID))
    detector.centroids.zero_()[:count] = F.normalize(cluster_features(features, count, seed=0))


def _fit_threshold(detector: NoveltyDetector, features: Tensor, probes: Tensor, margin: float) -> None:
    familiar = detector.compute_distances(features).quantile(VALIDATION_QUANTILE)
    probe_distances = detector.compute_distances(probes)
    # Below the nearest probe, if the encoder separates that from the validation data.
    gap = torch.minimum(margin * (probe_distances.median() - familiar), 0.9 * (probe_distances.min() - familiar))
    detector.threshold.copy_((familiar + gap.clamp(min=0.1 * familiar)).clamp(min=MIN_THRESHOLD))
