"""Initialization of the dictionaries and feature statistics, and the prototypes' momentum update (Eq. 9)."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from dci_lightning.models.base.image_groups import average_groups
from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.base.types import Gather
from dci_lightning.models.causal.clustering import cluster_features, find_nearest_indices
from dci_lightning.models.causal.regions import compute_region_features
from dci_lightning.models.fusion.batch import LabeledBatch
from dci_lightning.models.fusion.collator import BatchCollator
from dci_lightning.models.fusion.core import FusionCore
from dci_lightning.models.fusion.projection import Projection

STATISTICS_BATCH_SIZE = 64


@torch.no_grad()
def initialize_dictionaries(model: FusionCore, training: BatchCollator, seed: int) -> None:
    """Initialize the dictionaries that were not loaded from a checkpoint."""
    settings, network = model.settings.network, model.network
    generator = torch.Generator().manual_seed(seed)

    def encode_concepts() -> Tensor:
        return model.text.encode_concepts(model.concepts)

    def cluster_regions() -> Tensor:
        regions = (compute_region_features(patches, boxes) for _, patches, boxes in training.iterate_patches(model))
        features = torch.cat([features[is_used] for features, is_used in regions])
        return cluster_features(features, settings.prototypes, seed)

    model.eval()
    network.textual_dictionary.fill(settings.textual_dictionary, encode_concepts, generator)
    network.visual_dictionary.fill(settings.visual_dictionary, cluster_regions, generator)
    if network.intervention is not None and not (contexts := network.intervention.contexts).is_initialized:
        features = torch.cat(
            [network.compute_backgrounds(patches) for _, patches, _ in training.iterate_patches(model)]
        )
        # Repeated, so that fewer images than contexts still give every context an entry.
        features = features.repeat(-(-len(contexts) // len(features)), 1)
        contexts.initialize(cluster_features(features, len(contexts), seed))
    model.train()


@torch.no_grad()
def fit_feature_statistics(model: FusionCore, training: BatchCollator) -> None:
    """Fit the normalizers of each encoder that has a frozen part, on its outputs for the original inputs."""
    model.eval()
    with use_float32(model.vision.device):
        if model.vision.is_cached:
            batches = training.iterate_image_features(model, STATISTICS_BATCH_SIZE)
            outputs = ((pooled_output, tokens.flatten(0, 1)) for _, (pooled_output, tokens), _ in batches)
            _fit_normalizers(model.network.image_projection, outputs)
        if model.text.is_cached:
            outputs_by_batch = training.questions.iterate_features(model.text, STATISTICS_BATCH_SIZE)
            _fit_normalizers(model.network.text_projection, outputs_by_batch)
    model.train()
    model.needs_feature_statistics = False


def _fit_normalizers(projection: Projection, outputs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Iterate once over batches of pooled outputs (n, pooled_dim) and unpadded tokens (m, token_dim)."""
    pooled_outputs = []

    def iterate_tokens() -> Iterator[Tensor]:
        for pooled_output, tokens in outputs:
            pooled_outputs.append(pooled_output.to("cpu", copy=True))  # A view would keep its whole batch in memory.
            yield tokens.cpu()

    projection.token_normalizer.fit_statistics(iterate_tokens())
    projection.pooled_normalizer.fit_statistics([torch.cat(pooled_outputs)])


def compute_batch_regions(patches: Tensor, batch: LabeledBatch, max_image_count: int = 1) -> Tensor:
    """Return region features (B × N × R, token_dim + 1), whose last column is 0 for padding.

    They are by question, not by distinct image, so the rows do not depend on the number of ranks.
    """
    features, is_used = compute_region_features(patches, batch.boxes)
    regions = torch.cat([features, is_used[..., None]], 2)
    if (groups := batch.inputs.image_groups) is not None:
        groups = F.pad(groups, (0, max_image_count - groups.shape[1]), value=-1)
        regions = (regions[groups] * (groups >= 0)[..., None, None]).flatten(1, 2)
    return regions[batch.inputs.image_indices].flatten(0, 1)


@torch.no_grad()
def update_prototypes(model: FusionCore, regions: Tensor) -> Tensor:
    """Apply Eq. 9 to the rows of `compute_batch_regions`. Return the number of regions assigned to each prototype."""
    dictionary, features, is_used = model.network.visual_dictionary, regions[:, :-1], regions[:, -1]
    nearest_indices = find_nearest_indices(features, dictionary())
    return dictionary.update(features, nearest_indices, model.settings.network.momentum, is_used)


def update_contexts(model: FusionCore, patches: Tensor, batch: LabeledBatch, gather: Gather) -> None:
    """A trainable encoder's features would otherwise drift away from the intervention's contexts."""
    network = model.network
    if not model.vision.frozen and network.intervention and len(contexts := network.intervention.contexts):
        backgrounds = average_groups(network.compute_backgrounds(patches), batch.inputs.image_groups)
        backgrounds = gather(backgrounds[batch.inputs.image_indices])
        contexts.update(backgrounds, find_nearest_indices(backgrounds, contexts()), network.settings.momentum)
