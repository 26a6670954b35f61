"""The search for a directory's images."""

import mimetypes
from pathlib import Path
from typing import NamedTuple

from dci_lightning.datamodules.readers.images import IMAGE_SUFFIXES
from dci_lightning.imaging.volumes import NIFTI_SUFFIXES, is_dicom_file, is_series_directory, is_volume


class DirectoryListing(NamedTuple):
    """`images` may be unreadable, which reading them reports. `other_files` are not images."""

    images: list[Path]
    other_files: list[Path]


def find_images(root: Path, group_series: bool) -> DirectoryListing:
    """Search `root` recursively, in the order of the paths, without hidden files.

    Args:
        root: A directory, or one file.
        group_series: Whether a directory of single-frame DICOM files is one volume.
    """
    if not root.is_dir():
        return DirectoryListing([root], [])
    listing, visited = DirectoryListing([], []), set()
    images, other_files = listing
    # A directory that cannot be listed is reported like an unreadable image.
    for directory, subdirectories, names in root.walk(
        on_error=lambda error: images.append(Path(error.filename)), follow_symlinks=True
    ):
        if (target := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(target)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths = [directory / name for name in names if not name.startswith(".")]
        if group_series and is_series_directory(directory) and not any(map(is_volume, paths)):
            images.append(directory)
            paths = [path for path in paths if not is_dicom_file(path)]
        for path in paths:
            (images if _is_image(path) else other_files).append(path)
    return DirectoryListing(sorted(images), sorted(other_files))


def _is_image(path: Path) -> bool:
    """True for an unsupported image format too, so that such a file gets an error."""
    has_image_suffix = path.name.lower().endswith((*IMAGE_SUFFIXES, *NIFTI_SUFFIXES))
    has_image_type = (mimetypes.guess_file_type(path)[0] or "").startswith("image/")
    return has_image_suffix or has_image_type or (path.name != "DICOMDIR" and is_dicom_file(path))
