"""Records and predictions for the tests of scoring."""

from pathlib import Path

import numpy as np

from dci_lightning.data.records import Record
from dci_lightning.evaluation.predictions import Predictions


def create_record(index, answer="yes", **fields):
    defaults = {"answer_type": "closed" if answer in ("yes", "no") else "open", "image_hash": f"{index:032x}"}
    return Record(str(index), Path(f"{index}.png"), fields.pop("question", "What?"), answer, **defaults | fields)


def create_yes_no_predictions(seed, patient_count=40, questions_per_patient=5):
    """Both classes have an expected accuracy of 50%. A patient's errors are correlated, and scores have ties."""
    generator = np.random.default_rng(seed)
    predictions = Predictions([], [], [])
    for patient in range(patient_count):
        offset = generator.normal(0, 2)
        for _ in range(questions_per_patient):
            is_yes = generator.random() < 0.4
            margin = (offset + generator.normal()) * (1 if is_yes else -1)
            fields = {"patient": f"patient-{patient}", "metadata": {"site": "AB"[patient % 2]}}
            predictions.records.append(create_record(len(predictions.records), "yes" if is_yes else "no", **fields))
            predictions.texts.append("yes" if margin > 0 else "no")
            predictions.yes_probabilities.append(round(float(1 / (1 + np.exp(-margin))), 1))
    return predictions
