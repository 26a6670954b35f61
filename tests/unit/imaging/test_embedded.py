import hashlib
import io

import generated
import numpy as np
import pytest
from generated_images import RAMP, assert_gray, create_ramp, write_dicom_without_preamble
from PIL import Image

from dci_lightning.imaging.embedded import store_embedded_image
from dci_lightning.utils.errors import UserError


def test_names_and_bytes_are_stable(tmp_path, empty_cache):
    jpeg, dicom = generated.encode_image(0), generated.write_dicom(tmp_path / "scan.dcm", RAMP).read_bytes()
    Image.fromarray(np.dstack([RAMP] * 3)).save(png := io.BytesIO(), "PNG")
    for data, suffix, expected in ((jpeg, "", jpeg), (dicom, "-1.png", png.getvalue())):
        path = store_embedded_image(data)
        assert (path.name, path.read_bytes()) == (hashlib.sha256(data).hexdigest()[:32] + suffix, expected)


@pytest.mark.parametrize("is_dicom", [False, True])
def test_damaged_file_is_rebuilt(tmp_path, empty_cache, is_dicom):
    data = generated.write_dicom(tmp_path / "scan.dcm", RAMP).read_bytes() if is_dicom else generated.encode_image(0)
    path = store_embedded_image(data)
    expected, inode = path.read_bytes(), path.stat().st_ino
    assert store_embedded_image(data).stat().st_ino == inode
    for damaged in (b"", expected[:60], expected[:-14], expected[:60] + bytes([expected[60] ^ 1]) + expected[61:]):
        path.write_bytes(damaged)
        assert store_embedded_image(data).read_bytes() == expected


def test_only_pixels_of_dicom_without_preamble_are_stored(tmp_path, empty_cache):
    path = store_embedded_image(write_dicom_without_preamble(tmp_path / "scan.dcm", create_ramp(4095)).read_bytes())
    assert generated.PATIENT.encode() not in path.read_bytes()
    assert_gray(path, RAMP)


def test_unusable_cache_directory_is_a_user_error(empty_cache):
    generated.write_file(empty_cache.parent, b"")
    with pytest.raises(UserError, match="Cannot write to the cache directory"):
        store_embedded_image(generated.encode_image(0))
