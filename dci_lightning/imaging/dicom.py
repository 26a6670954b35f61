"""The DICOM display pipeline: modality LUT, VOI LUT and presentation LUT. Only pixels leave this module.

- Samples have Bits Stored bits, which end at High Bit unless the data shows that they are the low bits. One-bit, RGB,
    YBR and palette data are read, as are files without a preamble or meta information.
- The modality stage applies the Modality LUT Sequence, or Rescale Slope and Intercept.
- The VOI stage applies the first window (`LINEAR`, `LINEAR_EXACT` or `SIGMOID`), else the first VOI LUT, else intensity
    scaling. Both stages read the per-frame functional groups, else the shared ones, else the top level.
- The presentation stage applies the Presentation LUT Sequence. Without one, `MONOCHROME1` or the shape `INVERSE`
    inverts once.
- Pixel Padding Value and Range Limit are displayed as black.

The transfer syntaxes are uncompressed, Deflate, RLE, JPEG (baseline, 12-bit and lossless), JPEG-LS, JPEG 2000 and
HTJ2K.
"""

import io
import logging
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.pixels import (
    apply_color_lut,
    apply_modality_lut,
    apply_presentation_lut,
    apply_voi,
    apply_windowing,
    get_decoder,
    pixel_array,
)

from dci_lightning.imaging import dicom_codecs
from dci_lightning.imaging.intensity import scale_linearly, scale_robustly, scale_samples
from dci_lightning.imaging.limits import MAX_FILE_BYTES, check_dimensions, check_frame_count
from dci_lightning.utils.errors import UserError, require

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
VOI_FUNCTIONS = ("LINEAR", "LINEAR_EXACT", "SIGMOID")
EXPORT_HINT = "export it again as uncompressed DICOM or as PNG"
# By (is_implicit_vr, is_little_endian).
NATIVE_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

# pydicom quotes header values, which may identify a patient, in its warnings, log records and exceptions.
logging.getLogger("pydicom").setLevel(logging.CRITICAL + 1)
dicom_codecs.register_plugin()


class Frame(NamedTuple):
    """The stored values of one frame, (H, W) or (H, W, 3)."""

    values: np.ndarray
    dataset: Dataset
    frame_index: int


@contextmanager
def convert_errors(problem: str) -> Iterator[None]:
    """Replace any exception but a UserError with one that states `problem`."""
    try:
        yield
    except UserError:
        raise
    except Exception:
        try:
            raise UserError(f"{problem}; {EXPORT_HINT}") from None
        except UserError as error:
            # `from None` only hides pydicom's exception. A bare `raise` does not attach it again.
            error.__context__ = None
            raise


def decode_dicom(file: BinaryIO) -> np.ndarray:
    """Return uint8 (H, W) or (H, W, 3)."""
    with convert_errors("is a DICOM file with a damaged header"):
        frame = decode_frame(read_dicom(file))
    return render_frames([frame])


def count_frames(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def decode_frame(dataset: Dataset, index: int | None = None) -> Frame:
    """Without `index`, the data set must have one frame."""
    transfer_syntax = _resolve_transfer_syntax(dataset)
    _validate_dataset(dataset, transfer_syntax)
    check_frame_count(count_frames(dataset) if index is None else 1)
    syntax_name = _format_syntax(transfer_syntax)
    with convert_errors(f"is a DICOM file whose pixel data ({syntax_name}) is damaged or mislabeled"):
        plugin = dicom_codecs.PLUGIN_NAME if dicom_codecs.is_available(transfer_syntax) else ""
        values = _decode_samples(dataset, plugin, index)
        # pydicom also returns frames that NumberOfFrames does not declare.
        check_frame_count(values.size // (dataset.Rows * dataset.Columns * dataset.SamplesPerPixel))
    return Frame(values, dataset, index or 0)


def read_dicom(file: BinaryIO, stop_before_pixels: bool = False) -> Dataset:
    warnings.filterwarnings("ignore", module="pydicom")
    if file.read(4) == b"DICM":  # The prefix without its preamble.
        file = io.BytesIO(file.read())
    file.seek(0)
    read_preamble(file, force=True)
    file_meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    # pydicom inflates the whole data set, without a size limit.
    if file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        size = len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), MAX_FILE_BYTES + 1))
        require(size <= MAX_FILE_BYTES, f"is over the limit of {MAX_FILE_BYTES:,} bytes when inflated")
    file.seek(0)
    return dcmread(file, stop_before_pixels=stop_before_pixels, force=True)


def _resolve_transfer_syntax(dataset: Dataset) -> uid.UID:
    """A file without meta information has the encoding that pydicom detected."""
    if not dataset.file_meta.get("TransferSyntaxUID"):
        require(
            "PixelData" not in dataset or not dataset["PixelData"].is_undefined_length,
            f"is a compressed DICOM file without a TransferSyntaxUID; {EXPORT_HINT}",
        )
        is_implicit_vr, is_little_endian = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = NATIVE_SYNTAXES[bool(is_implicit_vr), bool(is_little_endian)]
    return uid.UID(dataset.file_meta.TransferSyntaxUID)


def _format_syntax(transfer_syntax: uid.UID) -> str:
    if not transfer_syntax.is_valid:
        return "an invalid transfer syntax"
    name = "" if transfer_syntax.name == transfer_syntax else f", {transfer_syntax.name}"
    return f"transfer syntax {transfer_syntax}{name}"


def _validate_dataset(dataset: Dataset, transfer_syntax: uid.UID) -> None:
    try:
        get_decoder(transfer_syntax)
    except NotImplementedError:
        raise UserError(
            f"is a DICOM file with {_format_syntax(transfer_syntax)}, which has no decoder; {EXPORT_HINT}"
        ) from None
    require(
        any(keyword in dataset for keyword in PIXEL_KEYWORDS),
        "is a DICOM file without pixel data (a report, a DICOMDIR or a truncated file); use an image of the series",
    )
    check_dimensions(dataset.Columns, dataset.Rows)


def _decode_samples(dataset: Dataset, plugin: str, index: int | None) -> np.ndarray:
    """pydicom ignores HighBit, and keeps the low BitsStored bits of each sample."""
    bit_depth, high_bit = dataset.get("BitsStored"), dataset.get("HighBit")
    if bit_depth and high_bit and bit_depth <= high_bit < dataset.BitsAllocated:
        shift = high_bit + 1 - bit_depth
        values = pixel_array(dataset, index=index, decoding_plugin=plugin, bits_stored=high_bit + 1)
        # Some writers set HighBit from BitsAllocated, although the samples are in the low bits.
        high_bits = values >> bit_depth
        if ((high_bits > 0) | (high_bits < -1)).any() or not (values % 2**shift).any():
            return values >> shift
    return pixel_array(dataset, index=index, decoding_plugin=plugin)


@convert_errors("is a DICOM file with an invalid rescale, window, padding or lookup table attribute")
def render_frames(frames: Sequence[Frame]) -> np.ndarray:
    """Return the frames below each other as uint8. Each has its own rescale, and all have the middle one's window."""
    _, dataset, index = frames[len(frames) // 2]
    values = _concatenate_rows([frame.values for frame in frames])
    bit_depth = dataset.get("BitsStored") or dataset.BitsAllocated
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colors = apply_color_lut(values, dataset)[..., :3]
        # Some writers store 8-bit colors in 16-bit entries.
        return scale_linearly(colors, 0, 255 if colors.max() <= 255 else 65535)
    if values.ndim == 3:
        return scale_samples(values, bit_depth)
    is_valid = _find_unpadded_pixels(values, dataset)
    modalities = [get_frame_attributes(f.dataset, "PixelValueTransformationSequence", f.frame_index) for f in frames]
    rescaled = _concatenate_rows([_apply_modality(f.values, item) for f, item in zip(frames, modalities, strict=True)])
    pixels = _apply_voi(rescaled, get_frame_attributes(dataset, "FrameVOILUTSequence", index))
    if pixels is None:
        # Without a window, one increasing linear rescale does not change the result.
        rescales = {(item.get("RescaleSlope") or 1, item.get("RescaleIntercept") or 0) for item in modalities}
        if len(rescales) > 1 or modalities[0].get("ModalityLUTSequence") or min(rescales)[0] < 0:
            pixels = scale_robustly(rescaled, is_valid)
        else:
            pixels = scale_samples(values, bit_depth, is_valid)
    pixels = _create_presentation_table(dataset)[pixels]
    if is_valid is not None:
        pixels[~is_valid] = 0
    return pixels


def _concatenate_rows(arrays: list[np.ndarray]) -> np.ndarray:
    """A single array, which may have `MAX_PIXELS`, is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def get_frame_attributes(dataset: Dataset, macro_keyword: str, frame_index: int) -> Dataset:
    """Return the item of a functional group macro, or `dataset` for a file that has none."""
    for keyword, index in (("PerFrameFunctionalGroupsSequence", frame_index), ("SharedFunctionalGroupsSequence", 0)):
        if (groups := dataset.get(keyword)) and (items := groups[index].get(macro_keyword)):
            items[0].file_meta = dataset.file_meta  # The byte order of lookup tables.
            return items[0]
    return dataset


def _find_unpadded_pixels(values: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(values.dtype.str[1:], "")
    if (value := dataset.get(f"{prefix}PixelPaddingValue")) is None:
        return None
    limit = dataset.get(f"{prefix}PixelPaddingRangeLimit")
    # The cast reinterprets a signed value that was written with an unsigned VR.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(values.dtype))
    return ~((values >= low) & (values <= high))


def _apply_modality(values: np.ndarray, attributes: Dataset) -> np.ndarray:
    if attributes.get("ModalityLUTSequence"):
        # pydicom computes table indices in the input's dtype, which may overflow.
        return apply_modality_lut(values.astype(np.int32), attributes)
    has_rescale = None not in (attributes.get("RescaleSlope"), attributes.get("RescaleIntercept"))
    return apply_modality_lut(values, attributes) if has_rescale else values


def _apply_voi(values: np.ndarray, attributes: Dataset) -> np.ndarray | None:
    """Apply the first window, or else the first VOI LUT. Return None if there is neither."""
    center, width = (np.ravel(attributes.get(keyword))[0] for keyword in ("WindowCenter", "WindowWidth"))
    if center is not None and width is not None and width > 0:
        function = (attributes.get("VOILUTFunction") or "LINEAR").upper()
        require(function in VOI_FUNCTIONS, f"has a VOILUTFunction other than {', '.join(VOI_FUNCTIONS)}; {EXPORT_HINT}")
        if function == "LINEAR" and width > 1:
            # pydicom's form of this formula rounds ties differently, which would change embedded images' splits.
            return scale_linearly(values.astype(np.float64), center - width / 2, center + width / 2 - 1)
        # pydicom derives the output range from these attributes; 8 unsigned bits give 0..255.
        window = Dataset()
        window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 8, 0
        window.WindowCenter, window.WindowWidth = float(center), float(width)
        # LINEAR is undefined for a width below 1, which floating-point images have.
        window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function
        return scale_linearly(apply_windowing(values, window), 0, 255)
    if not attributes.get("VOILUTSequence"):
        return None
    entry_count, first_value, white = _widen_lookup_table(attributes.VOILUTSequence[0])
    indices = np.clip(values.astype(np.int64), first_value, first_value + entry_count - 1)
    return scale_linearly(apply_voi(indices, attributes), 0, white)


def _widen_lookup_table(table: Dataset) -> tuple[int, int, int]:
    """Convert `table` to 16-bit entries, and return its entry count, first input value and maximum output value.

    pydicom misreads 8-bit tables: it computes indices in the entries' dtype, and assumes one way of packing them.
    """
    entry_count, first_value, bit_depth = table.LUTDescriptor
    entry_count = entry_count or 2**16
    if isinstance(table.LUTData, bytes) and len(table.LUTData) < 2 * entry_count:
        table.add_new("LUTData", "US", list(table.LUTData))  # One byte per entry.
    table.LUTDescriptor[2] = 16
    return entry_count, first_value, 2**bit_depth - 1


def _create_presentation_table(dataset: Dataset) -> np.ndarray:
    """Return the displayed value of each VOI output in 0..255."""
    levels = np.arange(256, dtype=np.uint8)
    if tables := dataset.get("PresentationLUTSequence"):
        *_, white = _widen_lookup_table(tables[0])
        # pydicom normalizes by the extremes of its input, so it is given the full range.
        return scale_linearly(apply_presentation_lut(levels, dataset), 0, white)
    # MONOCHROME1 files state the same inversion in both attributes; it applies once.
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return 255 - levels if is_inverted else levels
