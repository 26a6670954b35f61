"""The slices of a DICOM series or multi-frame file. Error messages omit their subject, which the caller prepends."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from dci_lightning.imaging import dicom
from dci_lightning.imaging.geometry import find_patient_axes, orient_slices, select_slices
from dci_lightning.imaging.limits import check_volume
from dci_lightning.imaging.loading import open_image_file
from dci_lightning.utils.errors import UserError, require, summarize_items

DIRECTION_TOLERANCE = 0.01
POSITION_TOLERANCE_MM = 0.001
FORMAT_KEYWORDS = ("Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation")


class FrameLocation(NamedTuple):
    path: Path
    frame_index: int
    position: np.ndarray | None  # of the first pixel (3,)
    directions: np.ndarray | None  # in which the slice, row and column indices increase (3, 3)


def has_several_frames(path: Path) -> bool:
    """False for a damaged file, which decoding then reports."""
    with suppress(Exception):
        return dicom.count_frames(_read_file(path, stop_before_pixels=True)) > 1
    return False


def read_series(paths: Sequence[Path], slice_count: int) -> np.ndarray:
    """Return uint8 (slice_count, H, W) or (slice_count, H, W, 3)."""
    with dicom.convert_errors("has a DICOM header with a damaged or invalid attribute"):
        headers = {path: _read_file(path, stop_before_pixels=True) for path in paths}
        # A DICOMDIR or a report is not an image.
        headers = {path: header for path, header in headers.items() if "Rows" in header or _is_image_class(header)}
        _validate_headers(headers, slice_count)
        locations = [
            _locate_frame(path, header, index)
            for path, header in headers.items()
            for index in range(dicom.count_frames(header))
        ]
        locations, positions, patient_axes = _sort_frames(locations, is_one_file=len(headers) == 1)
    indices, repeats = np.unique(select_slices(positions, slice_count), return_inverse=True)
    selected, datasets, frames = [locations[index] for index in indices], {}, []
    for path, index, *_ in selected:
        with dicom.convert_errors(f"has damaged pixel data in {path.name}"):
            if path not in datasets:
                datasets[path] = _read_file(path)
            frames.append(dicom.decode_frame(datasets[path], index))
    pixels = np.stack(np.split(dicom.render_frames(frames), len(frames)))[repeats]
    return pixels if patient_axes is None else orient_slices(pixels, patient_axes)


def _read_file(path: Path, stop_before_pixels: bool = False) -> Dataset:
    with open_image_file(path) as file:
        return dicom.read_dicom(file, stop_before_pixels)


def _is_image_class(header: Dataset) -> bool:
    return "Image Storage" in getattr(header.file_meta.get("MediaStorageSOPClassUID"), "name", "")


def _validate_headers(headers: dict[Path, Dataset], slice_count: int) -> None:
    require(headers, "has no DICOM image; give an image file, or the directory that holds one series' files")
    series = defaultdict(list)
    for path, header in headers.items():
        require("Rows" in header, f"has a truncated DICOM file, {path.name}")
        series[header.get("SeriesInstanceUID")].append(path)
    if len(series) > 1:
        # A series' UID or description may identify the patient.
        names = [
            f"series {int(headers[paths[0]].get('SeriesNumber') or 0)} ({len(paths):,} file(s), e.g. {paths[0].name})"
            for paths in series.values()
        ]
        raise UserError(f"holds {len(series):,} series: {summarize_items(names)}; put each in its own directory")
    first_path, first = next(iter(headers.items()))
    for path, header in headers.items():
        require(
            all(header.get(keyword) == first.get(keyword) for keyword in FORMAT_KEYWORDS),
            f"has slices of different sizes or color formats ({first_path.name} and {path.name})",
        )
    check_volume(sum(map(dicom.count_frames, headers.values())), first.Columns, first.Rows, slice_count)


def _locate_frame(path: Path, header: Dataset, index: int) -> FrameLocation:
    cosines = dicom.get_frame_attributes(header, "PlaneOrientationSequence", index).get("ImageOrientationPatient")
    origin = dicom.get_frame_attributes(header, "PlanePositionSequence", index).get("ImagePositionPatient")
    if not cosines:
        return FrameLocation(path, index, None, None)
    along_row, along_column = np.array(cosines, float).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    # A dose grid has one position, and each frame's offset from it.
    offset = np.ravel(offsets)[index] if (offsets := header.get("GridFrameOffsetVector")) else 0
    position = np.array(origin, float) + float(offset) * normal if origin else None
    return FrameLocation(path, index, position, np.stack([normal, along_column, along_row]))


def _sort_frames(
    locations: list[FrameLocation], is_one_file: bool
) -> tuple[list[FrameLocation], np.ndarray, np.ndarray | None]:
    """Return the frames in anatomical order, their positions along the normal, and their patient axes if known."""
    first, patient_axes, positions = locations[0], None, []
    for location in locations:
        require(
            is_one_file or location.position is not None,
            f"has no ImagePositionPatient or ImageOrientationPatient in {location.path.name}, so the order of its "
            "slices is unknown; list the files as separate images",
        )
        if first.directions is not None and location.directions is not None:
            require(
                np.abs(location.directions - first.directions).max() <= DIRECTION_TOLERANCE,
                f"has slices in different planes ({first.path.name} and {location.path.name}); remove any localizer",
            )
            positions += [] if location.position is None else [location.position @ first.directions[0]]
    if first.directions is not None:
        patient_axes = find_patient_axes(first.directions)
    if patient_axes is None or len(positions) < len(locations) or (is_one_file and np.ptp(positions) == 0):
        # The frames of a cine loop are in the order of time.
        return locations, np.arange(len(locations)), patient_axes
    order = (distances := np.array(positions) * patient_axes[0, 1]).argsort(kind="stable")
    for index in np.flatnonzero(np.diff(distances[order]) < POSITION_TOLERANCE_MM):
        names = " and ".join(dict.fromkeys(locations[other].path.name for other in order[index : index + 2]))
        raise UserError(f"has several slices at one position ({names}); keep one echo, phase or copy of each")
    return [locations[index] for index in order], distances[order], patient_axes
