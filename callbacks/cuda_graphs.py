"""Replay training's forward and backward passes as CUDA graphs.

A batch is so small that launching its thousands of kernels one by one takes several times as long as running them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.func import functional_call

from dci_lightning.models.base import VQAModel
from dci_lightning.utils.errors import get_first_line

log = logging.getLogger(__name__)


class _TensorPlaceholder:
    pass


def flatten_tensors[Tree](tree: Tree) -> tuple[list[Tensor], Callable[[Iterable[Tensor]], Tree]]:
    """The tensors of a nested collection, and a function that rebuilds it from replacement tensors."""
    tensors: list[Tensor] = []

    def extract_tensor(tensor: Tensor) -> _TensorPlaceholder:
        tensors.append(tensor)
        return _TensorPlaceholder()

    template = apply_to_collection(tree, Tensor, extract_tensor)

    def unflatten_tensors(replacements: Iterable[Tensor]) -> Tree:
        iterator = iter(replacements)
        return apply_to_collection(template, _TensorPlaceholder, lambda _: next(iterator))

    return tensors, unflatten_tensors


@contextmanager
def _forbid_synchronization_in_capture() -> Iterator[None]:
    """torch then raises before it calls CUDA, whose own error would leave the capture impossible to end."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error" if torch.cuda.is_current_stream_capturing() else previous_mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class GraphedForward:
    """Replaces a module's forward. Each call in training overwrites the previous call's output."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.eager_forward = module, module.forward
        self.parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.graphs: dict[str, Callable[..., Any]] = {}
        # True during a capture, and from then on if it fails.
        self.is_eager = False

    def __call__(self, *args: Any) -> Any:
        if self.is_eager or not (self.module.training and torch.is_grad_enabled()):
            return self.eager_forward(*args)
        return self.replay(*args)

    def replay(self, *args: Any) -> Any:
        # The shapes and the non-tensor values, both of which a graph fixes.
        signature = repr(apply_to_collection(args, Tensor, Tensor.size))
        if signature not in self.graphs:
            self.is_eager = True
            try:
                self.graphs[signature] = self._capture(args)
            except RuntimeError as error:
                # The cause may be a lack of memory, which the earlier graphs hold.
                self.graphs.clear()
                log.warning(
                    f"{type(self.module).__name__} could not be captured as a CUDA graph, so it runs eagerly, which is "
                    f"slower: {get_first_line(error)}"
                )
            else:
                self.is_eager = False
        if self.is_eager:
            return self.eager_forward(*args)
        return self.graphs[signature](*self.parameters.values(), *flatten_tensors(args)[0])

    def _capture(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        inputs, unflatten_inputs = flatten_tensors(args)
        autocast_state = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        unflatten_outputs: Any = None
        requires_grad: list[bool] = []

        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            nonlocal unflatten_outputs
            parameters = dict(zip(self.parameters, tensors, strict=False))
            with torch.autocast("cuda", *autocast_state, cache_enabled=False), _forbid_synchronization_in_capture():
                output = functional_call(self.module, parameters, unflatten_inputs(tensors[len(parameters) :]))
            outputs, unflatten_outputs = flatten_tensors(output)
            requires_grad[:] = [tensor.requires_grad for tensor in outputs]
            return tuple(outputs)

        # Aliases of the parameters, because DDP ties the real ones to a stream that can't be captured.
        sample_args = [parameter.detach().requires_grad_() for parameter in self.parameters.values()]
        sample_args += [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
        # A resumed run captures at other steps, and must draw the same dropout masks.
        with torch.random.fork_rng([inputs[0].device]), torch.autocast("cuda", enabled=False):
            # In the default mode, an allocation by the DataLoader's pin-memory thread would invalidate the capture.
            graphed: Any = torch.cuda.make_graphed_callables(
                forward, tuple(sample_args), 1, allow_unused_input=True, capture_error_mode="thread_local"
            )
        # Every output of a graph requires gradients. A rank that runs eagerly would then issue other collectives.
        return lambda *tensors: unflatten_outputs(
            output if is_required else output.detach()
            for output, is_required in zip(graphed(*tensors), requires_grad, strict=True)
        )


class GraphedModelForward(GraphedForward):
    module: VQAModel

    def replay(self, inputs: Any) -> Any:
        return self.module.call_with_static_shapes(super().replay, inputs)


class CudaGraphs(Callback):
    """The loss's submodules get their own graphs, because an all-gather runs between them."""

    def __init__(self) -> None:
        self.graphed_forwards: list[GraphedForward] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A replay overwrites the previous one's gradients, so they could not accumulate.
        if pl_module.device.type == "cuda" and trainer.accumulate_grad_batches == 1:
            model, loss = pl_module.get_submodule("model"), pl_module.get_submodule("objective")
            self.graphed_forwards = [GraphedModelForward(model), *map(GraphedForward, loss.children())]
            for graphed_forward in self.graphed_forwards:
                graphed_forward.module.forward = graphed_forward

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self.graphed_forwards:
            del self.graphed_forwards.pop().module.forward
