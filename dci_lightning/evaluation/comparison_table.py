"""One table of every model on every data set, as LaTeX, Markdown and CSV."""

from collections.abc import Iterable, Sequence

from dci_lightning.evaluation.comparison import COMPARED_METRIC, ComparedModel, Comparison
from dci_lightning.evaluation.latex import format_latex
from dci_lightning.evaluation.report import (
    INCLUDES_ZERO_MARKER,
    Table,
    format_difference,
    format_estimate,
    render_markdown_table,
)
from dci_lightning.evaluation.spreadsheets import format_csv

CAPTION = (
    "Extracted accuracy in percent, as the mean over seeds. A difference is from the data set's first model, paired "
    "by question. The 95% intervals are clustered by patient or image, and include the variation between training "
    f"runs only where there are several seeds. {INCLUDES_ZERO_MARKER} marks an interval that includes zero."
)
FINDING_HEADERS = {"balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
CSV_COLUMNS = (
    *("data", "model", "seeds", "metric", "group", "value", "low", "high"),
    *("reference", "difference", "difference_low", "difference_high"),
)


def create_table(comparisons: Sequence[Comparison]) -> Table:
    rows = [_create_row(comparison, model) for comparison in comparisons for model in comparison.models]
    return Table("", [row | {"seeds": ""} for row in rows] if all(row["seeds"] == "1" for row in rows) else rows)


def _create_row(comparison: Comparison, model: ComparedModel) -> dict[str, str]:
    def format_value(metric: str, group: str) -> str:
        value = model.values.get(metric, {}).get(group)
        return format_estimate(value.points, value[1:]) if value else ""

    difference = model.differences.get(COMPARED_METRIC, {}).get("overall")
    has_both_types = comparison.question_counts.keys() >= {"open", "closed"}
    return {
        "data set": comparison.title,
        "model": model.name,
        **{group: format_value(COMPARED_METRIC, group) if has_both_types else "" for group in ("open", "closed")},
        **{header: format_value(metric, "overall") for metric, header in FINDING_HEADERS.items()},
        "overall": format_value(COMPARED_METRIC, "overall"),
        "difference": format_difference(difference) if difference else "",
        "seeds": str(len(model.runs)),
    }


def round_cells(row: Iterable[object]) -> list[object]:
    return [round(cell, 2) if isinstance(cell, float) else cell for cell in row]


def format_table_files(comparisons: Sequence[Comparison], latex_name: str = "table.tex") -> dict[str, str]:
    """Return the contents of each file by name. The CSV has a row for every metric and group."""
    blocks = [(f"{c.title}: {c.question_counts['overall']:,} questions", len(c.models)) for c in comparisons]
    table = create_table(comparisons)
    rows = [
        [
            *(comparison.title, model.name, len(model.runs), metric, group, *value, comparison.models[0].name),
            *model.differences.get(metric, {}).get(group, [None] * 3),
        ]
        for comparison in comparisons
        for model in comparison.models
        for metric, groups in model.values.items()
        for group, value in groups.items()
    ]
    return {
        latex_name: format_latex(Table(CAPTION, [{**row, "data set": ""} for row in table.rows]), blocks),
        "table.md": f"{render_markdown_table(table)}\n\n{CAPTION}\n",
        "table.csv": format_csv(CSV_COLUMNS, map(round_cells, rows)),
    }
