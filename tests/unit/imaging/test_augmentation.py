import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.imaging.augmentation import Augmentation

augmentations = st.builds(Augmentation.from_view, st.text("0123456789abcdef"), st.integers(1, 2**62))


@given(augmentations)
def test_image_is_neither_cropped_nor_mirrored(augmentation):
    corners = augmentation.matrix @ np.array([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]])
    assert corners.min() > -1e-9 and corners.max() < 1 + 1e-9
    assert np.diag(augmentation.matrix).min() > 0.8


@given(augmentations, st.integers(2, 80), st.integers(2, 80))
def test_box_follows_its_region(augmentation, left, top):
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[top : top + 20, left : left + 40] = 255
    rows, columns = np.nonzero(augmentation.transform_pixels(pixels)[..., 0] > 100)
    box, padding = augmentation.transform_boxes(np.array([[left, top, left + 40, top + 20], [0, 0, 0, 0]]) / 128)
    assert 128 * box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
    assert not padding.any()


@given(augmentations, st.permutations([250, 140, 60]))
def test_hue_and_saturation_are_unchanged_also_in_the_margin(augmentation, color):
    pixels = augmentation.transform_pixels(np.full((32, 32, 3), color, np.uint8))
    for transformed in np.unique(pixels.reshape(-1, 3), axis=0).tolist():
        assert colorsys.rgb_to_hsv(*transformed)[:2] == pytest.approx(colorsys.rgb_to_hsv(*color)[:2], abs=0.01)


@given(augmentations)
def test_intensity_order_is_kept(augmentation):
    gradient = np.tile(np.arange(256, dtype=np.uint8)[:, None], (256, 1, 3))
    row = Augmentation(np.eye(3), augmentation.gamma, augmentation.gain).transform_pixels(gradient)[0, :, 0]
    assert row[0] == 0 and row[-1] > 225 and np.diff(row.astype(int)).min() >= 0


def test_view_depends_only_on_the_image_hash_and_index():
    gammas = [Augmentation.from_view(*key).gamma for key in (("a", 1), ("a", 1), ("a", 2), ("b", 1))]
    assert gammas[0] == gammas[1] and len(set(gammas)) == 3
