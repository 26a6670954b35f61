"""Validate every record before training, and fill in its images' hashes and size."""

import re
from collections.abc import Iterable, Sequence

from dci_lightning.data.records import Record, find_question_problem
from dci_lightning.datamodules.references import load_references
from dci_lightning.imaging.limits import DEFAULT_SLICE_COUNT, check_image_count
from dci_lightning.utils.errors import UserError, raise_if_problems, summarize_items

# A run of Windows-1252's non-ASCII characters. No Western word has one, but text in any other legacy encoding does.
MOJIBAKE = re.compile(f"[{bytes(range(0x80, 0x100)).decode('cp1252', 'ignore')}]{{5}}")


def check_records(
    records: Sequence[Record], source: object, problems: Iterable[str] = (), slice_count: int = DEFAULT_SLICE_COUNT
) -> None:
    """Set `image_hash`, `pixel_hash` and `image_size` on each record, or raise one error for all invalid rows.

    Args:
        records: The records to validate and update.
        source: The name of the table or directory, for the error message.
        problems: Problems that the reader found, which are reported in the same error.
        slice_count: The number of slices to read from each volume.
    """
    references, errors = load_references((image.path for r in records for image in r.sources), slice_count)
    origins_by_problem: dict[str, list[str]] = {}
    for record in records:
        paths = [reference.path for reference in record.sources]
        if not (image_problems := [errors[path] for path in dict.fromkeys(paths) if path in errors]):
            record.set_sources([references[path] for path in paths])
        text_problem = find_question_problem(record.question) or _find_mojibake(record)
        layout_problem = None if image_problems else _find_image_problem(record)
        for problem in filter(None, [text_problem, *image_problems, layout_problem]):
            origins_by_problem.setdefault(problem, []).append(record.origin)
    record_problems = [f"{summarize_items(origins)}: {problem}" for problem, origins in origins_by_problem.items()]
    raise_if_problems([*problems, *record_problems], source)


def _find_image_problem(record: Record) -> str | None:
    try:
        check_image_count(record.image_count)
    except UserError as error:
        return str(error)
    if record.boxes and record.references:
        return "a box is ambiguous with several images or a volume; leave it empty"
    width, height = record.image_size
    if any(not name and (box[2] > width or box[3] > height) for name, box in record.boxes):
        return "a box extends beyond the image"
    return None


def _find_mojibake(record: Record) -> str | None:
    text = f"{record.question} {record.answer}"
    if not text.isascii() and any(len(set(run)) > 3 for run in MOJIBAKE.findall(text)):
        return "the text is garbled, as the file is in an unsupported encoding; save it as UTF-8"
    return None
