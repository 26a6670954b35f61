from pathlib import Path

import generated
import nibabel
import numpy as np
import pydicom
import pytest
from generated_volumes import AXIAL, write_nifti, write_series
from pydicom.data import get_testdata_file

from dci_lightning import UserError
from dci_lightning.imaging import limits, slice_cache, volumes
from dci_lightning.imaging.intensity import scale_robustly
from dci_lightning.imaging.volumes import read_images

# Indexed by the patient's (z, y, x) in LPS, so each slice is a standard axial one.
VOLUME = np.random.default_rng(0).integers(256, size=(6, 8, 10), dtype=np.uint8)


def read_volume(path, slice_count):
    return np.stack([np.asarray(image) for image in read_images(path, slice_count)])


def scale_volume(values):
    return scale_robustly(np.concatenate(values)).reshape(values.shape)


@pytest.mark.parametrize("name", ["SC_rgb_rle_2frame", "SC_rgb_rle_16bit_2frame", "examples_ybr_color", "rtdose"])
def test_multi_frame_sample_equals_its_reference_array(name):
    path = get_testdata_file(f"{name}.dcm", download=False)
    expected = pydicom.dcmread(path).pixel_array
    expected = expected if expected.dtype == np.uint8 else scale_volume(expected)
    actual = read_volume(path, len(expected))
    np.testing.assert_array_equal(actual if expected.ndim == 4 else actual[..., 0], expected)


@pytest.mark.parametrize(
    ("stored", "orientation", "step", "expected"),
    [
        (VOLUME, AXIAL, (0, 0, 3), VOLUME),
        (VOLUME[::-1], AXIAL, (0, 0, -3), VOLUME),
        (VOLUME[:, :, ::-1], (-1, 0, 0, 0, 1, 0), (0, 0, 3), VOLUME),
        (VOLUME[:, ::-1, ::-1], (-1, 0, 0, 0, -1, 0), (0, 0, 3), VOLUME),
        (VOLUME.mT, (0, 1, 0, 1, 0, 0), (0, 0, 3), VOLUME),
        # Coronal and sagittal slices that are stored with the feet at the top.
        (VOLUME, (1, 0, 0, 0, 0, 1), (0, 3, 0), VOLUME[:, ::-1]),
        (VOLUME, (0, 1, 0, 0, 0, 1), (3, 0, 0), VOLUME[:, ::-1]),
    ],
)
def test_series_is_sorted_by_position_and_oriented(tmp_path, stored, orientation, step, expected):
    directory = write_series(tmp_path / "series", stored, orientation, step)
    (directory / "notes.txt").write_text("not a slice")
    np.testing.assert_array_equal(read_volume(directory, 6)[..., 0], expected)


@pytest.mark.parametrize(("slice_count", "indices"), [(1, [3]), (2, [1, 4]), (3, [1, 3, 5]), (12, [*range(6)] * 2)])
def test_slices_are_evenly_spaced(tmp_path, slice_count, indices):
    actual = read_volume(write_series(tmp_path / "series", VOLUME), slice_count)
    np.testing.assert_array_equal(actual[..., 0], VOLUME[sorted(indices)])


def test_enhanced_frames_are_sorted_by_position(tmp_path):
    def create_group(keyword, **attributes):
        (item := pydicom.Dataset()).update(attributes)
        setattr(group := pydicom.Dataset(), keyword, [item])
        return group

    order = [3, 0, 5, 1, 4, 2]
    path = generated.write_dicom(
        tmp_path / "enhanced.dcm",
        VOLUME[order, :, ::-1],
        SharedFunctionalGroupsSequence=[
            create_group("PlaneOrientationSequence", ImageOrientationPatient=[-1, 0, 0, 0, 1, 0])
        ],
        PerFrameFunctionalGroupsSequence=[
            create_group("PlanePositionSequence", ImagePositionPatient=[0, 0, z]) for z in order
        ],
    )
    np.testing.assert_array_equal(read_volume(path, 6)[..., 0], VOLUME)


@pytest.mark.parametrize("window", [{}, {"WindowCenter": lambda index: 100 * index, "WindowWidth": 600}])
def test_slices_have_their_own_rescale_and_one_window(tmp_path, window):
    rescale = {"RescaleSlope": 1, "RescaleIntercept": lambda index: 100 * index}
    directory = write_series(tmp_path / "series", np.zeros((6, 8, 8), np.uint16), **rescale, **window)
    levels = read_volume(directory, 6)[:, 0, 0, 0]
    np.testing.assert_allclose(levels, np.arange(6) * 100 * 255 / (599 if window else 500), atol=1)


@pytest.mark.parametrize("codes", ["LPS", "RAS", "LAS", "PIR", "SRA"])
def test_nifti_orientation_does_not_depend_on_its_storage_order(tmp_path, codes):
    image = nibabel.Nifti1Image(VOLUME.T.astype(np.int16), np.diag([-1, -1, 1, 1]))
    orientations = map(nibabel.orientations.axcodes2ornt, ("LPS", codes))
    nibabel.save(image.as_reoriented(nibabel.orientations.ornt_transform(*orientations)), "volume.nii.gz")
    np.testing.assert_array_equal(read_volume("volume.nii.gz", 6)[..., 0], scale_volume(VOLUME.astype(float)))


def test_nifti_with_thick_slices_equals_the_same_dicom_series(tmp_path):
    values = VOLUME.astype(np.uint16)
    series = write_series(tmp_path / "series", values, (0, 1, 0, 0, 0, -1), (5, 0, 0))
    affine = np.array([[-5, 0, 0, 0], [0, 0, -1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    nifti = write_nifti(tmp_path / "sagittal.nii", values, affine)
    np.testing.assert_allclose(read_volume(nifti, 3).astype(int), read_volume(series, 3), atol=1)


def test_two_series_are_named_without_identifiers(tmp_path):
    write_series(tmp_path / "study", VOLUME, prefix="a", SeriesNumber=2)
    write_series(tmp_path / "study", VOLUME[:3], prefix="b", SeriesNumber=7, SeriesInstanceUID="1.2.4")
    with pytest.raises(UserError, match=r"holds 2 series: series 2 \(6 file.*a0.dcm.*series 7 \(3 file") as error:
        read_images(tmp_path / "study", 4)
    assert "1.2." not in str(error.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ImagePositionPatient": lambda index: [0, 0, index // 2]}, "several slices at one position"),
        ({"ImagePositionPatient": None}, "order of its slices is unknown"),
        ({"ImageOrientationPatient": lambda index: list(AXIAL) if index else [0, 1, 0, 0, 0, 1]}, "different planes"),
        ({"ImageOrientationPatient": [0] * 6}, "invalid attribute"),
        ({"Rows": lambda index: 8 + index}, "different sizes"),
        ({"NumberOfFrames": 1000}, "6,000 slices, over the limit"),
        ({"Rows": 8000, "Columns": 8000}, "slice_count .4. slices are over the limit"),
        ({"PixelData": b"00"}, "damaged or mislabeled"),
    ],
)
def test_invalid_series_is_refused(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        read_images(write_series(tmp_path / "series", VOLUME, **fields), 4)


def test_invalid_nifti_is_refused(tmp_path):
    write_nifti("times.nii", np.zeros((4, 4, 4, 3), np.int16), np.eye(4))
    write_nifti("unoriented.nii", VOLUME, None)
    (mirrored := nibabel.Nifti1Image(VOLUME, np.eye(4))).set_qform(np.diag([-1, 1, 1, 1]), 1)
    nibabel.save(mirrored, "mirrored.nii")
    Path("cut.nii").write_bytes(write_nifti(tmp_path / "whole.nii", VOLUME, np.eye(4)).read_bytes()[:400])
    (header := nibabel.load("whole.nii").header).set_data_shape((1000, 1000, 1000))
    Path("huge.nii").write_bytes(header.binaryblock + bytes(4))
    messages = {"times": "3 volumes", "unoriented": "left and right", "mirrored": "left and right", "cut": "damaged"}
    for name, message in (messages | {"huge": "over the limit", "absent": "is missing"}).items():
        with pytest.raises(UserError, match=message):
            read_images(f"{name}.nii", 4)


def test_limits_on_files_and_images(tmp_path, monkeypatch):
    directory = write_series(tmp_path / "series", VOLUME)
    for sources, slice_count in (([], 1), (["absent.png"] * 65, 1), ([directory] * 2, limits.MAX_IMAGE_COUNT)):
        with pytest.raises(UserError, match="must have 1 to 64 images"):
            read_images(sources, slice_count)
    monkeypatch.setattr(volumes, "MAX_VOLUME_SLICES", 5)
    with pytest.raises(UserError, match="over the limit of 5 files"):
        read_images(directory, 4)


def test_slices_are_cached_and_repaired(tmp_path, empty_cache, monkeypatch):
    volume_hash, paths = slice_cache.store_slices(write_series(tmp_path / "series", VOLUME), 3)
    contents = paths[0].read_bytes()
    paths[0].write_bytes(b"damaged")
    assert slice_cache.store_slices(tmp_path / "series", 3)[1][0].read_bytes() == contents
    monkeypatch.delattr(slice_cache, "read_slices")
    assert slice_cache.store_slices((tmp_path / "series").rename("moved"), 3) == (volume_hash, paths)
