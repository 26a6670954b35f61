"""Ramps and DICOM files for the tests of image decoding."""

import generated
import numpy as np
import pydicom
from pydicom.encaps import encapsulate

from dci_lightning.imaging.loading import read_image


def create_ramp(maximum, dtype=np.uint16):
    """Return a (24, 32) left-to-right ramp from 0 to `maximum`."""
    return np.tile(np.rint(np.linspace(0, maximum, 32)), (24, 1)).astype(dtype)


RAMP = create_ramp(255, np.uint8)


def read_gray(source):
    return np.asarray(read_image(source))[..., 0]


def assert_gray(source, expected, tolerance=1):
    np.testing.assert_allclose(np.asarray(read_image(source), int), np.dstack([expected] * 3), atol=tolerance, rtol=0)


def create_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def write_compressed_dicom(path, values, transfer_syntax, codestream, photometric="MONOCHROME2", **attributes):
    dataset = pydicom.dcmread(generated.write_dicom(path, values, photometric, **attributes))
    dataset.file_meta.TransferSyntaxUID = transfer_syntax
    dataset.PixelData = encapsulate([bytes(codestream)])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(path)
    return path


def write_dicom_without_preamble(path, values, implicit_vr=True, little_endian=True):
    dataset = pydicom.dcmread(generated.write_dicom(path, values))
    dataset = create_item(**{element.keyword: element.value for element in dataset})
    dataset.add_new("PixelData", "OW", values.astype("<u2" if little_endian else ">u2").tobytes())
    dataset.save_as(path, implicit_vr=implicit_vr, little_endian=little_endian)
    return path
