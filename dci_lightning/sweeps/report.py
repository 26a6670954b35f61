"""A sweep's report: report.html, report.md, the comparison table, results.csv and groups.csv."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.comparison import compare_models
from dci_lightning.evaluation.comparison_table import CAPTION, create_table, format_table_files
from dci_lightning.evaluation.report import Report, Section
from dci_lightning.sweeps import plots
from dci_lightning.sweeps.comparisons import list_models
from dci_lightning.sweeps.results import Study, add_differences, read_studies
from dci_lightning.sweeps.tables import (
    PAPER_COLUMN,
    create_tables,
    format_groups_csv,
    format_results_csv,
)
from dci_lightning.utils.files import write_text

INTRODUCTION = "Test accuracy in percent, of each run's checkpoint with the best validation accuracy."
DIFFERENCE_NOTE = "Each difference from the baseline variant has its 95% interval in parentheses."
# The page defines only the terms that it uses.
GLOSSARY = {
    "variant": "A change to the base settings, such as a component that is disabled.",
    "overlay": "Settings that apply to every variant, such as the encoders.",
    "overall": "All test questions.",
    "±": "The mean over seeds, and their standard deviation.",
    "over baseline": "A variant's accuracy minus the baseline variant's, in percentage points, paired by question and "
    "seed. Its interval includes the variance between seeds.",
    "no rewording": "The test questions that have no paraphrase in training.",
    "fold": "One part of the data, tested by a model trained on the others. The folds' predictions are pooled.",
    PAPER_COLUMN: "The accuracies that the paper reports, with PMC-CLIP encoders.",
    "Table II": "The variants of the paper's ablation of BDA and IV.",
    "Table III": "The variants of the paper's ablation of the dictionaries and the loss terms.",
    "Table IV": "The variants of the paper's comparison on SLAKE-CP.",
    "Figure 4": "The variants of the paper's comparison of dictionary sizes.",
    "DCI": "Dual Causal Inference: BDA and IV together.",
    "BDA": "Backdoor adjustment of the features over dictionaries of observable confounders.",
    "IV": "The learned instrumental variable, which addresses unobserved confounders.",
    "D_v": "The dictionary of visual prototypes.",
    "D_t": "The dictionary of question concepts.",
    "K =": "The size of each dictionary.",
    "L_IX": "The loss term that makes the instrument I informative about the features X.",
    "L_IC": "The loss term that makes the instrument I independent of the confounder C.",
    "L_IA": "The loss term that keeps the instrument I from predicting the answer A directly.",
    "logit adjustment": "Subtraction of the answer prior from the logits after training.",
}


def write_report(directory: Path) -> Path:
    """Report every study in `directory`, and return the path of the HTML page."""
    # Under the lock, a machine that has read fewer results cannot overwrite a later report.
    with FileLock(directory / ".report.lock"):
        studies = read_studies(directory)
        for study in studies:
            add_differences(study)
        comparisons = [
            compare_models(_format_title(study) + (f", test split {number}" if number > 1 else ""), *group)
            for study in studies
            for number, group in enumerate(list_models(study), 1)
        ]
        sections = [Section("All models", [CAPTION], [create_table(comparisons)])] if comparisons else []
        sections += map(_create_section, studies)
        has_differences = any(result.differences for study in studies for result in study.variants.values())
        title = "DCI cross-validation" if all(study.plan.folds for study in studies) else "DCI ablations"
        report = Report(title, [INTRODUCTION + f" {DIFFERENCE_NOTE}" * has_differences], sections, GLOSSARY)
        files = {
            "report.html": report.render_html(),
            "report.md": report.render_markdown(),
            **format_table_files(comparisons, latex_name="tables.tex"),
            "results.csv": format_results_csv(studies),
            "groups.csv": format_groups_csv(studies),
        }
        for name, text in files.items():
            write_text(directory / name, text)
    return directory / "report.html"


def _format_title(study: Study) -> str:
    return study.plan.title + (f" ({study.plan.overlay} overlay)" if study.plan.overlay else "")


def _create_section(study: Study) -> Section:
    failures = [
        f"Failed: {name}, seed {seed}: {reason}"
        for name, result in study.variants.items()
        for seed, reason in result.failures.items()
    ]
    return Section(
        _format_title(study),
        ["Whole-answer accuracy.", *_describe_runs(study), *failures, *study.notes],
        create_tables(study),
        plots.create_figures(study),
    )


def _describe_runs(study: Study) -> Iterator[str]:
    results = [result for result in study.variants.values() if result.runs]
    if not results:
        yield "No seed has finished."
        return
    sizes = {
        (
            len(r.records),
            len({s.file_hash for x in r.records for s in x.sources}),
            len(set(get_cluster_names(r.records))),
        )
        for r in results
    }
    for question_count, image_count, cluster_count in sorted(sizes):
        clusters = f", in {cluster_count:,} clusters" * (cluster_count < image_count)
        yield f"{question_count:,} test questions about {image_count:,} images{clusters}."
    if len(sizes) > 1:
        yield "Some variants change the test split, so their accuracies are not comparable."

    metrics = [run.metrics for result in results for runs in result.runs.values() for run in runs]
    seeds = ", ".join(sorted({seed for result in results for seed in result.runs}, key=int))
    limits = _format_range(result.max_epochs for result in results if (result.max_epochs or -1) > 0)
    yield (
        f"Seeds: {seeds}. "
        + f"Trained for up to {limits} epoch(s). " * bool(limits)
        + f"The tested checkpoints are from epoch {_format_range(run['epoch'] for run in metrics)}."
    )
    encoders = {
        "{vision} and {text}".format(**run["encoders"]) + " (random weights)" * (not run["encoders"]["pretrained"])
        for run in metrics
    }
    yield f"Encoders: {'; '.join(sorted(encoders))}. Hardware: {'; '.join(sorted({r['hardware'] for r in metrics}))}."


def _format_range(values: Iterable[int | None]) -> str:
    numbers = sorted(set(filter(None, values)))
    return " to ".join(map(str, dict.fromkeys(numbers[:1] + numbers[-1:])))
