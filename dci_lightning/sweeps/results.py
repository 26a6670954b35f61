"""A sweep's results, scored from its stored files alone, so that the report needs neither the data nor a model."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dci_lightning.data.records import Record
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.differences import Difference, compute_paired_difference
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, Predictions, format_predictions, read_predictions
from dci_lightning.evaluation.scoring import compute_correctness, compute_group_differences, score_predictions
from dci_lightning.sweeps import references
from dci_lightning.sweeps.migrations import find_format_1_output
from dci_lightning.sweeps.plan import Plan, PlannedVariant, get_data_directory, read_plan
from dci_lightning.sweeps.runs import ERROR_NAME, RESULT_NAME, RunResult, read_json, read_result, read_test_output
from dci_lightning.training.run_directory import read_config
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import write_text

BASELINE = "baseline"
TEST_RECORDS_NAME = "test.jsonl"


@dataclass
class VariantResult:
    """One variant on one data set. The dictionaries are by seed, and have only the seeds whose folds all finished.

    Attributes:
        records: The test records of all folds, with the metadata of the latest command.
        runs: Each fold's results.
        failures: The error message of each seed that has a failed run.
        differences: The paired difference from the baseline variant, for `overall` and each declared group.
    """

    title: str
    planned_seed_count: int
    records: list[Record] = field(default_factory=list)
    runs: dict[str, list[RunResult]] = field(default_factory=dict)
    predictions: dict[str, Predictions] = field(default_factory=dict)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    correctness: dict[str, np.ndarray] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)
    max_epochs: int | None = None

    def list_questions(self) -> list[tuple[str, str, str]]:
        return [(record.image_hash, record.question, record.answer) for record in self.records]

    def add_predictions(
        self, seed: str, predictions: list[str], yes_probabilities: list[float | None] | None = None
    ) -> None:
        self.predictions[seed] = Predictions(self.records, predictions, yes_probabilities or [None] * len(predictions))
        self.scores[seed] = score_predictions(self.records, predictions)
        self.correctness[seed] = compute_correctness(self.records, predictions)

    def get_accuracy(self, group: str) -> tuple[float | None, float | None]:
        """Return the mean over seeds, and the standard deviation if there are two or more."""
        values = [scores["accuracy"][group] for scores in self.scores.values() if group in scores["accuracy"]]
        return float(np.mean(values)) if values else None, float(np.std(values, ddof=1)) if len(values) > 1 else None


class Study(NamedTuple):
    """The results of one plan.

    Attributes:
        references: The reference baselines. `notes` say why any is absent.
        records: The test records before any variant is applied.
        prediction_files: The other models that --predictions has added.
    """

    plan: Plan
    variants: dict[str, VariantResult]
    references: dict[str, VariantResult]
    notes: list[str]
    records: list[Record]
    prediction_files: list[VariantResult]


def write_test_records(directory: Path, records: Sequence[Record], all_records: Iterable[Record]) -> None:
    """Store the records as a predictions file with empty predictions, which names clusters and no patient."""
    outputs = ({"prediction": ""} for _ in records)
    write_text(directory / TEST_RECORDS_NAME, format_predictions(records, outputs, all_records))


def read_studies(directory: Path) -> list[Study]:
    return [read_study(path) for path in sorted(directory.glob("plans/*.json"))]


def read_study(plan_path: Path) -> Study:
    plan = read_plan(plan_path)
    base_splits = plan.base.get("inputs", {}).get("splits")
    records = {
        splits: read_predictions(get_data_directory(plan_path, splits) / TEST_RECORDS_NAME).records
        for splits in {base_splits, *(variant.splits for variant in plan.variants.values())}
        if splits
    }
    variants = {
        name: _read_variant(plan_path.parents[1] / "runs", plan, variant, records.get(variant.splits or "", []))
        for name, variant in plan.variants.items()
    }
    directories = [plan_path.parents[1] / references.DIRECTORY_NAME / name for name in plan.references]
    base_records, files = records.get(base_splits, []), []
    for path in get_prediction_directory(plan_path, plan).glob("*.json"):
        stored = read_json(path)
        files.append(VariantResult(stored["title"], 1, base_records))
        files[-1].add_predictions("0", stored["predictions"], stored["yes_probabilities"])
    files.sort(key=lambda result: result.title)
    return Study(plan, variants, *_read_references(directories, base_records), base_records, files)


def get_prediction_directory(plan_path: Path, plan: Plan) -> Path:
    """It is specific to the splits, so the stored predictions are dropped when those change."""
    return get_data_directory(plan_path, plan.base.get("inputs", {}).get("splits", "")) / "predictions"


def _read_references(directories: list[Path], records: list[Record]) -> tuple[dict[str, VariantResult], list[str]]:
    """Return the baselines, pooled over the folds, or else a note that says why they are absent."""
    if not directories or not all((directory / RESULT_NAME).exists() for directory in directories):
        error = next(filter(None, map(_read_error, directories)), None)
        status = f"failed: {error}" if error else "have not been computed"
        return {}, [f"The reference baselines {status}. The command for this data set computes them."]
    folds, results = [read_json(directory / RESULT_NAME) for directory in directories], {}
    for name in folds[0]:
        results[name] = VariantResult(references.TITLES[name], 1, records)
        results[name].add_predictions("0", [prediction for fold in folds for prediction in fold[name]])
    return results, []


def _read_error(directory: Path) -> str | None:
    if not (path := directory / ERROR_NAME).exists():
        return None
    first_line = path.read_text(encoding="utf-8").strip().partition("\n")[0]
    return f"{first_line} ({directory.parent.name}/{directory.name})"


def add_differences(study: Study) -> None:
    """Compare each variant with the baseline variant, on the seeds that both have and if their questions are equal."""
    baseline = study.variants.get(BASELINE)
    for result in study.variants.values():
        if baseline is None or result is baseline or result.list_questions() != baseline.list_questions():
            continue
        if seeds := sorted(result.correctness.keys() & baseline.correctness.keys()):
            gains = np.stack([result.correctness[seed] - baseline.correctness[seed] for seed in seeds])
            if result.records[0].metadata:
                declared = [replace(r, answer_type="", question_type="", subset="") for r in result.records]
                result.differences = compute_group_differences(declared, gains)
            result.differences["overall"] = compute_paired_difference(gains, get_cluster_names(result.records))


def _read_variant(runs_directory: Path, plan: Plan, variant: PlannedVariant, records: list[Record]) -> VariantResult:
    result = VariantResult(variant.title, len(variant.runs), records)
    for seed, names in variant.runs.items():
        runs = []
        for directory in (runs_directory / name for name in names):
            if variant.splits is None and (output := find_format_1_output(directory, plan.data)):
                result.records = result.records or read_predictions(output / PREDICTIONS_NAME).records
                runs.append(read_test_output(output))
            elif run := read_result(directory):
                runs.append(run)
            elif error := _read_error(directory):
                result.failures[seed] = error
        if len(runs) < len(names):
            continue
        lines = [line for run in runs for line in run.predictions]
        if [(line["image_hash"], line["question"], line["answer"]) for line in lines] != result.list_questions():
            result.failures[seed] = f"Its predictions are for other questions (runs/{names[0]})"
            continue
        result.runs[seed] = runs
        result.add_predictions(
            seed, [line["prediction"] for line in lines], [line.get("yes_probability") for line in lines]
        )
        if result.max_epochs is None:
            with suppress(OSError, UserError):
                result.max_epochs = read_config(runs_directory / names[0])["trainer"]["max_epochs"]
    return result
