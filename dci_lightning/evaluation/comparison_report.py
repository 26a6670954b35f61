"""The report of `lightning compare`, and comparison.json."""

from collections.abc import Iterator, Sequence
from typing import Any

from dci_lightning.evaluation.comparison import COMPARED_METRIC, ComparedModel, Comparison
from dci_lightning.evaluation.comparison_table import CAPTION, FINDING_HEADERS, create_table
from dci_lightning.evaluation.report import Report, Section, Table, format_difference
from dci_lightning.evaluation.terminal import create_score_tables, describe_scores, describe_unextracted

FORMAT = 1
# For each comparison and then each model, the contents of its metrics.json, or nothing if it has several seeds.
Scores = list[list[dict[str, Any]]]


def score_single_runs(comparisons: Sequence[Comparison]) -> Scores:
    return [[m.runs[0].compute_scores() if len(m.runs) == 1 else {} for m in c.models] for c in comparisons]


def describe_comparisons(comparisons: Sequence[Comparison], scores: Scores) -> dict[str, Any]:
    """Return the contents of comparison.json."""
    entries = []
    for comparison, model_scores in zip(comparisons, scores, strict=True):
        for (name, runs, values, differences), run_scores in zip(comparison.models, model_scores, strict=True):
            means = {m: {g: value.points for g, value in values[m].items()} for m in ("accuracy", COMPARED_METRIC)}
            described = {m: {g: value._asdict() for g, value in groups.items()} for m, groups in differences.items()}
            entries.append(
                {"name": name, "data": comparison.title, "seeds": len(runs), **(run_scores or means)}
                | {"differences": described.pop(COMPARED_METRIC, {}), "metric_differences": described}
            )
    return {"format": FORMAT, "models": entries}


def create_report(comparisons: Sequence[Comparison], scores: Scores, is_detailed: bool) -> Report:
    """Return the paired differences. `is_detailed` adds the whole table, and every metric of each single run."""
    sections = [Section("All models", tables=[create_table(comparisons)])] if is_detailed else []
    for comparison, model_scores in zip(comparisons, scores, strict=True):
        numbered = [*enumerate(zip(comparison.models, model_scores, strict=True), 1)]
        notes = [
            f"{comparison.question_counts['overall']:,} questions, of {comparison.cluster_count:,} patient(s) or "
            "image(s)."
        ]
        for number, (model, run_scores) in numbered:
            notes.append(f"Model {number}: {model.name}, {model.values[COMPARED_METRIC]['overall'].points:.1f}%")
            notes += describe_unextracted(run_scores) if run_scores and not is_detailed else []
        sections.append(Section(comparison.title, notes))
        sections += [
            Section(f"Model {number} minus model 1", tables=[*_create_difference_tables(comparison, model, number)])
            for number, (model, _) in numbered[1:]
        ]
        sections += [
            Section(f"Model {number}: {model.name}", describe_scores(run_scores), create_score_tables(run_scores))
            for number, (model, run_scores) in numbered
            if run_scores and is_detailed
        ]
    return Report("Paired comparison", [CAPTION], sections)


def _create_difference_tables(comparison: Comparison, model: ComparedModel, number: int) -> Iterator[Table]:
    for metric, header in ({COMPARED_METRIC: "group"} | FINDING_HEADERS).items():
        rows = [
            {
                header: group,
                "difference": format_difference(difference),
                "model 1": f"{comparison.models[0].values[metric][group].points:.1f}",
                f"model {number}": f"{model.values[metric][group].points:.1f}",
            }
            | ({"questions": f"{comparison.question_counts[group]:,}"} if metric == COMPARED_METRIC else {})
            for group, difference in model.differences.get(metric, {}).items()
        ]
        if rows:
            yield Table("", rows)
