"""The report's plots, as SVG. They are narrow, so that their text stays legible on a phone."""

import io
import textwrap

import matplotlib.figure

from dci_lightning.evaluation.forest_plot import draw_differences
from dci_lightning.evaluation.report import Figure
from dci_lightning.sweeps import paper
from dci_lightning.sweeps.results import Study
from dci_lightning.utils.errors import escape_control_characters

WIDTH_INCHES = 4.5


def create_figures(study: Study) -> list[Figure]:
    return list(filter(None, (plot_differences(study), plot_dictionary_sizes(study))))


def plot_differences(study: Study) -> Figure | None:
    results = [result for result in study.variants.values() if result.differences]
    if not results:
        return None
    figure = matplotlib.figure.Figure((WIDTH_INCHES, 0.9 + 0.35 * len(results)), layout="constrained")
    axes = figure.subplots()
    draw_differences(axes, [result.differences["overall"] for result in results])
    labels = [textwrap.fill(escape_control_characters(result.title), 24, max_lines=2) for result in results]
    axes.set_yticks(range(len(results)), labels, parse_math=False)
    axes.set(xlabel="points over baseline, 95% interval\n(hollow if it includes zero)")
    return Figure("Each variant's difference from the baseline, with its interval", _render_svg(figure))


def plot_dictionary_sizes(study: Study) -> Figure | None:
    figure = matplotlib.figure.Figure((WIDTH_INCHES, 3), layout="constrained")
    axes = figure.subplots()
    for label, pattern in paper.CURVES.items():
        results = {size: study.variants.get(pattern.format(size)) for size in paper.SIZES}
        points = {size: result.get_accuracy("overall") for size, result in results.items() if result and result.runs}
        if points:
            means, deviations = zip(*((mean or 0, deviation or 0) for mean, deviation in points.values()), strict=True)
            axes.errorbar(list(points), means, deviations, marker="o", capsize=3, label=label)
    if not axes.has_data():
        return None
    axes.set_xscale("log", base=2)
    axes.set_xticks(paper.SIZES, [str(size) for size in paper.SIZES])
    axes.set(xlabel="dictionary size K", ylabel="overall accuracy, %")
    axes.legend()
    return Figure("Overall accuracy by dictionary size", _render_svg(figure))


def _render_svg(figure: matplotlib.figure.Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
