"""Find the patient in an image's path, for a table that has no patient column.

`patient00001/`, `sub-01_T1w.png` and MIMIC-CXR's `p10000032/` are recognized. Any other directory or prefix that may be
the patient is an error until `patient_pattern` is set, or `columns` maps `patient` to null.
"""

import re
from collections.abc import Sequence

from dci_lightning.datamodules.readers.patients import canonicalize_patient, has_identifier_values
from dci_lightning.utils.errors import UserError, quote_cell, require

# CheXpert's patient00001, BIDS's sub-01 and the like; MIMIC-CXR's p10000032; and the identifiers of TCGA and LIDC.
# The last occurrence counts, as a parent directory may have such a name too.
KNOWN_PATTERN = re.compile(
    r"(?:.*[^a-z])?((?:patient|subject|subj|sub|participant|person|pat|pt|pid|mrn)[ _-]?(?:id[ _-]?)?\d+"
    r"|p\d{8}(?=/)|tcga-\w\w-\w{4}|lidc-idri-\d+)",
    re.IGNORECASE,
)
# A file name's leading code, as in 00000005_001.png, and each of the last three directories.
CANDIDATE_PATTERNS = (
    r"(?:^|/)([A-Za-z]{0,2}\d+)_[^/]*$",
    r"([^/]+)/[^/]+/[^/]+/[^/]+$",
    r"([^/]+)/[^/]+/[^/]+$",
    r"([^/]+)/[^/]+$",
)


def compile_patient_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UserError(f"patient_pattern ({pattern}) is not a regular expression: {error}.") from None


def find_path_patients(source: str, paths: Sequence[str], pattern: re.Pattern[str] | None) -> list[str] | None:
    """Return each path's canonical patient, or None if the paths name no patients.

    Raises:
        UserError: `pattern` matches no path, or it is None and a part of the paths may identify patients.
    """
    paths = [path.replace("\\", "/") for path in paths]
    patients = [
        canonicalize_patient(_get_match(pattern.search(p) if pattern else KNOWN_PATTERN.match(p))) for p in paths
    ]
    if pattern:
        require(any(patients), f"patient_pattern ({pattern.pattern}) matches no image path of {source}.")
        return patients
    # A single value is a parent directory's name.
    if len(set(patients) - {""}) > 1 and 2 * sum(map(bool, patients)) > len(paths):
        return patients
    for candidate in CANDIDATE_PATTERNS:
        links: set[tuple[str, object]] = {
            (text, path) for path in paths if re.search(r"\d", text := _get_match(re.search(candidate, path)))
        }
        # Most paths must have the part, and more of them must share a value than hashes do by chance.
        is_shared = 2 * len(links) > len(set(paths)) and len({text for text, _ in links}) < 0.95 * len(links)
        if is_shared and has_identifier_values("id", links):
            text, path = min(links)
            raise UserError(
                f"{source} may identify patients in its image paths, such as {quote_cell(text)} in {path}: one value "
                f"has several images, which a split could separate.\nIf it does, use --data.patient_pattern "
                f"'{candidate}'. Otherwise state that there is no patient with --data.columns '{{patient: null}}'."
            )
    return None


def _get_match(match: re.Match[str] | None) -> str:
    return (match[1 if match.re.groups else 0] or "") if match else ""
