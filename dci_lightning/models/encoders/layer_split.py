"""A transformers model divided into frozen lower layers and trainable upper layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn

from dci_lightning.utils.errors import require

# The model's direct submodules that run after its layers.
OUTPUT_MODULE_NAMES = ("head", "layernorm", "norm", "pooler", "post_layernorm")


class _SplitReachedError(Exception):
    """Ends a forward pass at the first trainable layer. Its argument is that layer's input."""


class LayerSplit:
    """Runs either part through the model's own `forward`, which supplies the masks, positions and pooling.

    Args:
        model: A model that applies one `ModuleList` of layers in order, with the hidden states as first argument.
        trainable_layer_count: The number of last layers that are trained, together with the modules after them.
        setting: The name of the setting that gave `trainable_layer_count`, for error messages.

    Attributes:
        index: The index of the first trainable layer.
    """

    def __init__(self, model: nn.Module, trainable_layer_count: int, setting: str) -> None:
        self.model = model
        self.layers_name, self.layers = next(
            (name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
        )
        self.index = len(self.layers) - trainable_layer_count
        require(
            self.index >= 0,
            f"{setting} ({trainable_layer_count}) must not exceed the encoder's layer count ({len(self.layers)}).",
        )
        self.trainable_names = [f"{self.layers_name}.{index}" for index in range(self.index, len(self.layers))]
        self.trainable_names += [name for name, _ in model.named_children() if name in OUTPUT_MODULE_NAMES]
        model.requires_grad_(False)
        for name in self.trainable_names:
            model.get_submodule(name).requires_grad_(True)

    def set_training_mode(self, mode: bool) -> None:
        """The frozen part stays in evaluation mode, so that it equals its cached output."""
        self.model.eval()
        for name in self.trainable_names:
            self.model.get_submodule(name).train(mode)

    def get_frozen_tensors(self) -> list[Tensor]:
        prefixes = tuple(f"{name}." for name in self.trainable_names)
        return [tensor for name, tensor in self.model.state_dict().items() if not name.startswith(prefixes)]

    def run_frozen_layers(self, run_model: Callable[[], object]) -> Tensor:
        """Interrupt `run_model` at the first trainable layer, and return the hidden states there."""

        def raise_split_reached(_: nn.Module, args: tuple[Any, ...]) -> NoReturn:
            raise _SplitReachedError(args[0])

        try:
            with self.layers[self.index].register_forward_pre_hook(raise_split_reached):
                run_model()
        except _SplitReachedError as error:
            return error.args[0]
        raise AssertionError(f"run_model did not call {self.layers_name}.{self.index}.")

    @contextmanager
    def skip_frozen_layers(self, hidden_states: Tensor) -> Iterator[None]:
        """In this block, the model discards the embeddings of its input and continues from `hidden_states`."""
        self.model.set_submodule(self.layers_name, self.layers[self.index :])
        try:
            with self.layers[self.index].register_forward_pre_hook(lambda _, args: (hidden_states, *args[1:])):
                yield
        finally:
            self.model.set_submodule(self.layers_name, self.layers)
