"""Heat maps on the vision encoder's last feature map. They need no gradient inside the encoder."""

import torch
from torch import Tensor

from dci_lightning.models.base.precision import use_float32
from dci_lightning.models.fusion.batch import EncoderOutput, LabeledBatch
from dci_lightning.models.fusion.core import ATTENTION, FusionCore
from dci_lightning.models.fusion.network import NetworkOutput


def _compute_grad_cam(model: FusionCore, batch: LabeledBatch) -> tuple[NetworkOutput, Tensor]:
    """Return the output, and for each question the relevance (B, N × P) of each patch to its predicted answer."""
    inputs = batch.inputs
    with use_float32(inputs.image_indices.device), torch.enable_grad():
        with torch.no_grad():
            features = model.run_vision_encoder(inputs.images)
        # Each question gets its own copy of its images, so that one backward pass gives every gradient.
        indices = torch.arange(len(inputs.image_indices), device=inputs.image_indices.device)
        rows, groups = inputs.image_indices, inputs.image_groups
        if groups is not None:
            rows = groups[rows].flatten()
            groups = torch.arange(len(rows), device=rows.device).masked_fill(rows < 0, -1).view(len(indices), -1)
        patches = features.tokens[rows].requires_grad_()
        inputs = inputs._replace(images=EncoderOutput(features.pooled_output[rows], patches), image_groups=groups)
        output = model(inputs._replace(image_indices=indices, query_indices=indices, max_questions_per_image=1))
        _, logits = model.score_candidates(output, batch.records)
        (gradient,) = torch.autograd.grad(logits.amax(1).sum(), patches)
    # Element-wise: the fusion reads patches by attention, so a gradient averaged over them has no location.
    centered = patches.detach() - model.network.image_projection.token_normalizer.mean
    return output, (gradient * centered).relu().sum(2).reshape(len(indices), -1)


def compute_heatmaps(model: FusionCore, batch: LabeledBatch) -> tuple[NetworkOutput, Tensor]:
    if model.heatmap_method == ATTENTION:
        output = model.infer(batch.inputs)
        heatmaps = output.patch_attention.detach().mean(1)[:, 1:]
    else:
        output, heatmaps = _compute_grad_cam(model, batch)
    # One scale for a question's images shows which of them the answer used.
    heatmaps = heatmaps / heatmaps.amax(1, keepdim=True).clamp(min=1e-12)
    heatmaps = heatmaps.unflatten(1, (-1, model.vision.grid, model.vision.grid))
    return output, heatmaps[:, 0] if batch.inputs.image_groups is None else heatmaps
