from itertools import product

import numpy as np
import pytest
from generated_predictions import create_record
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.checkpoints.disclosure import DisclosureControl
from dci_lightning.checkpoints.published_scores import select_public_scores
from dci_lightning.data.patients import MIN_PATIENT_COUNT
from dci_lightning.evaluation.predictions import Predictions


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6))
def test_no_combination_of_admitted_sets_isolates_few_patients(ranges):
    indices = np.arange(40)
    control = DisclosureControl([str(index // 2) for index in indices])
    masks = [(min(bounds) <= indices) & (indices < max(bounds)) for bounds in [(0, 40), *ranges]]
    admitted = np.array([*filter(control.admit_set, masks)], int)
    for coefficients in product((-1, 0, 1), repeat=len(admitted)):
        assert not 0 < len(set(np.flatnonzero(coefficients @ admitted) // 2)) < MIN_PATIENT_COUNT


def select_scores(records):
    """The model always answers no."""
    return select_public_scores(Predictions(records, ["no"] * len(records), [0.1] * len(records)))


def test_a_small_subgroup_and_the_one_that_would_reveal_it_are_omitted():
    sites = ["north"] * 20 + ["south"] * 10 + ["private"] * 2
    rows = select_scores([create_record(index, "no", metadata={"site": site}) for index, site in enumerate(sites)])
    assert list(rows["subgroup"]) == ["site/north"]


@pytest.mark.parametrize(
    ("positive_count", "expected"),
    [(4, {"accuracy": 80}), (5, {"accuracy": 75, "sensitivity": 0, "specificity": 100, "auroc": 50})],
)
def test_sensitivity_requires_five_positive_patients(positive_count, expected):
    rows = select_scores([create_record(i, "yes" if i < positive_count else "no", finding="mass") for i in range(20)])
    for row in (rows["questions"]["overall"], rows["finding"]["mass"]):
        assert {metric: score.value for metric, score in row.scores.items()} == pytest.approx(expected)


def test_each_frequent_label_of_a_finding_has_a_row():
    labels = ["nevus"] * 9 + ["melanoma"] * 5 + ["cyst", "scar"] * 3
    rows = select_scores([create_record(index, label, finding="dx") for index, label in enumerate(labels)])
    assert list(rows["finding"]) == ["dx", "dx: nevus", "dx: melanoma"]


def test_a_rare_finding_does_not_suppress_the_subgroups():
    records = [
        create_record(index, "yes" if index < count else "no", finding=name, metadata={"site": "AB"[index % 2]})
        for name, count in (("hernia", 6), ("effusion", 20))
        for index in range(40)
    ]
    rows = select_scores(records)
    assert [len(row.scores) for table in ("finding", "subgroup") for row in rows[table].values()] == [4] * 4
