"""Heat maps on the vision encoder's last feature map. They need no gradient inside the encoder."""

import torch
from torch import Tensor

from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.fusion.batch import EncoderOutput, LabeledBatch
from dci_lightning.models.fusion.core import ATTENTION, FusionCore
from dci_lightning.models.fusion.network import NetworkOutput


def _compute_grad_cam(model: FusionCore, batch: LabeledBatch) -> tuple[NetworkOutput, Tensor]:
    """Return the output, and for each question the relevance (B, P) of each patch to its predicted answer."""
    inputs = batch.inputs
    with use_float32(inputs.image_indices.device), torch.enable_grad():
        with torch.no_grad():
            features = model.run_vision_encoder(inputs.images)
        # Each question gets its own copy of its image, so that one backward pass gives every gradient.
        patches = features.tokens[inputs.image_indices].requires_grad_()
        images = EncoderOutput(features.pooled_output[inputs.image_indices], patches)
        image_indices = torch.arange(len(patches), device=patches.device)
        output = model(
            inputs._replace(
                images=images, image_indices=image_indices, query_indices=image_indices, max_questions_per_image=1
            )
        )
        _, logits = model.score_candidates(output, batch.records)
        (gradient,) = torch.autograd.grad(logits.amax(1).sum(), patches)
    # Element-wise: the fusion reads patches by attention, so a gradient averaged over them has no location.
    centered = patches.detach() - model.network.image_projection.token_normalizer.mean
    return output, (gradient * centered).relu().sum(2)


def compute_heatmaps(model: FusionCore, batch: LabeledBatch) -> tuple[NetworkOutput, Tensor]:
    if model.heatmap_method == ATTENTION:
        output = model.infer(batch.inputs)
        heatmaps = output.patch_attention.detach().mean(1)[:, 1:]
    else:
        output, heatmaps = _compute_grad_cam(model, batch)
    heatmaps = heatmaps / heatmaps.amax(1, keepdim=True).clamp(min=1e-12)
    return output, heatmaps.unflatten(1, (model.vision.grid, -1))
