"""Accuracy against coverage: what is gained by leaving some questions unanswered."""

from collections.abc import Sequence
from typing import Any

import numpy as np

COVERAGES = (100, 90, 80, 70, 60, 50)


def measure_coverage(
    is_correct: Sequence[bool], confidences: Sequence[float], abstained: Sequence[bool | None]
) -> dict[str, Any]:
    """Return percentages. `answered` and `accuracy_when_answered` are None if the model cannot abstain.

    `accuracy_by_coverage` drops the questions that the model abstains on first, and then the least confident.
    """
    hits, is_answered = np.array(is_correct), np.array([not value for value in abstained])
    ranked = hits[np.lexsort((-np.array(confidences), ~is_answered))]
    can_abstain = None not in abstained
    return {
        "answered": 100 * float(is_answered.mean()) if can_abstain else None,
        "accuracy_when_answered": 100 * float(hits[is_answered].mean()) if can_abstain and is_answered.any() else None,
        "accuracy_by_coverage": {
            str(coverage): 100 * float(ranked[: -(-len(ranked) * coverage // 100)].mean()) for coverage in COVERAGES
        },
    }


def describe_coverage(coverage: dict[str, Any]) -> str:
    points = ", ".join(f"{accuracy:.1f} at {level}%" for level, accuracy in coverage["accuracy_by_coverage"].items())
    if coverage["answered"] is None:
        return f"Accuracy by coverage: {points}. This checkpoint cannot abstain."
    return f"Accuracy by coverage: {points}. `ask` would abstain on {100 - coverage['answered']:.1f}%."
