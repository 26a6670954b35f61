"""A forest plot of each model's difference from the first, by group."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dci_lightning.evaluation.comparison import COMPARED_METRIC, Comparison
from dci_lightning.evaluation.differences import Difference
from dci_lightning.utils.errors import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

MAX_MODELS, MAX_GROUPS, MAX_COLUMNS = 12, 40, 4
PANEL_INCHES, LABEL_INCHES, ROW_INCHES = 2.0, 2.2, 0.19
# Without dates, equal results give equal files.
METADATA = {"pdf": {"CreationDate": None}, "png": {}}


def draw_forest_plot(comparisons: Sequence[Comparison]) -> dict[str, bytes]:
    """Return forest.pdf and forest.png by name, with a panel for each data set and model after the first."""
    # Imported late, as it is slow and only --output needs it.
    from matplotlib.figure import Figure

    comparisons = [comparison for comparison in comparisons if len(comparison.models) > 1]
    panel_counts = [min(len(comparison.models) - 1, MAX_MODELS) for comparison in comparisons]
    column_count = min(max(panel_counts), MAX_COLUMNS)
    heights = [
        0.7 + math.ceil(count / column_count) * (0.7 + ROW_INCHES * len(_select_groups(comparison)))
        for comparison, count in zip(comparisons, panel_counts, strict=True)
    ]
    figure = Figure((LABEL_INCHES + PANEL_INCHES * max(column_count, 2), sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(comparisons), height_ratios=heights)
    for index, comparison in enumerate(comparisons):
        _draw_comparison(figure.add_subfigure(grid[index]), comparison)
    files = {}
    for extension, metadata in METADATA.items():
        figure.savefig(file := io.BytesIO(), format=extension, dpi=130, metadata=metadata)
        files[f"forest.{extension}"] = file.getvalue()
    return files


def draw_differences(axes: "Axes", differences: Sequence[Difference]) -> None:
    """Draw one interval on each row, from the top. A marker is hollow if its interval includes zero."""
    axes.axvline(0, color="gray", linewidth=1)
    for index, difference in enumerate(differences):
        axes.plot([difference.low, difference.high], [index] * 2, "C0-")
        color = "white" if difference.includes_zero else "C0"
        axes.plot(difference.points, index, "C0o", markerfacecolor=color, markersize=5)
    axes.set_ylim(len(differences) - 0.5, -0.5)


def _select_groups(comparison: Comparison) -> Mapping[str, int]:
    counts = comparison.question_counts
    largest = sorted(counts, key=lambda group: -counts[group])[:MAX_GROUPS]
    return {group: count for group, count in counts.items() if group in largest}


def _draw_comparison(figure: "SubFigure", comparison: Comparison) -> None:
    (reference, *others), groups = comparison.models, _select_groups(comparison)
    models = others[:MAX_MODELS]
    title = f"{_wrap_text(comparison.title, 60, 1)}\nminus {_wrap_text(reference.name, 50, 1)}"
    if len(models) < len(others) or len(groups) < len(comparison.question_counts):
        title += f" (the first {len(models)} models and the largest {len(groups)} groups)"
    figure.suptitle(title, size=10, parse_math=False)
    figure.supxlabel("points of extracted accuracy, 95% interval (hollow if it includes zero)", size=9)
    row_count = math.ceil(len(models) / MAX_COLUMNS)
    panels = figure.subplots(row_count, min(len(models), MAX_COLUMNS), sharex=True, sharey=True, squeeze=False)
    labels = [f"{_wrap_text(group, 28, 1)} ({count:,})" for group, count in groups.items()]
    for axes, model in zip(panels.flat, models, strict=False):
        draw_differences(axes, [model.differences[COMPARED_METRIC][group] for group in groups])
        axes.set_title(_wrap_text(model.name, 24, 2), size=9, parse_math=False)
        axes.set_yticks(range(len(groups)), labels, parse_math=False)
        axes.tick_params(labelsize=8, labelbottom=True)
        axes.grid(axis="y", color="0.92")
    for axes in panels.flat[len(models) :]:
        axes.remove()


def _wrap_text(text: str, width: int, line_count: int) -> str:
    """A long text keeps its end, which is what distinguishes paths."""
    text, limit = escape_control_characters(text), width * line_count
    return textwrap.fill(text if len(text) <= limit else f"…{text[1 - limit :]}", width)
