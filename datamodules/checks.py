"""Validate every record before training, and fill in its image's hashes and size."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dci_lightning.data.records import Record, find_question_problem
from dci_lightning.imaging.identities import load_identities
from dci_lightning.imaging.loading import open_image_file
from dci_lightning.utils.errors import UserError, raise_if_problems, summarize_items

# A run of Windows-1252's non-ASCII characters. No Western word has one, but text in any other legacy encoding does.
MOJIBAKE = re.compile(f"[{bytes(range(0x80, 0x100)).decode('cp1252', 'ignore')}]{{5}}")


def check_records(records: Sequence[Record], source: object, problems: Iterable[str] = ()) -> None:
    """Set `image_hash`, `pixel_hash` and `image_size` on each record, or raise one error for all invalid rows.

    Args:
        records: The records to validate and update.
        source: The name of the table or directory, for the error message.
        problems: Problems that the reader found, which are reported in the same error.
    """
    file_errors: dict[Path, str] = {}

    def compute_file_hash(path: Path) -> str:
        try:
            with open_image_file(path) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
        except UserError as error:
            file_errors[path] = str(error)
            return ""

    file_hashes = {path: compute_file_hash(path) for path in dict.fromkeys(record.image for record in records)}
    identities, decoding_errors = load_identities({key: path for path, key in file_hashes.items() if key})
    origins_by_problem: dict[str, list[str]] = {}
    for record in records:
        record.image_hash = file_hashes[record.image]
        if problem := find_question_problem(record.question) or _find_mojibake(record):
            origins_by_problem.setdefault(problem, []).append(record.origin)
        if problem := file_errors.get(record.image) or decoding_errors.get(record.image_hash):
            origins_by_problem.setdefault(problem, []).append(record.origin)
        else:
            width, height, record.pixel_hash = identities[record.image_hash]
            record.image_size = (width, height)
            if any(not name and (box[2] > width or box[3] > height) for name, box in record.boxes):
                origins_by_problem.setdefault("a box extends beyond the image", []).append(record.origin)
    record_problems = [f"{summarize_items(origins)}: {problem}" for problem, origins in origins_by_problem.items()]
    raise_if_problems([*problems, *record_problems], source)


def _find_mojibake(record: Record) -> str | None:
    text = f"{record.question} {record.answer}"
    if not text.isascii() and any(len(set(run)) > 3 for run in MOJIBAKE.findall(text)):
        return "the text is garbled, as the file is in an unsupported encoding; save it as UTF-8"
    return None
