"""`lightning audit`: what a checkpoint's test accuracy depends on."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from dci_lightning.audit.baselines import BASELINE_NAMES, compute_reference_baselines
from dci_lightning.audit.confounders import audit_confounders
from dci_lightning.audit.localization import compute_pointing_accuracy, measure_faithfulness
from dci_lightning.audit.perturbations import blank_images, shuffle_images
from dci_lightning.audit.probes import ModelOutputs, compute_outputs, measure_calibration, probe_instrument
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import group_indices_by_image
from dci_lightning.evaluation.leakage import find_leaks
from dci_lightning.evaluation.provenance import check_overlap
from dci_lightning.evaluation.result_files import format_json, write_results
from dci_lightning.models.base import VQAModel
from dci_lightning.training.evaluate import create_evaluation_trainer, get_own_training_records, open_checkpoint
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.errors import escape_control_characters

FORMAT = 1
MIN_FREQUENT_ANSWER_COUNT = 10
MAX_PROBE_QUESTIONS = 4000


def audit(experiment: DCICLI) -> None:
    data, (checkpoint, directory) = experiment.datamodule, open_checkpoint(experiment)
    provenance = checkpoint.load_provenance()
    overlap = check_overlap(provenance, data, "test")
    with create_evaluation_trainer(experiment) as trainer:
        model = checkpoint.load_model().to(trainer.strategy.root_device).eval().requires_grad_(False)
    train = get_own_training_records(provenance, data)
    model.check_image_counts(test := data.get_records("test"))

    outputs = compute_outputs(model, test)
    leak = find_leaks(train, test) if train else {}
    baselines = compute_reference_baselines(model, data, provenance.stages[-1].is_refit) if train else {}
    sample = _sample_images(train)
    sample_outputs = compute_outputs(model, sample) if train else None
    confounders = audit_confounders(model, sample, test, sample_outputs, outputs) if sample_outputs else {}
    sections = {
        "accuracy": {
            "model": _compute_percentage(outputs.is_correct),
            "images_shuffled": _compute_percentage(compute_outputs(model, shuffle_images(test)).is_correct),
            "images_blanked": _compute_percentage(compute_outputs(model, blank_images(test)).is_correct),
            **{name: baselines[name]["accuracy"]["overall"] if name in baselines else None for name in BASELINE_NAMES},
            "question_prior": leak.pop("question_prior_accuracy", None),
            "same_image_lookup": leak.pop("same_image_lookup_accuracy", None),
        },
        "leak": leak or None,
        "answers": _measure_answer_coverage(model, train, test, outputs),
        "calibration": measure_calibration(outputs),
        "instrument": probe_instrument(sample_outputs, outputs) if sample_outputs else None,
        "grad_cam": compute_pointing_accuracy(model, test, train) if model.heatmap_method else None,
        "faithfulness": measure_faithfulness(model, test) if model.heatmap_method else None,
    }
    header = {"format": FORMAT, "data": data.title, "split": "test", "checkpoint": checkpoint.path.name}
    results = {**header, "overlap": overlap.to_dict(), **sections, "reference_baselines": baselines or None}
    results["confounders"] = confounders or None
    write_results(directory, {"audit.json": format_json(results)})
    print(f"\nAudit of {checkpoint.path} on {data.title}: test\n{_format_sections(sections | confounders)}\n")
    print(f"{overlap.describe()}\n{_describe_leak(leak)}\nSaved as {directory / 'audit.json'}")


def _compute_percentage(mask: np.ndarray) -> float | None:
    return 100 * float(mask.mean()) if mask.size else None


def _measure_answer_coverage(
    model: VQAModel, train: Sequence[Record], test: Sequence[Record], outputs: ModelOutputs
) -> dict[str, float | None]:
    training_counts = Counter(normalize_text(record.answer) for record in train)
    counts = np.array([training_counts[normalize_text(record.answer)] for record in test])
    is_reachable = [
        bool(model.get_candidates([record]).find_columns([record.accepted_answers]).any()) for record in test
    ]
    return {
        "ceiling": _compute_percentage(np.array(is_reachable)),
        "accuracy_on_frequent": _compute_percentage(outputs.is_correct[counts >= MIN_FREQUENT_ANSWER_COUNT]),
        "accuracy_on_rare": _compute_percentage(
            outputs.is_correct[(counts > 0) & (counts < MIN_FREQUENT_ANSWER_COUNT)]
        ),
    }


def _sample_images(records: Sequence[Record]) -> list[Record]:
    """Sample whole images, so that few need encoding."""
    groups = group_indices_by_image(records)
    random.Random(0).shuffle(groups)
    return [records[index] for group in groups for index in group][:MAX_PROBE_QUESTIONS]


def _format_sections(sections: dict[str, Any]) -> str:
    def format_value(value: object) -> str:
        return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    rows = [
        (
            escape_control_characters(section.replace("grad_cam", "heat map")) if index == 0 else "",
            name.replace("_", " "),
            format_value(value),
        )
        for section, values in sections.items()
        for index, (name, value) in enumerate((values or {}).items())
    ]
    return tabulate(rows, disable_numparse=True, colalign=("left", "left", "right"))


def _describe_leak(leak: dict[str, Any]) -> str:
    if not leak:
        return "Baselines, the leak test, answer frequencies and probes are omitted: they need the training data."
    if leak["found"]:
        return "LEAK: copying an answer from the same image's training questions beats the question prior."
    shared_count = leak["images_in_training"] + leak["images_nearly_in_training"]
    return "No leak of answers found." + (
        f" But {shared_count} test images also occur in training." * bool(shared_count)
    )
