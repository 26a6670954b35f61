"""The reference baselines on a DataModule's test split, with a model's encoders."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dci_lightning.data.records import Record
from dci_lightning.data.source import RecordSource
from dci_lightning.evaluation.baselines import Features, predict_kernel_ridge, predict_question_only
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.models.base import VQAModel

BASELINE_NAMES = ("question_only", "kernel_ridge")
GRID_SIZE = 4


def compute_reference_baselines(
    model: VQAModel, data: RecordSource, train: Sequence[Record] | None = None
) -> dict[str, dict[str, Any]]:
    """Fit `question_only` and `kernel_ridge` on the training split, and return their test scores with intervals.

    Args:
        model: Trained or not. Only its encoders are used, through the feature cache if they are frozen.
        data: A DataModule with a training and a test split.
        train: The records to fit on, in place of the training split.
    """
    test = data.get_records("test")
    return {
        name: score_predictions(test, predictions, intervals=True)
        for name, predictions in predict_reference_baselines(model, train or data.get_records("train"), test).items()
    }


def predict_reference_baselines(
    model: VQAModel, train: Sequence[Record], test: Sequence[Record]
) -> dict[str, list[str]]:
    """Return each baseline's answers to `test`. Those that read images need a model that exposes its features."""
    predictions = {"question_only": predict_question_only(train, test)}
    if model.encoder_states.keys() == {"vision", "text"}:
        predictions["kernel_ridge"] = predict_kernel_ridge(train, test, partial(_extract_features, model))
    return predictions


def _extract_features(model: VQAModel, records: Sequence[Record]) -> Features:
    image_indices = np.unique([record.image_hash for record in records], return_inverse=True)[1]
    texts = sorted({record.question for record in records})
    pooled, grids = [], []
    for features in model.iterate_image_features(records):
        pooled.append(features.pooled_output.cpu())
        grids.append(features.pool_patches(GRID_SIZE).flatten(1))
    question_indices = np.array([bisect_left(texts, record.question) for record in records])
    views = [torch.cat(batches).float().numpy() for batches in (pooled, grids)]
    return Features(model.encode_texts(texts).cpu().numpy(), question_indices, views, image_indices)
