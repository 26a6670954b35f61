import numpy as np
import pytest
import tifffile
from generated_images import RAMP, assert_gray, create_ramp
from PIL import Image

from dci_lightning.imaging import tiff
from dci_lightning.imaging.loading import read_image
from dci_lightning.utils.errors import UserError

COLOR = np.dstack([RAMP] * 3)
DEEP_COLOR = np.dstack([create_ramp(4095)] * 3)


@pytest.mark.parametrize(
    "values", [RAMP > 127, RAMP, create_ramp(4095), create_ramp(1e6, np.uint32), create_ramp(999, np.float32)]
)
def test_min_is_white_at_every_depth(tmp_path, values):
    tifffile.imwrite(path := tmp_path / "scan.tif", values, photometric="miniswhite")
    for source in (path, Image.open(path)) if values.dtype != np.uint32 else (path,):
        assert_gray(source, 255 - (values * 255 if values.dtype == bool else RAMP))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (DEEP_COLOR, {"photometric": "rgb", "compression": "lzw", "byteorder": ">"}),
        (np.moveaxis(DEEP_COLOR, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.dstack([DEEP_COLOR, np.full(RAMP.shape, 65535, np.uint16)]), {"extrasamples": ["unassalpha"]}),
        (np.dstack([65535 - create_ramp(65535)] * 3 + [0 * create_ramp(1)]), {"photometric": "separated"}),
        (create_ramp(4095), {"bitspersample": 12, "bigtiff": True}),
        ((create_ramp(255, int) - 128).astype(np.int8), {}),
        (np.rot90(create_ramp(4095)), {"extratags": [(274, "H", 1, 6)]}),
        (COLOR, {"compression": "webp", "compressionargs": {"lossless": True}}),
        (RAMP, {"compression": "jpeg2000"}),
        (255 - RAMP, {"compression": "zstd", "colormap": np.tile(np.arange(255, -1, -1, np.uint16) * 257, (3, 1))}),
    ],
)
def test_layouts_and_compressions(tmp_path, values, options):
    tifffile.imwrite(path := tmp_path / "scan.tif", values, **options)
    assert_gray(path, RAMP)


@pytest.mark.parametrize(
    ("base_options", "level_options"),
    [({}, {"subfiletype": 1}), ({"subifds": 1}, {"subfiletype": 1}), ({"tile": (16, 16)}, {"tile": (16, 16)})],
)
@pytest.mark.parametrize("metadata", [None, {}])
def test_pyramid_gives_its_base_level(tmp_path, base_options, level_options, metadata):
    with tifffile.TiffWriter(path := tmp_path / "slide.tif") as writer:
        writer.write(DEEP_COLOR, metadata=metadata, **base_options)
        writer.write(DEEP_COLOR[::2, ::2], metadata=metadata, **level_options)
    assert_gray(path, RAMP)


def test_oversized_pyramid_gives_its_largest_level_within_the_limit(tmp_path, monkeypatch):
    with tifffile.TiffWriter(path := tmp_path / "slide.tif") as writer:
        for step in (1, 2, 4):
            writer.write(COLOR[::step, ::step], subfiletype=int(step > 1), metadata=None)
    monkeypatch.setattr(tiff, "MAX_PIXELS", 200)
    assert_gray(path, RAMP[::2, ::2])


def test_unmarked_smaller_page_is_not_dropped(tmp_path):
    Image.fromarray(RAMP).save(path := tmp_path / "pages.tif", append_images=[Image.new("L", (16, 12))])
    with pytest.raises(UserError, match="several"):
        read_image(path)


def test_unsupported_compression_is_named(tmp_path):
    tifffile.imwrite(path := tmp_path / "scan.tif", RAMP)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(tifffile.COMPRESSION.JBIG)
    with pytest.raises(UserError, match="compression JBIG, which has no decoder; convert"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("size", [6, 40, 1000])
def test_truncated_file_is_refused(tmp_path, size):
    tifffile.imwrite(path := tmp_path / "scan.tif", DEEP_COLOR)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match="damaged"):
        read_image(path)
