"""`lightning compare`."""

from pathlib import Path

from dci_lightning.cli.comparison_inputs import DataSet, format_title, group_inputs, locate_input
from dci_lightning.cli.data_options import load_data, select_records
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns
from dci_lightning.evaluation.comparison import compare_models
from dci_lightning.evaluation.comparison_report import create_report, describe_comparisons, score_single_runs
from dci_lightning.evaluation.comparison_table import format_table_files
from dci_lightning.evaluation.forest_plot import draw_forest_plot
from dci_lightning.evaluation.report import Figure
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.terminal import format_report
from dci_lightning.utils.errors import require


def compare_inputs(
    inputs: list[str],
    output: str | None,
    split: list[str] | None,
    heatmap_ids: list[str] | None,
    prediction_columns: PredictionColumns | None,
    data_options: list[str],
) -> None:
    require(output or not heatmap_ids, "--heatmap requires --output, the directory for the figures.")
    require(data_options or not split, "--split requires --config or --data.* options.")
    located = [*map(locate_input, inputs)]
    require(
        len(inputs) > 1 or located[0].path.is_dir(),
        f"compare requires a sweep, or at least two runs or prediction files, not only {inputs[0]}.",
    )
    declared = _load_data_set(data_options, split or ["test"]) if data_options else None
    data_sets = group_inputs(located, declared, prediction_columns)
    require(len(data_sets) == 1 or not heatmap_ids, f"--heatmap requires one data set, not {len(data_sets)}.")
    comparisons = [compare_models(d.title, d.records, d.list_models()) for d in data_sets]
    scores = score_single_runs(comparisons)
    print(format_report(create_report(comparisons, scores, is_detailed=False)))
    if not output:
        return
    directory, plots = Path(output).expanduser(), draw_forest_plot(comparisons)
    report = create_report(comparisons, scores, is_detailed=True)
    figure = Figure("Each model's difference from the first, by group", plots["forest.png"], "image/png")
    report.sections = [report.sections[0]._replace(figures=[figure]), *report.sections[1:]]
    if heatmap_ids:
        # Imported late, as only heat maps need torch.
        from dci_lightning.cli.compare_heatmaps import write_heatmaps

        runs = {name: path if path.is_dir() else path.parent for name, path in located}
        report.sections = [*report.sections, write_heatmaps(runs, data_sets[0].records, heatmap_ids, directory)]
    results: dict[str, str | bytes] = {
        "comparison.json": format_json(describe_comparisons(comparisons, scores)),
        **format_table_files(comparisons),
        **plots,
        "report.md": report.render_markdown(),
        "report.html": report.render_html(),
    }
    print(f"\n{describe_location(directory, write_results(directory, results))}")


def _load_data_set(data_options: list[str], splits: list[str]) -> DataSet:
    data, split = load_data("compare", data_options), "+".join(splits)
    return DataSet(format_title(data.title, split), f"{data.title}: {split}", select_records(data, splits))
