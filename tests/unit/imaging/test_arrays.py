import re

import numpy as np
import pytest
import torch
from generated_images import RAMP, assert_gray, create_ramp

from dci_lightning.imaging.loading import read_image
from dci_lightning.utils.errors import UserError

COLOR = np.random.default_rng(0).integers(30, 200, (24, 32, 3), np.uint8)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("values", [COLOR, COLOR / 255, COLOR.astype(np.float32)], ids=["uint8", "unit", "cast"])
def test_8_bit_image_is_unchanged_in_each_convention(convert, axes, values):
    assert np.array_equal(read_image(convert(values.transpose(axes))), COLOR)


@pytest.mark.parametrize(
    "values",
    [
        RAMP[None],
        RAMP[..., None],
        create_ramp(4095),
        create_ramp(2000, np.int64) - 1000,
        RAMP / 127.5 - 1,
        np.dstack([RAMP / 255] * 3 + [np.ones(RAMP.shape)]),
        torch.tensor(RAMP / 255, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_ramp_in_other_layouts_and_dtypes(values):
    assert_gray(values, RAMP)


def test_boolean_mask():
    assert_gray(torch.tensor(RAMP > 99), (RAMP > 99) * 255)


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8, 8), (8, 8, 8), (3, 8, 3), (0, 8), (9000, 9000)])
def test_invalid_shape_is_named_with_the_dtype(shape):
    with pytest.raises(UserError, match=re.escape(f"shape {shape}, dtype uint8")):
        read_image(np.broadcast_to(np.uint8(0), shape))


@pytest.mark.parametrize(("source", "message"), [(np.zeros((8, 8), complex), "complex128"), (None, "not NoneType")])
def test_invalid_type_is_named(source, message):
    with pytest.raises(UserError, match=message):
        read_image(source)
