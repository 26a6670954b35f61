"""The tests of whether answers or predictions depend on a column."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shortcut_simulation import SCENARIOS, draw_sample, measure_alarm_rate

from dci_lightning.audit.contrast import estimate_contrast
from dci_lightning.audit.dependence import measure_answer_dependence, measure_prediction_dependence
from dci_lightning.audit.rows import Rows

TRIAL_COUNT = 200


def measure_dependence(rows, predictions):
    return measure_prediction_dependence(rows, predictions, np.equal(rows.labels, predictions), rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["12 clusters", "30 unequal clusters", "a small site and rare errors", "4 columns, 200 clusters"]
)
def test_false_alarms_are_within_the_significance_level(name):
    assert measure_alarm_rate(SCENARIOS[name], TRIAL_COUNT) <= 0.05 + 2 * (0.05 * 0.95 / TRIAL_COUNT) ** 0.5


def test_a_shortcut_is_found_in_its_own_column_only():
    rows, predictions = draw_sample(np.random.default_rng(0), SCENARIOS["4 columns, 200 clusters"], shift=1.0)
    for results in (measure_dependence(rows, predictions), measure_answer_dependence(rows)):
        assert [column for column, result in results.items() if result.is_significant] == ["column 0"]
        assert (result := results["column 0"]).value == "0" and result.outcome.answer == "yes"
        assert 0 < result.difference.low < result.rate - result.other_rate < result.difference.high


def test_a_shortcut_whose_answer_differs_by_question_is_found():
    generator, count = np.random.default_rng(0), 1200
    tasks, sites = generator.integers(150, size=count), generator.integers(2, size=count)
    is_usual = generator.random(count) < 0.7
    is_shortcut = generator.random(count) < 0.3
    labels, predictions = (
        [f"answer {task} {index}" for task, index in zip(tasks, np.where(mask, sites, 1 - sites), strict=True)]
        for mask in (is_usual, is_usual | is_shortcut)
    )
    rows = Rows([*map(str, tasks)], tasks.tolist(), labels, np.arange(count), {"site": [*map(str, sites)]})
    result = measure_dependence(rows, predictions)["site"]
    assert result.is_significant and result.outcome.kind == "favored_answer"


def test_a_column_of_identifiers_or_of_one_value_is_not_testable():
    rows, predictions = draw_sample(np.random.default_rng(0), SCENARIOS["30 clusters"])
    rows = rows._replace(columns={"patient": [*map(str, rows.clusters)], "constant": ["a"] * len(predictions)})
    assert not any(result.is_significant for result in measure_dependence(rows, predictions).values())
    assert "constant" not in measure_answer_dependence(rows)


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_a_contrast_is_the_mantel_haenszel_difference_and_copies_within_a_cluster_add_no_precision(seed, stratum_count):
    generator = np.random.default_rng(seed)
    arrays = *(generator.random((2, 200)) < 0.4), generator.integers(stratum_count, size=200), np.arange(200)
    in_group, outcomes, strata, _ = arrays
    cells = [(outcomes[(strata == s) & in_group], outcomes[(strata == s) & ~in_group]) for s in range(stratum_count)]
    weights = [len(first) * len(second) / (len(first) + len(second)) for first, second in cells]
    expected = np.average([first.mean() - second.mean() for first, second in cells], weights=weights)
    contrast, copied = estimate_contrast(*arrays), estimate_contrast(*(array.repeat(5) for array in arrays))
    assert contrast.group_rate - contrast.other_rate == pytest.approx(expected)
    assert copied.standard_error == pytest.approx(contrast.standard_error, rel=0.02)
    assert contrast.compute_difference(0.05).includes_zero == (contrast.p_value >= 0.05)
