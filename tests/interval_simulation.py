"""The coverage of every kind of interval on simulated clusters. Run this file for the full table."""

import itertools

import numpy as np
from scipy.special import ndtr, ndtri

from dci_lightning.evaluation.differences import compute_paired_difference
from dci_lightning.evaluation.intervals import compute_interval
from dci_lightning.evaluation.statistics import average_estimates, estimate_auprc, estimate_auroc, estimate_mean

PREVALENCE = 0.2
SEED_DEVIATION = 0.2


def draw_clusters(generator, cluster_count, sizes):
    """Return each question's cluster index. Unequal sizes are log-normal, with a median of 5."""
    counts = {"single": 1, "equal": 8, "unequal": np.ceil(generator.lognormal(1.5, 1, cluster_count)).astype(int)}
    return np.arange(cluster_count).repeat(counts[sizes])


def draw_latents(generator, clusters, correlation):
    """Return standard normal values with `correlation` within a cluster."""
    shared = generator.normal(size=clusters[-1] + 1)[clusters]
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * generator.normal(size=len(clusters))


def compute_population_auprc(separation):
    thresholds = separation + ndtri(np.linspace(0, 1, 20_001)[1::2])
    true_positives, false_positives = PREVALENCE * ndtr(separation - thresholds), (1 - PREVALENCE) * ndtr(-thresholds)
    return float((true_positives / (true_positives + false_positives)).mean())


def simulate_coverage(cluster_count, sizes, accuracy, correlation, trial_count, seed=0):
    """Return, by metric, the share of intervals that contain the population value. `accuracy` is also the AUROC."""
    generator, threshold, results = np.random.default_rng(seed), ndtri(accuracy), {}
    separation, baseline_accuracy = 2**0.5 * threshold, accuracy - (1 - accuracy) / 2
    auprc = compute_population_auprc(separation)

    def record_interval(metric, interval, expected):
        assert interval[0] < interval[1]
        results.setdefault(metric, []).append(interval[0] <= 100 * expected <= interval[1])

    for _ in range(trial_count):
        clusters = draw_clusters(generator, cluster_count, sizes)
        latents, other_latents, label_latents = (draw_latents(generator, clusters, correlation) for _ in range(3))
        correctness = (latents < threshold).astype(float)
        record_interval("accuracy", compute_interval(estimate_mean(correctness, clusters)), accuracy)
        baseline = (latents + other_latents) / 2**0.5 < ndtri(baseline_accuracy)
        gain = accuracy - baseline_accuracy
        record_interval("difference", compute_paired_difference((correctness - baseline)[None], clusters)[1:], gain)
        noise = SEED_DEVIATION * (generator.normal(size=(3, 1)) + generator.normal(size=(3, len(clusters))))
        gains = ((latents + noise) / (1 + 2 * SEED_DEVIATION**2) ** 0.5 < threshold).astype(float) - baseline
        record_interval("difference, 3 seeds", compute_paired_difference(gains, clusters)[1:], gain)
        is_positive = label_latents < ndtri(PREVALENCE)
        if 0 < is_positive.sum() < len(clusters):
            arrays = latents + separation * is_positive, is_positive, clusters
            record_interval("auroc", compute_interval(estimate_auroc(*arrays)), accuracy)
            record_interval("auprc", compute_interval(estimate_auprc(*arrays)), auprc)
            other_auroc = estimate_auroc(other_latents + separation * is_positive, is_positive, clusters)
            mean_auroc = average_estimates([estimate_auroc(*arrays), other_auroc])
            record_interval("mean auroc", compute_interval(mean_auroc), accuracy)
            parts = [estimate_mean(correctness[mask], clusters[mask]) for mask in (is_positive, ~is_positive)]
            record_interval("balanced accuracy", compute_interval(average_estimates(parts)), accuracy)
    return {metric: float(np.mean(values)) for metric, values in results.items()}


def print_coverage_table(trial_count=1000, seed=1):
    """Print the lowest and the mean coverage over cluster sizes, accuracies and correlations."""
    for cluster_count in (3, 6, 10, 20, 100):
        settings = itertools.product(("single", "equal", "unequal"), (0.6, 0.9, 0.99), (0.2, 0.7))
        results = [simulate_coverage(cluster_count, *setting, trial_count, seed) for setting in settings]
        columns = {metric: [100 * result[metric] for result in results] for metric in results[0]}
        print(cluster_count, *(f"{name}: {min(v):.1f} / {np.mean(v):.1f}" for name, v in columns.items()), sep=" | ")


if __name__ == "__main__":
    print_coverage_table()
