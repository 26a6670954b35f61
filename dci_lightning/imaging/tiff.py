"""TIFF files that Pillow refuses or misreads: deep or signed samples, pyramids and newer compression schemes."""

import logging
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from dci_lightning.imaging.intensity import scale_linearly, scale_samples, scale_with_alpha
from dci_lightning.imaging.limits import MAX_PIXELS, check_dimensions, check_frame_count
from dci_lightning.utils.errors import UserError, get_first_line, require

CHANNEL_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
CONVERSION_HINT = "convert it to PNG, or to a grayscale or RGB TIFF with Deflate compression"

# tifffile logs tag values of malformed files; the failure itself is reported as a UserError.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def decode_tiff(file: BinaryIO) -> Image.Image:
    """Return an 8-bit image whose EXIF data holds the file's orientation."""
    try:
        with TiffFile(file, name="image.tif") as tiff:
            page = _select_page(tiff)
            image = _decode_page(page)
            image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
            return image
    except UserError:
        raise
    except Exception as error:  # Each codec has an exception type of its own.
        raise UserError(f"is damaged: {get_first_line(error)}") from None


def _select_page(tiff: TiffFile) -> TiffPage:
    """Return the only image, or the largest level of its pyramid that is within `MAX_PIXELS`."""
    require(tiff.series, "is damaged: the TIFF file has no readable page")
    series = max(tiff.series, key=lambda candidate: candidate.keyframe.size)
    base = series.keyframe
    pages = sorted((level.keyframe for other in tiff.series for level in other.levels), key=lambda page: -page.size)
    other_pages = [page for page in pages if page is not base and not page.is_mask]
    levels = [base, *(page for page in other_pages if _is_pyramid_level(page, base))]
    frame_count = series.size // base.size * base.imagedepth
    # Slide formats add a thumbnail and a label. Elsewhere, an unmarked page may be a different image.
    if not (tiff.is_svs or tiff.is_ndpi):
        frame_count += sum(not (page.is_reduced or _is_pyramid_level(page, base)) for page in other_pages)
    check_frame_count(frame_count)
    page = next((level for level in levels if level.imagewidth * level.imagelength <= MAX_PIXELS), base)
    check_dimensions(page.imagewidth, page.imagelength)
    return page


def _is_pyramid_level(page: TiffPage, base: TiffPage) -> bool:
    scale = page.imagewidth / base.imagewidth
    has_same_aspect_ratio = abs(page.imagelength - scale * base.imagelength) <= 2
    return scale < 1 and has_same_aspect_ratio and (page.is_reduced or page.is_tiled or page.is_subifd)


def _decode_page(page: TiffPage) -> Image.Image:
    photometric, bit_depth = page.photometric, page.bitspersample
    require(
        page.compression in tifffile.TIFF.DECOMPRESSORS,
        f"uses TIFF compression {getattr(page.compression, 'name', page.compression)}, which has no decoder; "
        + CONVERSION_HINT,
    )
    channel_count = CHANNEL_COUNTS.get(PHOTOMETRIC(photometric), 0)
    # Only the JPEG codecs convert YCbCr to RGB.
    is_raw_ycbcr = photometric == PHOTOMETRIC.YCBCR and page.compression not in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    require(
        channel_count and not is_raw_ycbcr and page.samplesperpixel - channel_count in (0, 1),
        f"has TIFF photometric interpretation {PHOTOMETRIC(photometric).name} with {page.samplesperpixel} "
        f"sample(s) per pixel, which is not supported; {CONVERSION_HINT}",
    )
    values = page.asarray(maxworkers=1)
    values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values)
    if photometric == PHOTOMETRIC.PALETTE:
        assert page.colormap is not None
        return Image.fromarray(scale_linearly(page.colormap.T, 0, 65535)[values[..., 0].astype(np.uint16)])
    if photometric == PHOTOMETRIC.SEPARATED:
        return Image.fromarray(scale_linearly(values[..., :4], 0, 2**bit_depth - 1), "CMYK")
    # Premultiplied samples are already composited over black.
    if page.extrasamples == (EXTRASAMPLE.UNASSALPHA,):
        pixels = scale_with_alpha(values, bit_depth)
    else:
        pixels = scale_samples(values[..., :channel_count], bit_depth)
    if photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = 255 - pixels[..., 0]
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
