"""Regions of interest: the features that D_v clusters."""

import torch
from torch import Tensor
from torch.nn import functional as F

REGIONS_PER_IMAGE = 4


def compute_region_weights(patches: Tensor, boxes: Tensor) -> Tensor:
    """The weight of each patch (I, P, token_dim) in each region: (I, R, P). An unused slot is all zeros.

    An image's regions are its boxes (I, R, 4). Without boxes they are its most salient patches.
    """
    side = round(patches.shape[1] ** 0.5)
    coverage = compute_box_coverage(boxes, side)
    has_boxes = coverage.sum((1, 2), keepdim=True) > 0
    return F.normalize(
        torch.where(has_boxes, coverage, _select_salient_patches(patches, side, boxes.shape[1])), p=1, dim=2
    )


def compute_region_features(patches: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Features (I, R, token_dim), and a mask (I, R) of the slots in use."""
    patches = patches.detach().float()
    weights = compute_region_weights(patches, boxes)
    return (weights @ patches).float(), weights.sum(2) > 0


def compute_salient_regions(patches: Tensor) -> Tensor:
    """The features (I, R, token_dim) of each image's regions, without boxes."""
    return compute_region_features(patches, patches.new_zeros(len(patches), REGIONS_PER_IMAGE, 4))[0]


def compute_background(patches: Tensor) -> Tensor:
    """The mean (I, token_dim) of each image's four corners, which nearly always lie outside the patient."""
    side = round(patches.shape[1] ** 0.5)
    stride = max(side - 1, 1)
    return patches.unflatten(1, (side, side))[:, ::stride, ::stride].mean((1, 2))


def compute_box_coverage(boxes: Tensor, side: int) -> Tensor:
    """The area (n, R, side²) of each patch that lies in each box (n, R, 4)."""
    edges = torch.linspace(0, 1, side + 1, device=boxes.device)
    overlap = (boxes[..., 2:, None].minimum(edges[1:]) - boxes[..., :2, None].maximum(edges[:-1])).clamp(min=0)
    x_overlap, y_overlap = overlap.unbind(2)
    return (y_overlap[..., :, None] * x_overlap[..., None, :]).flatten(2)


def _select_salient_patches(patches: Tensor, side: int, region_count: int) -> Tensor:
    """One-hot weights of the `region_count` patches that are farthest from the background feature."""
    sorted_indices = (
        (patches - compute_background(patches)[:, None]).norm(dim=2).argsort(dim=1, descending=True, stable=True)
    )
    one_hot_weights = F.one_hot(sorted_indices[:, :region_count], side * side).to(patches)
    return F.pad(one_hot_weights, (0, 0, 0, region_count - one_hot_weights.shape[1]))
