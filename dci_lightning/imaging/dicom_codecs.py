"""A pydicom decoding plugin for the JPEG family, on imagecodecs.

Of pydicom's own plugins, only the GPL-licensed pylibjpeg-libjpeg decodes 12-bit JPEG.
"""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN_NAME = "dci-lightning"
JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
TRANSFER_SYNTAXES = (*JPEG_SYNTAXES, *JPEG_2000_SYNTAXES, *uid.JPEGLSTransferSyntaxes)
END_OF_IMAGE_MARKER = b"\xff\xd9"


def register_plugin() -> None:
    for transfer_syntax in TRANSFER_SYNTAXES:
        get_decoder(transfer_syntax).add_plugin(PLUGIN_NAME, (__name__, decode_frame.__name__))


def is_available(transfer_syntax: str) -> bool:
    """Required by pydicom's plugin interface."""
    return transfer_syntax in TRANSFER_SYNTAXES


def decode_frame(source: bytes, runner: DecodeRunner) -> bytes:
    # libjpeg fills the missing part of a truncated stream with gray.
    if END_OF_IMAGE_MARKER not in source:
        raise ValueError("The codestream is truncated.")
    sample_count = runner.rows * runner.columns * runner.samples_per_pixel
    # A fixed buffer refuses a codestream that is larger than the dimensions that were checked against the limit.
    buffer = bytearray(sample_count * max(runner.bits_allocated // 8, 2))
    if runner.transfer_syntax in JPEG_SYNTAXES:
        # Equal color spaces disable conversion, which pydicom applies according to PhotometricInterpretation.
        color_space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(source, colorspace=color_space, outcolorspace=color_space, out=buffer)
    elif runner.transfer_syntax in JPEG_2000_SYNTAXES:
        values = imagecodecs.jpeg2k_decode(source, out=buffer)  # type: ignore[arg-type]
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:
        values = imagecodecs.jpegls_decode(source, out=buffer)  # type: ignore[arg-type]
    if values.ndim == 3 and values.shape[2] != runner.samples_per_pixel:  # A planar codestream.
        values = np.moveaxis(values, 0, -1)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("The codestream does not match Rows and Columns.")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
