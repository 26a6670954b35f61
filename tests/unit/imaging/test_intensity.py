import numpy as np
import pytest
from generated_images import RAMP, create_ramp
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.imaging.intensity import scale_robustly


@given(st.integers(255, 30000), st.integers(-30000, 30000), st.sampled_from([np.int32, np.float32, np.float64]))
def test_ramp_fills_the_output_range(maximum, offset, dtype):
    np.testing.assert_allclose(scale_robustly(create_ramp(maximum, dtype) + offset), RAMP, atol=1)


@given(st.lists(st.integers(0, 65535), min_size=1, max_size=15), st.sampled_from([1, 3]))
def test_outliers_do_not_change_other_pixels(outliers, channel_count):
    values = np.random.default_rng(0).integers(1000, 4096, (64, 64, channel_count), np.uint16)
    expected = scale_robustly(values)
    values[0, : len(outliers)] = np.array(outliers)[:, None]
    np.testing.assert_allclose(scale_robustly(values)[1:], expected[1:], atol=2)


@pytest.mark.parametrize("side", [1, 3, 20])
@pytest.mark.parametrize(("background", "foreground", "expected"), [(0, 1, (0, 255)), (4095, 100, (255, 0))])
def test_sparse_image_is_not_blank(side, background, foreground, expected):
    values = np.full((256, 256), background, np.uint16)
    values[-side:, -side:] = foreground
    pixels = scale_robustly(values)
    assert (pixels[0, 0], pixels[-1, -1]) == expected


@pytest.mark.parametrize("outlier", [0, 65535])
def test_small_lesion_keeps_its_contrast_beside_an_outlier(outlier):
    values = np.full((512, 512), 100, np.uint16)
    values[:24, :32] += create_ramp(2000)
    values[-1, -1] = outlier
    np.testing.assert_allclose(scale_robustly(values)[:24, :32], RAMP, atol=1)


@pytest.mark.filterwarnings("error")
def test_non_finite_and_constant_values():
    values = create_ramp(1000, np.float32)
    values[:3] = np.array([np.nan, -np.inf, np.inf])[:, None]
    pixels = scale_robustly(values)
    assert pixels[:3, 5].tolist() == [0, 0, 255]
    np.testing.assert_allclose(pixels[3:], RAMP[3:], atol=1)
    assert not scale_robustly(np.full((4, 4), np.nan)).any() and not scale_robustly(np.full((4, 4), 7)).any()
