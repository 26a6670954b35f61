"""Scores and tables as text for a terminal of 100 columns."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from dci_lightning.evaluation.finding_tables import create_finding_tables, describe_findings
from dci_lightning.evaluation.groups import sort_group_names
from dci_lightning.evaluation.report import PARTIAL_MARKER, Report, Table, format_estimate
from dci_lightning.utils.errors import escape_control_characters

LINE_WIDTH = 100
MIN_LABEL_WIDTH, MAX_LABEL_WIDTH = 20, 30
# For each table, its title and the headers of its metrics.
METRIC_TABLES = {
    "all questions": {"accuracy": "accuracy", "normalized_accuracy": "normalized", "extracted_accuracy": "extracted"},
    "open questions": {"token_f1": "token F1", "token_recall": "token recall"},
    "yes/no questions": {"sensitivity": "sensitivity", "specificity": "specificity", "auroc": "AUROC"},
}


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows that share their keys. The first column is a label, which wraps, and the rest align right."""
    headers, *cells = (
        [escape_control_characters(cell) for cell in row] for row in (rows[0], *(r.values() for r in rows))
    )
    value_count = len(headers) - 1
    value_width = sum(
        max(len(header) + 2, *map(len, column)) + 2 for header, *column in [*zip(headers, *cells, strict=True)][1:]
    )
    return tabulate(
        cells,
        headers,
        disable_numparse=True,
        colalign=["left", *["right"] * value_count],
        maxcolwidths=[min(MAX_LABEL_WIDTH, max(MIN_LABEL_WIDTH, LINE_WIDTH - value_width)), *[None] * value_count],
    )


def format_metric(scores: Mapping[str, Any], metric: str, group: str) -> str:
    """Return a value with its interval, such as "71.2 (66.0-75.9)", or "-" where the metric is undefined."""
    if group not in scores[metric]:
        return "-"
    interval = (scores["intervals"] if metric == "accuracy" else scores["metric_intervals"][metric])[group]
    is_partial = metric == "auroc" and _count_missing_probabilities(scores, group)
    return format_estimate(scores[metric][group], interval) + (PARTIAL_MARKER if is_partial else "")


def _count_missing_probabilities(scores: Mapping[str, Any], group: str) -> int:
    counts = scores["metric_questions"]
    return counts["sensitivity"][group] + counts["specificity"][group] - counts["auroc"][group]


def create_score_tables(scores: Mapping[str, Any]) -> list[Table]:
    """Return a table for each kind of question that has metrics, and those of the findings."""
    tables = []
    for title, headers in METRIC_TABLES.items():
        metrics = [metric for metric in headers if scores[metric]]
        rows = [
            {title: group}
            | ({"questions": f"{scores['questions'][group]:,}"} if "accuracy" in metrics else {})
            | {headers[metric]: format_metric(scores, metric, group) for metric in metrics}
            for group in sort_group_names({group for metric in metrics for group in scores[metric]})
        ]
        if rows:
            tables.append(Table("", rows))
    return tables + create_finding_tables(scores)


def describe_unextracted(scores: Mapping[str, Any]) -> list[str]:
    if not (count := scores["unextracted"]["questions"]):
        return []
    return [
        f"No answer could be extracted from {count:,} of {scores['questions']['overall']:,} predictions, which name "
        "no known answer, name several or negate one. They count as wrong. For example:",
        *(f"  id {example['id']}: {example['prediction']}" for example in scores["unextracted"]["examples"]),
    ]


def describe_scores(scores: Mapping[str, Any]) -> list[str]:
    """Return the notes that accompany the tables of `create_score_tables`."""
    notes = describe_unextracted(scores)
    if scores["auroc"] and (missing_count := _count_missing_probabilities(scores, "overall")):
        count = scores["metric_questions"]["auroc"]["overall"]
        notes.append(
            f"{PARTIAL_MARKER} Computed only on the questions that have a yes_probability: {count:,} of "
            f"{count + missing_count:,} yes/no questions."
        )
    notes += [
        f"Worst group of {column}: {worst['group']}, accuracy {format_metric(scores, 'accuracy', worst['group'])}."
        for column, worst in scores["worst_groups"].items()
    ]
    return notes + describe_findings(scores)


def format_scores(scores: Mapping[str, Any]) -> str:
    """Format the result of `score_predictions` with `intervals=True`."""
    heading = f"Percent, with 95% intervals clustered by {scores['clusters']['overall']:,} patient(s) or image(s)."
    tables = [
        f"{format_paragraphs([title])}\n{format_table(rows)}" if title else format_table(rows)
        for title, rows in create_score_tables(scores)
    ]
    return "\n\n".join(filter(None, [heading, *tables, format_paragraphs(describe_scores(scores))]))


def format_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(escape_control_characters(text), LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        for text in paragraphs
    )


def format_report(report: Report) -> str:
    """Format the notes and tables of `report`."""
    parts = [format_paragraphs(report.notes)]
    for section in report.sections:
        tables = "\n\n".join(format_table(table.rows) for table in section.tables)
        parts.append(f"{format_paragraphs([section.title, *section.notes])}\n{tables}".rstrip())
    return "\n\n".join(parts)


def describe_question_only(scores: Mapping[str, Any], baseline_scores: Mapping[str, Any]) -> str:
    """Findings are compared by balanced accuracy, as a rare one's accuracy says little."""
    subject = "question-only baseline, which never sees the image"
    means = scores.get("finding_means", {}).get("overall", {})
    if "balanced_accuracy" in means:
        value, lower_bound = means["balanced_accuracy"], means["intervals"]["balanced_accuracy"][0]
        baseline = baseline_scores["finding_means"]["overall"]["balanced_accuracy"]
        if lower_bound > baseline:
            return f"The {subject}, has a balanced accuracy of {baseline:.1f}% on the findings."
        return (
            f"The model does not measurably beat the {subject}: its balanced accuracy on the findings is "
            f"{value:.1f}% against {baseline:.1f}%."
        )
    value, baseline = scores["accuracy"]["overall"], baseline_scores["accuracy"]["overall"]
    if value > baseline:
        return f"The {subject}, scores {baseline:.1f}%."
    return f"The model does not beat the {subject}: {value:.1f}% against {baseline:.1f}%."
