"""The data titles and the results that a model card may show."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dci_lightning.checkpoints.published_scores import Score, ScoreRow, get_score, select_public_scores
from dci_lightning.checkpoints.serialization import Checkpoint, get_run_directory
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, read_predictions
from dci_lightning.utils.errors import UserError

PRIVATE_TITLE = "private data"
BENCHMARK_TITLE = re.compile(r"(VQA-RAD|SLAKE|SLAKE-CP|PathVQA|phantom)(, .*)?")
READ_ERRORS = (KeyError, TypeError, ValueError, OSError, UserError)


def get_public_title(title: str) -> str:
    """Any title but a benchmark's has the user's file names or site names. Combined titles are joined by +."""
    return " + ".join(part if BENCHMARK_TITLE.fullmatch(part) else PRIVATE_TITLE for part in title.split(" + "))


def read_public_results(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The run directory's results for this checkpoint, latest first, one for each data set and split.

    Each is a metrics.json, with the `tables` of `select_public_scores`, `baselines` and `confounder_columns`.
    """
    directory = get_run_directory(checkpoint.path)
    expected = [checkpoint.path.name, checkpoint.contents["epoch"] + 1, checkpoint.config["provenance"]["seed"]]
    results: dict[tuple[str, str], dict[str, Any]] = {}
    for path in _list_result_files(directory, "*metrics.json"):
        with suppress(*READ_ERRORS):
            metrics = json.loads(path.read_text(encoding="utf-8"))
            key = metrics["data"], metrics["split"]
            if [metrics[name] for name in ("checkpoint", "epoch", "seed")] == expected and key not in results:
                predictions = read_predictions(path.with_name(path.name.replace("metrics.json", PREDICTIONS_NAME)))
                tables = select_public_scores(predictions)
                overall = tables["questions"].get("overall", ScoreRow(None, {}))
                results[key] = metrics | {
                    "data": get_public_title(metrics["data"]),
                    "tables": tables,
                    "baselines": _read_baselines(directory, metrics, overall.scores.keys() - {"auroc"}),
                    "confounder_columns": _read_confounder_columns(directory),
                }
    return [metrics for metrics in results.values() if metrics["tables"]["questions"]]


def _list_result_files(directory: Path, pattern: str) -> list[Path]:
    paths = [*directory.glob(pattern), *directory.glob(f"earlier-*/{pattern}")]
    return sorted(paths, key=lambda path: -path.stat().st_mtime)


def _read_baselines(directory: Path, metrics: dict[str, Any], metric_names: set[str]) -> dict[str, ScoreRow]:
    """The overall scores from the audit of the same checkpoint and questions, or else the one that `test` has."""
    for path in _list_result_files(directory, "audit.json"):
        with suppress(*READ_ERRORS):
            audit = json.loads(path.read_text(encoding="utf-8"))
            baselines = dict(audit["reference_baselines"])
            # An audit has no epoch, but a replaced checkpoint has another accuracy.
            if (
                all(audit[name] == metrics[name] for name in ("checkpoint", "data", "split"))
                and math.isclose(audit["accuracy"]["model"], metrics["accuracy"]["overall"])
                and baselines["question_only"]["questions"]["overall"] == metrics["questions"]["overall"]
            ):
                return {
                    name: ScoreRow(None, {metric: get_score(scores, metric) for metric in metric_names})
                    for name, scores in baselines.items()
                }
    accuracy = metrics.get("question_only_accuracy")
    return {} if accuracy is None else {"question_only": ScoreRow(None, {"accuracy": Score(accuracy, [])})}


def _read_confounder_columns(directory: Path) -> list[str] | None:
    """None if they are unknown: a checkpoint does not store its data's settings."""
    with suppress(*READ_ERRORS, yaml.YAMLError):
        data = yaml.safe_load((directory / "config.yaml").read_text(encoding="utf-8"))["data"]
        return [*map(str, dict(data["init_args"]).get("confounder_columns") or [])]
    return None
