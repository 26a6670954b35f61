import json
from dataclasses import replace

import numpy as np
import pytest
from generated_predictions import create_record, create_yes_no_predictions
from interval_simulation import simulate_coverage
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, roc_auc_score

from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.differences import compute_paired_difference
from dci_lightning.evaluation.scoring import compute_group_differences, score_predictions
from dci_lightning.evaluation.statistics import estimate_auprc, estimate_auroc


@pytest.mark.parametrize("cluster_count", [6, 20])
@pytest.mark.parametrize(("sizes", "accuracy"), [("equal", 0.6), ("unequal", 0.6), ("unequal", 0.99), ("single", 0.99)])
def test_intervals_cover_the_population_value(cluster_count, sizes, accuracy):
    coverage = simulate_coverage(cluster_count, sizes, accuracy, correlation=0.7, trial_count=200)
    assert len(coverage) == 7 and min(coverage.values()) >= 0.93


def test_intervals_are_not_needlessly_wide_with_many_clusters():
    coverage = simulate_coverage(200, "equal", 0.6, correlation=0.2, trial_count=200)
    assert all(0.92 <= coverage[metric] <= 0.98 for metric in ("accuracy", "difference", "auroc", "auprc"))


@pytest.mark.parametrize(("correct_count", "count"), [(300, 400), (6, 6), (100, 100)])
def test_independent_questions_give_nearly_the_exact_binomial_interval(correct_count, count):
    texts = ["yes"] * correct_count + ["no"] * (count - correct_count)
    scores = score_predictions([create_record(index) for index in range(count)], texts, intervals=True)
    expected = binomtest(correct_count, count).proportion_ci()
    assert scores["intervals"]["overall"] == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.4)


def test_intervals_depend_neither_on_row_order_nor_on_repeated_questions():
    records, texts, _ = create_yes_no_predictions(0)
    expected = score_predictions(records, texts, intervals=True)["intervals"]["overall"]
    actual = score_predictions(records[::-1] * 3, texts[::-1] * 3, intervals=True)["intervals"]["overall"]
    assert actual == pytest.approx(expected)


def test_a_difference_between_seeds_widens_the_interval():
    gains = (np.arange(1000) % 100 < np.array([[0], [2], [28]])).astype(float)
    assert compute_paired_difference(gains, np.arange(1000)).includes_zero
    assert not compute_paired_difference(gains.mean(0, keepdims=True), np.arange(1000)).includes_zero


def test_degenerate_cases():
    records = [create_record(index) for index in range(20)]
    scores = score_predictions(records, ["yes"] * 20, intervals=True, yes_probabilities=[0.9] * 20)
    assert 75 < scores["intervals"]["overall"][0] < 90 and scores["intervals"]["overall"][1] == 100
    assert scores["specificity"] == scores["auroc"] == scores["token_f1"] == {}
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    one_patient = [replace(record, patient="7") for record in records]
    assert score_predictions(one_patient, ["yes", "no"] * 10, intervals=True)["intervals"]["overall"] == [0, 100]
    assert compute_paired_difference(np.ones((1, 20)), ["7"] * 20) == (100, -100, 100)


@pytest.mark.parametrize(
    ("estimate_metric", "compute_expected"),
    [(estimate_auroc, roc_auc_score), (estimate_auprc, average_precision_score)],
)
def test_influences_are_the_derivatives_of_scikit_learns_weighted_metric(estimate_metric, compute_expected):
    generator = np.random.default_rng(0)
    scores, is_positive = generator.random(40).round(1), np.arange(40) < 20
    estimate = estimate_metric(scores, is_positive, np.arange(40))
    assert estimate.value == pytest.approx(compute_expected(is_positive, scores))
    values = np.array([compute_expected(is_positive, scores, sample_weight=1 + 1e-6 * row) for row in np.eye(40)])
    assert estimate.influences * (19 / 20) ** 0.5 == pytest.approx((values - estimate.value) / 1e-6, abs=1e-6)


def test_patients_and_pixels_link_records_transitively():
    fields = [("p", "x"), ("p", "y"), ("q", "y"), ("", "z"), ("", "w")]
    records = [create_record(i, patient=patient, pixel_hash=pixels) for i, (patient, pixels) in enumerate(fields)]
    assert get_cluster_names(records) == [records[index].image_hash for index in (0, 0, 0, 3, 4)]


def test_a_group_with_few_clusters_shows_no_difference():
    records = [create_record(index, metadata={"site": "AB"[index < 3]}) for index in range(30)]
    differences = compute_group_differences(records, np.ones((1, 30)))
    assert not differences["site/A"].includes_zero and differences["site/B"].includes_zero
