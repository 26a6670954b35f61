"""The search for undeclared strata at the start of a run, and its report."""

import logging
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from dci_lightning.data.records import Record
from dci_lightning.debiasing.appearance import MIN_IMAGE_COUNT, Appearance, discover_strata
from dci_lightning.imaging.loading import read_image, resize_to_square
from dci_lightning.models.base import VQAModel
from dci_lightning.utils.files import write_atomically

log = logging.getLogger(__name__)

FIGURE_NAME = "discovered_strata.png"
EXAMPLE_COUNT, EXAMPLE_SIDE, LABEL_HEIGHT = 8, 128, 16


def find_strata(model: VQAModel, train: list[Record], val: list[Record], directory: Path) -> dict[str, str]:
    """Report any strata, and return them by record id."""
    if len({record.image_hash for record in train}) < MIN_IMAGE_COUNT:
        return {}
    classifier = discover_strata(train, appearance := Appearance.from_records(model, train))
    if classifier is None or not classifier.is_confounder:
        return {}
    names = classifier.assign_strata(appearance, train)
    with write_atomically(directory / FIGURE_NAME) as temporary_path:
        _draw_examples(train, names).save(temporary_path, "PNG")
    log.warning(
        f"Two kinds of image appearance explain {classifier.explained_variance:.0%} of an answer's variance, whatever "
        f"the question: see {directory / FIGURE_NAME}. "
        + (
            "They are used as strata, so if they differ by a finding, training removes that finding."
            if model.settings.network.discover_strata
            else "Training is unchanged. If they are sites or scanners, and not a finding, declare their column with "
            "--data.confounder_columns, or set --model.network.discover_strata true."
        )
    )
    names += classifier.assign_strata(Appearance.from_records(model, val), val) if val else []
    return dict(zip((record.id for record in train + val), names, strict=True))


def _draw_examples(records: Sequence[Record], names: Sequence[str]) -> Image.Image:
    """One row for each stratum. Its images are taken in the order of their hashes, and so at random."""
    canvas = Image.new("RGB", (EXAMPLE_COUNT * EXAMPLE_SIDE, 2 * (EXAMPLE_SIDE + LABEL_HEIGHT)), "white")
    for row, stratum in enumerate(sorted(set(names))):
        paths = {
            image.file_hash: image.path
            for r, name in zip(records, names, strict=True)
            if name == stratum
            for image in r.images
        }
        top = row * (EXAMPLE_SIDE + LABEL_HEIGHT)
        ImageDraw.Draw(canvas).text((2, top + 2), f"{stratum}: {len(paths):,} images", "black")
        for column, key in enumerate(sorted(paths)[:EXAMPLE_COUNT]):
            image = Image.fromarray(resize_to_square(read_image(paths[key]), EXAMPLE_SIDE))
            canvas.paste(image, (column * EXAMPLE_SIDE, top + LABEL_HEIGHT))
    return canvas
