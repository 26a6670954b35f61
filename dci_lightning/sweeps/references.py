"""The reference baselines of a study. They are computed once for each fold, after the runs, and stored."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from dci_lightning.evaluation.baselines import QUESTION_ONLY_VERSION
from dci_lightning.sweeps.identity import RunInputs
from dci_lightning.sweeps.runs import RESULT_NAME
from dci_lightning.utils.files import compute_hash

DIRECTORY_NAME = "references"
TITLES = {
    "question_only": "Question-only linear model",
    "kernel_ridge": "Kernel ridge",
    "weighted_probe": "Weighted probe",
}


@dataclass(frozen=True)
class ReferenceJob:
    """The baselines on one fold. Its result.json has each one's predictions, in the order of the test records."""

    label: str
    directory: Path
    settings: dict[str, Any]
    inputs: RunInputs

    @classmethod
    def create(cls, label: str, output_directory: Path, settings: dict[str, Any], inputs: RunInputs) -> Self:
        """Studies with the same encoders and splits share a directory."""
        versions = [QUESTION_ONLY_VERSION, *TITLES]
        generative = settings["model"].get("generative", {})
        encoders = generative if generative.get("model") else settings["model"]["encoders"]
        key = compute_hash([encoders, settings["refit"], asdict(inputs), versions])
        return cls(label, output_directory / DIRECTORY_NAME / key, settings | {"seed_everything": 0}, inputs)

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULT_NAME).exists()
