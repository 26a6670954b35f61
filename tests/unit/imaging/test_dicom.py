import logging
from functools import partial

import generated
import imagecodecs
import numpy as np
import pytest
from generated import write_dicom
from generated_images import (
    RAMP,
    assert_gray,
    create_item,
    create_ramp,
    read_gray,
    write_compressed_dicom,
    write_dicom_without_preamble,
)
from pydicom import dcmread, uid

from dci_lightning.imaging import dicom
from dci_lightning.imaging.loading import read_image
from dci_lightning.utils.errors import UserError

DEEP = create_ramp(4095)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.dcm"


def test_rescale_precedes_the_first_window(path):
    fields = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [40, 500], "WindowWidth": [401, 2000]}
    write_dicom(path, np.array([[0, 420, 470, 620, 900]], np.int16), **fields)
    assert read_gray(path)[0].tolist() == [0, 0, 64, 255, 255]


def test_linear_window_rounding_is_stable(path):
    values = np.arange(511, dtype=np.uint16)[None]
    write_dicom(path, values, WindowCenter=255.5, WindowWidth=511)
    assert np.array_equal(read_gray(path), np.rint(values / 510 * 255))


@pytest.mark.parametrize("keyword", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_functional_groups(path, keyword):
    group = create_item(
        PixelValueTransformationSequence=[create_item(RescaleSlope=1, RescaleIntercept=-1024)],
        FrameVOILUTSequence=[create_item(WindowCenter=128, WindowWidth=256)],
    )
    assert_gray(write_dicom(path, create_ramp(510) + 1024, **{keyword: [group]}), np.minimum(create_ramp(510), 255))


@pytest.mark.parametrize(
    ("function", "expected"),
    [("", [0, 85, 170, 255]), ("LINEAR_EXACT", [0, 64, 128, 191]), ("SIGMOID", [30, 69, 128, 186])],
)
def test_voi_functions(path, function, expected):
    write_dicom(path, np.array([[8, 9, 10, 11]], np.uint16), WindowCenter=10, WindowWidth=4, VOILUTFunction=function)
    assert read_gray(path)[0].tolist() == expected


@pytest.mark.parametrize(("bit_depth", "dtype"), [(8, "u1"), (8, "<u2"), (12, "<u2")])
@pytest.mark.parametrize("keyword", ["VOILUTSequence", "PresentationLUTSequence"])
def test_lookup_tables(path, keyword, bit_depth, dtype):
    table = create_item()
    table.add_new("LUTDescriptor", "US", [4096, 0, bit_depth])
    table.add_new("LUTData", "OW", np.linspace(2**bit_depth - 1, 0, 4096).astype(dtype).tobytes())
    assert_gray(write_dicom(path, DEEP, **{keyword: [table]}), 255 - RAMP, tolerance=2)


def test_modality_lookup_table(path):
    table = create_item()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "OW", np.arange(4095, -1, -1, "<u2").tobytes())
    assert_gray(write_dicom(path, DEEP, ModalityLUTSequence=[table]), 255 - RAMP)


@pytest.mark.parametrize(
    ("photometric", "shape", "expected"),
    [("MONOCHROME1", "INVERSE", 255 - RAMP), ("MONOCHROME2", "INVERSE", 255 - RAMP), ("MONOCHROME2", "IDENTITY", RAMP)],
)
def test_inversion_is_applied_once(path, photometric, shape, expected):
    assert_gray(write_dicom(path, DEEP, photometric, PresentationLUTShape=shape), expected)


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(("value", "limit"), [(-32768, None), (30000, 20000)])
def test_padding_is_black_and_outside_the_display_range(path, photometric, value, limit):
    values, expected = create_ramp(2000, np.int16), RAMP.copy() if photometric == "MONOCHROME2" else 255 - RAMP
    values[:4], values[4:8], expected[:8] = value, limit or value, 0
    write_dicom(path, values, photometric, PixelPaddingValue=value, PixelPaddingRangeLimit=limit)
    assert_gray(path, expected)


def test_one_bit_data(path):
    data = np.packbits(RAMP > 127, bitorder="little").tobytes()
    assert_gray(write_dicom(path, RAMP, BitsAllocated=1, BitsStored=1, HighBit=0, PixelData=data), (RAMP > 127) * 255)


def test_only_deep_data_is_stretched(path):
    assert_gray(write_dicom(path, create_ramp(278), RescaleSlope=None, RescaleIntercept=None, WindowWidth=None), RAMP)
    assert_gray(write_dicom(path, RAMP // 8, RescaleSlope=1, RescaleIntercept=0), RAMP // 8, tolerance=0)


@pytest.mark.parametrize(("implicit_vr", "little_endian"), [(True, True), (False, True), (False, False)])
def test_no_preamble_and_no_meta_information(path, implicit_vr, little_endian):
    assert_gray(write_dicom_without_preamble(path, DEEP, implicit_vr, little_endian), RAMP)


@pytest.mark.parametrize("offset", [128, 132])
def test_meta_information_without_preamble(path, offset):
    path.write_bytes(write_dicom(path, DEEP).read_bytes()[offset:])
    assert_gray(path, RAMP)


@pytest.mark.parametrize(
    ("transfer_syntax", "encode"),
    [
        (uid.JPEGExtended12Bit, partial(imagecodecs.jpeg8_encode, level=100, bitspersample=12)),
        (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)),
        (uid.JPEGLossless, partial(imagecodecs.jpeg8_encode, lossless=True, predictor=6, bitspersample=16)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="J2K")),
        (uid.HTJ2KLossless, imagecodecs.htj2k_encode),
    ],
)
def test_compressed_pixel_data(path, transfer_syntax, encode):
    codestream = encode(DEEP)
    assert_gray(write_compressed_dicom(path, DEEP, transfer_syntax, codestream), RAMP)
    for invalid_codestream in (codestream[:-20], encode(np.tile(DEEP, (2, 2)))):
        with pytest.raises(UserError, match=f"{transfer_syntax}.*damaged"):
            read_image(write_compressed_dicom(path, DEEP, transfer_syntax, invalid_codestream))


@pytest.mark.parametrize("side", [3, 16])
def test_color_jpeg_is_converted_once(path, side):
    color = np.full((side, side, 3), (200, 40, 90), np.uint8)
    write_compressed_dicom(path, color, uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(color, level=100), "YBR_FULL")
    np.testing.assert_allclose(np.asarray(read_image(path), int), color, atol=2)


def test_deflated_file_is_limited_by_its_inflated_size(path, monkeypatch):
    dataset = dcmread(write_dicom(path, DEEP))
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(path)
    assert_gray(path, RAMP)
    monkeypatch.setattr(dicom, "MAX_FILE_BYTES", DEEP.nbytes)
    with pytest.raises(UserError, match="over the limit"):
        read_image(path)


def test_unsupported_transfer_syntax_is_named(path):
    with pytest.raises(UserError, match=f"{uid.MPEG2MPML}, MPEG2.*no decoder; export"):
        read_image(write_compressed_dicom(path, RAMP, uid.MPEG2MPML, b"video!"))


@pytest.mark.parametrize("original", [b"MONOCHROME2 ", b"LINEAR_EXACT", b"1234.5678901", b"1.2.840.10008.1.2.1"])
def test_no_header_value_is_logged_or_raised(path, caplog, capfd, recwarn, original):
    caplog.set_level(logging.DEBUG)
    write_dicom(path, DEEP, WindowCenter="1234.5678901", WindowWidth=9, VOILUTFunction="LINEAR_EXACT")
    assert generated.PATIENT not in str(read_image(path).info)
    path.write_bytes(path.read_bytes().replace(original, b"CASE7731".ljust(len(original))))
    with pytest.raises(UserError) as error:
        read_image(path)
    messages = [str(error.value), caplog.text, *capfd.readouterr(), *(str(warning.message) for warning in recwarn)]
    assert "CASE7731" not in "".join(messages)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("shift", [4, 0], ids=["high_bits", "mislabeled_low_bits"])
def test_high_bit_locates_the_stored_bits(path, dtype, shift):
    offset = 2048 if dtype is np.int16 else 0
    window = {"WindowCenter": 2048 - offset, "WindowWidth": 4096}
    write_dicom(path, (DEEP.astype(dtype) - offset) << shift, BitsStored=12, HighBit=15, **window)
    assert_gray(path, RAMP)
