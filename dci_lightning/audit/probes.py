"""A model's outputs on a set of records, their calibration, and linear probes of the instrument."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import r2_score
from torchmetrics.functional.classification import binary_calibration_error

from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import create_evaluation_batches
from dci_lightning.evaluation.scoring import is_correct
from dci_lightning.inference.answers import answer_records
from dci_lightning.models.batch import ModelInputs
from dci_lightning.models.collator import BatchCollator
from dci_lightning.models.dci import DCI

CALIBRATION_BIN_COUNT = 10
RIDGE_ALPHA = 10.0


class ModelOutputs(NamedTuple):
    """One row for each record, in the records' order. `confounder` has no columns if the model has no C."""

    target: np.ndarray
    is_correct: np.ndarray
    confidence: np.ndarray
    fused: np.ndarray
    instrument: np.ndarray
    confounder: np.ndarray


def iterate_batches(model: DCI, records: Sequence[Record]) -> Iterator[tuple[list[int], ModelInputs]]:
    """Yield record indices, and their inputs on the model's device."""
    collator = BatchCollator(model, records)
    for indices in create_evaluation_batches(records):
        yield indices, move_data_to_device(collator([records[index] for index in indices]).inputs, model.vision.device)


@torch.no_grad()
def compute_outputs(model: DCI, records: Sequence[Record]) -> ModelOutputs:
    order, parts = [], []
    for indices, inputs in iterate_batches(model, records):
        batch, output = [records[index] for index in indices], model.infer(inputs)
        answers = answer_records(model, output.logits, batch)
        confounder = output.instrument[:, :0] if output.confounder is None else output.confounder
        order += indices
        parts.append(
            (
                [model.answers.get_index(record.answer) for record in batch],
                [is_correct(record, answer.answer) for record, answer in zip(batch, answers, strict=True)],
                [answer.confidence for answer in answers],
                *(latent.cpu().numpy() for latent in (output.fused, output.instrument, confounder)),
            )
        )
    return ModelOutputs(*(np.concatenate(column)[np.argsort(order)] for column in zip(*parts, strict=True)))


def measure_calibration(outputs: ModelOutputs) -> dict[str, float]:
    confidence, target = torch.from_numpy(outputs.confidence), torch.from_numpy(outputs.is_correct).long()
    return {
        "mean_confidence": 100 * float(confidence.mean()),
        "expected_calibration_error": 100 * float(binary_calibration_error(confidence, target, CALIBRATION_BIN_COUNT)),
    }


def probe_instrument(train: ModelOutputs, test: ModelOutputs) -> dict[str, float | None]:
    """Fit linear probes on `train`, and score them on `test`."""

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
