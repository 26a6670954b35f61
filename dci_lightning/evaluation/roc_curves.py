"""Each finding's ROC curves, by the values of each group column, as one PNG."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dci_lightning.evaluation.groups import get_column_prefix
from dci_lightning.evaluation.labels import (
    BinaryLabels,
    get_binary_labels,
    get_finding_indices,
    split_by_column_groups,
)
from dci_lightning.evaluation.predictions import Predictions
from dci_lightning.evaluation.statistics import compute_weighted_auroc, count_by_score
from dci_lightning.utils.errors import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROC_NAME = "roc.png"
MAX_PANELS = 48
# The size of matplotlib's color cycle.
MAX_GROUPS = 10
PANEL_INCHES = 3.6


def draw_roc_curves(predictions: Predictions) -> bytes | None:
    """Return a PNG with one panel for each finding and group column, or None if no finding has an AUROC."""
    records = predictions.records
    labels = get_binary_labels(records, predictions.yes_probabilities)
    findings = {
        finding: split_by_column_groups(records, indices)
        for finding, indices in get_finding_indices(records).items()
        if labels.is_binary(indices) and labels.has_both_classes(labels.select_scored(indices))
    }
    if not findings:
        return None
    # Imported late, as most data sets have no findings.
    from matplotlib.figure import Figure

    sizes = Counter(item for record in records if record.finding for item in record.metadata.items())
    values: dict[str, list[str]] = {}
    for (column, value), _ in sizes.most_common():
        values.setdefault(column, []).append(value)
    panels = [(finding, column) for column in sorted(values) or [""] for finding in findings]
    panel_count = min(len(panels), MAX_PANELS)
    column_count = math.ceil(math.sqrt(panel_count))
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((PANEL_INCHES * column_count + 0.4, PANEL_INCHES * row_count + 0.4), layout="constrained")
    for number, (finding, column) in enumerate(panels[:MAX_PANELS], 1):
        axes, column_values = figure.add_subplot(row_count, column_count, number), values.get(column, [])
        title = f"{finding}, by {column}" if column else finding
        if len(column_values) > MAX_GROUPS:
            title += f" (the largest {MAX_GROUPS} of {len(column_values):,})"
        axes.set_title(textwrap.fill(escape_control_characters(title), 40, max_lines=2), size=10, parse_math=False)
        _draw_panel(axes, labels, findings[finding], column, sorted(column_values[:MAX_GROUPS]))
    if len(panels) > MAX_PANELS:
        figure.suptitle(f"The first {MAX_PANELS} of {len(panels):,} panels")
    figure.supxlabel("1 − specificity, %", size=11)
    figure.supylabel("sensitivity, %", size=11)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()


def _draw_panel(
    axes: "Axes", labels: BinaryLabels, groups: Mapping[str, np.ndarray], column: str, values: Sequence[str]
) -> None:
    axes.plot([0, 100], [0, 100], ":", color="gray", linewidth=1)
    curves = [(value, get_column_prefix(column) + value, f"C{index}-") for index, value in enumerate(values)]
    lines, texts = [], []
    for name, group, style in [("overall", "overall", "k--"), *curves]:
        if group not in groups or not labels.has_both_classes(indices := labels.select_scored(groups[group])):
            continue
        scores, is_positive = labels.scores[indices], labels.is_positive[indices]
        _, *counts = count_by_score(scores, is_positive)
        true_rates, false_rates = (100 * np.append(0, count[::-1].cumsum()) / count.sum() for count in counts)
        lines += axes.plot(false_rates, true_rates, style, linewidth=1.3)
        auroc = 100 * (compute_weighted_auroc(scores, is_positive) or 0)
        size = f"{len(indices):,}" + (f" of {len(groups[group]):,}" if len(indices) < len(groups[group]) else "")
        texts.append(f"{escape_control_characters(name)[:24]}: {auroc:.1f} ({size})")
    legend = axes.legend(lines, texts, title="AUROC (questions)", loc="lower right", fontsize=8, title_fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(-1, 101), ylim=(-1, 101), aspect="equal")
