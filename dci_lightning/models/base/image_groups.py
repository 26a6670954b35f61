"""A group is the ordered images of one question. Groups are a tensor (G, N) of image indices, padded with -1."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dci_lightning.data.records import Record


def create_groups(key_lists: Sequence[Sequence[str]], indices: Mapping[str, int]) -> Tensor:
    return pad_groups([[indices[key] for key in keys] for keys in key_lists])


def pad_groups(index_lists: Sequence[Sequence[int]]) -> Tensor:
    length = max(map(len, index_lists))
    return torch.tensor([[*indices, *[-1] * (length - len(indices))] for indices in index_lists])


def collect_groups(records: Sequence[Record]) -> dict[str, list[str]]:
    """By `Record.image_hash`, in the order of first use, the file hashes of the images."""
    return {key: [image.file_hash for image in r.images] for key, r in {r.image_hash: r for r in records}.items()}


def average_groups(values: Tensor, groups: Tensor | None) -> Tensor:
    """Map each image's `values` (I, dim) to each group's mean (G, dim). Without `groups`, each image is one."""
    return values if groups is None else _sum_weighted(values, groups, (groups >= 0).to(values.dtype))


def contrast_groups(values: Tensor, groups: Tensor) -> Tensor:
    """The linear trend (G, dim) over a group's images: 0 for one, and half the second minus the first for two."""
    last_indices = (groups >= 0).sum(1, keepdim=True) - 1
    ramp = (2 * torch.arange(groups.shape[1], device=groups.device) - last_indices) / last_indices.clamp(min=1)
    return _sum_weighted(values, groups, (ramp * (groups >= 0)).to(values.dtype))


def describe_groups(views: Sequence[Tensor], groups: Tensor) -> list[Tensor]:
    """Return the mean of each of `views` (I, dim), followed by each one's trend if any group has several images."""
    groups = groups.to(views[0].device)
    trends = [contrast_groups(view, groups) for view in views] if groups.shape[1] > 1 else []
    return [*(average_groups(view, groups) for view in views), *trends]


def describe_records(views: Sequence[Tensor], records: Sequence[Record]) -> list[Tensor]:
    """Apply `describe_groups` to the output of `iterate_image_features`. Rows are in the order of `image_hash`."""
    key_lists = [keys for _, keys in sorted(collect_groups(records).items())]
    indices = {key: index for index, key in enumerate(sorted({key for keys in key_lists for key in keys}))}
    return describe_groups(views, create_groups(key_lists, indices))


def _sum_weighted(values: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """One column at a time, so that no tensor of shape (G, N, dim) is created."""
    weights = weights / (groups >= 0).sum(1, keepdim=True)
    total = values[groups[:, 0]] * weights[:, :1]
    for column in range(1, groups.shape[1]):
        total = total + values[groups[:, column]] * weights[:, column, None]
    return total
