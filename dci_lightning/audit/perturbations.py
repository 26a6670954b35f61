"""Records whose images are replaced, to measure how much a model relies on the image."""

import io
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from dci_lightning.data.records import ImageReference, Record
from dci_lightning.datamodules.references import load_references
from dci_lightning.imaging.embedded import store_embedded_image
from dci_lightning.utils.errors import raise_if_problems


def shuffle_images(records: Sequence[Record]) -> list[Record]:
    """Give each question the images of another record that has equally many."""
    by_count = defaultdict(list)
    replacements: dict[str, Sequence[ImageReference]] = {}
    for record in {record.image_hash: record for record in records}.values():
        by_count[record.image_count].append(record)
    for group in by_count.values():
        random.Random(0).shuffle(group)
        replacements |= {record.image_hash: group[index - 1].sources for index, record in enumerate(group)}
    return [_replace_images(record, replacements[record.image_hash]) for record in records]


def blank_images(records: Sequence[Record]) -> list[Record]:
    Image.new("L", (64, 64)).save(buffer := io.BytesIO(), "PNG")
    references, errors = load_references([store_embedded_image(buffer.getvalue())], slice_count=1)
    raise_if_problems([*errors.values()], "The blank image")
    return [_replace_images(record, [*references.values()] * record.image_count) for record in records]


def _replace_images(record: Record, sources: Sequence[ImageReference]) -> Record:
    (record := replace(record)).set_sources(sources)
    return record
