"""The figures for TensorBoard, as (H, W, 3) arrays."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from dci_lightning.imaging.loading import create_decoding_pool, read_image
from dci_lightning.models.causal.regions import compute_region_weights
from dci_lightning.models.fusion.collator import BatchCollator
from dci_lightning.models.fusion.core import FusionCore

CROPS_PER_PROTOTYPE = 3
CROP_SIDE = 56
PROTOTYPES_PER_ROW = 6
# Enough to show what a prototype represents, however large the data set.
MAX_SEARCHED_IMAGES = 192
CELL_SIDE = 12
LABEL_HEIGHT = 90


@torch.no_grad()
def draw_prototype_crops(model: FusionCore, training: BatchCollator) -> np.ndarray:
    """For each prototype, its number and the training regions nearest to it."""
    keys: list[str] = []
    features, weights = [], []
    model.eval()
    for image_hashes, patches, boxes in training.iterate_patches(model, MAX_SEARCHED_IMAGES):
        regions = compute_region_weights(patches, boxes)
        is_used = regions.sum(2) > 0
        keys += [image_hashes[index] for index in is_used.nonzero()[:, 0].tolist()]
        features.append((regions @ patches)[is_used])
        weights.append(regions[is_used])
    model.train()
    distances = torch.cdist(model.network.visual_dictionary(), torch.cat(features))
    nearest_regions = distances.topk(min(CROPS_PER_PROTOTYPE, len(keys)), largest=False).indices.tolist()
    masks = torch.cat(weights).unflatten(1, (model.vision.grid, -1)).cpu()
    regions_by_image: dict[str, set[int]] = {}
    for region in {region for nearest in nearest_regions for region in nearest}:
        regions_by_image.setdefault(keys[region], set()).add(region)

    def crop_regions(key: str) -> dict[int, Image.Image]:
        image = read_image(training.image_records[key].image)
        return {region: _crop_region(image, masks[region]) for region in regions_by_image[key]}

    with create_decoding_pool() as pool:
        crops = {region: image for found in pool.map(crop_regions, regions_by_image) for region, image in found.items()}
    width, height = CROPS_PER_PROTOTYPE * CROP_SIDE + 28, CROP_SIDE + 4
    canvas = Image.new(
        "RGB", (PROTOTYPES_PER_ROW * width, -(-len(nearest_regions) // PROTOTYPES_PER_ROW) * height), "white"
    )
    for number, nearest in enumerate(nearest_regions):
        x, y = number % PROTOTYPES_PER_ROW * width, number // PROTOTYPES_PER_ROW * height
        ImageDraw.Draw(canvas).text((x + 24, y + height // 2), str(number), "black", anchor="rm")
        for index, region in enumerate(nearest):
            canvas.paste(crops[region], (x + 28 + index * CROP_SIDE, y + 2))
    return np.asarray(canvas)


def _crop_region(image: Image.Image, mask: Tensor) -> Image.Image:
    """The patches that a region covers, with half a patch of context."""
    cells = mask.nonzero().flip(1)
    corners = (torch.cat([cells.amin(0) - 0.5, cells.amax(0) + 1.5]) / len(mask)).clamp(0, 1)
    box = tuple((corners * torch.tensor(image.size * 2)).tolist())
    return image.resize((CROP_SIDE, CROP_SIDE), Image.Resampling.BILINEAR, box)


def draw_attention(attention: Tensor, concepts: Sequence[str]) -> np.ndarray:
    """A row for each sample answer and a column for each entry of the dictionary. Darker is more."""
    rows, columns = attention.shape
    shades = (255 * (1 - attention / attention.amax(1, keepdim=True))).byte().cpu().numpy()
    canvas = Image.new("RGB", (2 * CELL_SIDE + columns * CELL_SIDE, rows * CELL_SIDE + LABEL_HEIGHT), "white")
    canvas.paste(
        Image.fromarray(shades).resize((columns * CELL_SIDE, rows * CELL_SIDE), Image.Resampling.NEAREST),
        (2 * CELL_SIDE, 0),
    )
    labels = Image.new("RGB", (LABEL_HEIGHT, columns * CELL_SIDE), "white")
    for column, name in enumerate([*map(str, range(columns - len(concepts))), *concepts]):
        ImageDraw.Draw(labels).text((LABEL_HEIGHT - 3, column * CELL_SIDE), name, "black", anchor="ra")
    canvas.paste(labels.rotate(90, expand=True), (2 * CELL_SIDE, rows * CELL_SIDE))
    for row in range(rows):
        ImageDraw.Draw(canvas).text((2, row * CELL_SIDE), str(row), "black")
    return np.asarray(canvas)
