"""Read a question's images, of which a volume (a DICOM series, multi-frame DICOM or NIfTI file) gives several.

- The plane of DICOM is as acquired. NIfTI is sliced across the axis whose spacing is over 1.2 times the others', or
    else axially.
- Slices are ordered by position: feet to head, front to back, or right to left. File names and instance numbers are
    ignored. A file whose frames have no positions, or all the same one, keeps its order.
- The slice nearest the center of each of `slice_count` equal parts is selected. A short volume repeats slices, so that
    an index always means the same depth.
- The orientation is radiological: the patient's left is on the right, the front or the head is at the top, and a
    sagittal slice faces left. Oblique slices are flipped and transposed, never resampled.
- Each DICOM slice has its own rescale, and all have the window of the middle selected one. Without a window, and for
    NIfTI, the selected slices share one intensity scaling.

In a directory, subdirectories, hidden files and files that are not images are skipped. A volume must be one series at
one time point, with slices of one size and plane at distinct positions. NIfTI needs an sform or a qform, and the two
must not mirror each other. Multi-frame DICOM cannot be embedded in a table.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from dci_lightning.imaging.limits import MAX_SERIES_BYTES, MAX_VOLUME_SLICES, check_image_count
from dci_lightning.imaging.loading import HEADER_BYTES, ImageSource, is_dicom, open_image_file, read_image
from dci_lightning.utils.errors import UserError, require

NIFTI_SUFFIXES = (".nii", ".nii.gz")
MAX_SAMPLED_FILES = 16

type ImageSources = ImageSource | Sequence[ImageSource]


def read_images(sources: ImageSources, slice_count: int) -> list[Image.Image]:
    """Return one source, or a list or tuple of them, as 8-bit RGB images. A volume gives `slice_count`."""
    images: list[Image.Image] = []
    source_list: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
    check_image_count(len(source_list))
    for source in source_list:
        if isinstance(source, str | os.PathLike) and is_volume(Path(source)):
            images += read_slices(list_volume_files(Path(source)), slice_count, str(source))
        else:
            images.append(read_image(source))
        check_image_count(len(images))
    return images


def is_volume(path: Path) -> bool:
    if path.name.lower().endswith(NIFTI_SUFFIXES) or os.path.isdir(path):  # noqa: PTH112 (Path.is_dir may raise)
        return True
    if not is_dicom_file(path):
        return False
    # pydicom and nibabel are imported on demand.
    from dci_lightning.imaging.series import has_several_frames

    return has_several_frames(path)


def is_dicom_file(path: Path) -> bool:
    with suppress(UserError):
        return is_dicom(_read_header(path))
    return False


def _read_header(path: Path) -> bytes:
    with open_image_file(path) as file:
        return file.read(HEADER_BYTES)


def is_series_directory(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return sum(map(is_dicom_file, islice(_iterate_files(path), MAX_SAMPLED_FILES))) > 1
    return False


def list_volume_files(path: Path) -> list[Path]:
    """Return a directory's DICOM files, or else `path` itself."""
    if not path.is_dir():
        open_image_file(path).close()
        return [path]
    try:
        paths = sorted(islice(_iterate_files(path), MAX_VOLUME_SLICES + 1))
        require(len(paths) <= MAX_VOLUME_SLICES, f"{path} is over the limit of {MAX_VOLUME_SLICES:,} files")
        size = sum(file.stat().st_size for file in paths)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    require(size <= MAX_SERIES_BYTES, f"{path} is over the limit of {MAX_SERIES_BYTES:,} bytes")
    # A damaged or unreadable slice is reported, not skipped.
    return [file for file in paths if is_dicom(_read_header(file)) or file.suffix.lower() == ".dcm"]


def _iterate_files(directory: Path) -> Iterator[Path]:
    with os.scandir(directory) as entries:
        yield from (Path(entry) for entry in entries if entry.is_file() and not entry.name.startswith("."))


def read_slices(paths: Sequence[Path], slice_count: int, name: str) -> list[Image.Image]:
    """Return evenly spaced slices of the volume that is stored in `paths`, and that errors call `name`."""
    from dci_lightning.imaging.nifti import read_nifti
    from dci_lightning.imaging.series import read_series

    try:
        is_nifti = len(paths) == 1 and paths[0].name.lower().endswith(NIFTI_SUFFIXES)
        slices = read_nifti(paths[0], slice_count) if is_nifti else read_series(paths, slice_count)
    except UserError as error:
        raise UserError(f"{name} {error}") from None
    return [Image.fromarray(pixels).convert("RGB") for pixels in slices]
