"""The predictions and metrics of a cross-validation, pooled over its folds."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, describe_record, hash_scored_rows
from dci_lightning.evaluation.result_files import format_json, format_jsonl, write_results
from dci_lightning.evaluation.terminal import format_scores, format_table
from dci_lightning.sweeps.planner import PlannedStudy
from dci_lightning.sweeps.results import Study, read_study
from dci_lightning.training.run_directory import FORMAT
from dci_lightning.utils.errors import escape_control_characters
from dci_lightning.utils.files import create_numbered_directory

METRICS_NAME = "metrics.json"
# Optional fields of a record that the latest command may no longer declare.
REPORTING_FIELDS = ("question_type", "subset", "metadata")


def write_pooled_results(planned: PlannedStudy, names: list[str], seeds: range, output_directory: Path) -> None:
    """Write and print the results of each variant and seed whose folds have all finished.

    The first seed's go to VARIANT/ in `output_directory`, and each other's to VARIANT/seed-N/.
    """
    with FileLock(output_directory / ".report.lock"):
        study = read_study(planned.path)
        for name in names:
            for seed in seeds:
                directory = output_directory / name / ("" if seed == seeds[0] else f"seed-{seed}")
                print("\n" + escape_control_characters(f"{study.plan.title}: {name}, seed {seed}"))
                if name in study.variants and str(seed) in study.variants[name].runs:
                    _write_seed(study, name, str(seed), directory, output_directory / "runs")
                else:
                    _archive_outdated_results(directory)
                    print("Not pooled, as some folds have not finished. The command that finishes them pools them.")
        if accuracies := [f"{r.title} {r.get_accuracy('overall')[0]:.1f}" for r in study.references.values()]:
            print(f"\nPooled accuracy of the reference baselines: {'; '.join(accuracies)}.")


def _write_seed(study: Study, name: str, seed: str, directory: Path, runs_directory: Path) -> None:
    result = study.variants[name]
    runs, run_names = result.runs[seed], study.plan.variants[name].runs[seed]
    outputs: list[dict[str, Any]] = [
        line | {"fold": number} for number, run in enumerate(runs, 1) for line in run.predictions
    ]
    lines = []
    for record, output in zip(result.records, outputs, strict=True):
        # A stored record's `patient` is its cluster.
        fields = describe_record(record) | {"cluster": record.patient}
        lines.append(fields | {k: v for k, v in output.items() if k not in fields and k not in REPORTING_FIELDS})
    folds: list[dict[str, Any]] = [
        {
            "fold": number,
            "name": fold_name,
            "run": run_name,
            **{key: run.metrics[key]["overall"] for key in ("accuracy", "questions")},
            **{key: run.metrics[key] for key in ("epoch", "overlap")},
        }
        for number, (fold_name, run_name, run) in enumerate(zip(study.plan.folds, run_names, runs, strict=True), 1)
    ]
    scores = result.predictions[seed].compute_scores()
    metrics = {"format": FORMAT, "data": study.plan.title, "split": "cross_validation", **scores}
    metrics |= {"variant": name, "seed": int(seed), "encoders": runs[0].metrics["encoders"], "folds": folds}
    metrics["scored_rows"] = hash_scored_rows(result.records)
    archive = write_results(directory, {PREDICTIONS_NAME: format_jsonl(lines), METRICS_NAME: format_json(metrics)})

    rows = [{"": f["name"], "questions": f"{f['questions']:,}", "accuracy": f"{f['accuracy']:.1f}"} for f in folds]
    print(f"{format_table(rows)}\n\nPooled over the folds. {format_scores(scores)}\n")
    paths = [f"Fold {fold['fold']}: {runs_directory / fold['run']}" for fold in folds]
    paths += [f"Pooled results: {directory / PREDICTIONS_NAME} and {METRICS_NAME}"]
    paths += [f"The earlier ones moved to {archive}"] if archive else []
    print("\n".join(map(escape_control_characters, paths)))


def _archive_outdated_results(directory: Path) -> None:
    """Results of other settings or data must not pass for this command's."""
    if paths := [path for path in (directory / METRICS_NAME, directory / PREDICTIONS_NAME) if path.exists()]:
        archive = create_numbered_directory(directory, "earlier-")
        for path in paths:
            path.rename(archive / path.name)
