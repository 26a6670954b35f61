import subprocess
import sys
from pathlib import Path

import generated
import imagecodecs
import numpy as np
import pytest
import torch
from generated_images import RAMP, assert_gray, create_ramp, read_gray
from PIL import Image

import dci_lightning
from dci_lightning.imaging.loading import create_decoding_pool, read_image
from dci_lightning.utils.errors import UserError

# Saturated at both ends, so that its display range is its nominal range.
GRAY = np.clip(2 * np.asarray(generated.create_image(0), int) - 128, 0, 255).astype(np.uint8)


@pytest.mark.parametrize("name", generated.SAVED_AS)
def test_all_encodings_decode_to_the_same_pixels(tmp_path, name):
    pixels = np.asarray(read_image(generated.save_image_variant(tmp_path, GRAY, name))).astype(int)
    assert pixels.shape == (*GRAY.shape, 3)
    assert np.abs(pixels - GRAY[..., None]).max() <= (3 if name.endswith("jpg") else 1)


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "not an image"), (b"<html>", "not an image"), (generated.encode_image(0, "PNG")[:200], "damaged")],
    ids=["empty", "text", "truncated"],
)
def test_error_names_the_invalid_file(tmp_path, contents, message):
    with pytest.raises(UserError, match=f"scan.png is {message}"):
        read_image(generated.write_file(tmp_path / "scan.png", contents))


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    Image.new("1", (9000, 9000)).save(path := tmp_path / "slide.png")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="over the limit"):
        read_image(path)


def test_multi_frame_files_are_refused(tmp_path):
    paths = [tmp_path / f"stack.{extension}" for extension in ("tif", "png", "webp")]
    for path in paths:
        generated.create_image(0).save(path, save_all=True, append_images=[generated.create_image(1)])
    for path in (*paths, generated.write_dicom(tmp_path / "cine.dcm", np.stack([GRAY, GRAY]))):
        with pytest.raises(UserError, match="several"):
            read_image(path)


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "bmp", "webp"])
def test_8_bit_images_are_not_rescaled(tmp_path, extension):
    pixels = np.random.default_rng(0).integers(20, 60, (24, 32, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / f"dim.{extension}")
    assert read_image(path).tobytes() == Image.open(path).tobytes()


def test_multi_picture_jpeg_gives_its_primary_image(tmp_path):
    image = Image.fromarray(RAMP)
    image.save(path := tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[image.rotate(90)], quality=100)
    assert_gray(path, RAMP, tolerance=2)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_png_keeps_its_depth(tmp_path, channel_count):
    values, expected = np.dstack([create_ramp(4095)] * channel_count), RAMP.copy()
    values[3, 3] = 65535
    if channel_count in (2, 4):
        values[..., -1], values[0], expected[0] = 65535, [60000] * (channel_count - 1) + [0], 0
    expected[3, 3] = 255
    assert_gray(generated.write_file(tmp_path / "scan.png", imagecodecs.png_encode(values)), expected)


def test_16_bit_png_follows_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(create_ramp(4095))).save(path := tmp_path / "scan.png", exif=exif)
    assert_gray(path, RAMP)


def test_truncated_16_bit_png_is_refused(tmp_path):
    data = imagecodecs.png_encode(np.random.default_rng(0).integers(4096, size=(32, 32, 3), dtype=np.uint16))
    with pytest.raises(UserError, match="damaged"):
        read_gray(generated.write_file(tmp_path / "scan.png", data[: len(data) // 2]))


def test_12_bit_jpeg_is_refused_for_its_depth(tmp_path):
    data = imagecodecs.jpeg8_encode(create_ramp(4095), bitspersample=12)
    with pytest.raises(UserError, match=r"more than 8 bits.*convert"):
        read_image(generated.write_file(tmp_path / "scan.jpg", data))


def test_decoding_pool_follows_the_torch_thread_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert create_decoding_pool()._max_workers == 3


def test_imaging_does_not_import_torch():
    code = (
        "import sys, numpy; from dci_lightning.imaging import dicom, embedded, loading, tiff; "
        "loading.create_decoding_pool(); loading.read_image(numpy.zeros((8, 8))); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(dci_lightning.__file__).parents[1]).returncode == 0
