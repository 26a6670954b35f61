"""`GenerativeDCI`, which connects the generative model's parts to the rest of `VQAModel`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dci_lightning.data.records import Record, Splits
from dci_lightning.imaging.loading import ImageSource, read_image, resize_to_square
from dci_lightning.imaging.volumes import ImageSources
from dci_lightning.models.base import Batch, ImageFeatures
from dci_lightning.models.base.recent_images import keep_recent_images
from dci_lightning.models.causal.clustering import cluster_features
from dci_lightning.models.causal.regions import compute_salient_regions
from dci_lightning.models.generative import privacy
from dci_lightning.models.generative.collator import (
    GenerativeCollator,
    create_batch,
    encode_sources,
    find_rivals,
    load_image_entries,
)
from dci_lightning.models.generative.core import GenerativeCore, GenerativeOutput
from dci_lightning.models.generative.loading import find_model_files
from dci_lightning.models.generative.loss import GenerativeLoss
from dci_lightning.settings import Settings
from dci_lightning.utils.cache_limit import require_capacity
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.files import compute_hash
from dci_lightning.utils.tensor_cache import CacheEntry

FEATURE_BATCH_SIZE = 16
# For the feature statistics and the prototypes.
MAX_SAMPLED_IMAGES = 4096


class GenerativeDCI(GenerativeCore):
    # By pixel hash, the features of the latest images that were asked about, which are kept for the next question.
    _latest_images: tuple[tuple[str, CacheEntry], ...] = ()

    def select_transferred_weights(
        self, config: dict[str, Any], weights: dict[str, Tensor], state: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """The dictionaries, the statistics and the heads over the answers start anew."""
        prefixes = ("model.adapter.", "model.network.backdoor.")
        return {key: weights[key] for key in state.keys() & weights.keys() if key.startswith(prefixes)}

    @classmethod
    def find_weight_files(cls, settings: Settings) -> dict[str, list[Path]]:
        return {"generative.model": files} if (files := find_model_files(str(settings.generative.model))) else {}

    @classmethod
    def remove_private_state(
        cls, config: dict[str, Any], weights: dict[str, Tensor], training: Sequence[Record] | None, model: Self | None
    ) -> None:
        super().remove_private_state(config, weights, training, model)
        privacy.remove_rare_entries(config, weights, training, model)

    def require_image_count(self, image_count: int, subject: str = "the question") -> None:
        """A language model reads any number of images. It abstains on a number that training did not have."""

    def collate(self, records: Sequence[Record], images: Sequence[ImageSources] | Tensor | None = None) -> Batch:
        groups = self.list_images(records, images)
        decoded = {key: read_image(source) for key, source in {id(s): s for group in groups for s in group}.items()}
        keys = {key: compute_hash(resize_to_square(image, self.image_size).tobytes()) for key, image in decoded.items()}
        entries = dict(self._latest_images)
        if missing := {keys[key]: image for key, image in decoded.items() if keys[key] not in entries}:
            entries |= zip(missing, encode_sources(self.backbone, missing.values()), strict=True)
        self._latest_images = keep_recent_images(entries, keys.values())
        key_lists = [[keys[id(source)] for source in group] for group in groups]
        return create_batch(records, key_lists, entries, {} if self.training else None)

    def create_collator(self, records: Sequence[Record], augment: bool = False) -> GenerativeCollator:
        network, rivals = self.settings.network, dict[str, list[str]]() if augment else None
        # Rivals cost tokens, and only matter where an estimator changes the logits.
        uses_logits = network.effective_estimator == "stratified" or "." in network.estimator
        if augment and uses_logits and (records[0].confounders or network.discover_strata or "." in network.estimator):
            rivals = find_rivals(records)
        return GenerativeCollator(self.backbone, records, rivals)

    def require_capacity(self, splits: Splits) -> None:
        hashes = {image.file_hash for name in ("train", "val") for r in splits.get(name, []) for image in r.images}
        level_count = 1 + len(getattr(self.backbone.model.config.vision_config, "deepstack_visual_indexes", ()))
        require_capacity(
            len(hashes) * level_count * self.backbone.token_count * self.backbone.embeddings.weight[0].nbytes
        )

    def create_objective(self) -> GenerativeLoss:
        return GenerativeLoss(self)

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        layers = self.backbone.model.get_decoder().layers
        return {"encoders": [], "decoder": [value for value in layers[-1].parameters() if value.requires_grad]}

    @torch.no_grad()
    def prepare_training(self, collator: GenerativeCollator, seed: int) -> None:
        settings, network = self.settings.network, self.network

        def iterate_features() -> Iterator[ImageFeatures]:
            return self.iterate_image_features(collator.records, MAX_SAMPLED_IMAGES)

        def cluster_regions() -> Tensor:
            regions = torch.cat([compute_salient_regions(batch.tokens).flatten(0, 1) for batch in iterate_features()])
            return cluster_features(regions, settings.prototypes, seed)

        # Trained weights depend on the statistics that they were trained with.
        if not network.token_normalizer.mean.any():
            network.pooled_normalizer.fit_statistics(batch.pooled_output.cpu() for batch in iterate_features())
            network.token_normalizer.fit_statistics(batch.tokens.flatten(0, 1).cpu() for batch in iterate_features())
        generator = torch.Generator().manual_seed(seed)
        network.textual_dictionary.fill(
            settings.textual_dictionary, lambda: self.encode_texts(self.concepts), generator
        )
        network.visual_dictionary.fill(settings.visual_dictionary, cluster_regions, generator)

    def get_prototypes(self) -> Tensor:
        return self.network.visual_dictionary()

    def call_with_static_shapes(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        raise UserError("A generative model's batches have no fixed shape. Set --cuda_graphs false.")

    def iterate_image_features(self, records: Sequence[Record], limit: int | None = None) -> Iterator[ImageFeatures]:
        paths = sorted({image.file_hash: image.path for record in records for image in record.images}.items())[:limit]
        entries = load_image_entries(self.backbone, dict(paths)).entries
        for keys in batched(entries, FEATURE_BATCH_SIZE):
            pooled = torch.stack([entries[key]["pooled"] for key in keys])
            tokens = torch.stack([entries[key]["tokens"][0] for key in keys]).float()
            yield ImageFeatures(list(keys), pooled.to(self.device), tokens.to(self.device))

    def encode_images(self, images: Sequence[ImageSource]) -> Tensor:
        return torch.stack([entry["pooled"] for entry in encode_sources(self.backbone, images)])

    def get_image_normalizers(self) -> Sequence[Any]:
        return self.network.pooled_normalizer, self.network.token_normalizer

    def get_dictionary_attention(self, output: GenerativeOutput) -> tuple[list[float], list[float]]:
        attention = output.adjustment.attention[0].tolist() if output.adjustment else []
        return attention[: len(self.network.visual_dictionary)], attention[len(self.network.visual_dictionary) :]
