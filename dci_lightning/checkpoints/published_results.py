"""The data titles and the results that a model card may show."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dci_lightning.checkpoints.serialization import Checkpoint, get_run_directory
from dci_lightning.data.patients import MIN_PATIENT_COUNT
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, read_predictions
from dci_lightning.utils.errors import UserError

PRIVATE_TITLE = "private data"
BENCHMARK_TITLE = re.compile(r"(VQA-RAD|SLAKE|SLAKE-CP|PathVQA|phantom)(, .*)?")
GROUPS = ("overall", "open", "closed", "no_rewording")


def get_public_title(title: str) -> str:
    """Any title but a benchmark's has the user's file names or site names. Combined titles are joined by +."""
    return " + ".join(part if BENCHMARK_TITLE.fullmatch(part) else PRIVATE_TITLE for part in title.split(" + "))


def read_public_results(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The run directory's results for this checkpoint, latest first, one for each data set and split."""
    directory = get_run_directory(checkpoint.path)
    expected = [checkpoint.path.name, checkpoint.contents["epoch"] + 1, checkpoint.config["provenance"]["seed"]]
    paths = [*directory.glob("*metrics.json"), *directory.glob("earlier-*/*metrics.json")]
    results: dict[tuple[str, str], dict[str, Any]] = {}
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        with suppress(KeyError, TypeError, ValueError, OSError, UserError):
            metrics = json.loads(path.read_text(encoding="utf-8"))
            if [metrics[key] for key in ("checkpoint", "epoch", "seed")] == expected:
                groups = _find_large_groups(path.with_name(path.name.replace("metrics.json", PREDICTIONS_NAME)))
                accuracy = {group: metrics["accuracy"][group] for group in groups if group in metrics["accuracy"]}
                public = metrics | {"data": get_public_title(metrics["data"]), "accuracy": accuracy}
                results.setdefault((metrics["data"], metrics["split"]), public)
    return [metrics for metrics in results.values() if metrics["accuracy"]]


def _find_large_groups(predictions_path: Path) -> list[str]:
    """A small remainder excludes a group too: its accuracy would follow from the group's and the overall one."""
    records, groups = read_predictions(predictions_path).records, []
    for group in GROUPS:
        patients: dict[bool, set[str]] = {}
        for record in records:
            is_member = group in ("overall", record.answer_type, record.subset)
            patients.setdefault(is_member, set()).add(record.patient or record.image_hash)
        if all(len(part) >= MIN_PATIENT_COUNT for part in patients.values()):
            groups.append(group)
    return groups
