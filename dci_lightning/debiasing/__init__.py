"""Adjustment for the strata of a confounder, in plain torch. It needs no model of ours, and no Lightning."""

from dci_lightning.debiasing.estimators import (
    Estimator,
    GroupDRO,
    InversePropensityWeighting,
    LastLayerRetraining,
    ScoredBatch,
    StratifiedEstimator,
)

__all__ = [
    "Estimator",
    "GroupDRO",
    "InversePropensityWeighting",
    "LastLayerRetraining",
    "ScoredBatch",
    "StratifiedEstimator",
]
