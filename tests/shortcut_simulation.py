"""The false alarm rate and the power of the audit's shortcut test. Run this file for the full table."""

from typing import NamedTuple

import numpy as np
from interval_simulation import draw_clusters, draw_latents
from scipy.special import ndtri

from dci_lightning.audit.dependence import measure_prediction_dependence
from dci_lightning.audit.rows import Rows


class Scenario(NamedTuple):
    """`columns` has each column's value probabilities. The first column is a site, which always predicts the answer."""

    cluster_count: int
    sizes: str = "equal"
    columns: tuple[tuple[float, ...], ...] = ((0.5, 0.5),)
    task_count: int = 1
    correlation: float = 0.5
    error_rate: float = 0.25


SEVERAL_COLUMNS = (0.4, 0.3, 0.2, 0.1), (0.5, 0.5), (0.125,) * 8, (0.9, 0.1)
SCENARIOS = {
    "12 clusters": Scenario(12),
    "30 clusters": Scenario(30),
    "300 clusters": Scenario(300),
    "500 independent questions": Scenario(500, "single"),
    "12 unequal clusters": Scenario(12, "unequal"),
    "30 unequal clusters": Scenario(30, "unequal"),
    "200 unequal clusters": Scenario(200, "unequal"),
    "correlation 0.95": Scenario(60, "unequal", correlation=0.95),
    "a small site and rare errors": Scenario(200, "unequal", ((0.92, 0.08),), error_rate=0.03),
    "4 columns, 30 clusters": Scenario(30, "unequal", SEVERAL_COLUMNS),
    "4 columns, 200 clusters": Scenario(200, "unequal", SEVERAL_COLUMNS),
    "4 columns, 1,000 independent questions": Scenario(1000, "single", SEVERAL_COLUMNS),
    "2 columns, 5 questions": Scenario(150, "unequal", SEVERAL_COLUMNS[:2], task_count=5),
}


def draw_sample(generator, scenario, shift=0.0):
    """Return the rows and predictions. `shift` moves the model's latent score toward yes at the first site."""
    clusters = draw_clusters(generator, scenario.cluster_count, scenario.sizes)
    columns = [generator.choice(len(p), scenario.cluster_count, p=p)[clusters] for p in scenario.columns]
    if len(columns) > 1:
        # Like a view, this column varies within a patient.
        columns[1] = (draw_latents(generator, clusters, 0.5) > 0).astype(int)
    tasks = [f"question {index}" for index in generator.integers(scenario.task_count, size=len(clusters))]
    is_yes = draw_latents(generator, clusters, 0.3) < ndtri(np.where(columns[0] == 0, 0.6, 0.2))
    signs = np.where(is_yes, 1, -1)
    # A cluster has both a bias toward one answer and a difficulty.
    bias, difficulty = (draw_latents(generator, clusters, scenario.correlation) for _ in range(2))
    scores = 0.8 * bias + signs * (0.6 * difficulty - ndtri(scenario.error_rate)) + shift * (columns[0] == 0)
    labels, predictions = (np.where(mask, "yes", "no").tolist() for mask in (is_yes, scores > 0))
    named_columns = {f"column {index}": [*map(str, values.tolist())] for index, values in enumerate(columns)}
    return Rows(tasks, tasks, labels, clusters, named_columns), predictions


def measure_alarm_rate(scenario, trial_count, shift=0.0):
    """The share of samples in which any column is reported."""
    generator, alarm_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        rows, predictions = draw_sample(generator, scenario, shift)
        results = measure_prediction_dependence(rows, predictions, np.equal(rows.labels, predictions), rows)
        alarm_count += any(result.is_significant for result in results.values())
    return alarm_count / trial_count


if __name__ == "__main__":
    print(f"{'scenario':<42}false alarms   power")
    for name, scenario in SCENARIOS.items():
        print(f"{name:<42}{measure_alarm_rate(scenario, 1000):>12.1%}{measure_alarm_rate(scenario, 100, 1.0):>8.0%}")
