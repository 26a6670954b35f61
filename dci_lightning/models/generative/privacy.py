"""Removal of few patients' concepts, prototypes and novelty centroids from an export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dci_lightning.data.patients import count_patients, group_patients, select_common_keys, separate_images
from dci_lightning.data.records import Record
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.patient_means import (
    MAX_IMAGE_COUNT,
    PatientFeatures,
    remove_detector,
    replace_detector,
    replace_rare_entries,
)
from dci_lightning.models.causal.concepts import extract_concepts, remove_rare_concepts
from dci_lightning.models.causal.regions import REGIONS_PER_IMAGE, compute_salient_regions

PROTOTYPES, DETECTOR = "model.network.visual_dictionary.entries", "model.image_novelty"


def remove_rare_entries(
    config: dict[str, Any], weights: dict[str, Tensor], training: Sequence[Record] | None, model: VQAModel | None
) -> None:
    """Without `training` and `model`, any entry may be one patient's."""
    concepts = select_common_keys(count_patients(training or [], lambda record: extract_concepts(record.question)))
    remove_rare_concepts(config, concepts, weights["model.network.textual_dictionary.entries"], torch.zeros(()))
    mean_token = weights["model.network.token_normalizer.mean"]
    if model is None or not training:
        weights[PROTOTYPES][:] = mean_token
        remove_detector(weights, DETECTOR)
        return
    image_patients = group_patients([*separate_images(training)], lambda record: [record.image_hash])
    pooled, regions, patients = [], [], []
    for features in model.iterate_image_features(training, MAX_IMAGE_COUNT):
        pooled.append(features.pooled_output.cpu())
        regions.append(compute_salient_regions(features.tokens).flatten(0, 1).cpu())
        patients += [image_patients[image_hash] for image_hash in features.image_hashes]
    replace_detector(weights, DETECTOR, PatientFeatures(torch.cat(pooled), patients))
    if len(weights[PROTOTYPES]):
        region_patients = [group for group in patients for _ in range(REGIONS_PER_IMAGE)]
        weights[PROTOTYPES] = replace_rare_entries(
            weights[PROTOTYPES], PatientFeatures(torch.cat(regions), region_patients), mean_token
        )
