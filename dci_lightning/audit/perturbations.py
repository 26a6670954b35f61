"""Records whose images are replaced, to measure how much a model relies on the image."""

import io
import random
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from dci_lightning.data.records import Record
from dci_lightning.datamodules.checks import check_records
from dci_lightning.imaging.embedded import store_embedded_image


def shuffle_images(records: Sequence[Record]) -> list[Record]:
    """Give each image's questions another image of `records`."""
    images = list({record.image_hash: record for record in records}.values())
    random.Random(0).shuffle(images)
    replacements = {image.image_hash: images[index - 1] for index, image in enumerate(images)}
    return [_replace_image(record, replacements[record.image_hash]) for record in records]


def blank_images(records: Sequence[Record]) -> list[Record]:
    buffer = io.BytesIO()
    Image.new("L", (64, 64)).save(buffer, "PNG")
    blank = replace(records[0], image=store_embedded_image(buffer.getvalue()))
    check_records([blank], "The blank image")
    return [_replace_image(record, blank) for record in records]


def _replace_image(record: Record, source: Record) -> Record:
    return replace(
        record, **{name: getattr(source, name) for name in ("image", "image_hash", "pixel_hash", "image_size")}
    )
