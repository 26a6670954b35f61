"""Declared confounders, simulated sites and a table's boxes."""

from collections import Counter
from typing import get_args

import numpy as np
import pytest
from generated_sweeps import create_site_rows, write_rows

from dci_lightning.datamodules import Phantom, Table
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.imaging.loading import read_image
from dci_lightning.imaging.signatures import Signature
from dci_lightning.utils.errors import UserError


def test_confounders_ignore_spelling_and_reach_no_metadata():
    rows = create_site_rows()
    rows[0]["site"] = " a "
    records = Table(write_rows(rows), confounder_columns=["Site", "question"]).get_records("train")
    assert {tuple(record.confounders.items()) for record in records} == {(("site", s), ("question", "")) for s in "ABC"}
    assert not any(record.metadata for record in records)


def test_only_training_and_validation_rows_require_the_column():
    rows = create_site_rows()
    others = write_rows([{k: v for k, v in row.items() if k != "site"} for row in rows[40:]], "test.csv")
    assert Table(train_table=write_rows(rows[:40]), test_table=others, confounder_columns=["site"]).get_records("test")
    assert Table(others, confounder_columns=["site"]).get_records("predict")
    rows[3]["site"] = ""
    with pytest.raises(UserError, match=r"'site', which is absent or empty in .*row 5"):
        Table(train_table=write_rows(rows[:40]), confounder_columns=["site"]).get_records("train")
    with pytest.raises(UserError, match="confounder_columns names hospital"):
        Phantom(confounder_columns=["hospital"])


@pytest.mark.parametrize("signature", get_args(Signature))
def test_simulated_sites_predict_the_answer_except_at_test(signature):
    original = Phantom(images=100, yes_no_only=True)
    data = Phantom(
        images=100, yes_no_only=True, site_signature=signature, site_agreement=0.8, confounder_columns=["site"]
    )
    train, test = data.get_records("train"), data.get_records("test")
    agreement = np.mean([record.confounders["site"] == "AB"[record.answer == "yes"] for record in train])
    assert agreement == pytest.approx(0.8, abs=0.06)
    assert [(r.question, r.answer) for r in test[::2]] == [(r.question, r.answer) for r in original.get_records("test")]
    assert Counter(record.metadata["site_is_usual"] for record in test) == {"yes": 150, "no": 150}
    first, second = test[:2]
    assert first.pixel_hash == original.get_records("test")[0].pixel_hash != second.pixel_hash
    assert 0 < np.abs(np.array(read_image(first.image), float) - np.array(read_image(second.image))).mean() < 50
    assert len(set(get_cluster_names(test))) == 50


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("1, 2, 30, 20", [(1, 2, 30, 20)]), ("[[1,2,30,20],[0 0 4.5 4]]", [(1, 2, 30, 20), (0, 0, 4.5, 4)]), ("", [])],
)
def test_a_mapped_column_gives_boxes(cell, expected):
    table = write_rows([row | {"region": cell} for row in create_site_rows()])
    assert [box for _, box in Table(table, columns={"box": "region"}).get_records("train")[0].boxes] == expected
    assert not Table(table).get_records("train")[0].boxes


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("1 2 3", "not left, top"),
        ("liver", "not left, top"),
        ("0.1 0.1 0.5 0.5", "in pixels"),
        ("20 20 5 5", "not its size"),
        ("0 0 500 9", "beyond the image"),
    ],
)
def test_a_box_in_another_convention_is_refused(cell, message):
    with pytest.raises(UserError, match=message):
        Table(write_rows([row | {"box": cell} for row in create_site_rows()]), columns={"box": "box"}).get_records(
            "train"
        )
