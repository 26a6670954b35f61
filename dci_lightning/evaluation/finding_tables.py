"""The result of `score_findings` as tables and notes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, batched
from typing import Any

from dci_lightning.evaluation.groups import get_column_prefix
from dci_lightning.evaluation.report import PARTIAL_MARKER, Table, format_estimate

# A matrix is split to fit a terminal. The padding is that of `format_table`.
MATRIX_WIDTH, COLUMN_PADDING = 100, 4
Entry = Mapping[str, Any]


def create_finding_tables(scores: Entry) -> list[Table]:
    """Return tables by finding and by the values of each group column."""
    findings, means = scores.get("findings", {}), scores.get("finding_means", {})
    binary = {name: groups for name, groups in findings.items() if "prevalence" in groups["overall"]}
    tables = []
    if binary:
        rows = [_format_row("finding", name, groups["overall"]) for name, groups in binary.items()]
        if len(binary) > 1:
            rows.append(_format_row("finding", "mean", _get_mean_entry(binary, means, "overall")))
        tables.append(Table("Yes/no findings: questions, prevalence, AUROC, AUPRC, sensitivity and specificity", rows))
        for column in scores["label_groups"]:
            tables += _create_column_tables(binary, means, column)
    for name in (name for name in findings if name not in binary):
        tables += _create_label_tables(name, findings[name], list(scores["label_groups"]))
    return tables


def describe_findings(scores: Entry) -> list[str]:
    """Return the balanced accuracies, the worst groups, and which means omit findings."""
    if "findings" not in scores:
        return []
    notes, overall = [], scores["finding_means"].get("overall", {})
    binary_count = sum("prevalence" in groups["overall"] for groups in scores["findings"].values())
    auroc_counts = {group: mean["finding_counts"].get("auroc", 0) for group, mean in scores["finding_means"].items()}
    if partial := [f"{count} in {group}" for group, count in auroc_counts.items() if 0 < count < binary_count]:
        notes.append(
            f"A mean omits the findings for which the metric is undefined. Of {binary_count} findings, AUROC and AUPRC "
            f"average {', '.join(partial)}."
        )
    if "balanced_accuracy" in overall:
        notes.append(_describe_balanced_accuracy("label", overall, overall["finding_counts"]["balanced_accuracy"]))
    for column, entry in scores["label_groups"].items():
        if entry["finding_count"]:
            notes.append(_describe_balanced_accuracy(f"{column} and label", entry, entry["finding_count"]))
        worst = entry["worst_group"]
        notes.append(
            f"Worst group of {column} and label: {worst['group']} with {worst['finding']} {worst['label']}, "
            f"accuracy {_format_interval(worst, 'accuracy')} on {worst['questions']:,} question(s)."
        )
    return notes


def _describe_balanced_accuracy(factors: str, entry: Entry, finding_count: int) -> str:
    suffix = f", the mean of {finding_count} findings" if finding_count > 1 else ""
    return f"Accuracy balanced over {factors}: {_format_interval(entry, 'balanced_accuracy')}{suffix}."


def _create_column_tables(binary: Mapping[str, Entry], means: Entry, column: str) -> Iterator[Table]:
    prefix = get_column_prefix(column)
    groups = sorted({group for entries in binary.values() for group in entries if group.startswith(prefix)})
    mean_entries = {group: _get_mean_entry(binary, means, group) for group in groups}
    subject = "The mean over findings" if len(binary) > 1 else next(iter(binary))
    if rows := [_format_row(column, group.removeprefix(prefix), entry) for group, entry in mean_entries.items()]:
        yield Table(f"{subject}, by {column}", rows)
    if len(binary) > 1:
        cells = {
            group.removeprefix(prefix): {
                name: _format_areas(entries.get(group, {})) for name, entries in binary.items()
            }
            for group in groups
        }
        yield from _create_matrices(f"AUROC / AUPRC of each finding, by {column}", "finding", cells)


def _create_label_tables(finding: str, groups: Entry, columns: Sequence[str]) -> Iterator[Table]:
    for column in columns or [""]:
        prefix = get_column_prefix(column)
        cells = {
            # The trailing space keeps the total distinct from a value named `overall`.
            "overall " if group == "overall" else group.removeprefix(prefix): {
                label: f"{cell['accuracy']:.1f} ({cell['questions']:,})" for label, cell in entry["labels"].items()
            }
            | {"balanced accuracy": _format_value(entry, "balanced_accuracy")}
            for group, entry in groups.items()
            if group == "overall" or group.startswith(prefix)
        }
        suffix = f", by {column}" if column else ""
        yield from _create_matrices(f"Accuracy (questions) for each label of {finding}{suffix}", "label", cells)


def _create_matrices(title: str, header: str, cells: Mapping[str, Mapping[str, str]]) -> Iterator[Table]:
    """`cells` is keyed by column and then by row."""
    names = list(dict.fromkeys(name for column in cells.values() for name in column))
    widths = sorted(max(map(len, [name, *column.values()])) + COLUMN_PADDING for name, column in cells.items())
    available_width = MATRIX_WIDTH - max(map(len, [header, *names]))
    column_count = max(1, sum(total <= available_width for total in accumulate(reversed(widths))))
    # The trailing space keeps `header` distinct from a column of that name.
    for columns in batched(cells, column_count):
        yield Table(title, [{f"{header} ": name} | {c: cells[c].get(name, "-") for c in columns} for name in names])


def _get_mean_entry(binary: Mapping[str, Entry], means: Entry, group: str) -> Entry:
    entries = [groups[group] for groups in binary.values() if group in groups]
    return means[group] | {key: sum(entry[key] for entry in entries) for key in ("questions", "probability_questions")}


def _format_row(header: str, name: str, entry: Entry) -> dict[str, str]:
    return {
        f"{header} ": name,
        "n": f"{entry['questions']:,}",
        "prev.": _format_value(entry, "prevalence"),
        "AUROC": _format_interval(entry, "auroc") + _get_partial_marker(entry),
        "AUPRC": _format_interval(entry, "auprc") + _get_partial_marker(entry),
        "sens.": _format_value(entry, "sensitivity"),
        "spec.": _format_value(entry, "specificity"),
    }


def _format_areas(entry: Entry) -> str:
    return f"{entry['auroc']:.1f} / {entry['auprc']:4.1f}{_get_partial_marker(entry)}" if "auroc" in entry else "-"


def _get_partial_marker(entry: Entry) -> str:
    return PARTIAL_MARKER if "auroc" in entry and entry["probability_questions"] < entry["questions"] else ""


def _format_value(entry: Entry, metric: str) -> str:
    return f"{entry[metric]:.1f}" if metric in entry else "-"


def _format_interval(entry: Entry, metric: str) -> str:
    return format_estimate(entry[metric], entry["intervals"][metric]) if metric in entry else "-"
