"""The reference baselines on a DataModule's test split, with a model's encoders."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dci_lightning.audit.weighted_probe import predict_weighted_probe
from dci_lightning.data.records import Record, merge_validation
from dci_lightning.data.source import RecordSource
from dci_lightning.evaluation.baselines import Features, predict_kernel_ridge, predict_question_only
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.image_groups import describe_records

BASELINE_NAMES = ("question_only", "kernel_ridge", "weighted_probe")
GRID_SIZE = 4


def compute_reference_baselines(
    model: VQAModel, data: RecordSource, is_refit: bool = False
) -> dict[str, dict[str, Any]]:
    """Return the test scores of `predict_reference_baselines`, with intervals."""
    return {
        name: score_predictions(data.get_records("test"), predictions, intervals=True)
        for name, predictions in predict_reference_baselines(model, data, is_refit).items()
    }


def predict_reference_baselines(model: VQAModel, data: RecordSource, is_refit: bool) -> dict[str, list[str]]:
    """Return each baseline's answers to the test split.

    Args:
        model: Trained or not. Only its encoders are used, and without them only `question_only` is fitted.
        data: A DataModule with a training and a test split.
        is_refit: Whether the baselines that select nothing on validation data also train on it.
    """
    train, test = (merge_validation(data.splits) if is_refit else data.splits)["train"], data.get_records("test")
    predictions = {"question_only": predict_question_only(train, test)}
    if model.encoder_states.keys() == {"vision", "text"}:
        predictions["kernel_ridge"] = predict_kernel_ridge(train, test, partial(_extract_features, model))
        splits = data.splits["train"], data.splits.get("val", []), test
        predictions["weighted_probe"] = predict_weighted_probe(model, *splits, predictions["question_only"])
    return predictions


def _extract_features(model: VQAModel, records: Sequence[Record]) -> Features:
    image_indices = np.unique([record.image_hash for record in records], return_inverse=True)[1]
    texts = sorted({record.question for record in records})
    pooled, grids = [], []
    for features in model.iterate_image_features(records):
        pooled.append(features.pooled_output.cpu())
        grids.append(features.pool_patches(GRID_SIZE).flatten(1).cpu())
    question_indices = np.array([bisect_left(texts, record.question) for record in records])
    views = describe_records([torch.cat(batches).float() for batches in (pooled, grids)], records)
    # Every call must give the same views, although only some records may have a trend.
    views = [*views, *map(torch.zeros_like, views)][: 4 if model.summary.max_image_count > 1 else 2]
    return Features(
        model.encode_texts(texts).cpu().numpy(), question_indices, [v.numpy() for v in views], image_indices
    )
