"""Initialization of the dictionaries and feature statistics, and the prototypes' momentum update (Eq. 9)."""

from collections.abc import Iterable, Iterator

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor

from dci_lightning.callbacks.task import DCITask, get_network_output, get_task
from dci_lightning.models.batch import LabeledBatch
from dci_lightning.models.causal.clustering import cluster_features, find_nearest_indices
from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.causal.regions import compute_region_features
from dci_lightning.models.collator import BatchCollator
from dci_lightning.models.dci import DCI
from dci_lightning.models.precision import use_float32
from dci_lightning.models.projection import Projection

STATISTICS_BATCH_SIZE = 64


@torch.no_grad()
def initialize_dictionaries(model: DCI, training: BatchCollator, seed: int) -> None:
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
    for dictionary, source, compute_entries in (
        (network.textual_dictionary, settings.textual_dictionary, encode_concepts),
        (network.visual_dictionary, settings.visual_dictionary, cluster_regions),
    ):
        if not dictionary.is_initialized:
            shape = dictionary.entries.shape
            dictionary.initialize(compute_entries() if source == "data" else torch.randn(shape, generator=generator))
    if network.intervention is not None and not (contexts := network.intervention.contexts).is_initialized:
        features = torch.cat(
            [network.compute_backgrounds(patches) for _, patches, _ in training.iterate_patches(model)]
        )
        # Repeated, so that fewer images than contexts still give every context an entry.
        features = features.repeat(-(-len(contexts) // len(features)), 1)
        contexts.initialize(cluster_features(features, len(contexts), seed))
    model.train()


@torch.no_grad()
def fit_feature_statistics(model: DCI, training: BatchCollator) -> None:
    """Fit the normalizers of each encoder that has a frozen part, on its outputs for the original inputs."""
    model.eval()
    with use_float32(model.vision.device):
        if model.vision.is_cached:
            batches = training.iterate_image_features(model, STATISTICS_BATCH_SIZE)
            outputs = ((pooled_output, tokens.flatten(0, 1)) for _, (pooled_output, tokens), _ in batches)
            _fit_normalizers(model.network.image_projection, outputs)
        if training.questions is not None:
            outputs_by_batch = training.iterate_question_features(model, STATISTICS_BATCH_SIZE)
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


def has_moving_prototypes(model: DCI) -> bool:
    return len(model.network.visual_dictionary) > 0 and model.settings.network.visual_dictionary == "data"


def compute_batch_regions(patches: Tensor, batch: LabeledBatch) -> Tensor:
    """Return region features (B × R, token_dim + 1), whose last column is 0 for padding.

    There are R rows for each question, not for each image, so the rows do not depend on the number of ranks.
    """
    features, is_used = compute_region_features(patches, batch.boxes)
    return torch.cat([features, is_used[..., None]], 2)[batch.inputs.image_indices].flatten(0, 1)


@torch.no_grad()
def update_prototypes(model: DCI, regions: Tensor) -> Tensor:
    """Apply Eq. 9 to the rows of `compute_batch_regions`. Return the number of regions assigned to each prototype."""
    dictionary, features, is_used = model.network.visual_dictionary, regions[:, :-1], regions[:, -1]
    nearest_indices = find_nearest_indices(features, dictionary())
    return dictionary.update(features, nearest_indices, model.settings.network.momentum, is_used)


def _update_contexts(task: DCITask, patches: Tensor, batch: LabeledBatch) -> None:
    """A trainable encoder's features would otherwise drift away from the intervention's contexts."""
    network = task.model.network
    if not task.model.vision.frozen and network.intervention and len(contexts := network.intervention.contexts):
        backgrounds = task.gather_rows(network.compute_backgrounds(patches)[batch.inputs.image_indices])
        contexts.update(backgrounds, find_nearest_indices(backgrounds, contexts()), network.settings.momentum)


class Dictionaries(Callback):
    """Initializes the dictionaries before training, and updates the visual one after each optimizer step.

    `DCIModule` adds this callback itself.

    Attributes:
        usage: The number of regions assigned to each prototype in this epoch.
    """

    def __init__(self) -> None:
        # The regions since the last optimizer step: several batches when gradients accumulate.
        self.pending_regions: list[Tensor] = []
        self.last_step = 0
        self.usage: Tensor | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = get_task(pl_module)
        model, training = task.model, task.get_collator("train")
        if model.needs_feature_statistics:
            fit_feature_statistics(model, training)
        with trainer.precision_plugin.forward_context():
            initialize_dictionaries(model, training, task.provenance.seed)
        for module in model.network.modules():
            if isinstance(module, Dictionary):
                module.initialize(trainer.strategy.broadcast(module().cpu()))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.pending_regions, self.last_step, self.usage = [], trainer.global_step, None

    # A run that resumes in the middle of an epoch does not call `on_train_epoch_start`.
    on_train_start = on_train_epoch_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: LabeledBatch, batch_idx: int
    ) -> None:
        task, patches = get_task(pl_module), get_network_output(outputs).patches
        _update_contexts(task, patches, batch)
        if not has_moving_prototypes(task.model):
            return
        self.pending_regions.append(compute_batch_regions(patches, batch))
        if trainer.global_step != self.last_step:
            counts = update_prototypes(task.model, task.gather_rows(torch.cat(self.pending_regions)))
            self.usage = counts if self.usage is None else self.usage + counts
            self.pending_regions, self.last_step = [], trainer.global_step
