"""Result files, written so that earlier results are never lost."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from dci_lightning.utils.files import create_numbered_directory, write_atomically, write_text


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def format_jsonl(rows: Iterable[Any]) -> str:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    text = "".join(encode(row) + "\n" for row in rows)
    # A truncated generation may end in a lone surrogate, which UTF-8 cannot encode but JSON can escape.
    return text.encode("utf-8", "backslashreplace").decode()


def write_results(directory: Path, files: Mapping[str, str | bytes | None]) -> Path | None:
    """Write `files` (name: contents) in order. If existing ones differ, move them to `earlier-N/` and return that.

    None stands for an optional file that these results lack, so that an earlier one does not pass for theirs.
    """
    with FileLock(directory / ".results.lock"):
        existing = [directory / name for name in reversed([*files]) if (directory / name).exists()]
        archive = None
        if any(not _has_contents(path, files[path.name]) for path in existing):
            archive = create_numbered_directory(directory, "earlier-")
            for path in existing:
                path.rename(archive / path.name)
        for name, contents in files.items():
            if isinstance(contents, str):
                write_text(directory / name, contents)
            elif contents is not None:
                with write_atomically(directory / name) as temporary_path:
                    temporary_path.write_bytes(contents)
    return archive


def _has_contents(path: Path, contents: str | bytes | None) -> bool:
    is_text = isinstance(contents, str)
    return contents == (path.read_text(encoding="utf-8", errors="replace") if is_text else path.read_bytes())


def describe_location(directory: Path, archive: Path | None) -> str:
    """`archive` is the result of `write_results`."""
    return f"Results are in {directory}" + (f". The earlier ones moved to {archive}" if archive else "")
