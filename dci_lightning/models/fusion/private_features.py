"""Removal of few patients' encoder features from an export: prototypes, contexts and novelty centroids."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dci_lightning.data.patients import group_patients, separate_images
from dci_lightning.data.records import Record
from dci_lightning.models.base.patient_means import (
    MAX_IMAGE_COUNT,
    PatientFeatures,
    remove_detector,
    replace_detector,
    replace_rare_entries,
)
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.causal.regions import compute_region_features
from dci_lightning.models.fusion.collator import BatchCollator
from dci_lightning.models.fusion.core import FusionCore
from dci_lightning.models.fusion.features import IMAGE_BATCH_SIZE, QUESTION_BATCH_SIZE

# An image takes its nearest context. Backgrounds are standardized, so none is nearest to this value.
UNUSED_CONTEXT_VALUE = 100.0
PROTOTYPES = "model.network.visual_dictionary.entries"
CONTEXTS = "model.network.intervention.contexts.entries"
MEAN_PATCH = "model.network.image_projection.token_normalizer.mean"
DETECTORS = ("model.image_novelty", "model.question_novelty")


def remove_features(weights: dict[str, Tensor]) -> None:
    """Without the training data, any entry may be one patient's."""
    weights[PROTOTYPES][:] = weights[MEAN_PATCH]
    if len(weights.get(CONTEXTS, ())):
        weights[CONTEXTS].zero_()
        # The last prior is the one that is conditioned on the context.
        weights["model.network.intervention.strengths"][-1] = 0
    for detector in DETECTORS:
        remove_detector(weights, detector)


def replace_rare_features(weights: dict[str, Tensor], model: FusionCore, training: Sequence[Record]) -> None:
    regions, backgrounds, images, questions = _encode_records(model, training)
    if len(weights[PROTOTYPES]):
        weights[PROTOTYPES] = replace_rare_entries(weights[PROTOTYPES], regions, weights[MEAN_PATCH])
    if len(contexts := weights.get(CONTEXTS, torch.empty(0))):
        is_unused = [not members for members in backgrounds.group_by_nearest(contexts)]
        weights[CONTEXTS] = replace_rare_entries(contexts, backgrounds, torch.zeros(()))
        weights[CONTEXTS][is_unused] = UNUSED_CONTEXT_VALUE
    for detector, features in zip(DETECTORS, (images, questions), strict=True):
        replace_detector(weights, detector, features)


@torch.no_grad()
def _encode_records(model: FusionCore, training: Sequence[Record]) -> list[PatientFeatures]:
    """Return the features of the regions, backgrounds, images and questions."""
    training = [*separate_images(training)]
    image_patients = group_patients(training, lambda record: [record.image_hash])
    sample = set(sorted(image_patients)[:MAX_IMAGE_COUNT])
    records = [record for record in training if record.image_hash in sample]
    regions, backgrounds, images, patients, region_patients = [], [], [], [], []
    with use_float32(model.eval().vision.device):
        collator = BatchCollator(model, records)
        for image_hashes, (pooled_output, patches), boxes in collator.iterate_image_features(model, IMAGE_BATCH_SIZE):
            features, is_used = compute_region_features(patches, boxes)
            regions.append(features[is_used])
            region_patients += [image_patients[image_hashes[index]] for index in is_used.nonzero()[:, 0].tolist()]
            backgrounds.append(model.network.compute_backgrounds(patches))
            images.append(pooled_output.clone())
            patients += [image_patients[image_hash] for image_hash in image_hashes]
        questions = [pooled for pooled, _ in collator.questions.iterate_features(model.text, QUESTION_BATCH_SIZE)]
    question_patients = [group for _, group in sorted(group_patients(records, lambda r: [r.question]).items())]
    parts = ((regions, region_patients), (backgrounds, patients), (images, patients), (questions, question_patients))
    return [PatientFeatures(torch.cat(batches).float().cpu(), groups) for batches, groups in parts]
