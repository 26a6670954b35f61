"""Convert an image file, PIL image, array or tensor to 8-bit RGB, for training and inference alike.

- Samples of up to 8 bits keep their intensities. Deeper or signed ones get intensity scaling.
- Grayscale, palette and CMYK images are converted to RGB, and transparency is composited over black.
- EXIF and TIFF orientations are applied, and a min-is-white TIFF is inverted.
- Of a pyramidal TIFF, the largest level within the pixel limit is read. Its levels must be tiled, SubIFDs or marked as
    reduced.
- Multi-page TIFF, animated PNG or WebP, and 12-bit JPEG outside DICOM are errors.
"""

import hashlib
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from dci_lightning.imaging.arrays import convert_array
from dci_lightning.imaging.intensity import scale_robustly, scale_with_alpha
from dci_lightning.imaging.limits import MAX_FILE_BYTES, MAX_PIXELS, check_dimensions, check_frame_count
from dci_lightning.utils.errors import UserError, get_first_line, require

if TYPE_CHECKING:
    from torch import Tensor

# Part of every cache key. Increment it when a change in this package alters any pixel.
DECODER_VERSION = 3
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
MAX_DECODING_THREADS = 8
HEADER_BYTES = 132
# "DICM" after the preamble. Without a preamble: "DICM", or a tag of group 0002 or 0008 in either byte order.
DICOM_SIGNATURE = re.compile(rb".{128}DICM|(DICM)?[\x02\x08]\x00.\x00|\x00\x08\x00", re.DOTALL)
PNG_BIT_DEPTH_OFFSET = 24
# None, CCITT, LZW, JPEG, Deflate and PackBits, which every build of Pillow decodes.
PILLOW_TIFF_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)

type ImageSource = str | PathLike[str] | Image.Image | np.ndarray | Tensor


def create_decoding_pool() -> ThreadPoolExecutor:
    """Use torch's thread count if torch is loaded, since a sweep worker limits it to its share of the cores."""
    torch = sys.modules.get("torch")
    thread_count = torch.get_num_threads() if torch else os.cpu_count() or 1
    # Each thread may hold an image of `MAX_PIXELS`.
    return ThreadPoolExecutor(min(thread_count, MAX_DECODING_THREADS))


def read_image(source: ImageSource) -> Image.Image:
    """Return `source` as an 8-bit RGB image.

    Args:
        source: A file path, a PIL image, or an array or tensor of shape (H, W), (H, W, C) or (C, H, W).

    Raises:
        UserError: `source` is missing, damaged, unsupported or over a limit.
    """
    if isinstance(source, str | PathLike):
        with open_image_file(Path(source)) as file:
            try:
                return decode_image(file)
            except UserError as error:
                raise UserError(f"{source} {error}") from None
    torch = sys.modules.get("torch")
    require(
        isinstance(source, Image.Image | np.ndarray) or (torch and torch.is_tensor(source)),
        f"image must be a path, a PIL image, a NumPy array or a torch tensor, not {type(source).__name__}",
    )
    try:
        return _convert_to_rgb(source if isinstance(source, Image.Image) else _create_image(convert_array(source)))
    except UserError as error:
        details = "" if isinstance(source, Image.Image) else f" (shape {tuple(source.shape)}, dtype {source.dtype})"
        raise UserError(f"image{details} {error}") from None
    except OSError as error:  # A PIL image reads its file lazily.
        raise UserError(f"image is damaged: {get_first_line(error)}") from None


def open_image_file(path: Path) -> BinaryIO:
    try:
        require(not path.is_dir(), f"{path} is a directory; give one image file, such as one slice of a series")
        require(path.is_file(), f"{path} is not a regular file" if path.exists() else f"{path} is missing")
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
        return path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None


def hash_image_file(path: Path) -> str:
    with open_image_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]


def decode_image(file: BinaryIO) -> Image.Image:
    """Decode by content, not by extension. Error messages omit their subject, which the caller prepends."""
    header = file.read(HEADER_BYTES)
    file.seek(0)
    # pydicom, tifffile and imagecodecs are imported on demand; 8-bit images need none of them.
    if is_dicom(header):
        from dci_lightning.imaging.dicom import decode_dicom

        return Image.fromarray(decode_dicom(file)).convert("RGB")
    try:
        if header.startswith(tuple(TiffImagePlugin.PREFIXES)):
            return _convert_to_rgb(_open_tiff(file))
        image: Image.Image = Image.open(file, formats=FORMATS)
        check_dimensions(*image.size)
        # The additional frames of a camera's JPEG (MPO) are previews or depth maps.
        check_frame_count(1 if image.format == "MPO" else getattr(image, "n_frames", 1))
        if image.format == "PNG" and header[PNG_BIT_DEPTH_OFFSET] == 16:
            image = _decode_16_bit_png(file, image)
        return _convert_to_rgb(image)
    except UnidentifiedImageError:
        require(not header.startswith(b"\x89PNG"), "is damaged: its PNG header is invalid")
        require(
            not header.startswith(b"\xff\xd8"),
            "is damaged, or is a JPEG with more than 8 bits per sample; convert such a file to 16-bit PNG",
        )
        raise UserError(
            f"is not an image in a supported format ({', '.join(FORMATS)} or DICOM); convert it to PNG"
        ) from None
    except Image.DecompressionBombError:
        raise UserError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise UserError(f"is damaged: {get_first_line(error)}") from None


def is_dicom(data: bytes) -> bool:
    return DICOM_SIGNATURE.match(data) is not None


def resize_to_square(image: Image.Image, size: int) -> np.ndarray:
    """Return uint8 (size, size, 3). The aspect ratio changes and nothing is cropped, so no anatomy is lost."""
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def _open_tiff(file: BinaryIO) -> Image.Image:
    """Use Pillow for one page of unsigned samples of up to 8 bits, and tifffile otherwise."""
    try:
        image = TiffImagePlugin.TiffImageFile(file)
    except (SyntaxError, OSError, ValueError):
        pass
    else:
        tags = image.tag_v2
        if (
            not image.is_animated
            and image.width * image.height <= MAX_PIXELS
            and max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1])) <= 8
            and max(tags.get(TiffImagePlugin.SAMPLEFORMAT, [1])) == 1
            and tags.get(TiffImagePlugin.COMPRESSION, 1) in PILLOW_TIFF_COMPRESSIONS
        ):
            return image
    from dci_lightning.imaging.tiff import decode_tiff

    file.seek(0)
    return decode_tiff(file)


def _decode_16_bit_png(file: BinaryIO, image: Image.Image) -> Image.Image:
    """Pillow discards the low byte of 16-bit color samples, so `image` supplies only the orientation."""
    from imagecodecs import png_decode

    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    decoded = _create_image(scale_with_alpha(np.atleast_3d(png_decode(file.read())), 16))
    decoded.getexif()[ExifTags.Base.Orientation] = orientation
    return decoded


def _create_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    check_dimensions(*image.size)
    is_min_white = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow inverts a min-is-white TIFF only up to 8 bits.
        pixels = scale_robustly(np.asarray(image))
        image = Image.fromarray(255 - pixels if is_min_white else pixels)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("RGB")
