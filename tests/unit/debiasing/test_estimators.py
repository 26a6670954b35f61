"""Each estimator and the erasure, on small problems whose right answers are known."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from dci_lightning.data.records import Record
from dci_lightning.debiasing import (
    Estimator,
    GroupDRO,
    InversePropensityWeighting,
    LastLayerRetraining,
    StratifiedEstimator,
)
from dci_lightning.debiasing.erasure import erase_strata
from dci_lightning.models.base import ImageFeatures
from dci_lightning.models.causal.normalizer import FeatureNormalizer

LABELS = torch.arange(1000) // 500
# One image in ten is at its label's unusual site.
SITES = LABELS ^ (torch.arange(1000) % 50 < 5)
RECORDS = [
    Record(
        str(index), Path(), "Mass?", ("no", "yes")[label], "", confounders={"site": "AB"[site]}, image_hash=f"{index:x}"
    )
    for index, (label, site) in enumerate(zip(LABELS.tolist(), SITES.tolist(), strict=True))
]
IDS = [record.id for record in RECORDS]


def fit_site_margins(estimator, progress=0.0, answers=("no", "yes")):
    """Train a model that sees only the site. Return its log-odds of yes at each one."""
    logits = torch.zeros(2, len(answers), requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=1.0, momentum=0.5)
    for _ in range(80):
        optimizer.zero_grad()
        estimator.compute_loss(IDS, logits[SITES], answers, progress).backward()
        optimizer.step()
    return (logits[:, answers.index("yes")] - logits[:, answers.index("no")]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "progress", "share"),
    [
        (Estimator(RECORDS), 0, 1),
        (StratifiedEstimator(RECORDS), 0, 0),
        (StratifiedEstimator(RECORDS, strength=0.5), 0, 0.5),
        (InversePropensityWeighting(RECORDS), 0, 0),
        (GroupDRO(RECORDS), 0, 0),
        (LastLayerRetraining(RECORDS), 0, 1),
        (LastLayerRetraining(RECORDS), 0.8, 0),
    ],
)
def test_the_share_of_the_sites_log_odds_that_is_learned(estimator, progress, share):
    assert fit_site_margins(estimator, progress) == pytest.approx([-2.197 * share, 2.197 * share], abs=0.06)


@pytest.mark.slow
def test_offsets_follow_the_answers_texts_and_not_their_columns():
    estimator = StratifiedEstimator(RECORDS)
    assert fit_site_margins(estimator, answers=("yes", "liver", "no")) == pytest.approx([0, 0], abs=0.06)


def test_group_dro_raises_each_groups_log_weight_by_its_mean_loss():
    estimator, logits = GroupDRO(RECORDS), 2.0 * F.one_hot(SITES)
    estimator.compute_loss(IDS, logits, ["no", "yes"])
    log_weights = dict(zip(estimator.groups[0], estimator.state["log_weights"].tolist(), strict=True))
    assert log_weights["site=A", "yes", ""] == pytest.approx(0.01 * 2.127, abs=1e-5)
    assert log_weights["site=A", "no", ""] == pytest.approx(0.01 * 0.127, abs=1e-5)


def test_last_layer_retraining_uses_disjoint_images_in_its_two_phases():
    estimator, masks = LastLayerRetraining(RECORDS), []
    for progress in (0.7, 0.8):
        logits = torch.zeros(1000, 2, requires_grad=True)
        estimator.compute_loss(IDS, logits, ["no", "yes"], progress).backward()
        masks.append(logits.grad.any(1))
    assert masks[0].equal(~masks[1]) and masks[1].sum() == 200
    assert [estimator.trains_only_decoder(progress) for progress in (0.7, 0.8)] == [False, True]


def test_erasure_removes_the_sites_direction_and_keeps_the_labels():
    features = 0.1 * torch.randn(1000, 16)
    features[:, 0] += SITES
    features[:, 1] += LABELS
    batch = ImageFeatures([record.image_hash for record in RECORDS], features, features[:, None].expand(-1, 4, -1))
    estimator, normalizers = Estimator(RECORDS), (FeatureNormalizer(16), FeatureNormalizer(16))
    erase_strata(normalizers, lambda: [batch], RECORDS, estimator.strata, estimator.weights)
    for normalizer in normalizers:
        site_share, label_share = normalizer.erased_directions.square().sum(0)[:2]
        assert site_share > 0.95 and label_share < 0.05
