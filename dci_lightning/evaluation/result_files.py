"""Result files, written so that earlier results are never lost."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from dci_lightning.utils.files import create_numbered_directory, write_text


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def format_jsonl(rows: Iterable[Any]) -> str:
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    # A truncated generation may end in a lone surrogate, which UTF-8 cannot encode but JSON can escape.
    return text.encode("utf-8", "backslashreplace").decode()


def write_results(directory: Path, files: dict[str, str]) -> Path | None:
    """Write `files` (name: text) in order. If existing ones differ, move them to `earlier-N/` and return that."""
    with FileLock(directory / ".results.lock"):
        existing = [directory / name for name in reversed(files) if (directory / name).exists()]
        archive = None
        if any(path.read_text(encoding="utf-8", errors="replace") != files[path.name] for path in existing):
            archive = create_numbered_directory(directory, "earlier-")
            for path in existing:
                path.rename(archive / path.name)
        for name, text in files.items():
            write_text(directory / name, text)
    return archive


def describe_location(directory: Path, archive: Path | None) -> str:
    """`archive` is the result of `write_results`."""
    return f"Results are in {directory}" + (f". The earlier ones moved to {archive}" if archive else "")
