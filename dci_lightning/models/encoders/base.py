"""The base classes of all encoders, built-in and user-defined."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dci_lightning.models.encoders.fingerprint import hash_implementation, hash_tensors
from dci_lightning.models.encoders.layer_split import LayerSplit
from dci_lightning.models.encoders.output import EncoderOutput
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import compute_hash

log = logging.getLogger(__name__)

# JSON values that a checkpoint stores. They fix a built-in encoder's architecture, tokenizer and preprocessing.
EncoderConfig = dict[str, Any]

CUSTOM_KIND = "custom"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Encoder(nn.Module, ABC):
    pooled_dim: int
    token_dim: int
    split: LayerSplit | None = None  # set if only the last layers are trainable

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.frozen = False
        self._set_config(config)
        self.register_load_state_dict_post_hook(Encoder._clear_fingerprint)

    def _set_config(self, config: EncoderConfig) -> None:
        cls = type(self)
        if not cls.__module__.startswith(f"{__package__}."):
            config = {**config, "kind": CUSTOM_KIND, "class": f"{cls.__module__}.{cls.__qualname__}"}
        self.config = config

    def freeze(self) -> None:
        """Disable gradients and stay in evaluation mode, so that the outputs can be cached."""
        self.frozen = True
        self.requires_grad_(False).eval()
        self._clear_fingerprint()

    def freeze_lower_layers(self, trainable_layer_count: int, setting: str) -> None:
        """Freeze all but the last layers. `forward` then also accepts the output of `compute_hidden_states`.

        Args:
            trainable_layer_count: The number of layers that stay trainable, with the modules after them.
            setting: The name of the setting that gave the count, for error messages.
        """
        model = None if self.config["kind"] == CUSTOM_KIND else self._get_splittable_model()
        if model is None:
            architecture = self.config.get("config", {}).get("model_type", self.config["kind"])
            raise UserError(
                f"{setting} ({trainable_layer_count}) is not supported for this encoder ({architecture}). "
                "Set it to null, or choose a vision transformer or a BERT-like model from transformers."
            )
        self.split = LayerSplit(model, trainable_layer_count, setting)
        self.train(self.training)
        self._clear_fingerprint()

    def _get_splittable_model(self) -> nn.Module | None:
        """The model to give to `LayerSplit`, if the architecture meets its requirements."""
        return None

    @property
    def is_cached(self) -> bool:
        """Whether the encoder has a frozen part, whose output is cached."""
        return self.frozen or self.split is not None

    def compute_hidden_states(self, *inputs: Tensor) -> Tensor:
        """The output (batch, length, token_dim) of the frozen lower layers, for the arguments of `forward`."""
        assert self.split is not None
        return self.split.run_frozen_layers(lambda: self(*inputs))

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.frozen)
        if self.split is not None:
            self.split.set_training_mode(self.training)
        # A batch holds few distinct images, and fewer on each rank: too few for batch statistics.
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.parameters(), self.buffers())), torch.device("cpu"))

    @cached_property
    def fingerprint(self) -> str:
        """The cache key of the frozen part's outputs."""
        if self.split is not None:
            # Pooling to the grid follows the trainable layers.
            config = {key: value for key, value in self.config.items() if key != "grid"}
            return compute_hash([config, self.split.index, "float32", hash_tensors(self.split.get_frozen_tensors())])
        if self.config["kind"] != CUSTOM_KIND:
            return compute_hash([self.config, hash_tensors(self.state_dict().values())])
        # The probe's output reflects code in other files than the classes' own.
        tensors = chain(self.parameters(), self.buffers(), self._encode_probe())
        return compute_hash([self.config, hash_tensors(tensors), hash_implementation(self)])

    def _clear_fingerprint(self, *_: object) -> None:
        vars(self).pop("fingerprint", None)

    @abstractmethod
    def _create_probe(self) -> tuple[Tensor, ...]:
        """Fixed arguments for `forward`, with a batch size of 1."""

    @torch.no_grad()
    def _encode_probe(self) -> EncoderOutput:
        was_training = self.training
        with torch.autocast(self.device.type, enabled=False):
            output = self.eval()(*self._create_probe())
        self.train(was_training)
        return output

    def infer_output_dimensions(self) -> None:
        """Set `pooled_dim` and `token_dim` from one forward pass."""
        self._set_output_dimensions(self._encode_probe())

    def _set_output_dimensions(self, output: EncoderOutput) -> None:
        name = type(self).__name__
        require(isinstance(output, EncoderOutput), f"{name}.forward must return EncoderOutput, not {type(output)}.")
        pooled_output, tokens = output
        require(
            (pooled_output.ndim, tokens.ndim) == (2, 3),
            f"{name} must return pooled_output (batch, pooled_dim) and tokens (batch, length, token_dim), "
            f"not {tuple(pooled_output.shape)} and {tuple(tokens.shape)}.",
        )
        self.pooled_dim, self.token_dim = pooled_output.shape[-1], tokens.shape[-1]


class VisionEncoder(Encoder):
    """An image encoder. A subclass implements `encode`.

    Args:
        image_size: Side of the square input, in pixels.
        mean: Per-channel mean of pixels scaled to [0, 1], for normalization. The default is ImageNet's.
        std: Per-channel standard deviation, likewise.
        grid: Average-pool the feature map to at most `grid` × `grid` tokens. None keeps its resolution.
    """

    mean: Tensor
    std: Tensor
    grid: int  # the side of the output's token grid, once the output dimensions are inferred

    def __init__(
        self,
        image_size: int = 224,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        grid: int | None = None,
    ) -> None:
        normalization = {"mean": [float(value) for value in mean], "std": [float(value) for value in std]}
        super().__init__({"image_size": image_size, **normalization, "grid": grid})
        self.image_size = image_size
        for name, values in normalization.items():
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    @property
    def components(self) -> "list[VisionEncoder]":
        """The encoders that each take their own input, and have their own cache entries."""
        return [self]

    @abstractmethod
    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map normalized images (I, 3, H, W) to a pooled output (I, pooled_dim) and a map (I, token_dim, h, h)."""

    def forward(self, pixels: Tensor) -> EncoderOutput:
        """Encode uint8 pixels (I, H, W, 3). Permuting them gives the channels-last layout with no copy."""
        if self.split is not None and pixels.ndim == 3:
            with self.split.skip_frozen_layers(hidden_states=pixels):
                return self.forward(pixels.new_zeros(1, self.image_size, self.image_size, 3))
        pooled_output, feature_map = self.encode(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))
        require(
            feature_map.ndim == 4 and feature_map.shape[2] == feature_map.shape[3],
            f"{type(self).__name__}.encode must return a square feature map (batch, token_dim, side, side), "
            f"not {tuple(feature_map.shape)}.",
        )
        grid = self.config["grid"]
        if grid and grid < feature_map.shape[-1]:
            feature_map = pool_feature_map(feature_map, grid)
        return EncoderOutput(pooled_output, feature_map.flatten(2).transpose(1, 2))

    def _create_probe(self) -> tuple[Tensor, ...]:
        shape = (1, self.image_size, self.image_size, 3)
        pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        return (pixels.to(self.device),)

    def _set_output_dimensions(self, output: EncoderOutput) -> None:
        super()._set_output_dimensions(output)
        self.grid = round(output.tokens.shape[1] ** 0.5)


class TextEncoder(Encoder):
    """A question encoder. A subclass implements `get_token_ids` and `forward`.

    Args:
        max_tokens: Longer token sequences are truncated to this length.
    """

    def __init__(self, max_tokens: int = 512) -> None:
        super().__init__({"max_tokens": max_tokens})

    @abstractmethod
    def get_token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text, unpadded."""

    @abstractmethod
    def forward(self, ids: Tensor, mask: Tensor) -> EncoderOutput:
        """Encode zero-padded `ids` (Q, L) to a pooled output (Q, pooled_dim) and tokens (Q, L, token_dim).

        `mask` (Q, L) is false on padding, which must not affect the other outputs.
        """

    def tokenize(self, texts: Sequence[str]) -> list[Tensor]:
        max_tokens = self.config["max_tokens"]
        sequences = self.get_token_ids(texts)
        for text, ids in zip(texts, sequences, strict=True):
            require(len(ids), f"{type(self).__name__}.get_token_ids returned no token for {text!r}.")
        if truncated_count := sum(len(ids) > max_tokens for ids in sequences):
            log.warning(f"{truncated_count} question(s) are truncated to the text encoder's max_tokens ({max_tokens}).")
        # The last token is kept, as some encoders pool there.
        return [torch.tensor(ids if len(ids) <= max_tokens else ids[: max_tokens - 1] + ids[-1:]) for ids in sequences]

    def prepare_inputs(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The `ids` and `mask` for `forward`, on the encoder's device."""
        ids, mask = pad_sequences(self.tokenize(texts))
        return ids.to(self.device), mask.to(self.device)

    def encode_concepts(self, concepts: Sequence[str]) -> Tensor:
        """The entries of D_t, (K, pooled_dim)."""
        return self(*self.prepare_inputs(concepts)).pooled_output

    def _create_probe(self) -> tuple[Tensor, ...]:
        return self.prepare_inputs(["Is the lung clear?"])


class BuiltinVisionEncoder(VisionEncoder):
    """A vision encoder that is fully specified by its config, so a checkpoint can rebuild it offline."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config["image_size"], config["mean"], config["std"], config["grid"])
        self._set_config(config)


class BuiltinTextEncoder(TextEncoder):
    """A text encoder that is fully specified by its config, so a checkpoint can rebuild it offline."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config["max_tokens"])
        self._set_config(config)


def pool_feature_map(feature_map: Tensor, side: int) -> Tensor:
    """`adaptive_avg_pool2d` of a square map. Its CUDA backward pass is not deterministic, unlike a product's."""
    if not feature_map.requires_grad:
        return F.adaptive_avg_pool2d(feature_map, side)
    weights = F.adaptive_avg_pool1d(torch.eye(feature_map.shape[-1], device=feature_map.device), side)
    return (feature_map.flatten(2) @ torch.kron(weights, weights).to(feature_map.dtype)).unflatten(2, (side, side))


def convert_to_feature_map(patches: Tensor) -> Tensor:
    """Reshape (I, side × side, token_dim) to (I, token_dim, side, side)."""
    side = math.isqrt(patches.shape[1])
    return patches.transpose(1, 2).unflatten(2, (side, side))


def pad_sequences(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Zero-pad to the longest sequence. Returns the padded batch and a mask that is false on padding."""
    padded = pad_sequence(sequences, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
