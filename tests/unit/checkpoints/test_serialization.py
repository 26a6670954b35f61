from fractions import Fraction
from pathlib import Path

import pytest
import torch

from dci_lightning import UserError
from dci_lightning.checkpoints.serialization import Checkpoint


def test_load_error_names_a_refused_class():
    torch.save({"value": Fraction(1, 2)}, "object.ckpt")
    with pytest.raises(UserError, match=r"fractions\.Fraction") as error:
        Checkpoint.open("object.ckpt")
    assert "weights_only" not in str(error.value) and "damaged" not in str(error.value)


def test_load_error_shows_the_cause_of_a_truncated_file():
    torch.save({"value": torch.zeros(99)}, path := Path("truncated.ckpt"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"truncated.*zip archive"):
        Checkpoint.open(path)
