"""The method's numbers, against values computed manually or known in closed form."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from dci_lightning.models.causal.backdoor import BackdoorAdjustment
from dci_lightning.models.causal.bounds import CategoricalClub, GaussianClub, InfoNCE
from dci_lightning.models.causal.clustering import cluster_features, find_nearest_indices
from dci_lightning.models.causal.concepts import find_frequent_concepts
from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.causal.regions import compute_region_weights
from dci_lightning.models.fusion.attention import compute_attention
from dci_lightning.utils.errors import UserError


def test_equations_7_and_8():
    adjustment = BackdoorAdjustment(2)
    for layer, scale in (("query", 1), ("key", 1), ("value", 2), ("mix_feature", 3), ("mix_confounder", 1)):
        getattr(adjustment, layer).weight.data = scale * torch.eye(2)
    feature = math.sqrt(2) * math.log(3)
    adjusted, attention = adjustment(
        torch.tensor([[feature, 0]]), adjustment.mix_feature(torch.ones(1, 1, 2)), torch.eye(2)
    )
    assert_close(attention, torch.tensor([[0.75, 0.25]]))
    assert_close(adjusted, torch.tensor([[[3 * feature + 1.5, 0.5], [4.5, 3.5]]]))


def test_equation_9_moves_only_the_nearest_prototype():
    dictionary = Dictionary(3, 2)
    dictionary.initialize(torch.tensor([[0.0, 0], [10, 10], [-9, 9]]))
    features = torch.tensor([[1.0, 2], [12, 10], [14, 10], [-8, 8]])
    mask = torch.tensor([1.0, 1, 1, 0])
    dictionary.update(features, find_nearest_indices(features, dictionary()), 0.9, mask)
    assert_close(dictionary(), torch.tensor([[0.1, 0.2], [0.81 * 10 + 0.19 * 13, 10], [-9, 9]]))


@given(st.permutations(range(12)))
def test_equation_9_ignores_the_order_of_the_batch(order):
    features = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    results = []
    for ordered_features in (features, features[order]):
        dictionary = Dictionary(3, 3)
        dictionary.initialize(torch.eye(3))
        dictionary.update(ordered_features, find_nearest_indices(ordered_features, dictionary()), 0.5)
        results.append(dictionary())
    assert_close(*results)


def test_uninitialized_dictionary_raises():
    with pytest.raises(UserError, match="not initialized"):
        Dictionary(4, 2)()


def test_prototypes_are_cluster_means_in_the_full_feature_space():
    features = 10 * torch.randn(4, 1, 100) + 0.1 * torch.randn(4, 300, 100)
    prototypes, means = cluster_features(features.flatten(0, 1), 4, seed=0), features.mean(1)
    assert_close(prototypes[find_nearest_indices(means, prototypes)], means, atol=1e-4, rtol=0)


def test_regions_use_boxes_and_fall_back_to_salient_patches():
    patches = torch.zeros(2, 16, 3)
    patches[:, 6] = 5
    boxes = torch.zeros(2, 1, 4)
    boxes[0, 0] = torch.tensor([0.5, 0.75, 0.875, 1])
    weights = compute_region_weights(patches, boxes)[:, 0]
    assert_close(weights[0, 14:], torch.tensor([2 / 3, 1 / 3]))
    assert weights[1, 6] == 1


def test_concepts_exclude_stop_words_and_merge_plurals():
    questions = ["Where are the lungs located in this image?", "Is the patient's lung clear?", "Is the liver seen?"]
    concepts = find_frequent_concepts(questions, 10)
    assert concepts[0] == "lung" and "liver" in concepts
    assert not {"image", "located", "patient", "lungs"} & set(concepts)


def test_attention_equals_the_fused_kernel():
    query, key_value, mask = torch.randn(2, 3, 4), torch.randn(2, 5, 8), torch.arange(5) < torch.tensor([[3], [5]])
    expected = F.scaled_dot_product_attention(query, *key_value.chunk(2, -1), mask[:, None])
    assert_close(compute_attention(query, key_value, 1, mask), expected)


def fit_estimator(estimator, compute_loss, steps=300):
    optimizer = torch.optim.Adam(estimator.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()


def sample_correlated_pairs(rho, count, dim=4):
    x = torch.randn(count, dim)
    return x, rho * x + math.sqrt(1 - rho**2) * torch.randn(count, dim)


@pytest.mark.parametrize("rho", [0, 0.5, 0.8])
def test_bounds_enclose_known_mutual_information(rho):
    information = -2 * math.log(1 - rho**2)
    club, nce = GaussianClub(4, 4, 16), InfoNCE(4, 4, 32)
    fit_estimator(club, lambda: club(*sample_correlated_pairs(rho, 256)).fit_loss)
    fit_estimator(nce, lambda: -nce(*sample_correlated_pairs(rho, 256)))
    # With the true q, CLUB equals dim × ρ² / (1 - ρ²).
    assert club(*sample_correlated_pairs(rho, 20000)).bound.item() == pytest.approx(
        4 * rho**2 / (1 - rho**2), rel=0.1, abs=0.03
    )
    assert 0.75 * information - 0.1 < nce(*sample_correlated_pairs(rho, 2000)).item() < information + 0.05


def test_club_in_closed_form_equals_the_sum_over_pairs():
    club, (x, y) = GaussianClub(4, 4, 8), sample_correlated_pairs(0.5, 9)
    mean, log_variance = club.parse_gaussian(club.q(x))
    pairs = torch.distributions.Normal(mean[:, None], (log_variance[:, None] / 2).exp()).log_prob(y).sum(2)
    assert_close(club(x, y).bound, pairs.diagonal().mean() - pairs.mean())


def test_club_stays_finite_on_extreme_inputs():
    assert all(value.isfinite() for value in GaussianClub(4, 4, 8)(1e4 * torch.randn(8, 4), torch.zeros(8, 4)))


@pytest.mark.parametrize(("condition_dim", "expected"), [(0, 0.4 * math.log(9)), (1, 0)])
def test_exclusion_bound_in_marginal_and_conditional_form(condition_dim, expected):
    """The answer is x's sign nine times in ten, so I(x;a) is large and I(x;a|x) is zero."""
    club = CategoricalClub(1, 2, condition_dim)

    def compute_estimate(count):
        sign = torch.rand(count) < 0.5
        x = 2 * sign[:, None].float() - 1
        return club(x, (sign ^ (torch.rand(count) < 0.1)).long(), x)

    fit_estimator(club, lambda: compute_estimate(512).fit_loss)
    assert compute_estimate(20000).bound.item() == pytest.approx(expected, abs=0.06)
