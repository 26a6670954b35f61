"""The slices of a NIfTI volume."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from dci_lightning.imaging.geometry import find_patient_axes, orient_slices, select_slices
from dci_lightning.imaging.intensity import scale_robustly
from dci_lightning.imaging.limits import MAX_FILE_BYTES, check_volume
from dci_lightning.utils.errors import UserError, get_first_line, require

RAS_TO_LPS = np.array([-1, -1, 1])
# An axis whose spacing exceeds both others' by this factor is the one that the slices were acquired along.
THICK_SLICE_RATIO = 1.2


def read_nifti(path: Path, slice_count: int) -> np.ndarray:
    """Return uint8 (slice_count, H, W). Error messages omit their subject, which the caller prepends."""
    try:
        image: Any = nibabel.load(path)
        _validate_header(image)
        shape, directions = (*image.shape, 1, 1)[:3], image.affine[:3, :3].T * RAS_TO_LPS
        patient_axes = find_patient_axes(directions)
        axis = _choose_slice_axis(shape, np.linalg.norm(directions, axis=1), patient_axes)
        order = [axis, *(other for other in range(3) if other != axis)]
        check_volume(shape[axis], shape[order[2]], shape[order[1]], slice_count)
        volume = image.dataobj.get_unscaled().reshape(shape, order="F").transpose(order)[:: patient_axes[axis, 1]]
        values = volume[select_slices(np.arange(len(volume)), slice_count)] * float(image.dataobj.slope)
    except UserError:
        raise
    except Exception as error:  # nibabel, gzip and zlib have exception types of their own.
        raise UserError(f"is a damaged NIfTI file: {get_first_line(error)}") from None
    return orient_slices(scale_robustly(np.concatenate(values)).reshape(values.shape), patient_axes[order])


def _validate_header(image: Any) -> None:
    dtype, (sform, _), (qform, _) = image.get_data_dtype(), image.get_sform(coded=True), image.get_qform(coded=True)
    require(dtype.kind in "uif", "has color or complex voxels; save it with one real value for each voxel")
    require(
        (volume_count := math.prod(image.shape[3:])) == 1,
        f"holds {volume_count:,} volumes (shape {image.shape}); save one as a separate file",
    )
    require(
        math.prod(image.shape) * dtype.itemsize <= MAX_FILE_BYTES,
        f"is over the limit of {MAX_FILE_BYTES:,} bytes when inflated",
    )
    require(
        len({np.linalg.det(affine) > 0 for affine in (sform, qform) if affine is not None}) == 1,
        "has no sform or qform, or two that mirror each other, so left and right are unknown; convert it again",
    )


def _choose_slice_axis(shape: tuple[int, ...], spacings: np.ndarray, patient_axes: np.ndarray) -> int:
    """The axis of a single slice, or else that of thick slices, or else the one from the feet to the head."""
    if 1 in shape:
        return shape.index(1)
    is_thick = spacings.max() > THICK_SLICE_RATIO * np.median(spacings)
    return int(spacings.argmax() if is_thick else patient_axes[:, 0].argmax())
