"""`lightning audit`: what a checkpoint's test accuracy depends on."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from dci_lightning.audit.baselines import BASELINE_NAMES, compute_reference_baselines
from dci_lightning.audit.confounders import audit_confounders
from dci_lightning.audit.evidence import collect_evidence
from dci_lightning.audit.localization import compute_pointing_accuracy, measure_faithfulness
from dci_lightning.audit.output import write_audit
from dci_lightning.audit.perturbations import blank_images, shuffle_images
from dci_lightning.audit.probes import ModelOutputs, compute_outputs, measure_calibration, probe_instrument
from dci_lightning.audit.verdict import create_verdict
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import group_indices_by_image
from dci_lightning.evaluation.baselines import predict_question_only
from dci_lightning.evaluation.leakage import find_leaks
from dci_lightning.evaluation.provenance import check_overlap
from dci_lightning.evaluation.scoring import compute_correctness
from dci_lightning.models.base import VQAModel
from dci_lightning.training.evaluate import create_evaluation_trainer, get_own_training_records, open_checkpoint
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.errors import escape_control_characters
from dci_lightning.utils.progress import report_progress

MIN_FREQUENT_ANSWER_COUNT = 10
MAX_PROBE_QUESTIONS = 4000


def audit(experiment: DCICLI) -> None:
    data, (checkpoint, directory) = experiment.datamodule, open_checkpoint(experiment)
    provenance = checkpoint.load_provenance()
    with report_progress("Validating the data and loading the model"):
        overlap = check_overlap(provenance, data, "test")
        with create_evaluation_trainer(experiment) as trainer:
            model = checkpoint.load_model().to(trainer.strategy.root_device).eval().requires_grad_(False)
    train = get_own_training_records(provenance, data)
    model.check_image_counts(test := data.get_records("test"))

    outputs = compute_outputs(model, test, "test questions")
    shuffled = compute_outputs(model, shuffle_images(test), "questions with shuffled images")
    blanked = compute_outputs(model, blank_images(test), "questions with blank images")
    leak, baselines, confounders, instrument = {}, {}, {}, None
    if train:
        sample_outputs = compute_outputs(model, sample := _sample_images(train), "training questions")
        with report_progress("Fitting the baselines and the probes"):
            leak = find_leaks(train, test)
            baselines = compute_reference_baselines(model, data, provenance.stages[-1].is_refit)
            confounders = audit_confounders(model, sample, test, sample_outputs, outputs)
            instrument = probe_instrument(sample_outputs, outputs)
    pointing, faithfulness = None, None
    if model.heatmap_method:
        with report_progress("Testing the heat maps"):
            pointing, faithfulness = compute_pointing_accuracy(model, test, train), measure_faithfulness(model, test)
    variants = {"model": outputs, "images_shuffled": shuffled, "images_blanked": blanked}
    sections = {
        "accuracy": {
            **{name: _compute_percentage(compute_correctness(test, v.text.tolist())) for name, v in variants.items()},
            **{name: baselines[name]["accuracy"]["overall"] if name in baselines else None for name in BASELINE_NAMES},
            "question_prior": leak.pop("question_prior_accuracy", None),
            "same_image_lookup": leak.pop("same_image_lookup_accuracy", None),
        },
        "extracted_accuracy": {name: _compute_percentage(variant.is_correct) for name, variant in variants.items()},
        "leak": leak or None,
        "answers": _measure_answer_coverage(model, train, test, outputs),
        "calibration": measure_calibration(outputs),
        "instrument": instrument,
        "grad_cam": pointing,
        "faithfulness": faithfulness,
    }
    header = {"data": data.title, "split": "test", "checkpoint": checkpoint.path.name, "overlap": overlap.to_dict()}
    results = {**header, **sections, "reference_baselines": baselines or None, "confounders": confounders or None}
    question_only = predict_question_only(train, test) if train else None
    evidence = collect_evidence(test, outputs.text.tolist(), train, shuffled.text.tolist(), question_only)
    print(f"\nAudit of {checkpoint.path} on {data.title}: test\n{_format_sections(sections | confounders)}\n")
    print(overlap.describe())
    if leak and not leak["found"]:
        shared_count = leak["images_in_training"] + leak["images_nearly_in_training"]
        note = f" But {shared_count} test images also occur in training." if shared_count else ""
        print(f"No leak of answers found.{note}")
    write_audit(directory, results, create_verdict(evidence, _explain_omissions(model, results), leak))


def _explain_omissions(model: VQAModel, results: dict[str, Any]) -> dict[str, str]:
    """Return why each section or field of `results` that is null was omitted."""
    reasons: dict[str, str] = {}
    if not results["leak"]:
        names = ("leak", "reference_baselines", "answer frequencies", "instrument", "confounders")
        reasons |= dict.fromkeys(names, "they need the training data.")
    else:
        missing = (name for name in BASELINE_NAMES if name not in results["reference_baselines"])
        reasons |= dict.fromkeys(missing, "the model does not expose the features of both encoders.")
        if not results["instrument"]:
            reasons["instrument"] = "the model has no instrument."
    if results["answers"]["ceiling"] is None:
        reasons["ceiling"] = "the model generates its answers, so no vocabulary limits them."
    if not model.heatmap_method:
        reasons |= dict.fromkeys(("grad_cam", "faithfulness"), "the model has no heat map.")
    elif not results["grad_cam"]:
        reasons["grad_cam"] = "no test question names a box."
    return reasons


def _compute_percentage(mask: np.ndarray) -> float | None:
    return 100 * float(mask.mean()) if mask.size else None


def _measure_answer_coverage(
    model: VQAModel, train: Sequence[Record], test: Sequence[Record], outputs: ModelOutputs
) -> dict[str, float | None]:
    training_counts = Counter(normalize_text(record.answer) for record in train)
    counts = np.array([training_counts[normalize_text(record.answer)] for record in test])
    is_reachable = (bool(model.get_candidates([r]).find_columns([r.accepted_answers]).any()) for r in test)
    return {
        "ceiling": None if model.generates_answers else _compute_percentage(np.fromiter(is_reachable, bool)),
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
