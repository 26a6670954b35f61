"""Images that a client sent, as files or as bytes."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from dci_lightning.imaging.volumes import is_dicom_file, is_volume, read_slices
from dci_lightning.inference.predictor import Predictor
from dci_lightning.utils.errors import UserError

GZIP_MAGIC = b"\x1f\x8b"
# By offset, the magic strings of NIfTI-1 and NIfTI-2.
NIFTI_MAGIC = {344: b"n+1\0", 4: b"n+2\0"}


def read_uploads(predictor: Predictor, paths: Sequence[Path]) -> list[Image.Image]:
    """A client sends files, not their directory, so a model of volumes takes several DICOM images as one series."""
    slice_count = predictor.model.summary.slice_count
    try:
        if slice_count and len(paths) > 1 and all(is_dicom_file(path) and not is_volume(path) for path in paths):
            return read_slices(paths, slice_count, "The upload")
        return predictor.read_images(paths)
    except UserError as error:
        message = str(error)
        for path in paths:
            message = message.replace(str(path), path.name)
        raise UserError(message) from None


def decode_uploads(predictor: Predictor, contents: Sequence[bytes]) -> list[Image.Image]:
    """The volume readers take only files."""
    with tempfile.TemporaryDirectory(prefix="dci-request-") as directory:
        paths = [Path(directory, f"image {number}{_get_suffix(data)}") for number, data in enumerate(contents, 1)]
        for path, data in zip(paths, contents, strict=True):
            path.write_bytes(data)
        return read_uploads(predictor, paths)


def _get_suffix(data: bytes) -> str:
    """NIfTI is the only format that is recognized by its file name."""
    if data.startswith(GZIP_MAGIC):
        return ".nii.gz"
    return ".nii" if any(data.startswith(magic, offset) for offset, magic in NIFTI_MAGIC.items()) else ""
