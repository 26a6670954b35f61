"""The run directories of a sweep, and the files that it keeps in each beside those of `fit` and `test`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dci_lightning.datamodules import VQADataModule
from dci_lightning.sweeps.identity import RunInputs, select_training_settings
from dci_lightning.training.run_directory import read_config, write_config
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash, create_numbered_directory, write_json

INPUTS_NAME = "inputs.json"
# A copy of the test results, which a later `lightning test` does not replace. It marks the run as finished.
RESULT_NAME = "result.json"
ERROR_NAME = "error.txt"
LOG_NAME = "log.txt"


@dataclass(frozen=True)
class Run:
    """One variant, seed and fold.

    Attributes:
        settings: The contents of config.yaml. They are resolved once, so an edit during the sweep has no effect.
        kept_checkpoints: The names of the checkpoints that are not deleted after the test.
    """

    label: str
    directory: Path
    settings: dict[str, Any]
    inputs: RunInputs
    kept_checkpoints: tuple[str, ...]

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULT_NAME).exists()


class RunResult(NamedTuple):
    """The contents of metrics.json, and the lines of predictions.jsonl."""

    metrics: dict[str, Any]
    predictions: list[dict[str, Any]]


def read_test_output(directory: Path) -> RunResult:
    with (directory / "predictions.jsonl").open(encoding="utf-8") as file:
        return RunResult(read_json(directory / "metrics.json"), [json.loads(line) for line in file])


def write_result(directory: Path, result: RunResult) -> None:
    write_json(directory / RESULT_NAME, result._asdict())


def read_result(directory: Path) -> RunResult | None:
    return RunResult(**read_json(directory / RESULT_NAME)) if (directory / RESULT_NAME).exists() else None


def write_inputs(directory: Path, inputs: RunInputs) -> None:
    write_json(directory / INPUTS_NAME, asdict(inputs))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it to compute it again.") from None


class RunIndex:
    """Finds the directory of a run by its identity. The caller holds the lock on `directory`.

    Stored settings are compared after migration and after filling in defaults, so the hash in a directory's name
    only keeps the names distinct.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        paths = sorted(directory.glob(f"*/{INPUTS_NAME}"))
        self.inputs = {path.parent: RunInputs(**read_json(path)) for path in paths}
        self._training_settings: dict[Path, dict[str, Any] | None] = {}

    def get_or_create(
        self, label: str, settings: dict[str, Any], data_class: type[VQADataModule], inputs: RunInputs
    ) -> Path:
        """`label` starts a new directory's name, which is also the run's name in TensorBoard."""
        expected = select_training_settings(settings, data_class, inputs)
        candidates = [directory for directory, stored in self.inputs.items() if stored == inputs]
        # A finished run is preferred to an equal one that is not.
        for directory in sorted(candidates, key=lambda path: not (path / RESULT_NAME).exists()):
            if self._read_training_settings(directory, data_class) == expected:
                return directory
        directory = self.directory / f"{label}-{compute_hash([expected, asdict(inputs)])[:12]}"
        if directory.exists():
            # Its run has been continued by hand with other settings.
            directory = create_numbered_directory(self.directory, f"{directory.name}-")
        write_config(directory, settings)
        write_inputs(directory, inputs)
        self.inputs[directory], self._training_settings[directory] = inputs, expected
        return directory

    def _read_training_settings(self, directory: Path, data_class: type[VQADataModule]) -> dict[str, Any] | None:
        if directory not in self._training_settings:
            try:
                settings = select_training_settings(read_config(directory), data_class, self.inputs[directory])
            except (OSError, UserError, KeyError, TypeError):
                settings = None
            self._training_settings[directory] = settings
        return self._training_settings[directory]
