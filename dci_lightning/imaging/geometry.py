"""The selection and orientation of a volume's slices.

Directions are in DICOM's patient coordinates (LPS): x increases to the left, y to the back and z to the head.
"""

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation

# By the patient axis that slices are stacked along (sagittal, coronal, axial), the axes of (slices, rows, columns).
DISPLAY_AXES = ((0, 2, 1), (1, 2, 0), (2, 1, 0))


def select_slices(positions: np.ndarray, slice_count: int) -> list[int]:
    """Return the index of the slice at the center of each of `slice_count` equal parts. `positions` is ascending."""
    spacing = np.ptp(positions) / max(1, len(positions) - 1)
    # The offset resolves a tie between two slices independently of rounding errors.
    centers = (np.arange(slice_count) + 0.5) * len(positions) / slice_count - 0.5 + 1e-3
    return np.abs(positions - positions[0] - spacing * centers[:, None]).argmin(1).tolist()


def find_patient_axes(directions: np.ndarray) -> np.ndarray:
    """For each array axis, given as a row of `directions` (3, 3), the nearest patient axis and its sign (3, 2)."""
    affine = np.eye(4)
    affine[:3, :3] = directions.T
    axes = io_orientation(affine)
    if np.isnan(axes).any():
        raise ValueError("The directions are linearly dependent.")
    return axes.astype(int)


def orient_slices(slices: np.ndarray, patient_axes: np.ndarray) -> np.ndarray:
    """Flip and transpose each of `slices` (n, H, W, *) to the radiological convention. Their order is kept."""
    slice_axis = patient_axes[0, 0]
    volume = apply_orientation(slices, np.vstack([(slice_axis, 1), patient_axes[1:]]))
    volume = volume.transpose(*DISPLAY_AXES[slice_axis], *range(3, slices.ndim))
    # Where rows run along z, the head is at the top.
    return volume if slice_axis == 2 else volume[:, ::-1]
