"""The rule that decides whether a validated epoch replaces best.ckpt."""

import math

# The first that is logged selects best.ckpt.
SELECTION_METRICS = {
    "val/selection": "validation score (AUROC for findings)",
    "val/balanced": "balanced validation accuracy",
    "val/overall": "validation accuracy",
}


def compute_selection_threshold(metric: str, peak_score: float, question_count: int, tolerance: float) -> float:
    """Return the lowest score, in percent, with which an epoch replaces the earlier ones.

    Once accuracy plateaus, the epoch of its peak is mostly noise, and a later one has a lower learning rate. An epoch
    within `tolerance` binomial standard errors of the peak is therefore preferred to it. The weighted scores have none:
    further training can fit the confounder, and their larger standard error would hide that.
    """
    if metric != "val/overall":
        return peak_score
    return peak_score - tolerance * math.sqrt(peak_score * (100 - peak_score) / question_count)
