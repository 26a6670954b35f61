"""Paired comparisons of several models' predictions for the same questions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dci_lightning.evaluation.differences import Difference
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.evaluation.report import INCLUDES_ZERO_MARKER, Report, Section, Table, format_difference
from dci_lightning.evaluation.scoring import compute_correctness, compute_group_differences
from dci_lightning.evaluation.terminal import create_score_tables, describe_scores

FORMAT = 1


class ComparedModel(NamedTuple):
    """`differences` is this model's accuracy minus the first model's, by group. It is empty for the first."""

    name: str
    scores: dict[str, Any]
    differences: dict[str, Difference]


def compare_predictions(names: Sequence[str], predictions: Sequence[Predictions]) -> list[ComparedModel]:
    """Compare each of `predictions`, which must share their records, with the first."""
    records = predictions[0].records
    first, *others = (compute_correctness(records, model.texts) for model in predictions)
    differences = [{}, *(compute_group_differences(records, (other - first)[None]) for other in others)]
    return list(map(ComparedModel, names, (model.compute_scores() for model in predictions), differences))


def describe_comparison(models: Sequence[ComparedModel]) -> dict[str, Any]:
    """Return the contents of comparison.json."""
    entries = [
        {"name": name, **scores, "differences": {group: value._asdict() for group, value in differences.items()}}
        for name, scores, differences in models
    ]
    return {"format": FORMAT, "models": entries}


def create_report(models: Sequence[ComparedModel], reference: str, all_metrics: bool) -> Report:
    """Return the paired differences.

    Args:
        models: The result of `compare_predictions`.
        reference: The source of the reference answers.
        all_metrics: Whether to add a section with every metric of each model.
    """
    first, clusters = models[0].scores, models[0].scores["clusters"]
    notes = [
        *(f"Model {number}: {model.name}" for number, model in enumerate(models, 1)),
        f"Accuracy in percent on the {first['questions']['overall']:,} questions of {reference}. A difference is "
        f"paired by question, and its 95% interval is clustered by {clusters['overall']:,} patient(s) or image(s). "
        "It does not include the variation between training runs.",
    ]
    if any(difference.includes_zero for model in models for difference in model.differences.values()):
        notes.append(f"{INCLUDES_ZERO_MARKER} marks an interval that includes zero.")
    sections = []
    for number, model in enumerate(models[1:], 2):
        rows = [
            {
                "group": group,
                "difference": format_difference(difference),
                "model 1": f"{first['accuracy'][group]:.1f}",
                f"model {number}": f"{model.scores['accuracy'][group]:.1f}",
                "questions": f"{first['questions'][group]:,}",
            }
            for group, difference in model.differences.items()
        ]
        sections.append(Section(f"Model {number} minus model 1", tables=[Table("", rows)]))
    if all_metrics:
        sections += [
            Section(f"Model {number}: {name}", describe_scores(scores), create_score_tables(scores))
            for number, (name, scores, _) in enumerate(models, 1)
        ]
    return Report("Paired comparison", notes, sections)
