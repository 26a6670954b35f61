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


def create_finding_predictions(findings, sites, patient_count=300, seed=0):
    """Findings are rare and more prevalent at later sites, and one question in three is negated."""
    generator, predictions = np.random.default_rng(seed), Predictions([], [], [])
    for patient in range(patient_count):
        site_index = patient % len(sites)
        for finding in findings:
            is_present, is_negated = generator.random() < 0.1 + 0.05 * site_index, bool(generator.random() < 1 / 3)
            probability = round(1 / (1 + np.exp(1.5 - (2.5 - site_index / 2) * is_present - generator.normal())), 2)
            yes_probability = float(1 - probability if is_negated else probability)
            fields = {"patient": str(patient), "metadata": {"site": sites[site_index]}, "is_negated": is_negated}
            answer = "yes" if is_present != is_negated else "no"
            predictions.records.append(create_record(len(predictions.records), answer, finding=finding, **fields))
            predictions.texts.append("yes" if (probability > 0.5) != is_negated else "no")
            predictions.yes_probabilities.append(yes_probability)
    return predictions
