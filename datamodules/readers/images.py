"""Resolve an image cell, which holds a path, an identifier, a URL or the image itself, to a file.

- A path, or an object with `path` or `image_path`, is relative to the table's directory, or to `root`.
- If no row's file is there, a path means the one image file with its name below that directory, with any extension, or
    else the path without its first directory.
- A name without an extension means the one image file with that name, in that directory or else below it.
- A URL means the file with its name below that directory. It is never fetched.
- Base64 text, or bytes in Parquet, is the image itself. In a VLMEvalKit table, a cell may be another row's `index`.
- A list of any of these gives several images.
"""

import base64
import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from dci_lightning.datamodules.readers.columns import FIELD_COLUMNS
from dci_lightning.datamodules.readers.lists import parse_list
from dci_lightning.datamodules.readers.schema import InvalidCell, Row, RowError, convert_to_text, format_columns
from dci_lightning.imaging.embedded import store_embedded_image
from dci_lightning.imaging.limits import MAX_IMAGE_COUNT
from dci_lightning.imaging.volumes import is_series_directory
from dci_lightning.utils.errors import UserError, quote_cell, summarize_items

IMAGE_SUFFIXES = frozenset([".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom"])
MAX_PATH_CHARACTERS = 1024

# A data URL, or the encoded signature of PNG, JPEG, BMP, TIFF, WebP or GIF, or 255 characters of base64.
_BASE64_START = re.compile(
    r"data:[\w/+.-]*;base64,|(?=(?:iVBORw0KGgo|/9j/|Qk|SUkq|TU0A|UklGR|R0lGOD)[A-Za-z0-9+/]{56}|[A-Za-z0-9+/=]{255}[^.]*$)"
)
_URL = re.compile(r"(?:https?|ftp|s3|gs)://([^?#]*)", re.IGNORECASE)


def list_cell_items(cell: object) -> list[object]:
    return cell if isinstance(cell, list) else [cell]


def extract_embedded_image(cell: object) -> object:
    """Write an embedded image to the cache and return its `Path`. Any other cell is returned as text or unchanged.

    A cell with several images gives a list.
    """
    if (items := parse_list(cell.strip() if isinstance(cell, str) else cell)) is not None:
        if len(items) > MAX_IMAGE_COUNT:
            return InvalidCell(f"is a list of {len(items):,}, over the limit of {MAX_IMAGE_COUNT} images")
        if len(items) > 1:
            return [*map(extract_embedded_image, items)]
        cell = items[0] if items else None
    if isinstance(cell, dict):
        if not (keys := [key for key in ("bytes", "path", *FIELD_COLUMNS["image"], "url") if key in cell]):
            return InvalidCell(f"is an object without bytes or a path (its keys are {format_columns(cell)})")
        cell = next(filter(None, map(cell.get, keys)), None)
    if isinstance(cell, str) and len(cell) > 56:
        if match := _BASE64_START.match(cell):
            try:
                cell = base64.b64decode("".join(cell[match.end() :].split()), validate=True)
            except ValueError:
                return InvalidCell("is invalid or truncated base64")
        elif len(cell) > MAX_PATH_CHARACTERS:
            return InvalidCell(f"is neither base64 nor a path of at most {MAX_PATH_CHARACTERS:,} characters")
    if isinstance(cell, bytes):
        try:
            return store_embedded_image(cell)
        except UserError as error:
            return InvalidCell(str(error))
    return cell


def resolve_index_references(rows: Iterable[Row], column: str) -> None:
    """In a VLMEvalKit table, an image cell may hold the `index` of the row in which the image is embedded."""
    rows = [row for row in rows if "index" in row.cells]
    images = {str(row.cells["index"]): cell for row in rows if isinstance(cell := row.cells.get(column), Path | list)}
    for row in rows:
        if isinstance(cell := row.cells.get(column), str) and cell in images:
            row.cells[column] = images[cell]


class ImageResolver:
    """Finds image files under `root`. A path with no match is returned as it is, for validation to report.

    Args:
        root: The directory that paths are relative to.
        cells: The table's image cells. Only if none is the path of a file are paths with an extension searched for,
            so that a mask or thumbnail with the same name never replaces one missing image.

    Attributes:
        relocation: The first path that was found by that search, and its file.
    """

    def __init__(self, root: Path, cells: Iterable[object] = ()) -> None:
        self.root = root
        paths = (root / cell.strip().replace("\\", "/") for cell in cells if isinstance(cell, str))
        self._is_relocated = not any(map(os.path.isfile, paths))
        self.relocation: tuple[str, Path] | None = None
        self._paths: dict[str, Path] = {}
        self._directory_indices: dict[Path, dict[str, list[Path]]] = {}
        self._url_by_path: dict[Path, str] = {}

    def resolve_image(self, row: Row, column: str) -> Path:
        return self.resolve_cell(row.cells.get(column), column, row.origin)

    def resolve_images(self, row: Row, columns: Sequence[str]) -> list[Path]:
        """Only the last images may be absent, as a model tells images apart by their index."""
        cells = [(item, column) for column in columns for item in list_cell_items(row.cells.get(column))]
        is_present = [isinstance(item, Path) or bool(convert_to_text(item, column)) for item, column in cells]
        if not all(is_present[: (count := sum(is_present))]):
            raise RowError(
                f"an image in {format_columns([cells[is_present.index(False)][1]])} is empty, but a later one is not; "
                "list the images that may be absent last"
            )
        return [self.resolve_cell(*pair) for pair in cells[: count or 1]]

    def resolve_cell(self, cell: object, column: str, origin: str = "") -> Path:
        if isinstance(cell, Path):
            return cell
        text = convert_to_text(cell, column, origin)
        if text not in self._paths:
            if not text or "\0" in text:
                raise RowError("the image path has a null character" if text else "the image is empty")
            match = _URL.match(text)
            self._paths[text] = self._resolve_url(text, match[1]) if match else self._resolve_path(text)
        return self._paths[text]

    def _resolve_path(self, text: str) -> Path:
        path = self.root / text.replace("\\", "/")
        if path.suffix.lower() in IMAGE_SUFFIXES and self._is_relocated:
            if match := self._find_relocated_file(text, path):
                self.relocation = self.relocation or (text, match)
            return match or path
        if path.suffix.lower() in IMAGE_SUFFIXES or path.is_file():
            return path
        if path.parent not in self._directory_indices:
            self._directory_indices[path.parent] = _index_images(path.parent.glob("*"))
        matches = self._directory_indices[path.parent].get(path.name)
        if not matches and path.parent == self.root and not is_series_directory(path):
            matches = self._recursive_index.get(path.name)
        return self._get_only_match(text, matches) if matches else path

    def _find_relocated_file(self, text: str, path: Path) -> Path | None:
        """A path may start with the root's own name. A name may be in a subdirectory, or have another extension."""
        if remainder := text.replace("\\", "/").partition("/")[2]:
            return self.root / remainder if (self.root / remainder).is_file() else None
        matches = self._recursive_index.get(path.name) or self._recursive_index.get(path.stem)
        return self._get_only_match(text, matches) if matches else None

    def _resolve_url(self, url: str, location: str) -> Path:
        """Return the file whose path shares the most trailing components with the URL."""
        parts = unquote(location).split("/")[::-1]
        matches_by_depth = defaultdict(list)
        for path in self._recursive_index.get(parts[0], []):
            pairs = zip(parts[1:], reversed(path.parent.parts), strict=False)
            matches_by_depth[sum(takewhile(bool, (first == second for first, second in pairs)))].append(path)
        if not matches_by_depth:
            raise RowError(
                f"the image is a URL, and URLs are not fetched; download the file into {self.root} (--data.root)"
            )
        path = self._get_only_match(url, matches_by_depth[max(matches_by_depth)])
        if self._url_by_path.setdefault(path, location) != location:
            raise RowError(f"different image URLs match {path}; give each image's path instead")
        return path

    def _get_only_match(self, text: str, matches: list[Path]) -> Path:
        if not all(filecmp.cmp(matches[0], other, shallow=False) for other in matches[1:]):
            names = summarize_items(sorted(map(str, matches)), limit=2)
            raise RowError(f"the image {quote_cell(text)} matches several files ({names}); give its full path")
        return min(matches)

    @cached_property
    def _recursive_index(self) -> dict[str, list[Path]]:
        return _index_images(self.root.rglob("*"))


def _index_images(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Index image files by name, with and without the suffix."""
    index = defaultdict(list)
    for path in paths:
        if path.suffix.lower() in IMAGE_SUFFIXES:
            index[path.name].append(path)
            index[path.stem].append(path)
    return index
