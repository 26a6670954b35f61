"""Which sets of questions may have a published score, given those that already have one."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import null_space, qr

from dci_lightning.data.patients import MIN_PATIENT_COUNT

RANK_TOLERANCE = 1e-9


class DisclosureControl:
    """Scores are sums over sets of questions, so subtracting published scores gives those of further sets.

    A set is admitted only if every nonzero linear combination of the admitted sets involves `MIN_PATIENT_COUNT`
    patients. A cell is the questions that belong to exactly the same sets.
    """

    def __init__(self, patients: Sequence[str]) -> None:
        """`patients` has each question's patient."""
        self._patients = np.unique(patients, return_inverse=True)[1]
        self._cells = np.zeros(len(patients), int)
        # By cell and admitted set. The columns are linearly independent.
        self._membership = np.zeros((1, 0))

    def admit_set(self, mask: np.ndarray) -> bool:
        """Return whether a score of the questions in `mask` may be published, and if so, record it."""
        if len(np.unique(self._patients[mask])) < MIN_PATIENT_COUNT:
            return False
        keys, cells = np.unique(2 * self._cells + mask, return_inverse=True)
        membership = np.column_stack([self._membership[keys // 2], keys % 2])
        if np.linalg.matrix_rank(membership) < membership.shape[1]:
            # The score already follows from the admitted ones.
            return True
        if not _is_safe(membership, *np.divmod(np.unique(cells * len(cells) + self._patients), len(cells))):
            return False
        self._cells, self._membership = cells, membership
        return True


def _is_safe(membership: np.ndarray, cells: np.ndarray, patients: np.ndarray) -> bool:
    """A sufficient condition. `cells` and `patients` list the distinct pairs of a cell and one of its patients."""
    is_large = np.bincount(cells) >= MIN_PATIENT_COUNT
    # Only the combinations that are zero on every large cell can involve too few patients.
    basis = null_space(membership[is_large].T @ membership[is_large], RANK_TOLERANCE)
    if not (dimension := basis.shape[1]):
        return True
    rows, patients = (membership @ basis)[cells[~is_large[cells]]], patients[~is_large[cells]]
    # Each of them involves a patient of any group whose rows have full rank, so find enough disjoint groups.
    for _ in range(MIN_PATIENT_COUNT):
        if len(rows) < dimension or np.linalg.matrix_rank(rows, RANK_TOLERANCE) < dimension:
            return False
        _, pivots = qr(rows.T, mode="r", pivoting=True)
        is_unused = ~np.isin(patients, patients[pivots[:dimension]])
        rows, patients = rows[is_unused], patients[is_unused]
    return True
