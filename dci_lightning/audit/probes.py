"""A model's outputs on a set of records, their calibration, and linear probes of the instrument."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import r2_score
from torchmetrics.functional.classification import binary_calibration_error

from dci_lightning.audit.evidence import measure_correctness
from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import create_evaluation_batches
from dci_lightning.models.base import Batch, VQAModel
from dci_lightning.models.base.batches import iterate_batches
from dci_lightning.utils.progress import report_progress

CALIBRATION_BIN_COUNT = 10
RIDGE_ALPHA = 10.0


class ModelOutputs(NamedTuple):
    """One row for each record, in the records' order. A representation that the model lacks has no columns.

    Attributes:
        is_correct: Whether the answer that is extracted from `text` is correct.
    """

    is_correct: np.ndarray
    text: np.ndarray
    target: np.ndarray
    confidence: np.ndarray
    fused: np.ndarray
    instrument: np.ndarray
    confounder: np.ndarray


def iterate_record_batches(model: VQAModel, records: Sequence[Record]) -> Iterator[tuple[list[int], Batch]]:
    """Yield record indices, and their batch on the model's device."""
    index_lists = create_evaluation_batches(records)
    batches = iterate_batches(model, ([records[index] for index in indices] for indices in index_lists))
    return zip(index_lists, batches, strict=True)


@torch.no_grad()
def compute_outputs(model: VQAModel, records: Sequence[Record], description: str) -> ModelOutputs:
    """`description` names `records` in progress messages."""
    order, parts = [], []
    with report_progress(f"Answering {len(records):,} {description}", len(records)) as add_completed:
        for indices, batch in iterate_record_batches(model, records):
            answers = model.predict_answers(output := model.infer(batch.inputs), batch.records)
            latents = (output.fused, output.instrument, output.confounder)
            order += indices
            parts.append(
                (
                    np.array([answer.answer for answer in answers], object),
                    [model.answers.get_index(record.answer) for record in batch.records],
                    [answer.confidence for answer in answers],
                    *(np.empty((len(indices), 0)) if latent is None else latent.cpu().numpy() for latent in latents),
                )
            )
            add_completed(len(indices))
    texts, *columns = (np.concatenate(column)[np.argsort(order)] for column in zip(*parts, strict=True))
    return ModelOutputs(measure_correctness(records, texts.tolist()) > 0, texts, *columns)


def measure_calibration(outputs: ModelOutputs) -> dict[str, float]:
    confidence, target = torch.from_numpy(outputs.confidence), torch.from_numpy(outputs.is_correct).long()
    return {
        "mean_confidence": 100 * float(confidence.mean()),
        "expected_calibration_error": 100 * float(binary_calibration_error(confidence, target, CALIBRATION_BIN_COUNT)),
    }


def probe_instrument(train: ModelOutputs, test: ModelOutputs) -> dict[str, float | None] | None:
    """Fit linear probes on `train`, and score them on `test`."""
    if not (train.fused.size and train.instrument.size):
        return None

    def compute_r2(name: str) -> float | None:
        if not getattr(train, name).size or len(test.target) < 2:
            return None
        prediction = Ridge(RIDGE_ALPHA).fit(train.instrument, getattr(train, name)).predict(test.instrument)
        return float(r2_score(getattr(test, name), prediction, multioutput="variance_weighted"))

    def compute_accuracy(*names: str) -> float:
        train_features, test_features = (np.hstack([getattr(split, name) for name in names]) for split in (train, test))
        classifier = RidgeClassifier(RIDGE_ALPHA).fit(train_features, train.target)
        return 100 * float(classifier.score(test_features, test.target))

    return {
        "relevance_r2_of_X_from_I": compute_r2("fused"),
        "independence_r2_of_C_from_I": compute_r2("confounder"),
        "exclusion_points_that_I_adds_to_X": compute_accuracy("fused", "instrument") - compute_accuracy("fused"),
    }
