"""Which columns and image appearances predict the answer, and which representations reveal them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import recall_score
from torch.nn import functional as F

from dci_lightning.audit.probes import RIDGE_ALPHA, ModelOutputs
from dci_lightning.audit.rows import collect_columns
from dci_lightning.data.records import Record
from dci_lightning.debiasing.appearance import Appearance, discover_strata
from dci_lightning.evaluation.association import measure_answer_gain
from dci_lightning.models.base import VQAModel
from dci_lightning.models.causal.clustering import cluster_features, find_nearest_indices

CLUSTER_COUNT = 8
REPRESENTATIONS = {"X": "fused", "I": "instrument", "C": "confounder"}


def audit_confounders(
    model: VQAModel,
    train: Sequence[Record],
    test: Sequence[Record],
    train_outputs: ModelOutputs,
    test_outputs: ModelOutputs,
) -> dict[str, dict[str, Any]]:
    """One entry for each declared column, for clusters of appearance, and for any discovered strata."""
    labels = {f"column/{name}": values for name, values in collect_columns([*train, *test]).items()}
    if "vision" in model.encoder_states:
        labels |= _label_appearances(model, train, test)
    results = {}
    for name, column in labels.items():
        train_labels, test_labels = column[: len(train)], column[len(train) :]
        # A test value that training lacks cannot be read by any probe.
        known = sorted(set(train_labels) & set(test_labels))
        results[name] = {
            "answer_gain": measure_answer_gain(train, train_labels),
            "chance": 100 / len(known) if known else None,
        }
        for symbol, field in REPRESENTATIONS.items():
            inputs: np.ndarray = getattr(train_outputs, field)
            score = None
            if len(known) > 1 and inputs.size:
                probe = RidgeClassifier(RIDGE_ALPHA, class_weight="balanced").fit(inputs, train_labels)
                predictions = probe.predict(getattr(test_outputs, field))
                score = 100 * float(recall_score(test_labels, predictions, labels=known, average="macro"))
            results[name][f"read_from_{symbol}"] = score
    return results


def _label_appearances(model: VQAModel, train: Sequence[Record], test: Sequence[Record]) -> dict[str, list[str]]:
    labels = {}
    train_appearance, test_appearance = (Appearance.from_records(model, split) for split in (train, test))
    splits = (train_appearance, train), (test_appearance, test)
    features = [F.normalize(appearance.features.float()) for appearance, _ in splits]
    centroids = cluster_features(features[0], min(CLUSTER_COUNT, len(features[0])), seed=0)
    labels["appearance/clusters"] = [
        str(index)
        for images, (appearance, split) in zip(features, splits, strict=True)
        for index in find_nearest_indices(images, centroids)[appearance.get_image_indices(split)].tolist()
    ]
    if (classifier := discover_strata(train, train_appearance)) and classifier.is_confounder:
        labels["appearance/discovered"] = [name for split in splits for name in classifier.assign_strata(*split)]
    return labels
