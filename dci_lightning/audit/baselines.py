"""The reference baselines on a DataModule's test split, with a model's encoders."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from dci_lightning.data.records import Record
from dci_lightning.data.source import RecordSource
from dci_lightning.evaluation.baselines import Features, predict_kernel_ridge, predict_question_only
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.models.batch import EncoderOutput
from dci_lightning.models.collator import BatchCollator, deduplicate
from dci_lightning.models.dci import DCI
from dci_lightning.models.features import IMAGE_BATCH_SIZE, QUESTION_BATCH_SIZE, encode_in_float32

BASELINE_NAMES = ("question_only", "kernel_ridge")
GRID_SIZE = 4


def compute_reference_baselines(
    model: DCI, data: RecordSource, train: Sequence[Record] | None = None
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


def predict_reference_baselines(model: DCI, train: Sequence[Record], test: Sequence[Record]) -> dict[str, list[str]]:
    """Return each baseline's answers to `test`."""
    was_training = model.training
    try:
        kernel_ridge = predict_kernel_ridge(train, test, partial(_extract_features, model.eval()))
    finally:
        model.train(was_training)
    return dict(zip(BASELINE_NAMES, (predict_question_only(train, test), kernel_ridge), strict=True))


def _extract_features(model: DCI, records: Sequence[Record]) -> Features:
    collator = BatchCollator(model, records)
    image_hashes, image_indices = deduplicate(record.image_hash for record in records)
    texts, question_indices = deduplicate(record.question for record in records)
    pooled, grids, questions = [], [], []
    for start in range(0, len(image_hashes), IMAGE_BATCH_SIZE):
        images, _ = collator.collate_images(image_hashes[start : start + IMAGE_BATCH_SIZE])
        output = images if isinstance(images, EncoderOutput) else encode_in_float32(model.vision, images)
        feature_maps = output.tokens.float().mT.unflatten(2, (model.vision.grid, -1))
        pooled.append(output.pooled_output.cpu())
        grids.append(F.adaptive_avg_pool2d(feature_maps.cpu(), min(GRID_SIZE, model.vision.grid)).flatten(1))
    for start in range(0, len(texts), QUESTION_BATCH_SIZE):
        inputs, mask = collator.collate_questions(texts[start : start + QUESTION_BATCH_SIZE])
        output = inputs if isinstance(inputs, EncoderOutput) else encode_in_float32(model.text, inputs, mask)
        questions.append(output.pooled_output.cpu())
    images_by_view = [_concatenate(pooled), _concatenate(grids)]
    return Features(_concatenate(questions), question_indices.numpy(), images_by_view, image_indices.numpy())


def _concatenate(batches: list[torch.Tensor]) -> np.ndarray:
    return torch.cat(batches).float().numpy()
