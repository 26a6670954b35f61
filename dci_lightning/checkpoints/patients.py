"""The hashes of a run's patients. Identifiers can be guessed from them, so they are kept out of checkpoints."""

import json
from pathlib import Path

from dci_lightning.evaluation.provenance import PatientHashes
from dci_lightning.utils.files import write_atomically

FILE_NAME = "patients.json"


def write_patient_hashes(run_directory: Path, patients: PatientHashes) -> None:
    """Add to the file's hashes: a refitted run has checkpoints of two stages."""
    if patients:
        patients = read_patient_hashes(run_directory) | patients
        with write_atomically(run_directory / FILE_NAME, durable=True) as temporary_path:
            temporary_path.touch(mode=0o600)
            temporary_path.write_text(json.dumps(patients), encoding="utf-8")


def read_patient_hashes(run_directory: Path) -> PatientHashes:
    """Empty if the file is absent or belongs to another user. The overlap check then reports the omission."""
    try:
        return dict(json.loads((run_directory / FILE_NAME).read_text(encoding="utf-8")))
    except (OSError, TypeError, ValueError):
        return {}
