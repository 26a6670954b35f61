"""Leakage between the training and test splits."""

import generated
import pytest

from dci_lightning.datamodules import Phantom, Table
from dci_lightning.evaluation.leakage import find_leaks


@pytest.mark.parametrize("leak", [0, 0.2])
def test_only_an_injected_leak_is_found(leak):
    data = Phantom(images=100, leak=leak)
    report = find_leaks(data.get_records("train"), data.get_records("test"))
    assert report["found"] == bool(leak)
    assert (report["images_in_training"], report["images_nearly_in_training"]) == (50 * leak, 0)


def test_a_rescaled_copy_is_a_near_duplicate(tmp_path):
    rows = generated.create_table_rows(tmp_path)
    generated.create_image(0, (480, 400)).save(tmp_path / "scan 1.png")
    generated.create_image(0, (200, 170)).save(tmp_path / "scan 11.png", "JPEG")
    records = Table(str(generated.write_table(tmp_path, rows))).get_records("predict")
    report = find_leaks(records[:40], records[40:])
    assert (report["images_in_training"], report["images_nearly_in_training"]) == (0, 1)
