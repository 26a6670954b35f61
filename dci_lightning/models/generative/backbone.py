"""The base model with its LoRA adapter, and the calls to it that depend on its architecture."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.generative.chat import ChatFormat
from dci_lightning.models.generative.loading import load_base_model
from dci_lightning.settings import GenerativeSettings
from dci_lightning.utils.errors import require
from dci_lightning.utils.library_errors import convert_errors
from dci_lightning.utils.tensor_cache import CacheEntry

# The types of a model and its language model for which tests show that packing changes no loss and no gradient.
PACKED_ARCHITECTURES = (
    ("smolvlm", "llama"),
    ("idefics3", "llama"),
    ("llava", "llama"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("gemma3", "gemma3_text"),
)


def create_lora_config(model: Any, settings: GenerativeSettings) -> LoraConfig:
    """Target every linear layer of the language model's last `settings.layers` layers."""
    adapted = set(model.get_decoder().layers[-(settings.layers or 0) :].modules())
    names = [name for name, module in model.named_modules() if module in adapted and isinstance(module, nn.Linear)]
    # No dropout: it would make a shared image differ between its questions.
    return LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=names)


class Backbone:
    """Not a Module, so that the frozen weights are in no checkpoint, optimizer or DDP broadcast.

    Attributes:
        adapter: The trainable parameters, by name.
        token_count: The number of tokens of one image, which form a square grid.
        can_pack: Whether questions can share one copy of their image.
    """

    def __init__(self, settings: GenerativeSettings, stored_revision: str | None = None) -> None:
        self.settings = settings
        self.model, processor, self.revision = load_base_model(settings, stored_revision)
        self.text_config = self.model.config.get_text_config()
        self.can_pack = (self.model.config.model_type, self.text_config.model_type) in PACKED_ARCHITECTURES
        self.has_bidirectional_images = self.model.config.model_type == "gemma3"
        self.embeddings = self.model.get_input_embeddings()
        with convert_errors(f"The architecture of {settings.model} is not supported", "Choose another model."):
            self.chat = ChatFormat(processor, self.model, settings.image_size)
            self.token_count = self.chat.get_template(1).head.count(self.chat.image_token_id)
            require(
                math.isqrt(self.token_count) ** 2 == self.token_count,
                f"{settings.model} is not supported: an image's {self.token_count} tokens are not one square grid.",
            )
            self.pooled_dim = self.model.config.vision_config.hidden_size
            layers = self.model.get_decoder().layers[-(settings.layers or 0) :]
        layers[0].register_forward_pre_hook(_add_residual_shift, with_kwargs=True)
        if not settings.zero_shot:
            inject_adapter_in_model(create_lora_config(self.model, settings), self.model)
        self.adapter = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        for parameter in self.adapter.values():
            parameter.data = parameter.data.float()
        if settings.checkpoint_activations:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            # It would extend the backward pass through the layers that have no adapter.
            self.model.disable_input_require_grads()

    @property
    def device(self) -> torch.device:
        return self.embeddings.weight.device

    @property
    def is_training(self) -> bool:
        return self.model.get_decoder().training

    @is_training.setter
    def is_training(self, value: bool) -> None:
        if value != self.is_training:
            self.model.get_decoder().train(value)

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image.Image]) -> list[CacheEntry]:
        """For each image, the vision encoder's mean output `pooled`, and the language model's input `tokens`.

        The shape of `tokens` is (1 + n, token_count, dim), if the model also adds image features to n early layers.
        """
        accepted = inspect.signature(self.model.get_image_features).parameters
        inputs = {k: v.to(self.device) for k, v in self.chat.process_images(images).items() if k in accepted}
        inputs["pixel_values"] = inputs["pixel_values"].to(self.model.dtype)
        with use_float32(self.device):
            output = self.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        tokens = torch.stack([torch.cat([*level]).view(len(images), self.token_count, -1) for level in levels], 1)
        pooled = output.last_hidden_state.float().reshape(len(images), -1, self.pooled_dim).mean(1)
        return [{"pooled": vector, "tokens": grid} for vector, grid in zip(pooled, tokens, strict=True)]

    def compute_positions(self, image_count: int) -> Tensor:
        """Return the positions (L, axes) of the template's head and of the token after it."""
        template = self.chat.get_template(image_count)
        if not hasattr(self.model.base_model, "get_rope_index"):
            return torch.arange(len(template.head) + 1)[:, None]
        return self.model.base_model.get_rope_index(**template.inputs)[0][:, 0, : len(template.head) + 1].T

    def run(self, images: Tensor, columns: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Return the logits and the last hidden states at `columns` of each row. `images` are stacked `tokens`."""
        features = None
        if len(images):
            main, *others = images.unbind(1)
            # Gemma 3 takes a tensor, and the other models a sequence of tensors.
            features = BaseModelOutputWithPooling(pooler_output=main if self.has_bidirectional_images else [*main])
            features.deepstack_features = [[*level] for level in others]
        output = self.model(
            **inputs,
            mm_encoder_outputs=features and {"image": features},
            logits_to_keep=columns,
            output_hidden_states=True,
            use_cache=inputs.get("cache") is not None,
        )
        return output.logits, output.hidden_states[-1][:, columns]


def _add_residual_shift(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Add the `residual_shift` argument to the hidden states, in units of each token's root mean square.

    At the first adapted layer, and not at the input, so that the layers below it need no backward pass.
    """
    if (shift := (kwargs := dict(kwargs)).pop("residual_shift", None)) is None:
        return args, kwargs
    scale = args[0].detach().float().square().mean(-1, keepdim=True).sqrt()
    return (args[0] + (scale * shift).to(args[0].dtype), *args[1:]), kwargs
